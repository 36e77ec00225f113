"""What a plan takes for granted about the inputs, and the check of that on each call."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import compat
from . import layouts
from .memory import Buffer


class Input(NamedTuple):
    """How an input was traced, and when the new graph uses its memory.

    `strides` is None if they are symbolic; then `order` stands for them.
    """

    strides: tuple[int, ...] | None
    order: tuple[Any, ...]
    offset: int | None
    bits: tuple[bool, bool]
    may_require_grad: bool
    first_write: float
    last_use: float
    is_reused: bool
    is_lent: bool
    reaches_storage: bool

    def fits(self, tensor: Any, is_recording: bool) -> bool:
        if not isinstance(tensor, Tensor) or tensor.layout is not torch.strided:
            return False
        if is_recording and tensor.requires_grad and not self.may_require_grad:
            return False
        if (
            compat.is_transformed(tensor)
            or (tensor.is_conj(), tensor.is_neg()) != self.bits
        ):
            return False
        if self.offset is not None and tensor.storage_offset() != self.offset:
            return False
        if self.order == ():
            return tensor.is_contiguous()
        if self.strides is None:
            return _order(tensor) == self.order
        return tensor.stride() == self.strides

    def disturbs(self, other: Input) -> bool:
        """Whether it matters if the two share memory."""
        return (self.is_reused or other.is_lent) and self.first_write <= other.last_use


def _order(tensor: Tensor) -> tuple[Any, ...]:
    if layouts.is_contiguous(tensor):
        return ()
    return (
        layouts.order_of(tensor),
        layouts.is_dense(tensor),
        layouts.may_repeat(tensor),
    )


def input_of(
    buffer: Buffer, is_pinned: bool, uses_offsets: bool, may_require_grad: bool
) -> Input:
    traced = next(iter(buffer.views.values())).value
    changes_dtype = any(
        v.value.dtype is not traced.dtype for v in buffer.views.values()
    )
    offset = traced.storage_offset()
    minds_offset = (uses_offsets or changes_dtype) and not is_pinned
    return Input(
        traced.stride() if layouts.is_concrete(traced) else None,
        _order(traced),
        compat.example_of(offset, 0) if minds_offset else None,
        (traced.is_conj(), traced.is_neg()),
        may_require_grad,
        math.inf if buffer.first_write is None else buffer.first_write,
        math.inf if is_pinned else buffer.last_use,
        buffer.is_reused,
        buffer.is_lent,
        is_pinned,
    )


def hold(inputs: Sequence[Input], tensors: Sequence[Any]) -> bool:
    is_recording = torch.is_grad_enabled()
    for each, tensor in zip(inputs, tensors, strict=True):
        if not each.fits(tensor, is_recording):
            return False
    for i, j in sharing_storage(tensors):
        a, b = inputs[i], inputs[j]
        if a.disturbs(b) or b.disturbs(a):
            if (
                a.reaches_storage
                or b.reaches_storage
                or overlap(tensors[i], tensors[j])
            ):
                return False
    return not compat.is_any_autocast_enabled()


def _has_memory(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, torch.nn.Parameter) and not tensor.is_meta


def sharing_storage(tensors: Sequence[Tensor]) -> Iterator[tuple[int, int]]:
    """Pairs of positions. Several storages may lie on one NumPy array, so this goes by address."""
    spans = []
    for position, tensor in enumerate(tensors):
        storage = tensor.untyped_storage()
        if _has_memory(tensor) and not compat.is_functional_wrapper(tensor):
            start = storage.data_ptr()
            spans.append((start, start + storage.nbytes(), position))
        else:
            key = -compat.storage_key(storage)
            spans.append((key, key + 1, position))
    spans.sort()
    reaching: list[tuple[int, int]] = []
    for start, end, position in spans:
        reaching = [each for each in reaching if each[0] > start]
        for _, other in reaching:
            yield other, position
        reaching.append((end, position))


def overlap(a: Tensor, b: Tensor) -> bool:
    """For a pair that `sharing_storage` gave."""
    if compat.storage_key(a.untyped_storage()) != compat.storage_key(
        b.untyped_storage()
    ):
        return True
    return not layouts.are_apart(a, b)
