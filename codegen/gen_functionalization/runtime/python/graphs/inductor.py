"""What Inductor needs of a graph, to be fast and to be right."""

from __future__ import annotations

import operator
from collections.abc import Collection

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from .. import compat
from .capture import Plan
from .epilogue import Write
from .tidying import is_view, results_of

aten = torch.ops.aten


def with_writes_handed_on(plan: Plan) -> Plan:
    """End the graph with a `copy_` into each written input, which Inductor does in place."""
    graph = plan.graph.graph
    output = graph.output_node()
    inputs = dict(zip(plan.inputs, graph.find_nodes(op="placeholder"), strict=True))
    results = dict(zip(plan.results, results_of(graph), strict=True))
    writes, steps = {}, []
    for step in plan.steps:
        if type(step) is Write and step.is_counted and _has_size(inputs, results, step):
            writes[inputs[step.target]] = results.pop(step.value)
        else:
            steps.append(step)
    if not writes:
        return plan

    holders = _possible_holders(graph, writes)
    for target, value in writes.items():
        value = _copied(value) if holders.get(value, set()) - {target} else value
        with graph.inserting_before(output):
            write = graph.call_function(aten.copy_.default, (target, value))
        write.meta["val"] = target.meta["val"]
    output.args = (tuple(_copied(n) if n in holders else n for n in results.values()),)
    plan.graph.recompile()
    return plan._replace(results=list(results), steps=steps)


def _has_size(
    inputs: dict[int, fx.Node], results: dict[int, fx.Node], write: Write
) -> bool:
    """False where the program has grown the input's storage."""
    return _same_count(inputs[write.target], results[write.value])


def _same_count(first: fx.Node, second: fx.Node) -> bool:
    a, b = first.meta.get("val"), second.meta.get("val")
    if not (isinstance(a, Tensor) and isinstance(b, Tensor)):
        return False
    return statically_known_true(a.numel() == b.numel())


def _possible_holders(
    graph: fx.Graph, written: Collection[fx.Node]
) -> dict[fx.Node, set[fx.Node]]:
    """The written inputs in whose memory Inductor might leave each value.

    It drops clones, and scatters into any input that is overwritten later. It does not
    notice when such a value is still needed after that.
    """
    holders = {node: {node} for node in written}
    for node in graph.nodes:
        is_alias = is_view(node) or _passes_tensors_on(node)
        for operand in node.all_input_nodes:
            if operand in holders and (is_alias or _same_count(operand, node)):
                holders.setdefault(node, set()).update(holders[operand])
    return holders


def _passes_tensors_on(node: fx.Node) -> bool:
    """Inductor runs the custom operator inside `auto_functionalized` in place, too."""
    is_higher_order = isinstance(node.target, compat.HigherOrderOperator)
    return is_higher_order or node.target is operator.getitem


def _copied(node: fx.Node) -> fx.Node:
    """A copy that Inductor keeps, and fuses like a clone."""
    if not isinstance(node.meta["val"], Tensor):
        return node
    graph = node.graph
    after = max(node, graph.find_nodes(op="placeholder")[-1])
    with graph.inserting_after(after):
        copy = graph.call_function(aten.flip.default, (node, []))
    copy.meta["val"] = torch.empty_like(node.meta["val"])
    return copy
