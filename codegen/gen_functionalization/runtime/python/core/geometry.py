"""Where a tensor's elements lie in its storage: sizes, strides, offset, dtype and bits.

Every question about one layout, or about two on one storage, is answered here. Numbers may
be a tracer's symbols. An answer is then true only if it is known to be, and where it is not
known whether elements are shared, they count as shared. To find out, a geometry may add
guards to the trace, unless it was made with `guards=False`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any

import torch

from ..compat.dispatch import no_dispatch
from ..compat.sizes import (
    depends_on_data,
    example_of,
    expect_equal,
    guard_or_false,
    statically_known_true,
)
from ..compat.tensors import set_conj, set_neg

CACHE_LIMIT = 4096

Judge = Callable[[Any], bool]

_interned: dict[tuple[Any, ...], Geometry] = {}


class Geometry:
    """Immutable. Those without symbolic sizes are shared, and so is what they work out."""

    def __init__(
        self, key: tuple[Any, ...], is_concrete: bool, guards: bool = True
    ) -> None:
        self.key, self.is_concrete, self.guards = key, is_concrete, guards
        self.size, self.stride, self.offset, self.dtype, self.conj, self.neg = key
        self._known: Judge = guard_or_false if guards else statically_known_true
        self.numel = math.prod(self.size)
        self.is_empty = self._known(self.numel == 0)
        self.contiguous = self.is_empty or self._is_packed(self.long_dims[::-1])
        self.is_large = is_concrete and self.numel >= 1 << 17
        # No kernel takes a memory format from its strides.
        self.has_contiguous_format = self.contiguous and not self.is_channels_last
        # Real numbers, with no bit and just the strides of a new tensor.
        self.has_default_layout = (
            is_concrete
            and self.has_contiguous_format
            and not (self.is_empty or self.dtype.is_complex or self.neg)
            and self.stride == contiguous_strides(self.size)
        )
        self.views: dict[Any, Any] = {}

    # One layout.

    @property
    def element_type(self) -> tuple[Any, ...]:
        """The dtype, and the conj and neg bits."""
        return self.key[3:]

    @property
    def is_channels_last(self) -> bool:
        """As PyTorch judges it: by the order of the strides, with or without gaps."""
        size, stride, known = self.size, self.stride, self._known
        if len(size) not in (4, 5) or self.is_empty or known(stride[1] == 0):
            return False
        reach = stride[1]
        for dim in (1, *range(len(size) - 1, 1, -1), 0):
            if not known(stride[dim] >= reach):
                return False
            if dim == 0 and known(reach == stride[1]):
                return False
            reach = stride[dim] * size[dim]
        return True

    @cached_property
    def depends_on_data(self) -> bool:
        """Whether a tracer knows some of its numbers only as symbols, with no example."""
        numbers = (*self.size, *self.stride, self.offset)
        return not self.is_concrete and any(map(depends_on_data, numbers))

    @property
    def long_dims(self) -> list[tuple[int, int]]:
        """Stride and size of each dimension that has more than one element."""
        pairs = zip(self.stride, self.size, strict=True)
        return [(stride, size) for stride, size in pairs if not self._known(size == 1)]

    @cached_property
    def order(self) -> list[int]:
        """The dimensions, from the outermost in memory to the innermost."""
        dims = range(len(self.size))
        if not self.guards:
            strides = [example_of(stride, 64) for stride in self.stride]
            return sorted(dims, key=lambda dim: -strides[dim])
        order: list[int] = []
        for dim in dims:
            place = len(order)
            while place and _is_finer(self.stride[order[place - 1]], self.stride[dim]):
                place -= 1
            order.insert(place, dim)
        return order

    @cached_property
    def _inner_first(self) -> list[tuple[int, int]]:
        dims = [(self.stride[d], self.size[d]) for d in reversed(self.order)]
        return [(stride, size) for stride, size in dims if not self._known(size == 1)]

    def _is_packed(self, inner_first: list[tuple[int, int]]) -> bool:
        expected: Any = 1
        # PyTorch's strides count a size that may be 0 as at least 1.
        padded: Any = 1
        for stride, size in inner_first:
            if not (self._known(stride == expected) or self._known(stride == padded)):
                return False
            expected = expected * size
            may_be_empty = not self.guards or depends_on_data(size)
            padded = padded * (torch.sym_max(size, 1) if may_be_empty else size)
        return True

    @cached_property
    def dense(self) -> bool:
        """No gaps and no repeats, in any order of dimensions."""
        return self.contiguous or self._is_packed(self._inner_first)

    @cached_property
    def row_major(self) -> bool:
        """Ordered like a contiguous tensor, so it gives its results the same strides."""
        steps = pairwise([*(stride for stride, _ in self.long_dims), 0])
        return self.contiguous or all(self._known(a > b) for a, b in steps)

    @cached_property
    def extent(self) -> int:
        """How many elements lie between its first and its last, both included."""
        if self.contiguous or (not self.guards and self.dense):
            return int(self.numel) if self.is_concrete else self.numel
        return 1 + sum(stride * (size - 1) for stride, size in self.long_dims)

    @cached_property
    def span(self) -> tuple[int, int]:
        """In bytes, from the start of the storage."""
        width = self.dtype.itemsize
        return self.offset * width, (self.offset + self.extent) * width

    @cached_property
    def is_broadcast(self) -> bool:
        """The one kind of self-overlap that eager detects."""
        strides = () if self.contiguous else self.long_dims
        return any(self._known(stride == 0) for stride, _ in strides)

    @cached_property
    def may_overlap_itself(self) -> bool:
        """False if the strides alone show that no two elements share memory."""
        reach = 0
        for stride, size in () if self.dense else self._inner_first:
            if not self._known(stride > reach):
                return True
            reach += stride * (size - 1)
        return False

    @cached_property
    def overlaps_itself(self) -> bool:
        if not self.may_overlap_itself:
            return False
        if self.is_broadcast or not self._can_be_listed:
            return True
        if self._known(self.numel > self.extent):
            return True
        if not self.is_concrete and self._example.overlaps_itself:
            return True
        with no_dispatch():
            return int(self._cells_of(self).sum()) < int(self.numel)

    # Two layouts on one storage.

    def _judge(self, other: Geometry) -> Judge:
        return other._known if self.guards else self._known

    def same_layout(self, other: Geometry) -> bool:
        """Equal in all but the offset, and strides that no element depends on."""
        known = self._judge(other)
        if self.element_type != other.element_type:
            return False
        if not same_sizes(self.size, other.size, known):
            return False
        dims = zip(self.size, self.stride, other.stride, strict=True)
        return self.is_empty or all(known(a == b) or known(n == 1) for n, a, b in dims)

    def same_elements(self, other: Geometry) -> bool:
        is_there = self._judge(other)(self.offset == other.offset)
        return is_there and self.same_layout(other)

    def same_as(self, other: Geometry) -> bool:
        """Equal in every number."""
        return self is other or (
            self.element_type == other.element_type
            and same_sizes(
                (*self.size, *self.stride, self.offset),
                (*other.size, *other.stride, other.offset),
                self._judge(other),
            )
        )

    def covers(self, other: Geometry) -> bool:
        """Whether the span of `other` lies within its own."""
        (start, end), (first, last), known = self.span, other.span, self._judge(other)
        return known(start <= first) and known(last <= end)

    def holds(self, other: Geometry) -> bool:
        """Whether it has every element of `other`. Under guards, symbolic gaps do not count."""
        if other.is_empty or self.same_elements(other):
            return True
        if self.dense or not self.covers(other):
            return self.covers(other)
        if not (self.is_concrete and other.is_concrete):
            return self.guards and other.guards
        with no_dispatch():
            return bool(self._cells_of(other).all())

    def shares_elements(self, other: Geometry) -> bool:
        known = self._judge(other)
        if self.is_empty or other.is_empty:
            return False
        (start, end), (first, last) = self.span, other.span
        if known(end <= first) or known(last <= start):
            return False
        if (self.dense and other.dense) or self is other:
            return True
        if (self.dense and self.covers(other)) or (other.dense and other.covers(self)):
            return True
        periods = [
            s * each.dtype.itemsize for each in (self, other) for s, _ in each.long_dims
        ]
        if any(self._apart_modulo(other, p) for p in periods if known(p > 0)):
            return False
        if not (self._can_be_listed and other._can_be_listed):
            return True
        is_symbolic = not (self.is_concrete and other.is_concrete)
        if is_symbolic and self._example.shares_elements(other._example):
            return True
        with no_dispatch():
            return bool(self._cells_of(other).any())

    def _apart_modulo(self, other: Geometry, period: int) -> bool:
        """Tells columns of one matrix apart without listing their elements."""
        known = self._judge(other)

        def width(geometry: Geometry) -> int:
            steps = [(s * geometry.dtype.itemsize, n) for s, n in geometry.long_dims]
            inner = sum(s * (n - 1) for s, n in steps if not known(s % period == 0))
            return int(geometry.dtype.itemsize) + inner

        gap = (other.span[0] - self.span[0]) % period
        return known(width(self) <= gap) and known(gap + width(other) <= period)

    # Listing elements, where strides do not settle a question. It fixes a graph's sizes.

    @property
    def _can_be_listed(self) -> bool:
        return self.guards and not self.depends_on_data

    @cached_property
    def _example(self) -> Geometry:
        """With the traced numbers. Overlap here is the safe answer for all, with no guard."""
        size, stride = ([*map(example_of, each)] for each in self.key[:2])
        return self.reshaped(size, stride, example_of(self.offset))

    def _cells_of(self, other: Geometry) -> torch.Tensor:
        """Which of the cells of `other` are its own. For itself: all cells of its span."""
        unit = min(self.dtype.itemsize, other.dtype.itemsize)
        start, end = min(self.span[0], other.span[0]), max(self.span[1], other.span[1])
        cells = torch.zeros(int(end - start) // unit, dtype=torch.bool, device="cpu")

        def of(each: Geometry) -> torch.Tensor:
            ratio = each.dtype.itemsize // unit
            size = [*map(int, each.size), ratio]
            stride = [*(int(s) * ratio for s in each.stride), 1]
            return cells.as_strided(size, stride, int(each.span[0] - start) // unit)

        of(self).fill_(True)
        return cells if other is self else of(other)

    # Other geometries, and tensors.

    def reshaped(
        self, size: Sequence[int], stride: Sequence[int], offset: int
    ) -> Geometry:
        key = torch.Size(size), tuple(stride), offset, *self.element_type
        return make_geometry(key, self.guards)

    def in_bytes(self, shift: int = 0) -> Geometry:
        """Its bytes, `shift` further on, with a last dimension for those of one element."""
        width = self.dtype.itemsize
        size, stride = (*self.size, width), (*(s * width for s in self.stride), 1)
        key = torch.Size(size), stride, self.span[0] + shift, torch.uint8, False, False
        return make_geometry(key, self.guards)

    def scratch(self, device: Any = "meta") -> torch.Tensor:
        """An uninitialised tensor with this geometry. Call it under `no_dispatch`."""
        flat = torch.empty(self.offset + self.extent, dtype=self.dtype, device=device)
        return self.with_bits(flat.as_strided(self.size, self.stride, self.offset))

    def with_bits(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.conj:
            set_conj(tensor, True)
        if self.neg:
            set_neg(tensor, True)
        return tensor

    def view_of(self, source: torch.Tensor, shift: int = 0) -> torch.Tensor:
        """That view of the storage of `source`, `shift` bytes further on.

        Gradients flow through it wherever eager's could.
        """
        size, stride, dtype = self.size, self.stride, self.dtype
        start = self.span[0] + shift
        view = _toggled(source, source.is_conj(), source.is_neg())
        if view.dtype is not dtype and view.dtype.to_real() is dtype:
            view = torch.view_as_real(view)
        if view.dtype is not dtype and view.dtype is dtype.to_real():
            doubled, offset = [2 * s for s in stride], start // view.dtype.itemsize
            parts = view.as_strided([*size, 2], [*doubled, 1], offset)
            view = torch.view_as_complex(parts)
        else:
            if view.dtype is not dtype:
                view = view.as_strided([0], [1], 0).view(dtype)
            view = view.as_strided(size, stride, start // dtype.itemsize)
        return _toggled(view, self.conj, self.neg)


def geometry_of(tensor: torch.Tensor, guards: bool = True) -> Geometry:
    layout = tensor.shape, tensor.stride(), tensor.storage_offset()
    return make_geometry(
        (*layout, tensor.dtype, tensor.is_conj(), tensor.is_neg()), guards
    )


def make_geometry(key: tuple[Any, ...], guards: bool = True) -> Geometry:
    try:
        return _interned[key]
    except TypeError:
        return Geometry(key, False, guards)
    except KeyError:
        if len(_interned) >= CACHE_LIMIT:
            _interned.clear()
        geometry = _interned[key] = Geometry(key, True)
        return geometry


def is_strided(tensor: torch.Tensor) -> bool:
    """Whether it has a geometry at all."""
    return tensor.layout is torch.strided and not tensor.is_nested


def contiguous_strides(size: Sequence[int]) -> tuple[int, ...]:
    strides = []
    step: Any = 1  # or a SymInt
    for length in reversed(size):
        strides.append(step)
        step = step * torch.sym_max(length, 1)
    return tuple(reversed(strides))


def same_sizes(
    a: Sequence[Any], b: Sequence[Any], known: Judge = guard_or_false
) -> bool:
    return len(a) == len(b) and all(known(x == y) for x, y in zip(a, b, strict=True))


def sizes_agree(a: Sequence[Any], b: Sequence[Any]) -> bool:
    """For sizes that the program needs equal. Where data decides, a tracer assumes so."""
    return len(a) == len(b) and all(map(expect_equal, a, b))


def _is_finer(first: Any, second: Any) -> bool:
    """A stride that comes from data, as nonzero's does, is the size of a dimension within."""
    return guard_or_false(first < second) or (
        depends_on_data(second) and guard_or_false(first == 1)
    )


def _toggled(tensor: torch.Tensor, conj: bool, neg: bool) -> torch.Tensor:
    tensor = tensor.conj() if conj else tensor
    return torch.ops.aten._neg_view.default(tensor) if neg else tensor
