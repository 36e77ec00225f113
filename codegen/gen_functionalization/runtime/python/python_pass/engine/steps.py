"""One view applied to one geometry: how to take it from a value, and how to put it back.

A step is an edge of a storage's tree. It knows eager's geometry on both sides, while the
values that it gets may be laid out otherwise: a `*_copy` result is contiguous.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import torch

from ...compat.bindings import tree_leaves
from ...compat.functorch import is_transformed
from ...compat.lazy_devices import misreads_views
from ...compat.sizes import SLICES_BY_DATA, guard_or_false
from ...core.geometry import Geometry, geometry_of
from ...core.library import Op, View, is_copy_only
from . import bounds, values

aten = torch.ops.aten


def _record(name: str, inverse: str, other: str = "", **fields: Any) -> View:
    def copy_of(view: str) -> str:
        base, dot, overload = view.partition(".")
        return f"aten::{base}_copy{dot}{overload}"

    return View(
        f"aten::{name}",
        copy=copy_of(name),
        inverse=inverse,
        inverse_op=f"aten::{other}",
        inverse_copy=copy_of(other),
        **fields,
    )


# The views that the pass itself is made of, which a module chosen with --ops may lack.
ALIAS = _record("alias", "identity")
SELECT = _record("select.int", "scatter", "select_scatter")
SLICE = _record("slice.Tensor", "scatter", "slice_scatter")
VIEW = _record("view", "reshape", layout="contiguous")
RETYPE = _record("view.dtype", "reinterpret", layout="contiguous")
SQUEEZE = _record("squeeze.dim", "reshape")
UNSQUEEZE = _record("unsqueeze", "reshape")
PERMUTE = _record("permute", "unpermute")
CONJ = _record("_conj", "view", "_conj")
NEG = _record("_neg_view", "view", "_neg_view")
WINDOW = _record("as_strided", "window", may_overlap=True)

_WHOLE = ("identity", "detach", "reshape", "unpermute", "view")
_NO_INVERSE = ("elements", "storage", "none")


class Interval(NamedTuple):
    """The indices `start <= i < stop` of a dimension, whatever its size.

    `axis` is the dimension and a step. With a step, they are remainders of indices.
    """

    axis: tuple[int, int]
    start: int
    stop: Any


def _interval_of(view: View, others: Sequence[Any], base: Geometry) -> Interval | None:
    if view.name == SELECT.name:
        dim, start = others
        stop, step = start + 1, 1
    elif view.name == SLICE.name:
        dim, start, stop, step = others
        start = 0 if start is None else start
    else:
        return None
    if type(start) is not int or type(step) is not int or start < 0:
        return None
    axis = dim % len(base.size), step
    if step > 1:
        return Interval(axis, start % step, start % step + 1)
    if type(stop) is not int or stop < 0:
        stop = math.inf
    return Interval(axis, start, stop) if start < stop else None


@cache
def is_simple(view: View) -> bool:
    """One output, which is always a view, and lies within its first argument."""
    is_inside = view.layout != "strides" and view.inverse != "storage"
    is_one = view.outputs == "one" and view.base == 0
    return is_inside and is_one and view.name.startswith("aten::")


class Step:
    """`others` are the view's arguments without the base; `index` picks one of its outputs."""

    __slots__ = (
        "_is_copy_only",
        "_takes_any_value",
        "base",
        "by_geometry",
        "geometry",
        "index",
        "interval",
        "invertible",
        "is_strided_view",
        "is_whole",
        "others",
        "view",
    )

    def __init__(
        self,
        view: View,
        others: Sequence[Any],
        base: Geometry,
        geometry: Geometry,
        index: int | None = None,
    ) -> None:
        self.view, self.others, self.index = view, others, index
        self.base, self.geometry = base, geometry
        # A value is contiguous wherever eager's tensor is.
        self._takes_any_value = view.layout == "any" or (
            base.contiguous and base.dtype is geometry.dtype
        )
        self._is_copy_only = is_copy_only(view)
        self.interval = _interval_of(view, others, base)
        # Whether its value alone gives that of its base.
        self.is_whole = view.inverse in _WHOLE
        # Whether it only picks other elements, with sizes that are known.
        is_alike = (
            base.element_type == geometry.element_type == (base.dtype, False, False)
        )
        self.is_strided_view = is_alike and geometry.is_concrete
        self.invertible = view.inverse not in _NO_INVERSE
        # A view that nobody described may reach outside its base.
        self.by_geometry = view.inverse == "storage" or (
            view.layout == "strides"
            and not (geometry.numel == 0 or base.covers(geometry))
        )

    @property
    def infers_a_size(self) -> bool:
        """Whether it fits bases of other sizes, while `inverse` would name this one's."""
        view = self.view
        is_reshape = view.inverse == "reshape" and view.layout == "contiguous"
        return is_reshape and len(self.base.size) > 1 and -1 in tree_leaves(self.others)

    def with_sizes_of(self, value: torch.Tensor) -> Step:
        """A tracer makes up symbols for sizes that it cannot work out. They are the ones."""
        old = self.geometry
        new = old.reshaped(value.shape, old.stride, old.offset)
        new.overlaps_itself = old.overlaps_itself
        return Step(self.view, self.others, self.base, new, self.index)

    def outputs(self, base: torch.Tensor, copies: bool) -> Any:
        view = self.view
        if not self._takes_any_value:
            base = self._as_the_view_needs(base)
        op = (view.copy if copies or self._is_copy_only else view.op).call
        if (
            view.name in (SELECT.name, SLICE.name)
            and (copies or not SLICES_BY_DATA or bounds.has_step(self.others))
            and bounds.depend_on_data(self.base, self.others)
        ):
            return op(base, *bounds.normalized(self.base, *self.others))
        if view.base == 0:
            return op(base, *self.others)
        return op(*self.others[: view.base], base, *self.others[view.base :])

    def forward(self, base: torch.Tensor, copies: bool) -> torch.Tensor:
        outputs = self.outputs(base, copies)
        value = outputs if self.index is None else outputs[self.index]
        return values.conformed(value, self.geometry)

    def alias_of(self, base: torch.Tensor) -> torch.Tensor:
        """The real view, of a base that has eager's strides."""
        view = self.view
        if view.in_place or not self._is_copy_only:
            return self.forward(base, False)
        # For an undeclared view, `forward` would give a copy.
        outputs = view.op(*self.others[: view.base], base, *self.others[view.base :])
        alias: torch.Tensor = outputs if self.index is None else outputs[self.index]
        return alias

    def _as_the_view_needs(self, base: torch.Tensor) -> torch.Tensor:
        if self.view.layout == "strides":
            return values.restrided(base, self.base)
        if self.base.dtype is not self.geometry.dtype:
            # PyTorch's scatter operators assert that the storage holds whole elements.
            if not is_transformed(base):
                rest = base.untyped_storage().nbytes() % self.geometry.dtype.itemsize
                if guard_or_false(rest != 0):
                    return values.repacked(base)
            is_eagers = geometry_of(base).same_as(self.base)
            return base if is_eagers else values.canonical(base)
        return base if values.has_strides(base, self.base) else values.contiguous(base)

    def inverse(
        self, base: torch.Tensor, view: torch.Tensor, copies: bool
    ) -> torch.Tensor:
        return values.conformed(self._inverse(base, view, copies), self.base)

    def _inverse(self, base: torch.Tensor, view: torch.Tensor, copies: bool) -> Any:
        record, method = self.view, self.view.inverse
        if method == "scatter":
            if record.layout != "any":
                base = self._as_the_view_needs(base)
            index = () if self.index is None else (self.index,)
            return record.inverse_op.call(base, view, *self.others, *index)
        if self.base.dtype is not self.geometry.dtype:
            view = values.canonical(view)
        if method == "view":
            return (record.inverse_copy if copies else record.inverse_op)(
                view, *self.others
            )
        if method == "reshape":
            return self._reshaped(view, copies)
        if method == "reinterpret":
            return _form(RETYPE, copies)(view, self.base.dtype)
        if method == "unpermute":
            order = [dim % len(self.others[0]) for dim in self.others[0]]
            return _form(PERMUTE, copies)(
                view, [order.index(d) for d in range(len(order))]
            )
        if method == "window":
            return _put_window(base, view, self.geometry)
        return view

    def _reshaped(self, view: torch.Tensor, copies: bool) -> Any:
        """With no size in a graph where it can do without, as a size may come from data."""
        size = self.base.size
        # Those that take any layout only add or drop the dimensions that they name.
        if self.view.layout == "any" and self.others:
            (dims,) = self.others
            if len(self.geometry.size) > len(size):
                return _form(SQUEEZE, copies)(view, dims)
            named = dims if isinstance(dims, list | tuple) else [dims]
            for dim in sorted(dim % len(size) for dim in named if size):
                if guard_or_false(size[dim] == 1):
                    view = _form(UNSQUEEZE, copies)(view, dim)
            if view.dim() == len(size):
                return view
        size = [-1] if len(size) == 1 else size
        return (
            VIEW.copy(view, size) if copies else VIEW.op(values.contiguous(view), size)
        )


