"""Where Inductor may put each value: a scatter in its target, a view in its base."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import fx

from ....compat.backends import trying_on, written_parts
from ....compat.fx_graphs import (
    is_higher_order,
)
from ....compat.sizes import statically_known_true
from ....core.geometry import Geometry, geometry_of
from .nodes import (
    geometry,
    same_shape,
    value_of,
    viewed,
)

aten = torch.ops.aten


VIEW_OF_SCATTER = {
    aten.select_scatter.default: aten.select.int,
    aten.slice_scatter.default: aten.slice.Tensor,
    aten.diagonal_scatter.default: aten.diagonal.default,
    aten.as_strided_scatter.default: aten.as_strided.default,
}
BY_INDEX = {aten.index_put.default, aten._unsafe_index_put.default}


class Writes:
    """A value's home is the first tensor of its memory. `final` are the writes to `inputs`."""

    def __init__(self, graph: fx.Graph) -> None:
        self.graph = graph
        self.final = [
            node
            for node in graph.find_nodes(op="call_function", target=aten.copy_.default)
            if node.all_input_nodes[0].op == "placeholder"
        ]
        self.homes: dict[fx.Node, fx.Node] = {}
        # The values that are not in their home unless a scatter is done in place.
        self.stored: set[fx.Node] = set()
        for node in graph.nodes:
            target = target_of(node)
            source = viewed(node) or target
            self.homes[node] = self.homes[source] if source else node
            if target or source in self.stored:
                self.stored.add(node)
        self.changed = {self.homes[node] for node in self.stored}
        self.inputs = {write.args[0] for write in self.final}

    def written_by(self, node: fx.Node) -> list[tuple[fx.Node, Geometry | None]]:
        """Each target, and the elements of it that are written, if those are known."""
        if is_higher_order(node.target):
            return [(base, _window(base, *view)) for base, *view in written_parts(node)]
        first: Any = node.args[0] if node.args else None
        if node.target in VIEW_OF_SCATTER:
            return [
                (first, _window(first, VIEW_OF_SCATTER[node.target], node.args[2:]))
            ]
        if node in self.final or node.target in BY_INDEX:
            return [(first, geometry(first))]
        return []


def _window(base: fx.Node, view: Any, arguments: Any) -> Geometry | None:
    if view is None:
        return geometry(base)
    try:
        with trying_on(value_of(base)):
            part = view(value_of(base), *fx.map_arg(arguments, value_of))
    except RuntimeError:  # A bound depends on data.
        return None
    return geometry_of(part, guards=False)


def target_of(node: fx.Node) -> Any:
    """The value whose memory this one may take over."""
    if node.target in VIEW_OF_SCATTER or node.target in BY_INDEX:
        return node.args[0]
    call: Any = node.args[0] if node.target is operator.getitem else None
    if call is None or not is_higher_order(call.target):
        return None
    bases = call.kwargs.get("_all_bases") or [base for base, *_ in written_parts(call)]
    index: Any = node.args[1]
    if isinstance(index, str):
        return call.kwargs["kwargs"][index]
    position = index - len(value_of(call)) + len(bases)
    return bases[position] if 0 <= position < len(bases) else None


def updates(value: Any, start: fx.Node) -> list[fx.Node]:
    """The views and the partial writes that lead from `start` to `value`, if any do."""
    chain = []
    while isinstance(value, fx.Node) and value is not start:
        chain.append(value)
        call: Any = value.args[0] if value.target is operator.getitem else value
        earlier = viewed(value) or target_of(value)
        if earlier is None and is_higher_order(call.target):
            alike = (n for n in call.all_input_nodes if same_shape(n, value))
            earlier = next(alike, None)
        elif earlier is None and "scatter" in str(value.target):
            earlier = value.args[0]
        value = earlier
    return chain if value is start else []


def is_masked_fill(node: fx.Node) -> bool:
    if node.target not in BY_INDEX:
        return False
    operands: Any = fx.map_arg(node.args[1:3], value_of)
    indices, value = operands
    dtypes = [getattr(index, "dtype", None) for index in indices]
    is_mask = dtypes in ([torch.bool], [torch.uint8])
    return is_mask and statically_known_true(value.numel() == 1)
