"""Tell from Dynamo's graph whether Inductor could meet any hazard that `inductor` looks for.

If not, Inductor gets no pass of ours, and so shares its cache with plain torch.compile.
"""

from __future__ import annotations

from torch import fx

from ...compat.operators import name_of
from .replay import Replay

_PARTIAL = ("scatter", "put", "index_add", "index_copy", "index_fill", "index_reduce")
_ARITHMETIC = ("aten::add", "aten::sub", "aten::mul", "aten::div")
_COPIES = ("aten::clone", "aten::_to_copy", "aten::cat", "aten::repeat", "aten::pow")


def needs_watching(replay: Replay) -> bool:
    for write in (write for each in replay.storages for write in each.writes):
        if write.op is None or write.alias.path or write.op.namespace != "aten":
            return True
    names = set(map(name_of, replay.operators()))
    if any(word in name for name in names for word in (*_PARTIAL, "copy_")):
        return True
    results = replay.module.graph.output_node().all_input_nodes
    bodies = [body for each in replay.bodies.values() for body in each.values()]
    return any(_may_fold(n, replay) for n in results) or any(
        map(needs_watching, bodies)
    )


def _may_fold(node: fx.Node, replay: Replay) -> bool:
    """Whether constant folding may make this result the same tensor as another."""
    if node not in replay.aliases or replay.aliases[node].storage.slots:
        return False
    storage = replay.aliases[node].storage
    if storage.writes or _is_constant(storage.origin, replay):
        return True
    names = [name_of(op) for op in replay.calls.get(storage.origin, ())]
    operands = storage.origin.all_input_nodes
    if any(name.startswith(_COPIES) for name in names):
        return any(_may_fold(operand, replay) for operand in operands[:1])
    is_neutral = any(x in (0, 1) for x in storage.origin.args) or any(
        _is_constant(operand, replay) for operand in operands
    )
    return is_neutral and any(name.startswith(_ARITHMETIC) for name in names)


def _is_constant(node: fx.Node, replay: Replay, depth: int = 4) -> bool:
    if node not in replay.aliases:
        return node.op != "placeholder" and not replay.operands_of(node)
    storage = replay.aliases[node].storage
    names = [name_of(op) for op in replay.calls.get(storage.origin, ())]
    if storage.slots or not depth:
        return False
    if any("_like" in name or "::new_" in name for name in names):
        return True
    operands = storage.origin.all_input_nodes
    return all(_is_constant(operand, replay, depth - 1) for operand in operands)