class StridedStep(Step):
    """Any geometry within a contiguous base, in one operator each way.

    Not for graphs: it depends on where the value lies in its storage, and PyTorch's
    derivative of as_strided_scatter is wrong.
    """

    __slots__ = ()

    def __init__(self, base: Geometry, geometry: Geometry) -> None:
        super().__init__(WINDOW, (geometry.size, geometry.stride), base, geometry)

    def _offset(self, base: torch.Tensor) -> Any:
        return base.storage_offset() + self.geometry.offset - self.base.offset

    def outputs(self, base: torch.Tensor, copies: bool) -> Any:
        return _form(WINDOW, copies)(base, *self.others, self._offset(base))

    def _inverse(self, base: torch.Tensor, view: torch.Tensor, copies: bool) -> Any:
        return aten.as_strided_scatter.default(
            base, view, *self.others, self._offset(base)
        )


class IndexedStep(Step):
    """Any geometry within a flat base, in one operator each way, and fit for graphs."""

    __slots__ = ("_positions",)

    def __init__(
        self, base: Geometry, geometry: Geometry, device: torch.device
    ) -> None:
        super().__init__(WINDOW, (), base, geometry)
        self._positions = positions_of(geometry, device, geometry.offset - base.offset)

    def outputs(self, base: torch.Tensor, copies: bool) -> Any:
        return aten.index.Tensor(base, [self._positions])

    def alias_of(self, base: torch.Tensor) -> Any:
        if misreads_views(base.device):
            return self.outputs(base, True)
        rest = SLICE.op(base, 0, self.geometry.offset - self.base.offset, None, 1)
        return WINDOW.op(rest, self.geometry.size, self.geometry.stride, None)

    def _inverse(self, base: torch.Tensor, view: torch.Tensor, copies: bool) -> Any:
        return aten.index_put.default(base, [self._positions], view)


