"""The functions that a higher-order operator takes, as pure functions of values.

Each body runs twice, under a pass of its own. A dry run on fake tensors shows what it
captures and what it writes. In the real run those are extra operands and extra results.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...compat.bindings import tree_flatten
from ...compat.dispatch import AUTOCAST_KEYS, ForceKeys, excluded_keys, included_keys
from ...compat.functorch import lazy_size_tracing
from ...compat.higher_order import WithTorchFunction
from ...compat.tracing import dry_run
from ...core.arguments import tensors_in
from ...core.checks import Unsupported
from ...core.geometry import Geometry, contiguous_strides, geometry_of, same_sizes
from ..boundary.running import RunningPass
from ..engine import values
from ..engine.aliases import Place, Storage
from ..engine.handle import Handle
from .transformed import TransformedPass


class Layout:
    """Eager's strides for a tensor, in a form that holds under any tracer."""

    def __init__(self, geometry: Geometry) -> None:
        self._concrete = geometry if geometry.is_concrete else None
        self._order = geometry.order

    def of(self, value: Tensor) -> Geometry | None:
        own, known = geometry_of(value), self._concrete
        if len(self._order) != value.dim():
            return None
        if known and own.is_concrete and known.size == own.size:
            return own.reshaped(*known.key[:3])
        packed = contiguous_strides([own.size[dim] for dim in self._order])
        stride = [packed[self._order.index(dim)] for dim in range(value.dim())]
        return own.reshaped(own.size, stride, 0)


def layout_of(item: Any) -> Layout | None:
    if isinstance(item, ItemOf):
        whole = geometry_of(item.tensor)
        return Layout(whole.reshaped(whole.size[1:], whole.stride[1:], whole.offset))
    return Layout(geometry_of(item)) if isinstance(item, Tensor) else None


class ItemOf(NamedTuple):
    """Stands for `tensor[i]`, as an argument of a body."""

    tensor: Tensor


def _blank(item: Any) -> Any:
    like, start = (item.tensor, 1) if isinstance(item, ItemOf) else (item, 0)
    if not isinstance(like, Tensor):
        return item
    return torch.empty(like.shape[start:], dtype=like.dtype, device=like.device)


class Body(NamedTuple):
    """`own` describes the arguments that it shares with no other body."""

    function: Callable[..., Any]
    own: list[Layout | None]
    results: list[Layout | None]
    structure: Any
    writes: bool


class Closure:
    """What the bodies of one call share: the operands given, and the tensors they capture.

    In eager Dynamo makes operands of those, but it does not run under the pass.
    """

    def __init__(self, state: RunningPass, op: Any, given: Sequence[Any]) -> None:
        self.state, self.name, self._given = state, op.name(), len(given)
        self.shared = list(given)
        self.layouts = [*map(layout_of, given)]
        self.written: list[int] = []
        self._own: list[Tensor] = []
        self._autocast = AUTOCAST_KEYS - excluded_keys()
        self._is_grad_enabled = torch.is_grad_enabled()
        self.may_differentiate = False

    def add(self, function: Callable[..., Any], own: Sequence[Any]) -> Body:
        """Run `function(*own, *given)` on fake tensors, to learn what it reads and writes."""
        self._own += tensors_in([x.tensor if isinstance(x, ItemOf) else x for x in own])
        known = [*map(layout_of, own)]
        with self.state.in_kernel(self.name):
            examples = self.state.read(tensors_in([self._own, self.shared]))
            with dry_run(examples):
                inner = _BodyPass(self, [*map(_blank, self.shared)], is_dry=True)
                results, structure = inner.call_body(
                    function, [*map(_blank, own)], known
                )
                layouts = [*map(layout_of, results)]
        written = [i for i, t in enumerate(inner.shared) if inner.has_changed(t)]
        if any(map(inner.has_changed, inner.own)):
            raise Unsupported(
                "its body writes to its carry or to a slice of its input, which a graph"
                " cannot hold. Write to a clone()"
            )
        self.written = sorted({*self.written, *written})
        return Body(function, known, layouts, structure, bool(written))

    def seal(self) -> None:
        """After the last body, when all that they share is known."""
        state, everything = self.state, [*self.shared, *self._own]
        tensors = [item for item in everything if isinstance(item, Tensor)]
        with state.in_kernel(self.name):
            self.may_differentiate = state.may_differentiate(*tensors)
            for index in self.written:
                storage, node = state.locate(self.shared[index])
                others = everything[:index] + everything[index + 1 :]
                places = [state.locate(t) for t in others if isinstance(t, Tensor)]
                if any(
                    s is storage and n.geometry.shares_elements(node.geometry)
                    for s, n in places
                ):
                    raise Unsupported(
                        "its body writes to a tensor that it also reads through an alias."
                        " Take the view inside the body"
                    )

    def call(
        self, body: Body, own: Sequence[Any], shared: Sequence[Any]
    ) -> tuple[list[Any], list[Any]]:
        """The body's results, and the new values of the shared tensors that are written."""
        with lazy_size_tracing():
            inner = _BodyPass(self, list(shared), is_dry=False)
            results = inner.call_body(body.function, own, body.own)[0]
            taken = {inner.locate(t)[0] for t in tensors_in([inner.own, inner.shared])}
            with inner.in_kernel(self.name):
                return (
                    [inner.packed(result, taken) for result in results],
                    [inner.packed(inner.shared[i], None) for i in self.written],
                )

    def call_function(self, function: Any, own: Any, shared: Any) -> Any:
        """From below the pass, where autocast, torch functions and grad mode are off."""
        excluded = excluded_keys() - self._autocast
        grad_mode = torch.set_grad_enabled(self._is_grad_enabled)
        with grad_mode, ForceKeys(included_keys(), excluded):
            return function(*own, *shared[: self._given])


