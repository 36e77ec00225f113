"""A plan as an FX graph."""

from __future__ import annotations

from torch.fx import Graph, Node

from .memory import Call, mapped

# The key of `node.meta` that says why a node copies.
REASON = "reinplace"


def graph_of(calls: list[Call]) -> Graph:
    graph, nodes = Graph(), dict[Call, Node]()
    pending = calls[::-1]
    while pending:
        call, operands = pending[-1], list[Call]()
        mapped(operands.append, (call.args, call.kwargs))
        if missing := [operand for operand in operands if operand not in nodes]:
            pending += reversed(missing)
        elif pending.pop() not in nodes:
            nodes[call] = _node(graph, call, nodes)
    return graph


def _node(graph: Graph, call: Call, nodes: dict[Call, Node]) -> Node:
    origin = call.origin
    args, kwargs = mapped(nodes.__getitem__, (call.args, call.kwargs))
    is_same = call.target is origin.target
    node = graph.create_node(
        origin.op if is_same else "call_function",
        call.target,
        tuple(args),
        dict(kwargs),
        origin.name if is_same else _name(call),
        origin.type if is_same else None,
    )
    node.meta = dict(origin.meta)
    if origin.op == "call_function" or not is_same:
        for stale in ("val", "tensor_meta", "restored", REASON):
            node.meta.pop(stale, None)
        if not is_same:
            node.meta.pop("original_aten", None)
            node.meta.pop("unbacked_bindings", None)
    if call.value is not None or ("val" in origin.meta and node.op != "output"):
        node.meta["val"] = call.value
    if call.reason:
        node.meta[REASON] = call.reason
    return node


def _name(call: Call) -> str:
    return str(call.target.__name__).partition(".")[0]
