"""Results alias the inputs and one another as they did, and have the same strides."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node

from .aliases import Aliases, is_external
from .forms import ViewOf, WriteBack
from .layouts import geometry
from .memory import Buffer, PlannedNode, PlannedTensor
from .normalize import example
from .placement import Placement

aten = torch.ops.aten


class Results:
    def __init__(self, aliases: Aliases, placement: Placement) -> None:
        self._aliases, self._placement = aliases, placement
        self._memory = placement.memory

    def add_output(self, node: Node) -> None:
        by_root: dict[Node, list[Node]] = {}
        for result in node.all_input_nodes:
            by_root.setdefault(self._aliases.roots[result], []).append(result)
        results = dict[Node, Any]()
        # A donated input that is returned itself has no room for another result.
        inputs = (self._placement.values[root] for root in by_root if is_external(root))
        taken = {each.buffer for each in inputs if isinstance(each, PlannedTensor)}
        for root, views in by_root.items():
            place = self._placement.values[root]
            if (
                is_external(root)
                or self._aliases.why_pinned(root)
                or not isinstance(place, PlannedTensor)
            ):
                results |= {view: self._placement.values[view] for view in views}
                continue
            self._memory.origin = root
            if why := _why_not_returned(root, place, taken):
                if (
                    len(views) == 1
                    and not geometry(example(views[0])).may_overlap_itself
                ):
                    root, place = views[0], self._placement.values[views[0]]
                place = self._memory.copy(place, self._placement.traced(root), why)
            taken.add(place.buffer)
            held = {root: place}
            results |= {view: self._retaken(view, held) for view in views}
        self._memory.origin = node
        args = torch.fx.node.map_arg(node.args, self._distinct(results).__getitem__)
        self._memory.call(node.target, args, {}, None)

    def _retaken(self, node: Node, held: dict[Node, PlannedTensor]) -> PlannedTensor:
        chain = []
        while node not in held:
            form = self._aliases.forms[node]
            assert isinstance(form, ViewOf)
            chain.append((node, form))
            node = form.base
        for node, form in reversed(chain):
            self._memory.origin = node
            place = self._placement.view_of(node, form, held[form.base])
            if place is None:
                self._placement.to_pin.append(
                    (node, f"{node.name} depends on its strides")
                )
            held[node] = place or held[form.base]
        return held[node]

    def _distinct(self, results: dict[Node, Any]) -> dict[Node, Any]:
        """Results that were different tensors stay so, for a caller that reshapes one."""
        seen: set[PlannedTensor] = set()
        for node, place in results.items():
            if not isinstance(place, PlannedTensor) or isinstance(
                self._aliases.forms.get(node), WriteBack
            ):
                continue
            is_input = place is place.root and place.buffer.owner is not None
            if place in seen or (is_input and not is_external(node)):
                results[node] = PlannedNode(
                    node, aten.alias.default, (place,), {}, place.value
                )
            seen.add(place)
        return results


def _why_not_returned(
    root: Node, place: PlannedTensor, taken: set[Buffer]
) -> str | None:
    if owner := place.buffer.owner:
        return f"the result {root.name} must not share memory with {owner.name}"
    if place.buffer in taken:
        return f"the result {root.name} must not share memory with another one"
    if not place.can_be_returned_as(example(root)):
        return f"the result {root.name} keeps its strides and a storage of its own"
    return None
