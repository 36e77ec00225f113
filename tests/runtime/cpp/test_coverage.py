"""The aten library leaves no operator to PyTorch's generated kernels."""

import pytest
import torch

from harness.isolation import isolated

pytestmark = pytest.mark.slow


def test_it_serves_what_pytorchs_generated_kernels_serve(loaded):
    def served_by(file_name):
        names = set()
        for name in torch._C._dispatch_get_all_op_names():
            lines = torch._C._dispatch_dump(name).splitlines()
            if any(
                line.startswith("Functionalize: ") and file_name in line
                for line in lines
            ):
                names.add(name)
        return names

    pytorchs = isolated(lambda: served_by("RegisterFunctionalization_"))
    assert len(pytorchs) > 1200
    assert pytorchs - loaded(lambda: served_by("gen-functionalization/cpp")) == set()
