"""One walk over the graph, which decides where each value lies. It edits no graph."""

from __future__ import annotations

import operator
from collections.abc import Collection
from typing import Any

from torch.fx import Node

from ...compat.fx_graphs import auto_functionalized_version
from ...compat.sizes import statically_known_true
from . import inductor
from .aliases import LAYOUT_QUERIES, Aliases, is_external, is_size
from .forms import (
    Compute,
    Scatter,
    Unknown,
    Update,
    ViewOf,
    WriteBack,
    is_aten,
    minds_strides,
)
from .layouts import same_elements, same_layout, same_type
from .liveness import Liveness
from .memory import Buffer, PlannedTensor, fakes
from .normalize import example, name_of
from .options import Options
from .placement import Placement
from .results import Results
from .safety import Safety, Unsafe
from .writes import Writes

_COPYING = ("_copy", "_scatter", "_functional")


def plan(
    aliases: Aliases,
    fake_mode: Any,
    options: Options,
    tracked: Collection[Node],
    donated: Collection[Node],
) -> Planner:
    """`tracked` are the inputs that require grad."""
    while True:
        planner = Planner(aliases, fake_mode, options)
        planner.run(tracked, donated)
        known = len(aliases.pinned)
        for node, why in planner.placement.to_pin:
            aliases.pin_storage([node], why)
        if len(aliases.pinned) == known:
            return planner


