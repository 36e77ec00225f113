"""Make a traced graph fit to hand on: no dead node, and each at a line of the user's."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import fx

from ..compat.operators import name_of
from ..core.geometry import geometry_of
from ..core.library import Library

_ORIGIN = ("stack_trace", "nn_module_stack", "source_fn_stack", "torch_fn", "custom")


def graphs_in(module: fx.GraphModule) -> Iterator[fx.GraphModule]:
    """Itself, and the bodies of its higher-order operators."""
    return (each for each in module.modules() if isinstance(each, fx.GraphModule))


def results_of(graph: fx.Graph) -> list[Any]:
    results: Any = graph.output_node().args[0]
    return list(results)


def name_of_target(node: fx.Node) -> str:
    """Empty for all but operators."""
    return name_of(node.target) if hasattr(node.target, "_schema") else ""


def has_tag(node: fx.Node, tag: torch.Tag) -> bool:
    return tag in getattr(node.target, "tags", ())


def is_random(node: fx.Node) -> bool:
    return has_tag(node, torch.Tag.nondeterministic_seeded)


def is_view(node: fx.Node) -> bool:
    """Or the copying form of one."""
    return getattr(node.target, "is_view", False) or has_tag(node, torch.Tag.view_copy)


def has_effect(node: fx.Node) -> bool:
    """An operator without results is there for its effect, and a random one has its own."""
    schema = getattr(node.target, "_schema", None)
    if schema is not None and (not schema.returns or is_random(node)):
        return True
    module = node.graph.owning_module
    bodies = [
        getattr(module, str(operand.target), None)
        for operand in node.all_input_nodes
        if operand.op == "get_attr"
    ]
    return node.is_impure() or any(
        inner.op == "call_function" and has_effect(inner)
        for body in bodies
        if isinstance(body, fx.GraphModule)
        for inner in body.graph.nodes
    )


def ancestors(nodes: Iterable[fx.Node]) -> set[fx.Node]:
    """The nodes themselves, and all that they are computed from."""
    waiting, found = list(nodes), set()
    while waiting:
        if (node := waiting.pop()) not in found:
            found.add(node)
            waiting += node.all_input_nodes
    return found


def remove_dead_nodes(module: fx.GraphModule, kept: Collection[fx.Node] = ()) -> None:
    for each in graphs_in(module):
        for node in reversed(each.graph.nodes):
            if not (node.users or node in kept or has_effect(node)):
                each.graph.erase_node(node)
        each.recompile()


def remove_aliases(graph: fx.Graph, libraries: Sequence[Library]) -> None:
    """Drop the views that only matter to autograd, from a graph that it will not see."""
    names = {
        name
        for library in libraries
        for view in library.views.values()
        if view.inverse in ("identity", "detach") and view.name.startswith("aten::")
        for name in (view.name, view.copy.name)
    }
    for node in graph.nodes:
        # The pass spells `detach` as a view with the same dtype, where it removes views.
        is_retyped = node.target is torch.ops.aten.view_copy.dtype
        if (is_retyped or name_of_target(node) in names) and _lies_as_operand(node):
            node.replace_all_uses_with(node.args[0])
            graph.erase_node(node)


def _lies_as_operand(node: fx.Node) -> bool:
    own, operand = node.meta["val"], node.all_input_nodes[0].meta["val"]
    if own.layout is not torch.strided:
        return True
    return geometry_of(own).same_as(geometry_of(operand))


def attribute_write_backs(graph: fx.Graph, libraries: Sequence[Library]) -> None:
    """The pass writes a view back when its base is next read, or after the last line.

    Such a node moves up to the write that it belongs to, and takes its line and module.
    """
    scatters = {
        view.inverse_op.name
        for library in libraries
        for view in library.views.values()
        if view.inverse == "scatter"
    }
    calls = [node for node in graph.nodes if node.op == "call_function"]
    for node in calls:
        sources = node.meta.get("from_node")
        is_late = not sources or (
            name_of_target(node) in scatters and "scatter" not in sources[0].target
        )
        operands = [n for n in node.all_input_nodes if n.meta.get("from_node")]
        if is_late and operands:
            take_origin(node, max(operands))
            max(node.all_input_nodes).append(node)
    for node in reversed(calls):
        users = [user for user in node.users if user.op == "call_function"]
        if users and not node.meta.get("from_node"):
            take_origin(node, min(users))
    placed = [node for node in calls if node.meta.get("from_node")]
    for node in calls if placed else ():
        if not node.meta.get("from_node"):
            take_origin(node, max((n for n in placed if n < node), default=placed[0]))


def take_origin(node: fx.Node, source: fx.Node) -> None:
    for key in (*_ORIGIN, "from_node"):
        if key in source.meta:
            node.meta[key] = source.meta[key]
