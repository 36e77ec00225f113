"""What a plan takes for granted about the inputs, and the check of that on each call."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from ...compat.functorch import is_functional_wrapper, is_transformed
from ...compat.fx_graphs import is_any_autocast_enabled
from ...core.overlap import overlapping_tensors
from .aliases import Aliases
from .layouts import geometry, has_geometry
from .memory import Buffer, PlannedNode


class Input(NamedTuple):
    """How an input was traced, and when the new graph uses its memory.

    `sizes` is None if they are symbolic, and `offset` if it does not matter. `strides` is
    None if they are symbolic or contiguous.
    """

    sizes: tuple[int, ...] | None
    strides: tuple[int, ...] | None
    offset: int | None
    elements: tuple[Any, ...]
    may_require_grad: bool
    first_write: float
    last_use: float
    is_reused: bool
    is_lent: bool
    is_copied_to: bool
    reaches_storage: bool

    def fits(self, tensor: Any, is_recording: bool) -> bool:
        if not has_geometry(tensor) or _is_wrapped(tensor):
            return False
        if is_recording and tensor.requires_grad and not self.may_require_grad:
            return False
        if self.offset is not None and tensor.storage_offset() != self.offset:
            return False
        if _elements(tensor) != self.elements:
            return False
        if self.sizes is None:
            return True
        if self.strides is None:
            return bool(tensor.shape == self.sizes and tensor.is_contiguous())
        return bool(tensor.shape == self.sizes and tensor.stride() == self.strides)

    def disturbs(self, other: Input) -> bool:
        """Whether it matters if the two share memory."""
        return (self.is_reused or other.is_lent) and self.first_write <= other.last_use


class Analysis(NamedTuple):
    """`calls` is the new graph. All else goes by the nodes of the old one."""

    aliases: Aliases
    calls: list[PlannedNode]
    inputs: dict[Node, Input]
    tracked: Collection[Node]

    # Writes whose result would differ with other dtypes, or lack a gradient.
    typed: list[Node]
    without_grad: list[Node]


def _is_wrapped(tensor: Tensor) -> bool:
    return is_transformed(tensor) or is_functional_wrapper(tensor)


def _elements(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.dtype, tensor.is_conj(), tensor.is_neg()


def input_of(buffer: Buffer, is_pinned: bool, may_require_grad: bool) -> Input:
    value = next(iter(buffer.views.values())).value
    traced = geometry(value)
    first_write = math.inf if buffer.first_write is None else buffer.first_write
    # The caller keeps the other inputs, and would see a write or a result in this one.
    is_taken = buffer.is_donated and (buffer.is_reused or buffer.is_lent)
    is_positioned = buffer.is_positioned and not is_pinned
    return Input(
        tuple(traced.size) if traced.is_concrete else None,
        traced.stride if traced.is_concrete and not traced.contiguous else None,
        traced.offset if is_positioned and type(traced.offset) is int else None,
        _elements(value),
        may_require_grad,
        0 if is_taken else first_write,
        math.inf if is_pinned else buffer.last_use,
        buffer.is_reused or is_taken,
        buffer.is_lent,
        buffer.is_copied_to,
        is_pinned,
    )


def hold(inputs: Sequence[Input], tensors: Sequence[Any]) -> bool:
    is_recording = torch.is_grad_enabled()
    for each, tensor in zip(inputs, tensors, strict=True):
        if not each.fits(tensor, is_recording):
            return False
    unbounded = {i for i, each in enumerate(inputs) if each.reaches_storage}
    for i, j in overlapping_tensors(tensors, unbounded, guards=False):
        if inputs[i].disturbs(inputs[j]) or inputs[j].disturbs(inputs[i]):
            return False
    return not is_any_autocast_enabled()
