"""Find which overlaps between a written tensor and an input eager refuses."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import torch
from torch.utils._pytree import tree_map_only

from harness.aten_calls import operator
from harness.recorded_calls import Call
from harness.tensors import faithful_copy, tensors_in

from .mutation_calls import mutations, seeded, working_calls
from .rule_files import RuleFile, stated, under_key

# Makes a target and an input overlap, and says whether it could.
Arrangement = Callable[[torch.Tensor, torch.Tensor], bool]


def candidates() -> list[str]:
    return [name for name in mutations() if name not in stated("overlap")]


def derive(name: str) -> str | None:
    """A policy other than the default, if eager treats every input that way."""
    calls = [_contiguous(call) for call in working_calls(name, 6)]

    def refusals(arrange: Arrangement) -> list[bool]:
        return [refused for call in calls for refused in _refusals(name, call, arrange)]

    partly = refusals(_shifted)
    # Where no sample has an input of the target's shape, eager may still check first.
    wholly = refusals(_coinciding) or refusals(_identical)
    if not partly:
        return None
    default = mutations()[name].overlap
    policy = default if any(partly) else "unchecked"
    if all(partly):
        policy = "disjoint" if wholly and all(wholly) else "elementwise"
    return None if policy == default else policy


def _contiguous(call: Call) -> Call:
    """Eager does not look for overlap between tensors with gaps."""
    return dict(tree_map_only(torch.Tensor, torch.Tensor.contiguous, call))


def _shifted(target: torch.Tensor, other: torch.Tensor) -> bool:
    memory = target.new_zeros(max(target.numel(), other.numel()) + 1)
    for offset, tensor in enumerate((target, other)):
        values = tensor.clone()
        tensor.set_(memory.untyped_storage(), offset, values.shape, values.stride())
        tensor.copy_(values)
    return True


def _coinciding(target: torch.Tensor, other: torch.Tensor) -> bool:
    return other.shape == target.shape and _identical(target, other)


def _identical(target: torch.Tensor, other: torch.Tensor) -> bool:
    target.data = other
    return True


def _refusals(name: str, sample: Call, arrange: Arrangement) -> Iterator[bool]:
    """Lay each input in turn over the first target."""
    written = [write.argument for write in mutations()[name].writes]
    for key in sample:
        call = faithful_copy(sample)
        targets, inputs = tensors_in(call.get(written[0])), tensors_in(call[key])
        if key in written or not (targets and inputs):
            continue
        target, other = targets[0], inputs[0]
        if other.dtype != target.dtype or target.numel() < 2:
            continue
        if not arrange(target, other):
            continue
        try:
            seeded(operator(name), call)
        except Exception as error:
            if "single memory location" in str(error):
                yield True
        else:
            yield False


FILE = RuleFile(
    ("overlap",),
    "aten_overlaps.yaml",
    "Which overlapping inputs eager refuses, where that differs from the default.",
    candidates,
    under_key("overlap", derive),
)