class _BodyPass(TransformedPass):
    """Gradients are taken on the values, as the operator's own derivative traces the body."""

    def __init__(self, closure: Closure, shared: list[Any], is_dry: bool) -> None:
        super().__init__(closure.state.settings)
        self._closure, self._is_dry = closure, is_dry
        self._first: dict[int, tuple[Place, Tensor]] = {}
        self._captured: dict[int, Handle] = {}
        self.own: list[Any] = []
        self.shared: list[Any] = []
        with self.in_kernel("functionalize"):
            for index, value in enumerate(shared):
                self._share(index, value)

    def _input(self, value: Any, layout: Layout | None) -> Any:
        if not isinstance(value, Tensor):
            return value
        handle: Any = self.fresh(value, layout.of(value) if layout else None)
        self._first[id(handle)] = handle.place, value
        return handle

    def _share(self, index: int, value: Any) -> None:
        self.shared.append(self._input(value, self._closure.layouts[index]))
        if isinstance(value, Tensor):
            self._captured[id(self._closure.shared[index])] = self.shared[-1]

    def call_body(self, function: Any, own: Sequence[Any], layouts: Any) -> Any:
        with self.in_kernel("functionalize"):
            self.own = [self._input(*pair) for pair in zip(own, layouts, strict=True)]
        with WithTorchFunction(), self.running():
            result = self._closure.call_function(function, self.own, self.shared)
        results, structure = tree_flatten(result)
        with self.in_kernel("functionalize"):
            return [*map(self.stand_in, results)], structure

    def stand_in(self, argument: Any) -> Any:
        is_own = type(argument) is Handle and argument.place[0].owner is self
        if is_own or not isinstance(argument, Tensor):
            return argument
        # An input of the program is known there by its stand-in.
        argument = self._closure.state.externals.stand_ins.get(id(argument), argument)
        if id(argument) not in self._captured:
            if not self._is_dry:
                raise Unsupported(
                    "a higher-order operator's body uses other tensors each time that it"
                    " runs. Make them before the call, or with operators"
                )
            self._closure.shared.append(argument)
            self._closure.layouts.append(layout_of(argument))
            self._share(-1, _blank(argument))
        return self._captured[id(argument)]

    def locate(self, tensor: Tensor) -> Place:
        return self.stand_in(tensor).place  # type: ignore[no-any-return]

    def may_differentiate(self, *tensors: Tensor) -> bool:
        return self._closure.may_differentiate or super().may_differentiate(*tensors)

    def without_history(self, value: Tensor, is_detached: bool) -> Tensor:
        if self._closure.may_differentiate or self.is_differentiated_below(value):
            return values.without_history(value, self.copies)
        return value

    def has_changed(self, item: Any) -> bool:
        if not isinstance(item, Handle):
            return False
        if item.place != self._first[id(item)][0]:
            raise Unsupported(
                "its body changes the shape or the storage of a tensor from outside. Use an"
                " out-of-place view"
            )
        return bool(item.place[0].written)

    def packed(self, item: Any, taken: set[Storage] | None) -> Any:
        """The operators want results that alias nothing, with the same strides each time."""
        if not isinstance(item, Tensor):
            return item
        storage, value = self.locate(item)[0], self.read(item)
        geometry = geometry_of(value)
        wanted = (*contiguous_strides(geometry.size), 0)
        is_packed = same_sizes((*geometry.stride, geometry.offset), wanted)
        is_new = bool(storage.written) if taken is None else storage not in taken
        is_input = any(value is first for _, first in self._first.values())
        if taken is not None:
            taken.add(storage)
        has_bits = geometry.conj or geometry.neg
        is_fit = is_packed and is_new and not (is_input or has_bits)
        return value if is_fit else values.repacked(value)
