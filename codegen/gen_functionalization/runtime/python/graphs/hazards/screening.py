"""Tell from Dynamo's graph whether Inductor could meet any hazard that `inductor` looks for.

If not, Inductor gets no pass of ours, and so shares its cache with plain torch.compile.
"""

from __future__ import annotations

import re

from torch import fx

from ...compat.operators import name_of
from .nodes import name_of_target
from .replay import Replay

_PARTIAL = re.compile("scatter|put|index_[acfr]|copy_")
_LOOPS = ("while_loop", "scan")
_ARITHMETIC = re.compile("^_*r?(add|sub|mul|div|true_?div|pow)")
_COPIES = re.compile(
    r"^(clone|to|type|contiguous|cat|concat\w*|repeat|pad|ceil|floor|round|trunc)\b"
)
_FILLS = re.compile("_like|^new_")


def needs_watching(replay: Replay) -> bool:
    for write in (write for each in replay.storages for write in each.writes):
        if write.op is None or write.alias.path or write.op.namespace != "aten":
            return True
    for each in (each for each in replay.storages if each.slots and each.writes):
        if not {write.node for write in each.writes}.issuperset(each.users):
            return True  # What is written may be computed from the input, lazily.
    if any(_PARTIAL.search(name_of(op)) for op in replay.operators()):
        return True
    if any(name_of_target(node) in _LOOPS for node in replay.bodies):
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
    origin, operands = storage.origin, storage.origin.all_input_nodes
    if storage.writes or _is_constant(origin, replay):
        return True
    if _COPIES.match(name_of_target(origin)):
        return any(_may_fold(operand, replay) for operand in operands[:1])
    is_neutral = any(x in (0, 1) for x in origin.args) or any(
        _is_constant(operand, replay) for operand in operands
    )
    return is_neutral and bool(_ARITHMETIC.match(name_of_target(origin)))


def _is_constant(node: fx.Node, replay: Replay, depth: int = 4) -> bool:
    if node not in replay.aliases:
        return node.op != "placeholder" and not replay.operands_of(node)
    storage = replay.aliases[node].storage
    if storage.slots or not depth:
        return False
    return bool(_FILLS.search(name_of_target(storage.origin))) or all(
        _is_constant(operand, replay, depth - 1)
        for operand in storage.origin.all_input_nodes
    )
