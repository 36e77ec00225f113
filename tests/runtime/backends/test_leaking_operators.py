"""Every leaking operator, and programs that reach them, on backends without views."""

import pytest
import torch

from harness.backend_runs import (
    GAPS_OF_OLDER_LAZY,
    LAZY,
    STRICT,
    faults,
    leak_cases,
    program_cases,
)

GAPS = {
    "aten::_pack_padded_sequence": (
        "backward",
        "PyTorch's fallback wraps batch_sizes, whose memory the derivative reads",
    ),
}
GAPS_OF_PYTORCHS_KERNELS = dict.fromkeys(
    ("aten::_euclidean_dist", "aten::linalg_pinv.atol_rtol_tensor"),
    ("backward", "the derivative calls _unsafe_view, which they let through"),
)
GAPS_OF_LAZY = {
    "aten::_convolution": ("forward", "it implements convolution only, above this one"),
    "aten::convolution_backward": (
        "forward",
        "its own kernel cannot leave a gradient out",
    ),
    "aten::masked_scatter_backward": ("backward", "it lacks masked_scatter"),
    **{name: ("backward", why) for name, why in GAPS_OF_OLDER_LAZY.items()},
}


@pytest.fixture(scope="module")
def cases():
    return leak_cases() | program_cases()


def assert_only_gaps(found, gaps):
    directions = {name: text.partition(":")[0] for name, text in found.items()}
    assert directions == {name: gap[0] for name, gap in gaps.items()}, found


def test_without_refunctionalization_every_listed_operator_leaks(cases):
    found = faults(cases, STRICT, prepare=list)
    assert [name for name in cases if "Leak" not in found.get(name, "")] == []


def test_without_refunctionalization_lazy_is_wrong_or_raises():
    found = faults(program_cases(), LAZY, prepare=list)
    assert "wrong values" in found["pixel_shuffle"]
    assert "appears to be a view operator" in found["cdist"]


@pytest.mark.parametrize(
    ("backend", "gaps"),
    [(STRICT, GAPS_OF_PYTORCHS_KERNELS), (LAZY, GAPS_OF_LAZY)],
    ids=["strict", "lazy"],
)
def test_matches_the_cpu_on_pytorchs_kernels(aten_module, cases, backend, gaps):
    found = faults(cases, backend, lambda: aten_module.refunctionalize(backend.key))
    assert_only_gaps(found, GAPS | gaps)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "gaps"), [(STRICT, {}), (LAZY, GAPS_OF_LAZY)], ids=["strict", "lazy"]
)
def test_matches_the_cpu_on_our_cpp(aten_module, aten_library, cases, backend, gaps):
    def prepare():
        torch.ops.load_library(aten_library)
        aten_module.refunctionalize(backend.key)

    assert_only_gaps(faults(cases, backend, prepare), GAPS | gaps)
