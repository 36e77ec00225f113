"""Where each value of the functional graph lies in the new one, and how it is read."""

from __future__ import annotations

import operator
from collections.abc import Collection
from typing import Any

import torch
from torch.fx import Node

from ...compat.sizes import statically_known_true
from ...core.arguments import is_differentiable, tensors_in
from . import trials
from .aliases import Aliases
from .forms import ViewOf, ViewOp, nodes_in
from .layouts import same_layout, same_offset, same_type
from .memory import Memory, PlannedNode, PlannedTensor, fakes, in_mode
from .normalize import example, storage_of


class Placement:
    """A value may lie in other memory than it did, with other strides.

    `values` has a PlannedTensor for a tensor, a PlannedNode for anything else, and a list of those for a
    call that was put in place and has several results.
    """

    def __init__(self, aliases: Aliases, fake_mode: Any) -> None:
        self._aliases, self._fake_mode = aliases, fake_mode
        self.memory = Memory()
        self.values: dict[Node, Any] = {}
        # Values that turned out to need their own memory. The walk starts again for them.
        self.to_pin: list[tuple[Node, str]] = []
        self._restored: dict[Node, PlannedTensor] = {}
        self._replaced: dict[tuple[PlannedTensor, int], PlannedTensor | None] = {}
        # For a call with several results: whether they require grad, and are saved.
        self._autograd: dict[PlannedNode, tuple[bool, bool]] = {}

    def traced(self, node: Node) -> Any:
        return in_mode(example(node), self._fake_mode)

    def is_pinned(self, node: Node) -> bool:
        return self._aliases.why_pinned(node) is not None

    def put(self, node: Node, value: Any) -> None:
        old = self.values.get(node)
        if isinstance(old, PlannedTensor):
            del old.buffer.residents[node]
        self.values[node] = value
        if isinstance(value, PlannedTensor):
            value.buffer.residents[node] = None

    def get(self, argument: Any) -> Any:
        return torch.fx.node.map_arg(argument, self.values.__getitem__)

    def evacuate(self, node: Node, reason: str) -> None:
        self.put(node, self.memory.copy(self.values[node], self.traced(node), reason))

    def as_traced(self, node: Node, positioned: bool = False) -> Any:
        """The value with the strides that it was traced with, and with the offset if `positioned`."""
        place = self.values[node]
        if self._is_as_traced(node, positioned):
            if positioned and isinstance(place, PlannedTensor):
                place.buffer.is_positioned = True
            return place
        if positioned and not statically_known_true(
            example(node).storage_offset() == 0
        ):
            why = f"{self.memory.origin.name} depends on the offset of {node.name}"
            self.to_pin.append((node, why))
        copy = self._restored.get(node)
        if copy is None or copy.buffer.first_write is not None:
            reason = f"{self.memory.origin.name} depends on the strides of {node.name}"
            copy = self._restored[node] = self.memory.copy(
                place, self.traced(node), reason
            )
        return copy

    def _is_as_traced(self, node: Node, positioned: bool = False) -> bool:
        place = self.values[node]
        if not isinstance(place, PlannedTensor) or self.is_pinned(node):
            return True
        if positioned and not same_offset(place.value, example(node)):
            return False
        return same_layout(place.value, example(node))

    def for_step(self, node: Node, step: ViewOp | None) -> PlannedTensor:
        """The value, laid out as the view needs it if it needs the traced layout."""
        if step is None or step.needs in ("any", "contiguous"):
            return self.values[node]  # type: ignore[no-any-return]
        return self.as_traced(node, step.needs == "offset")  # type: ignore[no-any-return]

    def view(self, base: PlannedTensor, step: ViewOp) -> PlannedTensor | None:
        return self.memory.view(base, step._replace(others=self.get(step.others)))

    def replaced_in(self, node: Node, step: ViewOp) -> PlannedTensor | None:
        """The part of a value that a later scatter replaces, if that is known by now."""
        if any(operand not in self.values for operand in nodes_in(step.others)):
            return None
        if step.needs != "any" and not self._is_as_traced(node, step.needs == "offset"):
            return None
        key = self.values[node], id(step)
        if key not in self._replaced:
            self._replaced[key] = self.view(self.values[node], step)
        return self._replaced[key]

    def view_of(
        self, node: Node, form: ViewOf, base: PlannedTensor
    ) -> PlannedTensor | None:
        """`form` applied to `base`, which holds the contents of the form's own base."""
        if form.step is None:
            return base
        step = form.step._replace(example=example(node))
        if not form.copies and same_layout(base.value, example(form.base)):
            step = step._replace(needs="any")
        return self.view(base, step)

    def tracked_operands(self, node: Node) -> list[Node]:
        places = ((n, self.values.get(n)) for n in node.all_input_nodes)
        return [
            n
            for n, place in places
            if isinstance(place, PlannedTensor) and place.requires_grad
        ]

    def keep(
        self, node: Node, minds_strides: bool, positioned: Collection[Node] = ()
    ) -> Any:
        """Call the node's own operator."""
        if node.target is operator.getitem and isinstance(node.args[0], Node):
            if node.args[0] not in self.values:
                self.put(node.args[0], self.keep(node.args[0], True))
            if isinstance(whole := self.values[node.args[0]], list):
                return whole[node.args[1]]  # type: ignore[index]
        operands = {n: self.values[n] for n in node.all_input_nodes}
        value = None
        is_moved = positioned or not all(map(self._is_as_traced, operands))
        if is_moved and (minds_strides or tensors_in(example(node))):
            value = None if minds_strides else self._on_other_strides(node, operands)
            if value is None:
                operands = {n: self.as_traced(n, n in positioned) for n in operands}
        args: Any = torch.fx.node.map_arg(node.args, operands.__getitem__)
        kwargs = torch.fx.node.map_arg(node.kwargs, operands.__getitem__)
        if node.target is operator.getitem and isinstance(args[0].value, list | tuple):
            value = args[0].value[args[1]]
        value = self.traced(node) if value is None else value
        read_only = self._aliases.why_pinned(node)
        call = self.memory.call(node.target, args, kwargs, value, read_only=read_only)
        self._note_autograd(node, call, operands)
        return call

    def _on_other_strides(self, node: Node, operands: dict[Node, Any]) -> Any:
        """What the operator returns for these operands, if that is the same but for strides."""
        if node.meta.get("unbacked_bindings") or not tensors_in(example(node)):
            return None
        args, kwargs = fakes(
            torch.fx.node.map_arg((node.args, node.kwargs), operands.__getitem__)
        )
        value = trials.attempt(node.target, *args, **kwargs)  # type: ignore[arg-type]
        results, traced = tensors_in(value), tensors_in(example(node))
        if len(results) != len(traced) or not all(map(same_type, results, traced)):
            return None
        taken = {storage_of(tensor) for tensor in tensors_in((args, kwargs))}
        return None if taken.intersection(map(storage_of, results)) else value

    def _note_autograd(
        self, node: Node, call: PlannedNode, operands: dict[Node, Any]
    ) -> None:
        tracked = self.tracked_operands(node)
        if node.target is operator.getitem:
            requires_grad, is_saved = self._autograd.get(call.args[0], (False, False))
        elif tracked and tensors_in(call.value):
            saved = trials.saved_for_backward(node, tracked)
            for operand in saved.intersection(operands):
                self.save(operands[operand], node)
            requires_grad, is_saved = True, node in saved
        else:
            return
        if not isinstance(call, PlannedTensor):
            self._autograd[call] = requires_grad, is_saved
            return
        call.buffer.requires_grad = requires_grad and is_differentiable(call.value)
        if is_saved:
            self.save(call, node)

    def save(self, place: Any, user: Node) -> None:
        if isinstance(place, PlannedTensor):
            place.buffer.saved.setdefault(place, user)
