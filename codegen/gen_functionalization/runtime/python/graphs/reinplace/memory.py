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
from ...compat.fx_graphs import has_data_dependent_symbols, proven
from ...core.arguments import tensors_in
from ...core.library import signature_of
from . import layouts, trials
from .forms import Step

aten = torch.ops.aten


@dataclass(eq=False)
class Call:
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
    read_only: str | None = None
    requires_grad: bool = False
    residents: dict[Node, None] = field(default_factory=dict)
    views: dict[Any, Place] = field(default_factory=dict)
    # What autograd keeps of it, and for which call.
    saved: dict[Place, Node] = field(default_factory=dict)
    # Whether it holds a value that had memory of its own.
    is_lent: bool = False
    # Whether it is written where the old graph did not write.
    is_reused: bool = False
    first_write: int | None = None
    last_use: int = 0


@dataclass(eq=False)
class Place(Call):
    """A call that returns a tensor. A view has all its elements from its `parent`."""

    buffer: Buffer = field(default_factory=Buffer)
    parent: Place | None = None
    is_detached: bool = False
    may_repeat: bool = False

    @property
    def requires_grad(self) -> bool:
        return self.buffer.requires_grad and not self.is_detached

    @property
    def root(self) -> Place:
        return next(iter(self.buffer.views.values()))

    def can_be_returned_as(self, traced: Tensor) -> bool:
        """It has the traced strides, and keeps no more memory alive than it shows."""
        root = self.root.value
        is_all = self is self.root or (
            layouts.is_dense(self.value) and layouts.covers(self.value, root)
        )
        return is_all and layouts.same_layout(self.value, traced)

    def lineage(self) -> Iterator[Place]:
        place: Place | None = self
        while place is not None:
            yield place
            place = place.parent


def mapped(function: Any, argument: Any) -> Any:
    """`argument` with `function` applied to each Call in it."""
    return torch.fx.node.map_aggregate(
        argument, lambda item: function(item) if isinstance(item, Call) else item
    )


def fakes(argument: Any) -> Any:
    return mapped(lambda call: call.value, argument)


