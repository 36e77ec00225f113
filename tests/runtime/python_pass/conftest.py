import functools

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from harness.faults import impurities
from harness.tensors import difference


@pytest.fixture
def functionalize(aten_module, remove):
    return functools.partial(aten_module.functionalize, remove=remove)


@pytest.fixture
def agrees(functionalize):
    """Assert that outputs and inputs afterwards are eager's; `around` wraps both sides."""

    def check(fn, make_inputs, around=lambda fn: fn):
        results = []
        for candidate in (fn, functionalize(fn)):
            torch.manual_seed(0)
            inputs = make_inputs()
            results.append((around(candidate)(*inputs), inputs))
        want, got = results
        assert difference(got, want) is None
        return got[0]

    return check


@pytest.fixture
def traces(functionalize, remove):
    """Assert that the graph is pure, and that it agrees with eager on `replay_inputs`."""

    def check(fn, make_inputs, replay_inputs=None, **options):
        graph = make_fx(functionalize(fn), **options)(*make_inputs())
        assert not impurities(graph, remove)
        results = []
        for candidate in (fn, graph):
            torch.manual_seed(1)
            inputs = (replay_inputs or make_inputs)()
            results.append((candidate(*inputs), inputs))
        want, got = results
        assert difference(got, want) is None
        return graph

    return check
