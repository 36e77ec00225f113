"""The rules that come from eager are derived again, so that they cannot go stale."""

import pytest
from tools import dtype_rules, leak_rules, out_rules, overlap_rules
from tools.derive_rules import FILES, derive, stale_rows

from harness.releases import pinned_torch_only

SHARES = {
    "dtypes": 0.03,
    "overlaps": 0.3,
    "outs": 0.15,
    "leaks": 1.0,
    "primitives": 0.3,
}


@pinned_torch_only
@pytest.mark.parametrize("name", FILES)
@pytest.mark.long
def test_rows_are_current(name):
    stale = stale_rows(FILES[name], SHARES[name])
    assert not stale, "run `python -m tools.derive_rules`"


def test_dtype_policies_are_told_apart():
    names = ["add.out", "all.out", "cat.out", "mm.out", "neg.out", "sum.IntList_out"]
    assert derive(dtype_rules.FILE, names) == {
        "all.out": {"dtype": "truth"},
        "cat.out": {"dtype": "cast"},
        "neg.out": {"dtype": "same"},
        "sum.IntList_out": {"dtype": "argument"},
    }


def test_overlap_policies_are_told_apart():
    names = ["add_.Tensor", "cumsum.out", "gather.out", "index_add_", "index_put_"]
    assert derive(overlap_rules.FILE, names) == {
        "cumsum.out": {"overlap": "elementwise"},
        "gather.out": {"overlap": "disjoint"},
        "index_add_": {"overlap": "disjoint"},
    }


def test_out_forms_are_told_apart():
    names = ["add.out", "arange.out", "conj_physical.out", "normal.Tensor_float_out"]
    assert derive(out_rules.FILE, names) == {
        "arange.out": {"stores": "reshaped"},
        "conj_physical.out": {"stores": "clone"},
        "normal.Tensor_float_out": {"takes_dtype": "mean", "takes_shape": "mean"},
    }


def test_an_operator_that_would_recurse_is_a_primitive_and_no_leak():
    names = ["fill.Scalar", "pixel_shuffle"]
    assert derive(leak_rules.LEAKS, names) == {
        "pixel_shuffle": {"leaks": ["permute", "view"]}
    }
    assert derive(leak_rules.PRIMITIVES, names) == {
        "fill.Scalar": {"leaks": ["fill_.Scalar"]}
    }
