"""What a plan takes for granted about the inputs, and the check of that on each call."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...compat.functorch import is_functional_wrapper, is_transformed
from ...compat.fx_graphs import is_fake_tensor
from ...compat.sizes import example_of
from ...compat.tensors import storage_key
from ...compat.whole_graphs import is_any_autocast_enabled
from . import layouts
from .memory import Buffer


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
    reaches_storage: bool

    def fits(self, tensor: Any, is_recording: bool) -> bool:
        if not layouts.is_plain(tensor) or _is_wrapped(tensor):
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


def _is_wrapped(tensor: Tensor) -> bool:
    return is_transformed(tensor) or is_functional_wrapper(tensor)


def _elements(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.dtype, tensor.is_conj(), tensor.is_neg()


def input_of(
    buffer: Buffer, is_pinned: bool, by_position: bool, may_require_grad: bool
) -> Input:
    """`by_position` says whether the graph has a view that addresses storage."""
    traced, *views = (place.value for place in buffer.views.values())
    is_concrete = layouts.is_concrete(traced)
    by_position = by_position or any(view.dtype is not traced.dtype for view in views)
    offset = example_of(traced.storage_offset(), 0)
    return Input(
        tuple(traced.shape) if is_concrete else None,
        traced.stride() if is_concrete and not layouts.is_contiguous(traced) else None,
        offset if by_position and not is_pinned else None,
        _elements(traced),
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
    for i, j in neighbours(tensors, [each.reaches_storage for each in inputs]):
        a, b = inputs[i], inputs[j]
        is_unbounded = a.reaches_storage or b.reaches_storage
        if (a.disturbs(b) or b.disturbs(a)) and (
            is_unbounded or overlap(tensors[i], tensors[j])
        ):
            return False
    return not is_any_autocast_enabled()


def _span(tensor: Tensor, whole_storage: bool) -> tuple[int, int]:
    """By address, since several storages may lie on one NumPy array."""
    if is_fake_tensor(tensor) or tensor.is_meta:
        key = -storage_key(tensor.untyped_storage())
        return key, key + 1
    if tensor.is_contiguous() and not whole_storage:
        return tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes
    storage = tensor.untyped_storage()
    return storage.data_ptr(), storage.data_ptr() + storage.nbytes()


def neighbours(
    tensors: Sequence[Tensor], whole_storage: Sequence[bool]
) -> Iterator[tuple[int, int]]:
    """Positions of tensors that may share memory, some of them anywhere in their storage."""
    spans = sorted(
        zip(map(_span, tensors, whole_storage), range(len(tensors)), strict=True)
    )
    reaching: list[tuple[int, int]] = []
    for (start, end), position in spans:
        reaching = [each for each in reaching if each[0] > start]
        for _, other in reaching:
            yield other, position
        reaching.append((end, position))


def overlap(a: Tensor, b: Tensor) -> bool:
    """For a pair of `neighbours`."""
    first, second = (storage_key(each.untyped_storage()) for each in (a, b))
    return first != second or not layouts.are_apart(a, b)