def _form(view: View, copies: bool) -> Op:
    return view.copy if copies else view.op


def positions_of(geometry: Geometry, device: torch.device, start: Any = 0) -> Any:
    """For each element, its index in a flat base where the first one is at `start`."""
    if misreads_views(device):
        positions = aten.full.default([], start, dtype=torch.int64, device=device)
        for size, stride in zip(geometry.size, geometry.stride, strict=True):
            along = aten.arange.default(size, dtype=torch.int64, device=device)
            positions = UNSQUEEZE.copy(positions, -1)
            positions = aten.add.Tensor(positions, along, alpha=stride)
        return positions
    end = start + geometry.extent
    everything = aten.arange.start(start, end, dtype=torch.int64, device=device)
    return WINDOW.copy(everything, geometry.size, geometry.stride, None)


def _put_window(flat: torch.Tensor, window: torch.Tensor, geometry: Geometry) -> Any:
    # as_strided_scatter addresses real storage, which vmap and lazy tensors do not have.
    return aten.index_put.default(flat, [positions_of(geometry, flat.device)], window)


def put_by_index(step: Step, base: torch.Tensor, view: torch.Tensor) -> torch.Tensor:
    """The inverse of any view that picks elements, with derivatives for every dtype."""
    numbers = aten.arange.default(step.base.numel, device=base.device)
    positions = step.outputs(numbers.view(step.base.size), False)
    flat: torch.Tensor = aten.index_put.default(base.reshape(-1), [positions], view)
    return flat.view(step.base.size)


def merge_overlapping(
    flat: torch.Tensor, old: torch.Tensor, new: torch.Tensor, geometry: Geometry
) -> Any:
    """`flat` after a write to a window that repeats elements. The last change wins."""
    count = geometry.numel
    # view_copy would take a view of a tangent, which has the strides of its tensor.
    old, new = (VIEW.copy(values.contiguous(each), [count]) for each in (old, new))
    both_nan = aten.logical_and.default(
        aten.ne.Tensor(old, old), aten.ne.Tensor(new, new)
    )
    changed = aten.logical_xor.default(aten.ne.Tensor(old, new), both_nan)
    rank = aten.arange.default(count, dtype=torch.int64, device=flat.device)
    rank = aten.where.self(changed, aten.add.Scalar(rank, count), rank)
    nobody = aten.full.default(
        [geometry.extent], -1, dtype=torch.int64, device=flat.device
    )
    positions = VIEW.copy(positions_of(geometry, flat.device), [count])
    winner = aten.scatter_reduce.two(nobody, 0, positions, rank, "amax")
    written = aten.index.Tensor(new, [aten.remainder.Scalar(winner, count)])
    return aten.where.self(aten.ge.Scalar(winner, 0), written, flat)
