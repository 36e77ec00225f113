"""From a functional graph to one that writes in place, and what that assumes of its inputs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from ...compat.bindings import tree_leaves
from ...compat.fx_graphs import fake_mode_among, switches_mode, trying_on_fakes
from . import layouts
from .aliases import Aliases, is_external
from .assumptions import Input, input_of, neighbours, overlap
from .memory import in_mode
from .normalize import attribute, example, normalize
from .planner import plan
from .rewrite import graph_of
from .table import Table


class Rewritten(NamedTuple):
    """`inputs` goes by the old nodes. Those in `side_by_side` were seen to share a storage."""

    graph: Graph
    inputs: dict[Node, Input]
    side_by_side: set[Node]


def requires_grad(node: Node) -> bool:
    # A traced value is detached, so only its description knows.
    facts = example(node), node.meta.get("tensor_meta")
    return any(getattr(each, "requires_grad", False) for each in facts)


def rewrite(
    module: GraphModule,
    graph: Graph,
    table: Table,
    real: Mapping[Node, Any],
    keeps_backward: bool,
) -> Rewritten:
    """`graph` is a copy of the module's, to edit. `real` has the inputs that are at hand."""
    calls = [node for node in graph.nodes if node.op.startswith("call")]
    if calls and not any("val" in node.meta for node in calls):
        raise ValueError(
            "reinplace needs the example values that make_fx and torch.export leave in"
            " node.meta['val'], and this graph has none. Trace it again with make_fx."
        )
    normalize(module, graph, table)
    externals = [node for node in graph.nodes if is_external(node)]
    real = {
        **real,
        **{n: attribute(module, n) for n in externals if n.op == "get_attr"},
    }
    real = {node: value for node, value in real.items() if layouts.is_plain(value)}
    tracked = {
        n
        for n in externals
        if requires_grad(n) or (n in real and real[n].requires_grad)
    }
    fake_mode = fake_mode_among(tree_leaves(example(list(graph.nodes))))
    with trying_on_fakes(fake_mode):
        for node, tensor in real.items():
            if node.op == "get_attr":
                node.meta["val"] = in_mode(tensor, fake_mode)
        aliases = Aliases(module, graph, table)
    if any(switches_mode(node.target) for node in calls):
        aliases.pin(graph.nodes, "the graph switches grad mode or autocast")
    traced = {
        node: example(node) for node in externals if layouts.is_plain(example(node))
    }
    # Its views would count as one where they only show the same elements in this trace.
    repeating = [node for node, value in traced.items() if layouts.may_repeat(value)]
    aliases.pin(repeating, "its elements may share memory")
    side_by_side = _pin_overlapping(aliases, real) | _pin_overlapping(aliases, traced)
    with trying_on_fakes(fake_mode):
        result = plan(aliases, fake_mode, tracked, keeps_backward)
        inputs = {
            node: input_of(
                buffer,
                node in aliases.pinned,
                aliases.by_position,
                node in tracked and not result.spoils_backward,
            )
            for node, buffer in result.inputs.items()
            if node.users
        }
    return Rewritten(graph_of(result.calls), inputs, side_by_side)


def _pin_overlapping(aliases: Aliases, tensors: Mapping[Node, Tensor]) -> set[Node]:
    """An input that is written keeps its final copy if it is known to overlap another one."""
    nodes = [node for node in tensors if node.users]
    written, side_by_side = aliases.all_written(), set()
    for i, j in neighbours([tensors[node] for node in nodes], [True] * len(nodes)):
        a, b = nodes[i], nodes[j]
        if a in written or b in written:
            side_by_side |= {a, b}
            if (
                a in aliases.pinned
                or b in aliases.pinned
                or overlap(tensors[a], tensors[b])
            ):
                aliases.pin([a, b], f"the inputs {a.name} and {b.name} overlap")
    return side_by_side
