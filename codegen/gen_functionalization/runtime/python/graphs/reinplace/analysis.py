"""From a functional graph to a plan that writes in place, and what that assumes of its inputs."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor
from torch.fx import Graph, Node

from ...compat.bindings import tree_leaves
from ...compat.fx_graphs import fake_mode_among, switches_mode, trying_on_fakes
from ...core.overlap import overlapping_tensors
from .aliases import Aliases, is_external
from .assumptions import Analysis, input_of
from .control_flow import ControlFlow
from .layouts import geometry, has_geometry
from .memory import in_mode
from .normalize import attribute, example, normalize
from .options import Options
from .planner import plan


def requires_grad(node: Node) -> bool:
    # A traced value is detached, so only its description knows.
    facts = example(node), node.meta.get("tensor_meta")
    return any(getattr(each, "requires_grad", False) for each in facts)


def analyse(
    module: Any,
    graph: Graph,
    options: Options,
    real: Mapping[Node, Any] = {},
    donated: Collection[Node] = (),
    tracked: Collection[Node] = (),
    pinned: Collection[Node] = (),
) -> Analysis:
    """Normalizes `graph`, whose attributes are those of `module`.

    `real` has the inputs that are at hand. Those in `tracked` may require grad whatever
    their examples say, and those in `pinned` may lie otherwise than their examples.
    """
    calls = [node for node in graph.nodes if node.op.startswith("call")]
    if calls and not any("val" in node.meta for node in calls):
        raise ValueError(
            "reinplace needs the example values that make_fx and torch.export leave in"
            " node.meta['val'], and this graph has none. Trace it again with make_fx."
        )
    attributes = {n: attribute(module, n) for n in graph.find_nodes(op="get_attr")}
    real = {n: v for n, v in {**real, **attributes}.items() if has_geometry(v)}
    externals = [node for node in graph.nodes if is_external(node)]
    tracked = {
        n
        for n in (externals if options.may_record else ())
        if n in tracked or requires_grad(n) or (n in real and real[n].requires_grad)
    }.difference(donated)
    fake_mode = fake_mode_among(tree_leaves(example(list(graph.nodes))))
    with trying_on_fakes(fake_mode):
        for node in real.keys() & attributes:
            node.meta["val"] = in_mode(real[node], fake_mode)
        normalize(module, graph, options.table)
        flow = ControlFlow(module, options, analyse)
        aliases = Aliases(module, graph, options.table, flow.forms_of(graph, tracked))
    if any(switches_mode(node.target) for node in calls):
        aliases.pin(graph.nodes, "the graph switches grad mode or autocast")
    aliases.pin(pinned, "it may be laid out otherwise than when it was traced")
    traced = {node: example(node) for node in externals if has_geometry(example(node))}
    # Its views would count as one where they only show the same elements in this trace.
    repeating = [n for n, value in traced.items() if geometry(value).may_overlap_itself]
    aliases.pin(repeating, "its elements may share memory")
    written = aliases.all_written().union(donated)
    _pin_overlapping(aliases, real, written)
    _pin_overlapping(aliases, traced, written)
    with trying_on_fakes(fake_mode):
        planner = plan(aliases, fake_mode, options, tracked, donated)
    keeps_grad = () if planner.safety.spoils_backward else tracked
    inputs = {
        node: input_of(buffer, node in aliases.pinned, node in keeps_grad)
        for node, buffer in planner.inputs.items()
        if node.users
    }
    typed = planner.writes.typed + flow.typed
    without_grad = planner.writes.without_grad + flow.without_grad
    return Analysis(
        aliases,
        planner.memory.calls,
        inputs,
        tracked,
        typed,
        without_grad,
    )


def _pin_overlapping(
    aliases: Aliases, tensors: Mapping[Node, Tensor], written: set[Node]
) -> None:
    """An input that is written keeps its final copy if it is known to overlap another one."""
    nodes = [node for node in tensors if node.users]
    values = [tensors[node] for node in nodes]
    unbounded = {i for i, node in enumerate(nodes) if node in aliases.pinned}
    for i, j in overlapping_tensors(values, unbounded, guards=False):
        if written.intersection(pair := (nodes[i], nodes[j])):
            aliases.pin(pair, f"the inputs {pair[0].name} and {pair[1].name} overlap")