class Planner:
    """After `run`, `memory.calls` is the new graph, and `inputs` has each input's memory."""

    def __init__(self, aliases: Aliases, fake_mode: Any, options: Options) -> None:
        self._aliases, self._liveness = aliases, Liveness(aliases)
        self._for_inductor = options.for_inductor
        self.placement = placement = Placement(aliases, fake_mode)
        self.memory = placement.memory
        self.safety = Safety(
            self._liveness, placement.values, placement.replaced_in, options
        )
        self.writes = Writes(placement, self._liveness, self.safety, options)
        self.inputs: dict[Node, Buffer] = {}

    def run(self, tracked: Collection[Node], donated: Collection[Node]) -> None:
        written = self._aliases.all_written()
        for time, node in enumerate(self._liveness.order):
            self.memory.origin, self.memory.time = node, time
            if node.op == "output":
                Results(self._aliases, self.placement).add_output(node)
            elif is_external(node):
                value = self.placement.traced(node)
                call = self.memory.call(
                    node.target, node.args, {}, value, external=node
                )
                self.placement.put(node, call)
                if isinstance(call, PlannedTensor):
                    self.inputs[node] = buffer = call.buffer
                    buffer.requires_grad = node in tracked
                    self._describe_input(node, buffer, node in written, node in donated)
            elif (value := self._value(node)) is not NotImplemented:
                self.placement.put(node, value)
        for node, buffer in self.inputs.items() if self._for_inductor else ():
            if buffer.is_reused and buffer.is_copied_to:
                why = f"all of {node.name} is rewritten, which Inductor does in one kernel"
                self.placement.to_pin.append((node, why))

    def _describe_input(
        self, node: Node, buffer: Buffer, is_written: bool, is_donated: bool
    ) -> None:
        if why := self._aliases.why_pinned(node):
            buffer.read_only = f"{node.name} stays as it is: {why}"
            buffer.first_write = 0 if is_written else None
        elif is_donated and not is_written:
            buffer.is_donated = True
        elif not is_written:
            buffer.read_only = f"the graph does not write to {node.name}"

    def _value(self, node: Node) -> Any:
        form, why = self._aliases.forms[node], self._aliases.why_pinned(node)
        if isinstance(form, Compute):
            return self._computed(node, form, why)
        if isinstance(form, Unknown):
            call = self.placement.keep(node, True)
            if _is_copy(node):
                call.reason = (
                    "its operands or results have no plain strides, or may alias"
                )
            return call
        if why and not node.meta.get("restored"):
            return self._pinned(node, form, why)
        if isinstance(form, ViewOf):
            return self._borrowed(node, form) if form.copies else self._view(node, form)
        try:
            if isinstance(form, WriteBack):
                return self.writes.write_back(form)
            if self._for_inductor:
                inductor.check(node, form, self.placement.values)
            if isinstance(form, Update):
                return self.writes.update(node, form)
            if why:
                raise Unsafe(why)
            return self._overwritten(node, form) or self.writes.scatter(node, form)
        except Unsafe as unsafe:
            return self._out_of_place(node, form, str(unsafe))

    def _computed(self, node: Node, form: Compute, why: str | None) -> Any:
        # A view with several outputs is called only if one of them needs that.
        if node.users and all(self._is_piece(user) for user in node.users):
            return NotImplemented
        call = self.placement.keep(
            node, form.minds_strides or bool(why), form.positioned
        )
        if form.why or _is_copy(node):
            unknown = (
                "no mutation or view is known for it. Is its module in `libraries`?"
            )
            call.reason = form.why or why or (None if is_aten(node.target) else unknown)
        if node.target in LAYOUT_QUERIES:
            answer = call.target(*fakes(call.args))
            if not statically_known_true(answer == example(node)):
                operand = node.all_input_nodes[0]
                why = f"{node.name} reads the layout of {operand.name}"
                self.placement.to_pin.append((operand, why))
        if is_size(node) and self._liveness.is_free(node):
            self.memory.calls.pop()  # like a view, it comes when it is used
        return call

    def _is_piece(self, node: Node) -> bool:
        is_view = isinstance(self._aliases.forms.get(node), ViewOf)
        return is_view and node.target is operator.getitem

    def _keep(self, node: Node, form: Any, is_exact: bool, why: str) -> Any:
        positioned = form.positioned if isinstance(form, Update) else ()
        if (
            isinstance(form, ViewOf | Scatter)
            and form.step
            and form.step.needs == "offset"
        ):
            positioned = [form.base]
        call = self.placement.keep(node, is_exact, positioned)
        call.reason = why
        if self._is_piece(node) and _is_copy(node.all_input_nodes[0]):
            call.args[0].reason = why
        return call

    def _pinned(self, node: Node, form: Any, why: str) -> Any:
        call = self._keep(node, form, True, why)
        if isinstance(form, WriteBack):
            self.inputs[form.target].is_copied_to = True
        if self._aliases.roots[node] is not node:
            call.buffer = self.placement.values[self._aliases.roots[node]].buffer
            call.reason = why if isinstance(form, WriteBack) else None
        return call

    def _out_of_place(self, node: Node, form: Any, why: str) -> Any:
        if isinstance(form, WriteBack):
            self.placement.to_pin.append((form.target, why))
            return self.placement.values[form.target]
        if isinstance(form, Update):
            return self._keep(node, form, minds_strides(form.op), why)
        pinned = self._aliases.why_pinned(node)
        is_stored = node in self._liveness.stored and not pinned
        if is_stored and (source := self._overwritten(node, form, is_forced=True)):
            return source
        base, step = self.placement.values[form.base], form.step
        is_simple = step is None or (step.needs == "any" and is_aten(step.op))
        is_whole = base is base.root and not self._aliases.why_pinned(form.base)
        if self._for_inductor:
            is_simple = is_simple and node.meta.get("restored") and base.is_lowered
        if is_simple and (node.meta.get("restored") or not is_whole):
            place = self.writes.scatter_to_copy(node, form, why)
            place.buffer.read_only = pinned
            return place
        return self._keep(node, form, True, why)

    def _view(self, node: Node, form: ViewOf) -> Any:
        base = self.placement.for_step(form.base, form.step)
        place = self.placement.view_of(node, form, base)
        root = self._aliases.roots[node]
        if is_external(root) and base is not self.placement.values[form.base]:
            place = None  # A view of a copy would not alias the input.
        is_reshape = form.step is not None and form.step.needs == "contiguous"
        if place is None and is_reshape and not is_external(root):
            why = f"{node.name} cannot be taken with the strides that {form.base.name} has now"
            place = self.placement.view_of(
                node, form, self.memory.contiguous_copy(base, why)
            )
        if place is None:
            why = f"the elements of {node.name} are not known"
            self.placement.to_pin.append((root, why))
            return self._keep(node, form, True, why)
        return place

    def _borrowed(self, node: Node, form: ViewOf) -> Any:
        """A copy is read from its base, until a write to that gets in the way."""
        base, step = self.placement.values[form.base], form.step
        why = self._aliases.why_pinned(form.base)
        if step is None and node not in self._liveness.stored:
            if not same_layout(base.value, example(node)):
                why = "it changes the strides"
        elif step is not None and step.op.namespace != "aten" and base.requires_grad:
            why = "its base requires grad, and the view may have no derivative"
        if self._for_inductor and node.target is inductor.OPAQUE_COPY:
            why = "it keeps Inductor from fusing a read into a write"
        elif node.meta.get("is_kept"):
            why = "it keeps Inductor from reordering two writes"
        if why is None:
            base = self.placement.for_step(form.base, step)
            if place := self.placement.view_of(node, form, base):
                place.buffer.is_lent = True
                return place
        is_exact = step is None or step.needs != "any"
        why = why or f"the strides of {form.base.name} rule out the view"
        return self._keep(node, form, is_exact and step is not None, why)

    def _overwritten(
        self, node: Node, form: Scatter, is_forced: bool = False
    ) -> PlannedTensor | None:
        """A value that replaces all of its base is read from where it is.

        Unless `is_forced`, only where that keeps the strides and a write would not be better.
        """
        source, base = self.placement.get((form.source, form.base))
        if not isinstance(source, PlannedTensor) or self._aliases.why_pinned(
            form.source
        ):
            return None
        destination = self._liveness.destinations.get(node)
        if (
            destination is not None
            and base.buffer.external is destination
            and not is_forced
        ):
            return None
        if not same_type(source.value, base.value) or node in self._liveness.returned:
            return None
        if form.step is not None:
            region = self.placement.replaced_in(form.base, form.step)
            if region is None or not same_elements(region.value, base.value):
                return None
        if not (is_forced or same_layout(source.value, example(node))):
            return None
        source.buffer.is_lent = True
        self.writes.typed.append(node)
        return source


def _is_copy(node: Node) -> bool:
    """By its name, whether it stands for a view or a write."""
    name = name_of(node).partition(".")[0]
    return name.endswith(_COPYING) or bool(auto_functionalized_version(node.target))
