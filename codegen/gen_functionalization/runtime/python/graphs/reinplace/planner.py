"""One walk over the graph, which decides where each value lies. It edits no graph."""

from __future__ import annotations

import operator
from collections.abc import Collection
from typing import Any, NamedTuple

from torch.fx import Node

from . import layouts
from .aliases import Aliases, is_external, is_size
from .forms import (
    Compute,
    Scatter,
    Unknown,
    Update,
    View,
    WriteBack,
    minds_strides,
    written_in,
)
from .liveness import Liveness
from .memory import Buffer, Call, Place
from .normalize import example
from .placement import Placement
from .results import Results
from .safety import Safety, Unsafe
from .writes import Writes


class Plan(NamedTuple):
    """`calls` ends with the output. `inputs` has the memory of each input and constant."""

    calls: list[Call]
    inputs: dict[Node, Buffer]
    spoils_backward: bool


def plan(
    aliases: Aliases, fake_mode: Any, tracked: Collection[Node], keeps_backward: bool
) -> Plan:
    """`tracked` are the inputs that require grad."""
    while True:
        planner = _Planner(aliases, fake_mode, keeps_backward)
        result = planner.run(tracked)
        known = len(aliases.pinned)
        for node, why in planner.to_pin:
            aliases.pin([node], why)
        if len(aliases.pinned) == known:
            return result


