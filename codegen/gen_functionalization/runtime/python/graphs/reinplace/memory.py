"""The calls of the new graph, and the memory that each of their tensors lies in."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ...compat.bindings import tree_leaves
from ...compat.fx_graphs import (
    INDUCTOR_WRITES_BITS,
    has_data_dependent_symbols,
    inductor_has_kernels_for,
)
from ...compat.sizes import statically_known_true
from ...core.arguments import tensors_in
from ...core.library import signature_of
from . import trials
from .forms import ViewOp
from .layouts import geometry, has_geometry, key_of, same_layout, same_order, same_sizes

aten = torch.ops.aten


@dataclass(eq=False)
class PlannedNode:
    """A node of the new graph, made for `origin`. `reason` says why it has to copy."""

    origin: Node
    target: Any
    args: Any
    kwargs: Any
    value: Any
    reason: str | None = None


@dataclass(eq=False)
class Buffer:
    """One allocation. `residents` are the values of the old graph that lie in it."""

    external: Node | None = None
    is_donated: bool = False
    read_only: str | None = None
    requires_grad: bool = False
    residents: dict[Node, None] = field(default_factory=dict)
    views: dict[Any, PlannedTensor] = field(default_factory=dict)
    # What autograd keeps of it, and for which call.
    saved: dict[PlannedTensor, Node] = field(default_factory=dict)
    # Whether it holds a value that had memory of its own.
    is_lent: bool = False
    # Whether it is written where the old graph did not write.
    is_reused: bool = False
    # Whether a view addresses it by position, or reads it as another dtype.
    is_positioned: bool = False
    # Whether its final value is computed elsewhere, and copied in.
    is_copied_to: bool = False
    first_write: int | None = None
    last_use: int = 0

    @property
    def owner(self) -> Node | None:
        """The input or constant whose value the caller still wants to find in it."""
        return None if self.is_donated else self.external


@dataclass(eq=False)
class PlannedTensor(PlannedNode):
    """A call that returns a tensor. A view has all its elements from its `parent`."""

    buffer: Buffer = field(default_factory=Buffer)
    parent: PlannedTensor | None = None
    is_detached: bool = False
    may_overlap: bool = False

    @property
    def requires_grad(self) -> bool:
        return self.buffer.requires_grad and not self.is_detached

    @property
    def root(self) -> PlannedTensor:
        return next(iter(self.buffer.views.values()))

    def can_be_returned_as(self, traced: Tensor) -> bool:
        """It has the traced strides, and keeps no more memory alive than it shows."""
        own, root = geometry(self.value), geometry(self.root.value)
        is_all = self is self.root or (own.dense and own.covers(root))
        return is_all and same_layout(self.value, traced)

    @property
    def is_lowered(self) -> bool:
        """Whether Inductor can write to it. It drops a write to a view that aten takes."""
        values = [each.value for each in self.lineage()]
        types = {x.itemsize if INDUCTOR_WRITES_BITS else x.dtype for x in values}
        return len(types) == 1 and all(map(inductor_has_kernels_for, values))

    def lineage(self) -> Iterator[PlannedTensor]:
        place: PlannedTensor | None = self
        while place is not None:
            yield place
            place = place.parent


def mapped(function: Any, argument: Any) -> Any:
    """`argument` with `function` applied to each PlannedNode in it."""
    return torch.fx.node.map_aggregate(
        argument, lambda item: function(item) if isinstance(item, PlannedNode) else item
    )


def fakes(argument: Any) -> Any:
    return mapped(lambda call: call.value, argument)


class Memory:
    """Makes calls for the node `origin`. Views are left out of `calls`: they come when used."""

    origin: Node
    time = 0

    def __init__(self) -> None:
        self.calls: list[PlannedNode] = []
        self._pieces: dict[Any, PlannedNode] = {}

    def call(
        self, target: Any, args: Any, kwargs: Any, value: Any, **buffer: Any
    ) -> Any:
        """A PlannedTensor in a new Buffer if `value` is a tensor."""
        mapped(self.use, (args, kwargs))
        call = PlannedNode(self.origin, target, args, kwargs, value)
        self.calls.append(call)
        return self.own(call, **buffer) if has_geometry(value) else call

    def own(self, call: PlannedNode, **buffer: Any) -> PlannedTensor:
        """Turn a call into the PlannedTensor of a new Buffer."""
        place = PlannedTensor(**vars(call), buffer=Buffer(**buffer))
        place.may_overlap = geometry(call.value).may_overlap_itself
        place.buffer.views[key_of(call.value), False] = place
        if self.calls and self.calls[-1] is call:
            self.calls[-1] = place
        return place

    def item(self, call: PlannedNode, index: int) -> PlannedNode:
        return PlannedNode(
            self.origin, operator.getitem, (call, index), {}, call.value[index]
        )

    def use(self, call: PlannedNode) -> None:
        if isinstance(call, PlannedTensor):
            call.buffer.last_use = self.time

    def write(
        self, op: Any, args: Any, kwargs: Any, value: Any, *targets: PlannedTensor
    ) -> PlannedNode:
        mapped(self.use, (args, kwargs))
        for target in targets:
            self.use(target)
            if target.buffer.first_write is None:
                target.buffer.first_write = self.time
        self.calls.append(PlannedNode(self.origin, op, args, kwargs, value))
        return self.calls[-1]

    def view(self, base: PlannedTensor, step: ViewOp) -> PlannedTensor | None:
        """None where the strides of `base` rule it out. The step's arguments are Calls."""
        values = [*step.others[: step.position], base, *step.others[step.position :]]
        args, kwargs = signature_of(step.op).split(values)
        if step.op is aten.expand.default:
            kwargs = {}  # Inductor does not take `implicit`, which changes nothing.

        def take(tensor: Tensor) -> Any:
            given = mapped(lambda c: tensor if c is base else c.value, (args, kwargs))
            outputs = step.op(*given[0], **given[1])
            return outputs if step.piece is None else outputs[step.piece]

        is_aten = step.op.namespace == "aten"
        value = (trials.attempt if is_aten else trials.custom_view)(take, base.value)
        if value is None:
            return None
        expected = step.example
        if expected is not None and not same_sizes(value.shape, expected.shape):
            if value.dim() != expected.dim() or geometry(expected).is_concrete:
                return None
            # The same sizes may come out in other terms, or as new symbols.
            value = value.as_strided(
                expected.shape, value.stride(), value.storage_offset()
            )
        is_retyped = value.dtype is not base.value.dtype
        old = geometry(base.value)
        if step.needs == "contiguous" and not old.contiguous:
            # A fake kernel goes by the traced sizes, and merges some dimensions that it must not.
            is_reshape = is_aten and not is_retyped
            if not (same_order(base.value, value) if is_reshape else old.is_concrete):
                return None
        base.buffer.is_positioned |= is_retyped or step.needs in ("strides", "offset")
        is_detached = base.is_detached or step.detaches
        key = key_of(value), is_detached
        if key not in base.buffer.views or has_data_dependent_symbols(value):
            call = PlannedNode(self.origin, step.op, tuple(args), kwargs, value)
            if step.piece is not None:
                whole = self._whole(call)
                call = PlannedNode(
                    self.origin, operator.getitem, (whole, step.piece), {}, value
                )
            place = PlannedTensor(**vars(call), buffer=base.buffer, parent=base)
            is_unsure = base.may_overlap or step.may_overlap or not is_aten
            place.may_overlap = is_unsure and geometry(value).may_overlap_itself
            place.is_detached = is_detached
            base.buffer.views[key] = place
        return base.buffer.views[key]

    def _whole(self, call: PlannedNode) -> PlannedNode:
        """The one call that gives all outputs of a view."""
        key = call.target, *tree_leaves((call.args, call.kwargs))
        if key not in self._pieces:
            call.value = trials.attempt(
                call.target, *fakes(call.args), **fakes(call.kwargs)
            )
            self._pieces[key] = call
        return self._pieces[key]

    def _simple_view(self, op: Any, base: PlannedTensor, *others: Any) -> PlannedTensor:
        place = self.view(
            base, ViewOp(op, others, may_overlap=op is aten.expand.default)
        )
        assert place is not None
        return place

    def _new(
        self, op: Any, source: PlannedTensor, reason: str, *args: Any, **kwargs: Any
    ) -> PlannedTensor:
        value = op(source.value, *args, **kwargs)
        place: PlannedTensor = self.call(op, (source, *args), kwargs, value)
        place.reason, place.buffer.requires_grad = reason, source.requires_grad
        return place

    def contiguous_copy(self, source: PlannedTensor, reason: str) -> PlannedTensor:
        layout = torch.contiguous_format
        return self._new(aten.clone.default, source, reason, memory_format=layout)

    def copy(self, source: PlannedTensor, like: Tensor, reason: str) -> PlannedTensor:
        """A copy with the strides of `like`. Gaps that have symbolic sizes are closed."""
        if like.is_conj() or like.is_neg():
            flip = aten._conj.default if like.is_conj() else aten._neg_view.default
            plain = self.copy(self._simple_view(flip, source), flip(like), reason)
            return self._simple_view(flip, plain)
        for dim, (size, stride) in enumerate(
            zip(like.shape, like.stride(), strict=True)
        ):
            if statically_known_true(stride == 0) and statically_known_true(size > 1):
                one = self._simple_view(aten.slice.Tensor, source, dim, 0, 1, 1)
                sizes = [-1] * like.dim()
                sizes[dim] = self._size(source, dim)
                kept = self.copy(one, like.narrow(dim, 0, 1), reason)
                return self._simple_view(aten.expand.default, kept, sizes, False)
        if geometry(like).is_concrete and not geometry(like).dense:
            layout = list(like.shape), list(like.stride())
            blank = self._new(aten.new_empty_strided.default, source, reason, *layout)
            self.write(aten.copy_.default, (blank, source), {}, blank.value)
            return blank
        order = geometry(like).order
        if geometry(like).contiguous or order == sorted(order):
            return self.contiguous_copy(source, reason)
        if same_layout(source.value, like):
            return self._new(aten.clone.default, source, reason)
        packed = self._simple_view(aten.permute.default, source, order)
        back = [order.index(dim) for dim in range(len(order))]
        return self._simple_view(
            aten.permute.default, self.contiguous_copy(packed, reason), back
        )

    def _size(self, place: PlannedTensor, dim: int) -> Any:
        size = place.value.shape[dim]
        is_known = isinstance(size, int)
        return (
            size if is_known else self.call(aten.sym_size.int, (place, dim), {}, size)
        )


def in_mode(value: Any, mode: Any) -> Any:
    """A traced value as fake tensors of `mode`."""
    if all(getattr(t, "fake_mode", None) is mode for t in tensors_in(value)):
        return value
    if isinstance(value, list | tuple):
        return type(value)([in_mode(item, mode) for item in value])
    return trials.blank_like(value) if has_geometry(value) else value
