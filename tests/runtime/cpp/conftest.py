"""A library stays loaded for good, so each test that loads one runs in a child."""

import importlib

import pytest
import torch

from harness.isolation import isolated, warm_up


@pytest.fixture(scope="session")
def warm():
    """Pay for PyTorch's lazy imports once, not in every child."""
    warm_up()
    importlib.import_module("torch._inductor.compile_fx")
    torch.compile(torch.neg, backend="aot_eager")(torch.ones(2))
    torch.compiler.reset()


@pytest.fixture
def loaded(aten_library, warm):
    """Call `work` in a process that has the aten library, and return its result."""

    def call(work):
        def child():
            torch.ops.load_library(aten_library)
            return work()

        return isolated(child)

    return call
