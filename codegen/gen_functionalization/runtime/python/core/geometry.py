"""Where a tensor's elements lie in eager's storage, whatever the value below looks like."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any

import torch

from ..compat.dispatch import silently
from ..compat.sizes import depends_on_data, example_of, expect_equal, surely
from ..compat.tensors import set_conj, set_neg

CACHE_LIMIT = 4096
_LARGE = 1 << 17

_interned: dict[tuple[Any, ...], Geometry] = {}


class Geometry:
    """Immutable. Those without symbolic sizes are shared, and so is what they work out."""

    def __init__(self, key: tuple[Any, ...], is_concrete: bool) -> None:
        self.key, self.is_concrete = key, is_concrete
        self.size, self.stride, self.offset, self.dtype, self.conj, self.neg = key
        self.numel = math.prod(self.size)
        self.contiguous = surely(self.numel == 0) or _is_packed(self.long_dims[::-1])
        self.is_large = is_concrete and self.numel >= _LARGE
        # No kernel takes a memory format from its strides.
        self.is_plain = self.contiguous and not self.is_channels_last
        self.is_ordinary = is_concrete and self.is_plain and self._is_ordinary()
        self.views: dict[Any, Any] = {}

    def _is_ordinary(self) -> bool:
        """Real numbers, with no bit and just the strides of a new tensor."""
        is_real = not (self.dtype.is_complex or self.neg)
        return (
            is_real and self.numel > 0 and self.stride == contiguous_strides(self.size)
        )

    @property
    def is_channels_last(self) -> bool:
        """As PyTorch judges it: by the order of the strides, with or without gaps."""
        size, stride = self.size, self.stride
        if len(size) not in (4, 5) or surely(self.numel == 0) or surely(stride[1] == 0):
            return False
        reach = stride[1]
        for dim in (1, *range(len(size) - 1, 1, -1), 0):
            if not surely(stride[dim] >= reach):
                return False
            if dim == 0 and surely(reach == stride[1]):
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
        return [(stride, size) for stride, size in pairs if not surely(size == 1)]

    @cached_property
    def order(self) -> list[int]:
        """The dimensions, from the outermost in memory to the innermost."""
        order: list[int] = []
        for dim, stride in enumerate(self.stride):
            place = len(order)
            while place and _is_finer(self.stride[order[place - 1]], stride):
                place -= 1
            order.insert(place, dim)
        return order

    @cached_property
    def _inner_first(self) -> list[tuple[int, int]]:
        dims = [(self.stride[d], self.size[d]) for d in reversed(self.order)]
        return [(stride, size) for stride, size in dims if not surely(size == 1)]

    @cached_property
    def dense(self) -> bool:
        """No gaps and no repeats, in any order of dimensions."""
        return self.contiguous or _is_packed(self._inner_first)

    @cached_property
    def row_major(self) -> bool:
        """Ordered like a contiguous tensor, so it gives its results the same strides."""
        strides = [stride for stride, _ in self.long_dims]
        return self.contiguous or all(surely(a > b) for a, b in pairwise([*strides, 0]))

    @cached_property
    def extent(self) -> int:
        """How many elements lie between its first and its last, both included."""
        if self.contiguous:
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
        return not self.contiguous and any(surely(s == 0) for s, _ in self.long_dims)

    @cached_property
    def may_overlap_itself(self) -> bool:
        """False if the strides alone show that no two elements share memory."""
        reach = 0
        for stride, size in () if self.dense else self._inner_first:
            if not surely(stride > reach):
                return True
            reach += stride * (size - 1)
        return False

    @cached_property
    def overlaps_itself(self) -> bool:
        if not self.may_overlap_itself:
            return False
        if (
            self.is_broadcast
            or self.depends_on_data
            or surely(self.numel > self.extent)
        ):
            return True
        if not self.is_concrete and self._example.overlaps_itself:
            return True
        width, (start, end) = self.dtype.itemsize, self.span
        with silently():
            cells = torch.zeros(
                int(end - start) // width, dtype=torch.bool, device="cpu"
            )
            self._cells_in(cells, start, width).fill_(True)
            return int(cells.sum()) < int(self.numel)

    @cached_property
    def _example(self) -> Geometry:
        """With the numbers that it was traced at.

        Listing elements pins the sizes of a graph. Overlap is the safe answer for all sizes,
        so where the example has it they need not be listed.
        """
        size, stride = ([*map(example_of, each)] for each in self.key[:2])
        return self.reshaped(size, stride, example_of(self.offset))

    def _cells_in(self, cells: torch.Tensor, start: int, unit: int) -> torch.Tensor:
        ratio = self.dtype.itemsize // unit
        size = [*map(int, self.size), ratio]
        stride = [*(int(s) * ratio for s in self.stride), 1]
        return cells.as_strided(size, stride, int(self.span[0] - start) // unit)

    def covers(self, other: Geometry) -> bool:
        return surely(self.span[0] <= other.span[0]) and surely(
            other.span[1] <= self.span[1]
        )

    def holds(self, other: Geometry) -> bool:
        """Whether it has every element of `other`. With symbolic sizes, gaps do not count."""
        if surely(other.numel == 0):
            return True
        if self.dense or not (
            self.is_concrete and other.is_concrete and self.covers(other)
        ):
            return self.covers(other)
        unit, (start, end) = min(self.dtype.itemsize, other.dtype.itemsize), self.span
        with silently():
            cells = torch.zeros((end - start) // unit, dtype=torch.bool, device="cpu")
            self._cells_in(cells, start, unit).fill_(True)
            return bool(other._cells_in(cells, start, unit).all())

    def same_as(self, other: Geometry) -> bool:
        return self is other or (
            self.key[3:] == other.key[3:]
            and same_sizes(self.size, other.size)
            and same_sizes((*self.stride, self.offset), (*other.stride, other.offset))
        )

    def shares_elements(self, other: Geometry) -> bool:
        """For two geometries over one storage."""
        if surely(self.numel == 0) or surely(other.numel == 0):
            return False
        if surely(self.span[1] <= other.span[0]) or surely(
            other.span[1] <= self.span[0]
        ):
            return False
        if (self.dense and other.dense) or self is other:
            return True
        if (self.dense and self.covers(other)) or (other.dense and other.covers(self)):
            return True
        periods = [
            s * each.dtype.itemsize for each in (self, other) for s, _ in each.long_dims
        ]
        if any(self._apart_modulo(other, p) for p in periods if surely(p > 0)):
            return False
        if self.depends_on_data or other.depends_on_data:
            return True
        is_symbolic = not (self.is_concrete and other.is_concrete)
        if is_symbolic and self._example.shares_elements(other._example):
            return True
        unit = min(self.dtype.itemsize, other.dtype.itemsize)
        start, end = min(self.span[0], other.span[0]), max(self.span[1], other.span[1])
        with silently():
            cells = torch.zeros(
                int(end - start) // unit, dtype=torch.bool, device="cpu"
            )
            self._cells_in(cells, start, unit).fill_(True)
            return bool(other._cells_in(cells, start, unit).any())

    def _apart_modulo(self, other: Geometry, period: int) -> bool:
        """Tells columns of one matrix apart without listing their elements."""

        def width(geometry: Geometry) -> int:
            steps = [(s * geometry.dtype.itemsize, n) for s, n in geometry.long_dims]
            inner = sum(s * (n - 1) for s, n in steps if not surely(s % period == 0))
            return int(geometry.dtype.itemsize) + inner

        gap = (other.span[0] - self.span[0]) % period
        return surely(width(self) <= gap) and surely(gap + width(other) <= period)

    def scratch(self, device: Any = "meta") -> torch.Tensor:
        """An uninitialised tensor with this geometry. Call it silently."""
        flat = torch.empty(self.offset + self.extent, dtype=self.dtype, device=device)
        return self.with_bits(flat.as_strided(self.size, self.stride, self.offset))

    def with_bits(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.conj:
            set_conj(tensor, True)
        if self.neg:
            set_neg(tensor, True)
        return tensor

    def reshaped(
        self, size: Sequence[int], stride: Sequence[int], offset: int
    ) -> Geometry:
        return make_geometry((torch.Size(size), tuple(stride), offset, *self.key[3:]))


def geometry_of(tensor: torch.Tensor) -> Geometry:
    return make_geometry(
        (
            tensor.shape,
            tensor.stride(),
            tensor.storage_offset(),
            tensor.dtype,
            tensor.is_conj(),
            tensor.is_neg(),
        )
    )


def make_geometry(key: tuple[Any, ...]) -> Geometry:
    try:
        return _interned[key]
    except TypeError:
        return Geometry(key, is_concrete=False)
    except KeyError:
        if len(_interned) >= CACHE_LIMIT:
            _interned.clear()
        geometry = _interned[key] = Geometry(key, is_concrete=True)
        return geometry


def contiguous_strides(size: Sequence[int]) -> tuple[int, ...]:
    strides = []
    step: Any = 1  # or a SymInt
    for length in reversed(size):
        strides.append(step)
        step = step * torch.sym_max(length, 1)
    return tuple(reversed(strides))


def same_sizes(a: Sequence[Any], b: Sequence[Any]) -> bool:
    return len(a) == len(b) and all(surely(x == y) for x, y in zip(a, b, strict=True))


def sizes_agree(a: Sequence[Any], b: Sequence[Any]) -> bool:
    """For sizes that the program needs equal. Where data decides, a tracer assumes so."""
    return len(a) == len(b) and all(map(expect_equal, a, b))


def _is_finer(first: Any, second: Any) -> bool:
    """A stride that comes from data, as nonzero's does, is the size of a dimension within."""
    return surely(first < second) or (depends_on_data(second) and surely(first == 1))


def _is_packed(inner_first: list[tuple[int, int]]) -> bool:
    expected: Any = 1
    # PyTorch's strides count a size that may be 0 as at least 1.
    padded: Any = 1
    for stride, size in inner_first:
        if not (surely(stride == expected) or surely(stride == padded)):
            return False
        expected = expected * size
        may_be_empty = depends_on_data(size)
        padded = padded * (torch.sym_max(size, 1) if may_be_empty else size)
    return True
