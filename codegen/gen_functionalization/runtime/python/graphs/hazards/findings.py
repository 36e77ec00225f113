"""Apply the rules to a replayed graph and its bodies."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from ...compat.bindings import tree_leaves
from ...compat.operators import name_of
from ...core.arguments import tensors_in
from ...core.library import Library
from .accesses import Hazard, Storage, hazard_at
from .nodes import example_value, name_of_target
from .replay import Replay
from .rules import (
    BODY_RULES,
    CERTAIN_RULES,
    CUTS,
    RULES,
    GraphFacts,
    is_custom,
    position_operators,
)

# Higher-order operators that just call their bodies, on the very tensors that they get.
INLINED = frozenset(
    {
        "autograd_function_apply",
        "dynamo_bypassing_wrapper",
        "tag_activation_checkpoint",
        "wrap",
        "wrap_with_autocast",
        "wrap_with_set_grad_enabled",
    }
)
_CONTROL_FLOW = ("cond", "while_loop", "scan", "associative_scan", "map_impl")


class Findings:
    """The hazards of one graph, and the storages that they put at risk."""

    def __init__(self, replay: Replay, is_strict: bool, is_body: bool = False) -> None:
        self.replay = replay
        self.hazards: list[Hazard] = []
        self.at_risk: set[Storage] = set()
        self.bodies: dict[fx.Node, Findings] = {}
        # Higher-order operators that run under the pass, bodies and all.
        self.taken_whole: set[fx.Node] = set()
        # Checkpoints that must not be computed again.
        self.kept: set[fx.Node] = set()
        self.written = {
            slot
            for storage in replay.storages
            if storage.writes or storage.moves
            for slot in storage.slots
        }
        # Those whose history a write changes.
        self.rewritten = {
            slot
            for storage in replay.storages
            for access in (*storage.writes, *storage.moves)
            if storage.requires_grad
            and access.has_grad
            and CUTS.isdisjoint(access.alias.path)
            for slot in storage.slots
        }
        is_differentiated = _is_differentiated(replay)
        recomputed = _recomputed(replay) if is_differentiated else {}
        self.facts = GraphFacts(
            replay, is_differentiated, recomputed, is_strict, position_operators(replay)
        )
        for storage in replay.storages:
            rules = BODY_RULES if is_body else RULES
            for rule in CERTAIN_RULES if storage.is_pytorchs else rules:
                for kind, node, message in rule(storage, self.facts):
                    self.hazards.append(hazard_at(node, kind, message))
                    self.at_risk.add(storage)
        self._add_identities()
        for node, bodies in replay.bodies.items():
            self._add_bodies(node, bodies, is_strict)
        self.hazards = list(dict.fromkeys(self.hazards))

    def _add_identities(self) -> None:
        """A copy in place of the operand goes unnoticed if nothing else holds that."""
        for node, operand in self.replay.identities.items():
            alias = self.replay.aliases[node]
            storage = alias.storage
            is_shared = storage.slots or alias.path or len(operand.users) > 1
            is_result = any(user.op == "output" for user in node.users)
            later = [a for a in (*storage.writes, *storage.moves) if a.node > node]
            is_used = node.users and (later or is_result or storage.results)
            if is_shared and is_used:
                message = (
                    f"{name_of_target(node)} returns its argument here, and PyTorch makes"
                    " the two different tensors, so a write to one misses the other."
                )
                self.hazards.append(hazard_at(node, "identity", message))

    def _add_bodies(
        self, node: fx.Node, bodies: dict[fx.Node, Replay], is_strict: bool
    ) -> None:
        for attribute, replay in bodies.items():
            body = self.bodies[attribute] = Findings(replay, is_strict, is_body=True)
            self.hazards += body.hazards
        is_checkpoint = name_of_target(node) == "tag_activation_checkpoint"
        if is_checkpoint and any(map(_cannot_be_repeated, bodies.values())):
            self.kept.add(node)
            message = (
                "This checkpoint holds control flow, or draws random numbers inside a"
                " higher-order operator, and PyTorch cannot compute that again as it was."
            )
            self.hazards.append(hazard_at(node, "checkpoint", message))
        is_inlined = name_of_target(node) in INLINED
        # The second body of an autograd.Function runs on other tensors.
        for attribute in [*bodies][:1] if is_inlined else bodies:
            body = self.bodies[attribute]
            for operand, storage in body.replay.paired_with(tree_leaves(node.args)):
                custom = [] if is_inlined else [*filter(is_custom, storage.writes)]
                for write in custom:
                    message = (
                        f"{name_of(write.op)} writes to an operand of control flow, which"
                        " PyTorch cannot compile."
                    )
                    self.hazards.append(hazard_at(write.node, "operator", message))
                # PyTorch runs a body that writes under a transform, where none can be mended.
                is_lost = body.hazards and storage.writes and not is_inlined
                is_inside = (
                    custom or is_lost or (is_inlined and storage in body.at_risk)
                )
                if is_inside and operand in self.replay.aliases:
                    self.at_risk.add(self.replay.aliases[operand].storage)
                    self.taken_whole.add(node)


def look(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    libraries: Sequence[Library],
    groups: Sequence[Sequence[int]] | None = None,
    is_strict: bool = False,
) -> Findings:
    """Inputs are taken to lie apart, but for the slots in each of `groups`."""
    replay = Replay(module, inputs, libraries, torch.is_grad_enabled(), groups)
    return Findings(replay, is_strict)


def _cannot_be_repeated(replay: Replay, is_nested: bool = False) -> bool:
    calls = (op for ops in replay.calls.values() for op in ops)
    if is_nested and any(torch.Tag.nondeterministic_seeded in op.tags for op in calls):
        return True
    return any(
        name_of_target(node) in _CONTROL_FLOW
        or _cannot_be_repeated(body, is_nested or name_of_target(node) not in INLINED)
        for node, bodies in replay.bodies.items()
        for body in bodies.values()
    )


def _is_differentiated(replay: Replay) -> bool:
    results = replay.module.graph.output_node().all_input_nodes
    examples = tensors_in(
        [example_value(node) for node in results if node.op != "placeholder"]
    )
    return any(each.requires_grad and each.grad_fn for each in examples) or any(
        storage.slots and storage.requires_grad and write.has_grad
        for storage in replay.storages
        for write in (*storage.writes, *storage.moves)
    )


def _recomputed(replay: Replay) -> dict[Storage, fx.Node]:
    """Follow each written input forward, until it meets something that requires grad."""
    sources = {s: {s} for s in replay.storages if s.slots and s.writes}
    targets: dict[fx.Node, list[Storage]] = {}
    statistics = set()
    for storage in replay.storages:
        for write in storage.writes:
            targets.setdefault(write.node, []).append(storage)
            # The backward pass of a batch norm in training does not read these.
            if re.search("(batch|instance)_norm", name_of_target(write.node)):
                statistics.add((write.node, storage))
    found: dict[Storage, fx.Node] = {}
    for node in replay.module.graph.nodes if sources else ():
        operands = {alias.storage for alias in replay.operands_of(node)}
        read = [sources.get(s, ()) for s in operands if (node, s) not in statistics]
        if not any(read):
            continue
        results = [
            replay.aliases[each].storage
            for each in (node, *node.users)
            if each in replay.aliases and replay.aliases[each].storage.origin is node
        ]
        for storage in (*results, *targets.get(node, ())):
            sources.setdefault(storage, set()).update(*read)
            if storage.requires_grad:
                found = dict.fromkeys(sources[storage], node) | found
    return found