class Memory:
    """Makes calls for the node `origin`. Views are left out of `calls`: they come when used."""

    origin: Node
    time = 0

    def __init__(self) -> None:
        self.calls: list[Call] = []
        self._pieces: dict[Any, Call] = {}

    def call(
        self, target: Any, args: Any, kwargs: Any, value: Any, **buffer: Any
    ) -> Any:
        """A Place in a new Buffer if `value` is a tensor."""
        mapped(self.use, (args, kwargs))
        call = Call(self.origin, target, args, kwargs, value)
        self.calls.append(call)
        return self.own(call, **buffer) if layouts.is_plain(value) else call

    def own(self, call: Call, **buffer: Any) -> Place:
        """Turn a call into the Place of a new Buffer."""
        place = Place(**vars(call), buffer=Buffer(**buffer))
        place.may_repeat = layouts.may_repeat(call.value)
        place.buffer.views[layouts.key_of(call.value), False] = place
        if self.calls and self.calls[-1] is call:
            self.calls[-1] = place
        return place

    def item(self, call: Call, index: int) -> Call:
        return Call(self.origin, operator.getitem, (call, index), {}, call.value[index])

    def use(self, call: Call) -> None:
        if isinstance(call, Place):
            call.buffer.last_use = self.time

    def write(
        self, op: Any, args: Any, kwargs: Any, value: Any, *targets: Place
    ) -> Call:
        mapped(self.use, (args, kwargs))
        for target in targets:
            self.use(target)
            if target.buffer.first_write is None:
                target.buffer.first_write = self.time
        self.calls.append(Call(self.origin, op, args, kwargs, value))
        return self.calls[-1]

    def view(self, base: Place, step: Step, expected: Any = None) -> Place | None:
        """None where the strides of `base` rule it out. The step's arguments are Calls."""
        values = [*step.others[: step.position], base, *step.others[step.position :]]
        args, kwargs = signature_of(step.op).split(values)

        def take(tensor: Tensor) -> Any:
            given = mapped(lambda c: tensor if c is base else c.value, (args, kwargs))
            outputs = step.op(*given[0], **given[1])
            return outputs if step.piece is None else outputs[step.piece]

        is_aten = step.op.namespace == "aten"
        value = (trials.attempt if is_aten else trials.custom_view)(take, base.value)
        if value is None:
            return None
        if expected is not None and not layouts.equal(value.shape, expected.shape):
            if not has_data_dependent_symbols(expected):
                return None
            # Each run of the view makes up new symbols for the same sizes.
            value = value.as_strided(
                expected.shape, value.stride(), value.storage_offset()
            )
        is_detached = base.is_detached or step.detaches
        key = layouts.key_of(value), is_detached
        if key not in base.buffer.views or has_data_dependent_symbols(value):
            call = Call(self.origin, step.op, tuple(args), kwargs, value)
            if step.piece is not None:
                whole = self._whole(call)
                call = Call(
                    self.origin, operator.getitem, (whole, step.piece), {}, value
                )
            place = Place(**vars(call), buffer=base.buffer, parent=base)
            is_unsure = base.may_repeat or step.may_repeat or not is_aten
            place.may_repeat = is_unsure and layouts.may_repeat(value)
            place.is_detached = is_detached
            base.buffer.views[key] = place
        return base.buffer.views[key]

    def _whole(self, call: Call) -> Call:
        """The one call that gives all outputs of a view."""
        key = call.target, *tree_leaves((call.args, call.kwargs))
        if key not in self._pieces:
            call.value = trials.attempt(
                call.target, *fakes(call.args), **fakes(call.kwargs)
            )
            self._pieces[key] = call
        return self._pieces[key]

    def _simple_view(self, op: Any, base: Place, *others: Any) -> Place:
        place = self.view(base, Step(op, others, may_repeat=op is aten.expand.default))
        assert place is not None
        return place

    def _new(
        self, op: Any, source: Place, reason: str, *args: Any, **kwargs: Any
    ) -> Place:
        value = op(source.value, *args, **kwargs)
        place: Place = self.call(op, (source, *args), kwargs, value)
        place.reason, place.buffer.requires_grad = reason, source.requires_grad
        return place

    def contiguous_copy(self, source: Place, reason: str) -> Place:
        layout = torch.contiguous_format
        return self._new(aten.clone.default, source, reason, memory_format=layout)

    def copy(self, source: Place, like: Tensor, reason: str) -> Place:
        """A copy with the strides of `like`. Gaps that have symbolic sizes are closed."""
        if layouts.has_bits(like):
            flip = aten._conj.default if like.is_conj() else aten._neg_view.default
            plain = self.copy(self._simple_view(flip, source), flip(like), reason)
            return self._simple_view(flip, plain)
        for dim, (size, stride) in enumerate(
            zip(like.shape, like.stride(), strict=True)
        ):
            if proven(stride == 0) and proven(size > 1):
                one = self._simple_view(aten.slice.Tensor, source, dim, 0, 1, 1)
                sizes = [-1] * like.dim()
                sizes[dim] = self._size(source, dim)
                kept = self.copy(one, like.narrow(dim, 0, 1), reason)
                return self._simple_view(aten.expand.default, kept, sizes, False)
        if layouts.is_concrete(like) and not layouts.is_dense(like):
            geometry = list(like.shape), list(like.stride())
            blank = self._new(aten.new_empty_strided.default, source, reason, *geometry)
            self.write(aten.copy_.default, (blank, source), {}, blank.value)
            return blank
        order = layouts.order_of(like)
        if order == sorted(order):
            return self.contiguous_copy(source, reason)
        if layouts.same_layout(source.value, like):
            return self._new(aten.clone.default, source, reason)
        packed = self._simple_view(aten.permute.default, source, order)
        back = [order.index(dim) for dim in range(len(order))]
        return self._simple_view(
            aten.permute.default, self.contiguous_copy(packed, reason), back
        )

    def _size(self, place: Place, dim: int) -> Any:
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
    return trials.blank_like(value) if layouts.is_plain(value) else value