class _Planner:
    def __init__(self, aliases: Aliases, fake_mode: Any, keeps_backward: bool) -> None:
        self._aliases, self._liveness = aliases, Liveness(aliases)
        self._placement = placement = Placement(aliases, fake_mode)
        self._memory = placement.memory
        self._safety = Safety(
            self._liveness, placement.values, placement.replaced_in, keeps_backward
        )
        self._writes = Writes(placement, self._liveness, self._safety)
        # Values that turned out to need their own memory. The walk starts again for them.
        self.to_pin: list[tuple[Node, str]] = []

    def run(self, tracked: Collection[Node]) -> Plan:
        inputs, written = {}, self._aliases.all_written()
        for time, node in enumerate(self._liveness.order):
            self._memory.origin, self._memory.time = node, time
            if node.op == "output":
                Results(self._aliases, self._placement, self.to_pin).add_output(node)
            elif is_external(node):
                value = self._placement.traced(node)
                call = self._memory.call(
                    node.target, node.args, {}, value, external=node
                )
                self._placement.put(node, call)
                if isinstance(call, Place):
                    inputs[node] = call.buffer
                    self._describe_input(node, call.buffer, node in written)
                    call.buffer.requires_grad = node in tracked
            elif (value := self._value(node)) is not NotImplemented:
                self._placement.put(node, value)
        return Plan(self._memory.calls, inputs, self._safety.spoils_backward)

    def _describe_input(self, node: Node, buffer: Buffer, is_written: bool) -> None:
        if why := self._aliases.why_pinned(node):
            buffer.read_only = f"{node.name} stays as it is: {why}"
            buffer.first_write = 0 if is_written else None
        elif not is_written:
            buffer.read_only = f"the graph does not write to {node.name}"

    def _value(self, node: Node) -> Any:
        form, keep = self._aliases.forms[node], self._placement.keep
        why = self._aliases.why_pinned(node)
        if isinstance(form, Compute):
            # A view with several outputs is called only if one of them needs that.
            if node.users and all(self._is_piece(user) for user in node.users):
                return NotImplemented
            call = keep(node, form.minds_strides or bool(why))
            if is_size(node) and self._liveness.is_free(node):
                self._memory.calls.pop()  # like a view, it comes when it is used
            return call
        if isinstance(form, Unknown):
            return keep(node, True)
        if why and not node.meta.get("restored"):
            return self._pinned(node, form, why)
        if isinstance(form, View):
            return self._borrowed(node, form) if form.copies else self._view(node, form)
        try:
            if isinstance(form, WriteBack):
                return self._writes.write_back(form)
            if isinstance(form, Update):
                return self._writes.update(node, form)
            if why:
                raise Unsafe(why)
            return self._overwritten(node, form) or self._writes.scatter(node, form)
        except Unsafe as unsafe:
            return self._out_of_place(node, form, str(unsafe))

    def _is_piece(self, node: Node) -> bool:
        is_view = isinstance(self._aliases.forms.get(node), View)
        return is_view and node.target is operator.getitem

    def _keep(self, node: Node, form: Any, is_exact: bool, why: str) -> Any:
        at_start = []
        if isinstance(form, Update):
            parts = [w for w in written_in(form) if w.step and w.step.needs == "offset"]
            at_start = [form.targets[part.number][0] for part in parts]
        elif (
            isinstance(form, View | Scatter)
            and form.step
            and form.step.needs == "offset"
        ):
            at_start = [form.base]
        call = self._placement.keep(node, is_exact, at_start)
        call.reason = why
        return call

    def _pinned(self, node: Node, form: Any, why: str) -> Any:
        call = self._keep(node, form, True, why)
        if self._aliases.roots[node] is not node:
            call.buffer = self._placement.values[self._aliases.roots[node]].buffer
            call.reason = why if isinstance(form, WriteBack) else None
        return call

    def _out_of_place(self, node: Node, form: Any, why: str) -> Any:
        if isinstance(form, WriteBack):
            self.to_pin.append((form.target, why))
            return self._placement.values[form.target]
        if isinstance(form, Update):
            return self._keep(node, form, minds_strides(form.op), why)
        pinned = self._aliases.why_pinned(node)
        is_stored = node in self._liveness.stored and not pinned
        if is_stored and (source := self._overwritten(node, form, is_forced=True)):
            return source
        base, step = self._placement.values[form.base], form.step
        is_simple = step is None or (
            step.needs == "any" and step.op.namespace == "aten"
        )
        is_whole = base is base.root and not self._aliases.why_pinned(form.base)
        if is_simple and (node.meta.get("restored") or not is_whole):
            place = self._writes.scatter_to_copy(node, form, why)
            place.buffer.read_only = pinned
            return place
        return self._keep(node, form, True, why)

    def _view(self, node: Node, form: View) -> Any:
        base = self._placement.for_step(form.base, form.step)
        place = self._placement.view_of(node, form, base)
        root = self._aliases.roots[node]
        if is_external(root) and base is not self._placement.values[form.base]:
            place = None  # A view of a copy would not alias the input.
        is_reshape = form.step is not None and form.step.needs == "contiguous"
        if place is None and is_reshape and not is_external(root):
            why = f"{node.name} cannot be taken with the strides that {form.base.name} has now"
            place = self._placement.view_of(
                node, form, self._memory.contiguous_copy(base, why)
            )
        if place is None:
            why = f"the elements of {node.name} are not known"
            self.to_pin.append((root, why))
            return self._keep(node, form, True, why)
        return place

    def _borrowed(self, node: Node, form: View) -> Any:
        """A copy is read from its base, until a write to that gets in the way."""
        base, step = self._placement.values[form.base], form.step
        why = self._aliases.why_pinned(form.base)
        if step is None and node not in self._liveness.stored:
            if not layouts.same_layout(base.value, example(node)):
                why = "it changes the strides"
        elif step is not None and step.op.namespace != "aten" and base.requires_grad:
            why = "its base requires grad, and the view may have no derivative"
        if why is None:
            base = self._placement.for_step(form.base, step)
            if place := self._placement.view_of(node, form, base):
                place.buffer.is_lent = True
                return place
        is_exact = step is None or step.needs != "any"
        why = why or f"the strides of {form.base.name} rule out the view"
        return self._keep(node, form, is_exact and step is not None, why)

    def _overwritten(
        self, node: Node, form: Scatter, is_forced: bool = False
    ) -> Place | None:
        """A value that replaces all of its base is read from where it is.

        Unless `is_forced`, only where that keeps the strides and a write would not be better.
        """
        source, base = self._placement.get((form.source, form.base))
        if not isinstance(source, Place) or self._aliases.why_pinned(form.source):
            return None
        destination = self._liveness.destinations.get(node)
        if (
            destination is not None
            and base.buffer.external is destination
            and not is_forced
        ):
            return None
        if (
            not layouts.same_type(source.value, base.value)
            or node in self._liveness.returned
        ):
            return None
        if form.step is not None:
            region = self._placement.replaced_in(form.base, form.step)
            if region is None or not layouts.same_elements(region.value, base.value):
                return None
        if not (is_forced or layouts.same_layout(source.value, example(node))):
            return None
        source.buffer.is_lent = True
        return source
