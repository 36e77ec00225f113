"""Cases that have no right answer, because eager contradicts itself or a reference.

Each test runs eager in a second way that has to give the same answer, and holds only if
both ways give an answer and the two differ. An exception shows nothing.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress

import torch

from .stacks import (
    FORWARD,
    GRADIENTS,
    TRACERS,
    Case,
    guards_rule_out,
    loss,
    on_inputs,
    run,
    run_in_eager,
)
from .tensors import scaled_difference

# The program in double precision, without what stops a gradient on purpose.
SMOOTH_SPELLINGS = (
    # To autograd, a write that it does not see adds a constant.
    (r"^(\w+)\.(detach\(\)|data)\.\w+_\(.*", r"\1.add_(1)"),
    (r"with torch.no_grad\(\): ", ""),
    (r"\.view\(torch.int32\)\.bitwise.*", ".neg_()"),
    (r"\.detach_?\(\)|\.data\b|\.view\(torch\.\w+\)", "[...]"),
    ("torch.inf", "1"),
    (r"\.to\((torch.float64|torch.complex128)\)", r".to(\1, copy=True)"),
    ("float32", "float64"),
    ("complex64", "complex128"),
)
_TESTS: dict[str, Callable[[Case], bool]] = {}


def why_eager_is_no_guide(case: Case) -> str | None:
    for reason, test in _TESTS.items():
        with suppress(Exception):
            if test(case):
                return reason
    return None


def eager_fault(test: Callable[[Case], bool]) -> Callable[[Case], bool]:
    """The test's docstring is the reason that a report gives."""
    _TESTS[" ".join(test.__doc__.split())] = test
    return test


def _saving_copies() -> torch.autograd.graph.saved_tensors_hooks:
    """No later write reaches what autograd saves, so it refuses none."""
    return torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved)


def _by_autograd(case: Case) -> list[torch.Tensor]:
    """With autograd and loops for torch.func's grad and vmap, which take no such hooks."""
    plain = {"grad": "plain_grad", "vmap": "loop", "vmap_last": "loop_last"}
    stack = " ".join(plain.get(layer, layer) for layer in case.layers)
    with _saving_copies():
        return run_in_eager(case._replace(stack=stack))


def _eager_changes(case: Case, pattern: str, replacement: str) -> bool:
    """Whether eager answers otherwise for another spelling of the same program."""
    other = case.respelled(pattern, replacement)
    return other != case and _differs(_by_autograd(other), case)


def _differs(answer: list[torch.Tensor], case: Case) -> bool:
    return bool(scaled_difference(answer, run_in_eager(case)))


@eager_fault
def trace_without_the_pass(case: Case) -> bool:
    """a graph traced without the pass is wrong too"""
    return case.has(TRACERS) and _differs(run(case, None), case)


@eager_fault
def guards_without_the_pass(case: Case) -> bool:
    """a graph traced without the pass has guards that rule out the other sizes"""
    return guards_rule_out(case, None)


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
    looped = batched._replace(stack=batched.stack.replace("vmap", "loop"))
    return _differs(run_in_eager(looped), batched)


@eager_fault
def other_autograd(case: Case) -> bool:
    """eager differs from plain autograd that saves copies, as it does after a write through
    .data, and under torch.func for foreach on a view, detach_ at two levels and clamp_
    """
    return case.has(GRADIENTS - FORWARD) and _differs(_by_autograd(case), case)


@eager_fault
def wrong_gradient(case: Case) -> bool:
    """eager's own gradient differs from finite differences, as it does for foreach over
    aliases, as_strided_ of a base, and as_strided outside its argument"""
    if not case.has(GRADIENTS):
        return False
    with _saving_copies():
        return _fails_gradcheck(case)


def _fails_gradcheck(case: Case) -> bool:
    for pattern, replacement in SMOOTH_SPELLINGS:
        case = case.respelled(pattern, replacement)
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
