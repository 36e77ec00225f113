"""Cases that have no right answer, because eager itself is wrong or promises nothing."""

from __future__ import annotations

import re
from collections.abc import Callable
from contextlib import suppress

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from .stacks import (
    FORWARD,
    FUNCTORCH,
    GRADIENTS,
    TRACED_START,
    TRACERS,
    Case,
    loss,
    on_inputs,
    run,
    run_in_eager,
)
from .tensors import scaled_difference

# The program in double precision, without what stops a gradient on purpose.
SMOOTH_SPELLINGS = (
    (r"with torch.no_grad\(\): ", ""),
    (r"\.view\(torch.int32\)\.bitwise.*", ".neg_()"),
    (r"\.detach_?\(\)|\.data\b|\.view\(torch\.\w+\)", "[...]"),
    ("torch.inf", "1"),
    ("float32", "float64"),
    ("complex64", "complex128"),
)
_TESTS: dict[str, Callable[[Case], bool]] = {}


def why_eager_is_no_guide(case: Case) -> str | None:
    return next((reason for reason, test in _TESTS.items() if test(case)), None)


def eager_fault(test: Callable[[Case], bool]) -> Callable[[Case], bool]:
    """The test's docstring is the reason that a report gives."""
    _TESTS[" ".join(test.__doc__.split())] = test
    return test


def _rewritten(case: Case, pattern: str, replacement: str) -> Case:
    steps = [
        step._replace(source=re.sub(pattern, replacement, step.source))
        for step in case.program.steps
    ]
    return case._replace(program=case.program._replace(steps=tuple(steps)))


def _eager_changes(case: Case, pattern: str, replacement: str) -> bool:
    """Whether eager answers otherwise for another spelling of the same program."""
    other = _rewritten(case, pattern, replacement)
    return other != case and _differ_in_eager(other, case)


def _differ_in_eager(other: Case, case: Case) -> bool:
    try:
        return bool(scaled_difference(run_in_eager(other), run_in_eager(case)))
    except (RuntimeError, IndexError):
        return True


@eager_fault
def trace_without_the_pass(case: Case) -> bool:
    """a graph traced without the pass is wrong too"""
    if not case.has(TRACERS):
        return False
    try:
        return bool(scaled_difference(run(case, None), run_in_eager(case)))
    except Exception:
        return True


@eager_fault
def guards_without_the_pass(case: Case) -> bool:
    """a graph traced without the pass has guards that rule out the other sizes"""
    if not case.has({"symbolic"}):
        return False
    program, grown = case.program, case.program.grown()
    examples = program.make_inputs(program.make_bases(TRACED_START))
    inputs = grown.make_inputs(grown.make_bases())
    for example, other in zip(examples, inputs, strict=True):
        if any(a == 1 != b for a, b in zip(example.shape, other.shape, strict=True)):
            return True  # a size of 1 is never a symbol
    # On aliases, since an in-place view would change the fake inputs that guards refer to.
    fn = program.function()
    trace = make_fx(lambda xs: fn(*map(torch.detach, xs)), tracing_mode="symbolic")
    graph = trace(examples)
    fakes = [node.meta["val"] for node in graph.graph.find_nodes(op="placeholder")]
    return not graph.shape_env.evaluate_guards_for_args(
        fakes, inputs, ignore_static=False
    )


@eager_fault
def unversioned_write(case: Case) -> bool:
    """a write through .data changes a tensor that autograd saved"""
    return case.has(GRADIENTS) and _eager_changes(case, r"\.data\b", ".detach()")


@eager_fault
def unsafe_split(case: Case) -> bool:
    """unsafe_split promises gradients only while nothing is written"""
    return case.has(GRADIENTS) and _eager_changes(case, "unsafe_split", "split")


@eager_fault
def unrecorded_in_place_view(case: Case) -> bool:
    """after an in-place view under no_grad, autograd goes by the old layout"""
    in_place = r"with torch.no_grad\(\): (?=\w+\.(t|transpose|as_strided)_\()"
    return case.has(GRADIENTS) and _eager_changes(case, in_place, "")


@eager_fault
def vmap_is_no_loop(case: Case) -> bool:
    """eager's vmap differs from a loop, as it does for as_strided and resize_"""
    if not case.has({"vmap", "vmap_last"}):
        return False
    batched = case.without(*GRADIENTS)
    return _differ_in_eager(
        batched._replace(stack=batched.stack.replace("vmap", "loop")), batched
    )


@eager_fault
def transform_is_no_autograd(case: Case) -> bool:
    """eager's torch.func.grad differs from autograd over a loop, as it does for foreach on
    a view, for detach_ at two levels and for clamp_ under vmap"""
    if not (case.has(GRADIENTS - FORWARD) and case.has(FUNCTORCH)):
        return False
    plain = {"grad": "plain_grad", "vmap": "loop", "vmap_last": "loop_last"}
    stack = " ".join(plain.get(layer, layer) for layer in case.layers)
    try:
        want = run_in_eager(case._replace(stack=stack))
    except RuntimeError as error:
        return "modified by an inplace operation" in str(error)
    return bool(scaled_difference(run_in_eager(case), want))


@eager_fault
def wrong_gradient(case: Case) -> bool:
    """eager's own gradient differs from finite differences, as it does for foreach over
    aliases, as_strided_ of a base, and as_strided outside its argument"""
    if not case.has(GRADIENTS):
        return False
    # Eager may refuse the smooth spelling of a write that stops the gradient.
    for spelling in case, _rewritten(
        case, r"^\w+\.(detach\(\)|data)\.\w+_\(.*", "pass"
    ):
        with suppress(RuntimeError):
            return _fails_gradcheck(spelling)
    return False


def _fails_gradcheck(case: Case) -> bool:
    for pattern, replacement in SMOOTH_SPELLINGS:
        case = _rewritten(case, pattern, replacement)
    program, rng = case.program, torch.Generator().manual_seed(0)
    fn = on_inputs(program.function(), program)
    bases = [
        b.to(torch.promote_types(b.dtype, torch.float64)) for b in program.make_bases()
    ]
    # Away from whole numbers, where relu, clamp and masks have their corners.
    leaves = [
        (b + torch.rand(b.shape, generator=rng) / 2).requires_grad_() for b in bases
    ]
    return not torch.autograd.gradcheck(
        lambda *leaves: loss(fn(*(leaf.clone() for leaf in leaves)), False),
        leaves,
        atol=1e-3,
        rtol=1e-4,
        check_forward_ad=case.has(FORWARD),
        check_backward_ad=not case.has(FORWARD),
        check_undefined_grad=False,
        raise_exception=False,
    )
