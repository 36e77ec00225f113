"""Split a trace of forward and backward into two graphs, and what one saves for the other."""

from __future__ import annotations

import operator
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
from torch import fx

from .tidying import (
    has_effect,
    is_random,
    is_view,
    remove_dead_nodes,
    results_of,
    take_origin,
)
from .tracing import SYMBOLS


class Backward(NamedTuple):
    """The graph takes `saved`, then the tangents. `needs` are each gradient's tangents."""

    graph: fx.GraphModule
    saved: list[fx.Node]
    needs: list[frozenset[int]]


def split_backward(
    joint: fx.GraphModule,
    later: Collection[fx.Node],
    tangents: Sequence[fx.Node],
    gradients: Sequence[fx.Node],
    checkpointed: Collection[fx.Node],
    written: Collection[fx.Node],
) -> Backward:
    """`later` are the nodes that autograd ran. What they use of the others is saved.

    That is what eager saves, but that a view is taken again from its base. The `written`
    placeholders will have changed by then.
    """
    needs = _tangents_of(joint.graph, tangents)

    def is_computed_there(node: fx.Node) -> bool:
        if node.op != "call_function":
            return node.op == "get_attr"
        if _is_symbol(node):
            return node in needs
        if node in later:
            return True
        if node.target is operator.getitem:
            return is_computed_there(node.all_input_nodes[0])
        is_cheap = is_view(node) or (node in checkpointed and not is_random(node))
        return is_cheap and not any(n in written for n in node.all_input_nodes)

    effects = [n for n in joint.graph.nodes if n in later and has_effect(n)]
    waiting, reached, saved = [*gradients, *effects], set(tangents), set()
    while waiting:
        node = waiting.pop()
        if node not in reached:
            reached.add(node)
            if is_computed_there(node):
                waiting += node.all_input_nodes
            else:
                saved.add(node)
    # A compiler needs each symbol in the sizes of what is saved.
    symbols = {
        node.meta["val"].node.expr: node
        for node in reversed(joint.graph.nodes)
        if node not in later and isinstance(node.meta.get("val"), torch.SymInt)
        if node.meta["val"].node.expr.is_symbol
    }
    ordered = sorted(saved | set(symbols.values()))
    graph = extract(joint, [*ordered, *tangents], gradients, reached)
    return Backward(graph, ordered, [needs.get(g, frozenset()) for g in gradients])


def without_tangents(
    backward: fx.GraphModule, missing: Collection[int], count: int
) -> fx.GraphModule:
    """For a call in which some of the last `count` inputs have no gradient to pass on.

    Zeros would stand for those, but zero times an infinite derivative is NaN.
    """
    inputs = backward.graph.find_nodes(op="placeholder")
    outputs = results_of(backward.graph)
    calls = {node for node in backward.graph.nodes if node.op != "output"}
    module = extract(backward, inputs, outputs, calls)
    graph = module.graph
    needs = _tangents_of(graph, graph.find_nodes(op="placeholder")[-count:])
    absent = {node for node, tangents in needs.items() if tangents.issubset(missing)}
    for node in graph.nodes:
        is_sum = node.target is torch.ops.aten.add.Tensor or node.op == "output"
        for operand in node.all_input_nodes if is_sum and node not in absent else ():
            if operand in absent:
                node.replace_input_with(operand, _zeros_like(operand))
    remove_dead_nodes(module)
    return module


def _zeros_like(node: fx.Node) -> fx.Node:
    value, graph = node.meta["val"], node.graph
    options = {"dtype": value.dtype, "device": value.device}
    user = min(node.users)
    with graph.inserting_before(user):
        zeros = graph.call_function(
            torch.ops.aten.zeros.default, ([*value.shape],), options
        )
    zeros.meta["val"] = value.new_empty(value.shape)
    take_origin(zeros, user if node.op == "placeholder" else node)
    return zeros


def _tangents_of(
    graph: fx.Graph, tangents: Sequence[fx.Node]
) -> dict[fx.Node, frozenset[int]]:
    """For each node that is computed from tangents, their numbers."""
    needs = {tangent: frozenset({index}) for index, tangent in enumerate(tangents)}
    for node in graph.nodes:
        found = [needs[operand] for operand in node.all_input_nodes if operand in needs]
        if found and node not in needs and node.op != "output":
            needs[node] = frozenset().union(*found)
    return needs


def extract(
    joint: fx.GraphModule,
    inputs: Sequence[fx.Node],
    outputs: Sequence[fx.Node],
    nodes: Collection[fx.Node],
) -> fx.GraphModule:
    """A graph of `nodes`, with a placeholder for each of `inputs`."""
    graph, copies = fx.Graph(), {}
    for node in inputs:
        copies[node] = graph.placeholder(node.name)
        copies[node].meta["val"] = node.meta.get("val")
    for node in joint.graph.nodes:
        if node in nodes and node not in copies:
            copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[node] for node in outputs))
    module = fx.GraphModule(joint, graph)
    remove_dead_nodes(module)
    return module


def _is_symbol(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), SYMBOLS)
