"""Edit a graph so that it does what a plan says. Nodes that stay are the same objects."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.fx import Graph, Node

from ...compat.fx_graphs import is_operator
from . import inductor
from .memory import PlannedNode, fakes, mapped
from .normalize import OF_ONE_CALL, REASON, example
from .options import Options


def rewrite(graph: Graph, calls: list[PlannedNode], options: Options) -> None:
    old = {node: node.meta for node in graph.nodes}
    unused, output = dict.fromkeys(old), graph.output_node()
    nodes, pending = dict[PlannedNode, Node](), calls[::-1]
    while pending:
        call, operands = pending[-1], list[PlannedNode]()
        mapped(operands.append, (call.args, call.kwargs))
        if missing := [operand for operand in operands if operand not in nodes]:
            pending += reversed(missing)
        elif pending.pop() not in nodes:
            node = call.origin
            if call.target is node.target and node in unused:
                del unused[node]
                output.prepend(node)
            else:
                with graph.inserting_before(output):
                    name = str(call.target.__name__).partition(".")[0]
                    node = graph.create_node("call_function", call.target, name=name)
            args, kwargs = mapped(nodes.__getitem__, (call.args, call.kwargs))
            node.args, node.kwargs = tuple(args), dict(kwargs)
            node.meta, nodes[call] = _meta(call, old[call.origin]), node
    for node in reversed(unused):
        graph.erase_node(node)
    for node in reversed(graph.nodes):
        is_body = node.op == "get_attr" and not isinstance(example(node), Tensor)
        if (node.meta.pop("stand_in", False) or is_body) and not node.users:
            graph.erase_node(node)
    if options.for_inductor:
        inductor.finish(graph, options.table)


def _meta(call: PlannedNode, old: dict[str, Any]) -> dict[str, Any]:
    origin = call.origin
    is_same = call.target is origin.target
    if is_same and origin.op in ("placeholder", "get_attr", "output"):
        return old
    stale = "val", "tensor_meta", "restored", REASON, *(() if is_same else OF_ONE_CALL)
    meta = {key: value for key, value in old.items() if key not in stale}
    if call.value is not None or "val" in old:
        meta["val"] = call.value
    if call.reason:
        meta[REASON] = call.reason
    is_restored = is_operator(call.target) and call.target.namespace != "aten"
    if is_restored and not is_same and "eager_input_vals" in old:
        # Inductor gives a custom operator the strides of these.
        args, kwargs = fakes((call.args, call.kwargs))
        names = (argument.name for argument in call.target._schema.arguments)
        eager = old["eager_input_vals"][1]
        meta["eager_input_vals"] = (
            tuple(eager.get(name, arg) for arg, name in zip(args, names, strict=False)),
            {name: eager.get(name, value) for name, value in kwargs.items()},
        )
    return meta
