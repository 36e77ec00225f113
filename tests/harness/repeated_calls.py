"""Call a program several times, as users call a compiled one, and note all that they can see.

A call is the program on inputs of its own. Later calls have other values, inputs that
alias otherwise, or other sizes. After each call the caller writes to the results.
"""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from .program_generator import Base, Program, Run
from .tensors import difference, storage_id

Seen = dict[str, Any]


class Call(NamedTuple):
    """`inputs` are expressions over `b0`, `b1` and so on, whose values count from `start`."""

    bases: tuple[tuple[tuple[int, ...], torch.dtype], ...]
    inputs: tuple[str, ...]
    start: int
    device: str = "cpu"

    def of(self, program: Program) -> Program:
        bases = tuple(Base(*base) for base in self.bases)
        return program._replace(bases=bases, inputs=self.inputs)

    def tensors(self, gradients: bool = False) -> tuple[list, list, list]:
        """The leaves that take gradients, the bases, and the inputs."""
        program = self.of(Program((), (), ()))
        leaves = bases = [b.to(self.device) for b in program.make_bases(self.start)]
        if gradients:
            bases = [leaf.requires_grad_().clone() for leaf in leaves]
        return leaves, bases, program.make_inputs(bases)


def calls_of(program: Program, realiased: bool, grown: bool) -> list[Call]:
    """Those that eager defines. They depend on the inputs alone, so a program can shrink."""
    later = [_call(program, 0)]
    if realiased:
        others = (_call(other, 2) for other in _aliased_otherwise(program))
        later += [call for call in others if _is_defined(program, call)][:1]
    if grown:
        later.append(_call(program.grown(), 3))
    return [_call(program, 1), *(c for c in later if _is_defined(program, c))]


def _call(program: Program, start: int) -> Call:
    return Call(tuple(map(tuple, program.bases)), program.inputs, start)


def _is_defined(program: Program, call: Call) -> bool:
    try:
        Run(call.of(program), call.start)
    except Exception:
        return False
    return True


def _aliased_otherwise(program: Program) -> Iterator[Program]:
    """With the same sizes and strides, so that only a check for aliasing can tell."""
    owners = [int(text[1]) for text in program.inputs]
    views = [text[2:] for text in program.inputs]
    bases = tuple(program.bases[owner] for owner in owners)
    if len(set(owners)) < len(owners):
        apart = tuple(f"b{i}{view}" for i, view in enumerate(views))
        yield program._replace(bases=bases, inputs=apart)
        return
    sizes = [math.prod(base.shape) for base in bases]
    pool = Base((2 * max(sizes),), bases[0].dtype)
    rng = random.Random(repr((bases, views)))
    for _ in range(3 * (len(owners) > 1)):
        starts = [rng.choice((0, 0, 1, size // 2, size)) for size in sizes]
        inputs = tuple(
            f"b0[{start}:{start + size}].view({base.shape}){view}"
            for start, size, base, view in zip(starts, sizes, bases, views, strict=True)
        )
        yield program._replace(bases=(pool,), inputs=inputs)


def observe(
    fn: Callable[..., Any],
    calls: Sequence[Call],
    gradients: bool = False,
    aliases: bool = True,
) -> Iterator[Seen]:
    """What each call shows. The results of a pure graph are values, and have no `aliases`."""
    earlier: list[torch.Tensor] = []
    for call in calls:
        leaves, bases, inputs = call.tensors(gradients)
        whole = [b.detach() for b in bases]  # the program may reshape a base itself
        outputs = list(fn(*inputs))
        seen = {
            "outputs": _copies(outputs),
            "inputs": _copies(inputs),
            "bases": _copies(whole),
            "results of earlier calls": _copies(earlier),
        }
        if gradients:
            seen["gradients"] = _copies(_gradients(leaves, [*outputs, *bases]))
        if aliases:
            storages = [storage_id(t) for t in (*inputs, *outputs) if t.numel()]
            seen["aliases"] = [storages.index(storage) for storage in storages]
            seen["strides of the inputs"] = [_strides(t) for t in inputs if t.numel()]
            _write_to(outputs)
            seen["after the caller's writes"] = _copies([*outputs, *whole])
        earlier += outputs
        yield seen


def disagreement(got: Seen, want: Seen) -> str | None:
    for part in want:
        if found := difference(got[part], want[part], tolerance=1e-5):
            return f"{part}: {found}"
    return None


def _copies(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return [tensor.detach().to("cpu", copy=True) for tensor in tensors]


def _gradients(leaves: list, tensors: list) -> Sequence[torch.Tensor]:
    loss = sum(leaf.sum().real for leaf in leaves)
    for i, tensor in enumerate(tensors):
        weights = (torch.arange(tensor.numel(), device=tensor.device) + i) % 5 + 1
        loss = loss + (tensor * weights.view(tensor.shape)).sum().real
    return torch.autograd.grad(loss, leaves)


def _strides(tensor: torch.Tensor) -> list[int]:
    pairs = zip(tensor.shape, tensor.stride(), strict=True)
    return [tensor.storage_offset(), *(stride for size, stride in pairs if size > 1)]


def _write_to(results: Sequence[torch.Tensor]) -> None:
    """One element at a time, which is defined even for a result that overlaps itself."""
    for i, result in enumerate(results):
        for corner in (0, -1) if result.numel() else ():
            result.detach()[(corner,) * result.dim()].fill_(100 + 2 * i + corner)
