"""One view applied to one geometry: how to take it from a value, and how to put it back."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ... import compat
from ...core.checks import Unsupported
from ...core.geometry import CACHE_LIMIT, Geometry, geometry_of
from ...core.library import Op, View
from . import values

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
PERMUTE = _record("permute", "unpermute")
CONJ = _record("_conj", "view", "_conj")
NEG = _record("_neg_view", "view", "_neg_view")
WINDOW = _record("as_strided", "window", may_overlap=True)

_NO_INVERSE = ("elements", "storage", "none")


class Step:
    """`others` are the view's arguments without the base; `index` picks one of its outputs."""

    __slots__ = (
        "_takes_any_value",
        "base",
        "by_geometry",
        "geometry",
        "index",
        "invertible",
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
        self.invertible = view.inverse not in _NO_INVERSE
        # A view that nobody described may reach outside its base.
        self.by_geometry = view.inverse == "storage" or (
            view.layout == "strides"
            and not (geometry.numel == 0 or base.covers(geometry))
        )

    def outputs(self, base: torch.Tensor, copies: bool) -> Any:
        view = self.view
        if not self._takes_any_value:
            base = self._as_the_view_needs(base)
        op = (view.copy if copies or view.in_place else view.op).call
        if view.base == 0:
            return op(base, *self.others)
        return op(*self.others[: view.base], base, *self.others[view.base :])

    def forward(self, base: torch.Tensor, copies: bool) -> torch.Tensor:
        outputs = self.outputs(base, copies)
        return values.conformed(
            outputs if self.index is None else outputs[self.index], self.geometry
        )

    def _as_the_view_needs(self, base: torch.Tensor) -> torch.Tensor:
        if self.view.layout == "strides":
            return values.restrided(base, self.base)
        if self.base.dtype is not self.geometry.dtype:
            # PyTorch's scatter operators assert that the storage holds whole elements.
            if not compat.is_transformed(base):
                rest = base.untyped_storage().nbytes() % self.geometry.dtype.itemsize
                if compat.surely(rest != 0):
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
            if copies:
                return VIEW.copy(view, self.base.size)
            return VIEW.op(values.contiguous(view), self.base.size)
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


def _form(view: View, copies: bool) -> Op:
    return view.copy if copies else view.op


def _positions(flat: torch.Tensor, geometry: Geometry) -> Any:
    everything = aten.arange.default(
        geometry.extent, dtype=torch.int64, device=flat.device
    )
    return WINDOW.copy(everything, geometry.size, geometry.stride, None)


def _put_window(flat: torch.Tensor, window: torch.Tensor, geometry: Geometry) -> Any:
    # as_strided_scatter addresses real storage, which vmap and lazy tensors do not have.
    return aten.index_put.default(flat, [_positions(flat, geometry)], window)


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
    old, new = VIEW.copy(old, [count]), VIEW.copy(new, [count])
    both_nan = aten.logical_and.default(
        aten.ne.Tensor(old, old), aten.ne.Tensor(new, new)
    )
    changed = aten.logical_xor.default(aten.ne.Tensor(old, new), both_nan)
    rank = aten.arange.default(count, dtype=torch.int64, device=flat.device)
    rank = aten.where.self(changed, aten.add.Scalar(rank, count), rank)
    nobody = aten.full.default(
        [geometry.extent], -1, dtype=torch.int64, device=flat.device
    )
    positions = VIEW.copy(_positions(flat, geometry), [count])
    winner = aten.scatter_reduce.two(nobody, 0, positions, rank, "amax")
    written = aten.index.Tensor(new, [aten.remainder.Scalar(winner, count)])
    return aten.where.self(aten.ge.Scalar(winner, 0), written, flat)


def plan_steps(
    view: View, others: tuple[Any, ...], base: Geometry, device: torch.device
) -> list[Step] | None:
    """A step for each output, or None if eager returns a copy for this geometry."""
    key: Any = (view, *others)
    if list in map(type, others):
        key = (view, *[tuple(a) if type(a) is list else a for a in others])
    try:
        return base.views[key]  # type: ignore[no-any-return]
    except TypeError:
        key = None
    except KeyError:
        if any(isinstance(leaf, torch.Tensor) for leaf in compat.tree_leaves(others)):
            key = None
    steps = _plan_steps(view, others, base, device)
    if key is not None and len(base.views) < CACHE_LIMIT:
        base.views[key] = steps
    return steps


def _plan_steps(
    view: View, others: tuple[Any, ...], base: Geometry, device: torch.device
) -> list[Step] | None:
    if view.inverse == "none":
        raise Unsupported("views of sparse and nested tensors are not supported")
    if view.inverse == "identity":
        # Forward AD's views only work with autograd around them, and that has run.
        return [Step(ALIAS, (), base, base)]
    with compat.silently():
        try:
            metas = compat.tree_map(_on_meta, others)
            outputs, aliases = _probe(view, base.scratch(), metas)
        except (RuntimeError, TypeError):
            # A custom view may have no Meta kernel, or read the values of an argument.
            if view.name.startswith("aten::") or not base.is_concrete:
                raise
            outputs, aliases = _probe(view, base.scratch(device), others)
    if outputs and not any(aliases):
        return None
    if not all(aliases):
        raise Unsupported(
            "only some of its outputs are views here. Give it a `decomposition` rule"
        )
    geometries = [geometry_of(output) for output in outputs]
    if view.outputs == "one":
        return [Step(view, others, base, geometries[0])]
    if view.inverse in ("select_piece", "slice_piece"):
        return _pieces(view, others, base, geometries)
    return [Step(view, others, base, each, i) for i, each in enumerate(geometries)]


def _on_meta(argument: Any) -> Any:
    return (
        geometry_of(argument).scratch()
        if isinstance(argument, torch.Tensor)
        else argument
    )


def _probe(
    view: View, base: torch.Tensor, others: Sequence[Any]
) -> tuple[list[torch.Tensor], list[bool]]:
    result = view.op(*others[: view.base], base, *others[view.base :])
    if view.in_place:
        result = base
    outputs = [result] if view.outputs == "one" else list(result)
    # Python's Meta kernels for aten do not all keep the storage.
    is_known = view.name.startswith("aten::")
    return outputs, [is_known or compat.is_alias_of(out, base) for out in outputs]


def _pieces(
    view: View, others: Sequence[Any], base: Geometry, geometries: list[Geometry]
) -> list[Step]:
    """Each output as a view of its own, so that replaying one costs one operator."""
    names = [argument.name for argument in view.op.overload._schema.arguments]
    del names[view.base]
    dim = others[names.index("dim")]
    if view.inverse == "select_piece":
        return [Step(SELECT, (dim, i), base, each) for i, each in enumerate(geometries)]
    steps, start = [], 0
    for geometry in geometries:
        end = start + geometry.size[dim]
        steps.append(Step(SLICE, (dim, start, end, 1), base, geometry))
        start = end
    return steps
