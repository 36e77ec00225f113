"""The rules that come from eager are derived again, so that they cannot go stale."""

import pytest
from tools import dtype_rules, leak_rules, overlap_rules
from tools.derive_rules import FILES, derive, stale_rows

from harness.releases import pinned_torch_only

SHARES = {"dtypes": 0.15, "overlaps": 0.3, "leaks": 1.0, "primitives": 0.3}


@pinned_torch_only
@pytest.mark.parametrize("name", FILES)
def test_rows_are_current(name):
    stale = stale_rows(FILES[name], SHARES[name])
    assert not stale, "run `python -m tools.derive_rules`"


def test_dtype_policies_are_told_apart():
    names = ["add.out", "cat.out", "mm.out", "neg.out", "sum.IntList_out"]
    assert derive(dtype_rules.FILE, names) == {
        "cat.out": "cast",
        "neg.out": "same",
        "sum.IntList_out": "argument",
    }


def test_overlap_policies_are_told_apart():
    names = ["add_.Tensor", "cumsum.out", "gather.out", "index_add_", "index_put_"]
    assert derive(overlap_rules.FILE, names) == {
        "cumsum.out": "elementwise",
        "gather.out": "disjoint",
        "index_add_": "disjoint",
    }


def test_an_operator_that_would_recurse_is_a_primitive_and_no_leak():
    names = ["fill.Scalar", "pixel_shuffle"]
    assert derive(leak_rules.LEAKS, names) == {"pixel_shuffle": ["permute", "view"]}
    assert derive(leak_rules.PRIMITIVES, names) == {"fill.Scalar": ["fill_.Scalar"]}
