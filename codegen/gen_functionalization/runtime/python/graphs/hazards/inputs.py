"""What a graph relies on about where its inputs lie, which Dynamo does not guard."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ...compat.operators import name_of
from ...core.overlap import storage_groups
from .accesses import Hazard, Storage, hazard_at
from .findings import Findings
from .rules import is_custom

_ADDRESSING = ("aten::as_strided", "aten::resize", "aten::set_")


class Inputs:
    """Sets of slots, for the `examples` of a graph that was replayed with them apart."""

    def __init__(
        self, findings: Findings, examples: Sequence[Any], ignores_offsets: bool
    ) -> None:
        self._findings = findings
        self.hazards: list[Hazard] = []
        # The graph names positions in their storages, and so holds for offset 0 alone.
        self.addressed: set[int] = set()
        self.pinned: set[int] = set()
        # It can take these only as views of a flat tensor.
        self.flattened: set[int] = set()
        # These are traced on a storage of their own, at offset 0.
        self.rebased: set[int] = set()
        storages = {
            slot: storage
            for storage in findings.replay.storages
            for slot in storage.slots
            if slot < len(examples) and not storage.is_subclass
        }
        for slot, storage in storages.items():
            self._add(slot, storage, ignores_offsets)
        tensors = [
            x if isinstance(x, Tensor) and s in storages else None
            for s, x in enumerate(examples)
        ]
        for group in storage_groups(tensors) if findings.written else ():
            for slot in sorted(findings.written.intersection(group))[:1]:
                self.rebased.update(group)
                first = [*storages[slot].writes, *storages[slot].moves][0]
                message = (
                    "This writes to an input that shares its storage with another, and"
                    " PyTorch may not show the write through that one."
                )
                self.hazards.append(hazard_at(first.node, "inputs", message))

    def _add(self, slot: int, storage: Storage, ignores_offsets: bool) -> None:
        geometry, calls = storage.geometry, self._findings.replay.calls
        names = {name_of(op) for node in storage.users for op in calls.get(node, ())}
        by_position = names & self._findings.facts.by_position
        # An operator that failed on the blank input has reached outside it.
        is_lost = any(a.op is None and "strided" in a.node.name for a in storage.views)
        is_resized = any(
            move.op is None
            or name_of(move.op).startswith(_ADDRESSING)
            or "out" in move.node.kwargs
            for move in storage.moves
        )
        if by_position or is_lost or is_resized:
            self.addressed.add(slot)
            self.pinned.add(slot)
            aliases = [access.alias for access in (*storage.views, *storage.moves)]
            is_within = all(geometry.covers(alias.geometry) for alias in aliases)
            is_within = is_within and by_position <= {"aten::as_strided"}
            if geometry.offset or not (geometry.dense and is_within):
                self.flattened.add(slot)
        is_irregular = any(geometry.key[4:]) or (
            storage.writes and geometry.overlaps_itself
        )
        if is_irregular and storage in self._findings.at_risk:
            self.flattened.add(slot)
        custom = (
            []
            if storage in self._findings.at_risk
            else [*filter(is_custom, storage.writes)]
        )
        if not ignores_offsets and any(write.alias.path for write in custom):
            self.pinned.add(slot)
        if custom and geometry.offset:
            self.rebased.add(slot)
            message = (
                f"{name_of(custom[0].op)} writes to an input that starts inside its storage,"
                " and PyTorch may count that offset twice."
            )
            self.hazards.append(hazard_at(custom[0].node, "position", message))
