"""`backend="gen_functionalization"` behaves as a backend of PyTorch's own."""

import pickle
from unittest import mock

import pytest
import torch

from harness.command import python
from harness.isolation import isolated

pytestmark = pytest.mark.slow


def test_mode_options_and_reset_reach_the_backend():
    def child():
        from gen_functionalization import dynamo_backend

        spy = dynamo_backend._BACKEND = mock.Mock(side_effect=lambda gm, _, **__: gm)
        settings = [{"mode": "max-autotune"}, {"options": {"trace.enabled": False}}]
        for each in settings:
            compiled = torch.compile(torch.neg, backend="gen_functionalization", **each)
            compiled(torch.ones(2))
        torch.compiler.reset()
        return [
            call.kwargs for call in spy.mock_calls[:2]
        ] == settings, spy.reset.called

    assert isolated(child) == (True, True)


LOAD = """
import pickle, sys, torch
model = pickle.load(open(sys.argv[1], "rb"))
x = torch.tensor([-1.0, 2.0])
print(model(x).tolist(), x.tolist(), torch._dynamo.utils.counters["stats"]["unique_graphs"])
"""


def test_a_compiled_model_is_pickled_into_a_fresh_process(tmp_path):
    def child():
        model = torch.nn.Sequential(torch.nn.ReLU(inplace=True))
        options = {"fallback_random": True}
        return pickle.dumps(
            torch.compile(model, backend="gen_functionalization", options=options)
        )

    (tmp_path / "model").write_bytes(isolated(child))
    assert python("-c", LOAD, tmp_path / "model").stdout == "[0.0, 2.0] [0.0, 2.0] 1\n"
