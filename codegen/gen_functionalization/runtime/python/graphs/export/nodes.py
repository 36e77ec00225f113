"""Questions about FX nodes, and the tidying of a traced graph."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import fx

from ...compat.operators import name_of
from ...core.library import Library, signature_of

_ORIGIN = ("stack_trace", "nn_module_stack", "source_fn_stack", "torch_fn", "custom")


def graphs_in(module: fx.GraphModule) -> Iterator[fx.GraphModule]:
    """Itself, and the bodies of its higher-order operators."""
    return (each for each in module.modules() if isinstance(each, fx.GraphModule))


def bodies_of(node: fx.Node) -> list[fx.GraphModule]:
    names = [str(n.target) for n in node.all_input_nodes if n.op == "get_attr"]
    found = [getattr(node.graph.owning_module, name, None) for name in names]
    return [body for body in found if isinstance(body, fx.GraphModule)]


def results_of(graph: fx.Graph) -> list[Any]:
    results: Any = graph.output_node().args[0]
    return list(results) if isinstance(results, (list, tuple)) else [results]


def name_of_target(node: fx.Node) -> str:
    """Without namespace and overload."""
    return str(getattr(node.target, "__name__", "")).partition(".")[0]


def arguments_of(node: fx.Node) -> dict[str, Any]:
    """Of an operator's call, by name and with the defaults."""
    op: Any = node.target
    values = signature_of(op).flatten(tuple(node.args), node.kwargs)
    return {
        a.name: value for a, value in zip(op._schema.arguments, values, strict=True)
    }


def has_tag(node: fx.Node, tag: torch.Tag) -> bool:
    return tag in getattr(node.target, "tags", ())


def is_view(node: fx.Node) -> bool:
    """Or the copying form of one."""
    is_copy = has_tag(node, torch.Tag.view_copy) and "scatter" not in name_of_target(
        node
    )
    return is_copy or getattr(node.target, "is_view", False)


def ancestors(
    nodes: Iterable[fx.Node],
    operands: Callable[[fx.Node], Iterable[fx.Node]] = lambda n: n.all_input_nodes,
) -> set[fx.Node]:
    """The nodes themselves, and all that they are computed from."""
    waiting, found = list(nodes), set()
    while waiting:
        if (node := waiting.pop()) not in found:
            found.add(node)
            waiting += operands(node)
    return found


def _has_effect(node: fx.Node) -> bool:
    """An operator without results is there for its effect, and a random one has its own."""
    schema = getattr(node.target, "_schema", None)
    if schema and (
        not schema.returns or has_tag(node, torch.Tag.nondeterministic_seeded)
    ):
        return True
    objects = (n.meta.get("val") for n in node.all_input_nodes)
    inner = (n for body in bodies_of(node) for n in body.graph.nodes)
    return (
        node.is_impure()
        or any(
            hasattr(item, "class_fqn") or hasattr(item, "real_obj") for item in objects
        )
        or any(n.op == "call_function" and _has_effect(n) for n in inner)
    )


def remove_dead_nodes(module: fx.GraphModule, kept: Collection[fx.Node]) -> None:
    for each in graphs_in(module):
        for node in reversed(each.graph.nodes):
            if not (node.users or node in kept or _has_effect(node)):
                each.graph.erase_node(node)
        each.recompile()


def attribute_write_backs(graph: fx.Graph, libraries: Sequence[Library]) -> None:
    """The pass writes a view back when its base is next read, or after the last line.

    Such a node moves up to the write that it belongs to, and takes its line and module.
    """
    views = [view for library in libraries for view in library.views.values()]
    scatters = {view.inverse_op.name for view in views if view.inverse == "scatter"}
    calls = [node for node in graph.nodes if node.op == "call_function"]
    for node in calls:
        sources = node.meta.get("from_node")
        is_scatter = (
            hasattr(node.target, "_schema") and name_of(node.target) in scatters
        )
        is_late = not sources or (is_scatter and "scatter" not in sources[0].target)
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
