"""Classification and pairing over all of aten, with torchgen as the reference."""

from pathlib import Path

import pytest
import torchgen
from torchgen import gen
from torchgen.model import NativeFunctionsGroup, NativeFunctionsViewGroup

from gen_functionalization.analysis import analyze
from gen_functionalization.analysis.plan import HiddenMutation, Mutation, Refuse
from gen_functionalization.diagnostics import Diagnostics
from gen_functionalization.reader import read_inputs
from harness.releases import pinned_torch_only


@pytest.fixture(scope="module")
def theirs():
    folder = Path(torchgen.__file__).parent / "packaged/ATen/native"
    paths = (str(folder / name) for name in ("native_functions.yaml", "tags.yaml"))
    return gen.parse_native_yaml(*paths).native_functions


@pytest.fixture(scope="module")
def ours():
    diagnostics = Diagnostics()
    plan = analyze(read_inputs([], diagnostics, aten=True), diagnostics)
    assert diagnostics.items == []
    return {operator.name.local: operator for operator in plan.operators}


def kind_of(function):
    if function.has_composite_implicit_autograd_kernel:
        return "composite"
    if function.is_view_op:
        return "view"
    # Not SchemaKind, which overlooks the `self` of record_stream.
    writes = any(argument.is_write for argument in function.func.arguments.flat_all)
    return "mutable" if writes else "functional"


def test_same_operators_with_the_same_schemas(ours, theirs):
    want = {str(f.func.name): f"aten::{f.func}" for f in theirs}
    assert {name: str(op.schema) for name, op in ours.items()} == want


def test_same_kinds(ours, theirs):
    want = {str(f.func.name): kind_of(f) for f in theirs}
    assert {name: op.kind for name, op in ours.items()} == want


def test_same_functional_forms(ours, theirs):
    got, want = {}, {}
    for group in gen.get_grouped_native_functions(theirs):
        if not isinstance(group, NativeFunctionsGroup):
            continue
        for function in group.functions():
            name = str(function.func.name)
            kernel = ours[name].kernel
            kernel = kernel.otherwise if isinstance(kernel, HiddenMutation) else kernel
            if isinstance(kernel, Mutation):
                got[name] = kernel.functional.name.local
                want[name] = str(group.functional.func.name)
    assert len(got) > 1200
    # Eager adds to what `out` holds, which torchgen's partner never sees.
    want["_compute_linear_combination.out"] += "_functional.out"
    assert got == want


def test_same_copying_forms(ours, theirs):
    got, want = {}, {}
    for group in gen.get_grouped_by_view_native_functions(theirs):
        if isinstance(group, NativeFunctionsViewGroup) and group.view_copy:
            for function in filter(None, (group.view, group.view_inplace)):
                name = str(function.func.name)
                if not function.has_composite_implicit_autograd_kernel:
                    got[name] = ours[name].view.copy.name.local
                    want[name] = str(group.view_copy.func.name)
    # torchgen takes slice_scatter, which has the signature but not the values of this view.
    assert (got.pop("slice_inverse"), want.pop("slice_inverse")) == (
        "slice_inverse_copy",
        "slice_scatter",
    )
    assert len(got) > 45
    assert got == want


def test_nothing_that_aliases_is_dropped(ours):
    for operator in ours.values():
        assert operator.reason and operator.kernel_reason
        if operator.kind != "functional":
            assert operator.kernel is not None, operator.name
            assert not isinstance(operator.kernel, Refuse), operator.name


def test_overlapping_facts_are_kept(ours):
    transpose, narrow = ours["t_"], ours["narrow"]
    assert (transpose.kind, transpose.mutated, transpose.mutates_metadata) == (
        "view",
        ("self",),
        True,
    )
    assert (narrow.kind, narrow.is_view) == ("composite", True)


@pinned_torch_only
def test_no_built_in_rule_is_left_over(ours):
    rules = read_inputs([], Diagnostics(), aten=True).rules
    assert [name for name in rules if name.local not in ours] == []


def test_built_in_rules_apply(ours):
    assert ours["polygamma_"].kernel.functional.name.local == "polygamma"
    assert ours["native_batch_norm"].hidden_writes == ("running_mean", "running_var")
    derived = [
        name
        for name, op in ours.items()
        if any(variant.role == "scatter" for variant in op.variants)
    ]
    assert derived == []
