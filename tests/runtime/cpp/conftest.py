"""A library stays loaded for good, so each test that loads one runs in a child."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from harness.isolation import isolated


@pytest.fixture(scope="session")
def warm():
    """Pay for PyTorch's lazy imports once, not in every child."""
    make_fx(torch.neg, tracing_mode="symbolic")(torch.ones(2))


@pytest.fixture
def loaded(aten_library, warm):
    """Call `work` in a process that has the aten library, and return its result."""

    def call(work):
        def child():
            torch.ops.load_library(aten_library)
            return work()

        return isolated(child)

    return call
