"""Each test here runs against the Python pass, `register()` and the C++."""

import pytest
import torch

from harness.isolation import isolated, warm_up

WAYS_IN = ["python", "register", pytest.param("cpp", marks=pytest.mark.slow)]


@pytest.fixture(params=WAYS_IN)
def way_in(request):
    return request.param


@pytest.fixture
def under(way_in, request):
    """Call `work(functionalize)` in a child, since a library stays loaded for good."""
    library = request.getfixturevalue("aten_library") if way_in == "cpp" else None
    module = request.getfixturevalue("aten_module")
    warm_up()

    def call(work):
        def child():
            if way_in == "python":
                return work(module.functionalize)
            if way_in == "cpp":
                torch.ops.load_library(library)
                return work(torch.func.functionalize)
            with module.register():
                return work(torch.func.functionalize)

        return isolated(child)

    return call
