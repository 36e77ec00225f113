"""Which nodes of a graph run under the pass, given the storages at risk.

A node that views or writes such a storage runs under the pass, and all that it views, writes
or makes is then at risk too. A node that only reads one gets its current value, and stays
PyTorch's. So does a write that the pass has no kernel for, which is lent a copy to write to.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator

from torch import fx

from ...compat.backends import holds_float
from ...compat.fx_graphs import is_fake_tensor, is_higher_order
from ...compat.operators import name_of
from ...core.arguments import tensors_in
from ..hazards.accesses import DATA, Access, Storage
from ..hazards.findings import INLINED, Findings
from ..hazards.nodes import example_value, name_of_target
from ..hazards.rules import is_custom, needs_our_kernel


class Selection:
    def __init__(self, findings: Findings, selects_all: bool) -> None:
        self.findings, replay = findings, findings.replay
        self._replay = replay
        self.storages: set[Storage] = set()
        self.inside: set[fx.Node] = set()
        self.lent: dict[fx.Node, list[Access]] = {}
        # The storages that each node views, writes or returns.
        self._touched: dict[fx.Node, set[Storage]] = {}
        self._touching: dict[Storage, list[fx.Node]] = {}
        for node, storage in self._touches():
            self._touched.setdefault(node, set()).add(storage)
            self._touching.setdefault(storage, []).append(node)
        # A transform's wrappers cannot be taken off for one node.
        is_whole = replay.has_transforms and bool(findings.at_risk or selects_all)
        self._add(findings.at_risk)
        if selects_all or is_whole:
            self._add(filter(_can_be_selected, replay.storages))
            calls = filter(self._is_on_tensors, replay.module.graph.nodes)
            self.inside.update(
                calls if is_whole else filter(self._has_only_operators, calls)
            )
            self.inside.difference_update(self.lent)
        for storage in self.storages:
            _check(storage)

    def _touches(self) -> Iterator[tuple[fx.Node, Storage]]:
        for storage in self._replay.storages:
            for access in (*storage.views, *storage.writes, *storage.moves):
                yield access.node, storage
        for node, alias in self._replay.aliases.items():
            if node not in self._replay.inputs and node.op != "get_attr":
                yield node.all_input_nodes[0] if is_item(node) else node, alias.storage

    def _add(self, storages: Iterable[Storage]) -> None:
        waiting = list(storages)
        while waiting:
            if (storage := waiting.pop()) in self.storages:
                continue
            self.storages.add(storage)
            for write in filter(self._is_pytorchs, storage.writes):
                self.lent.setdefault(write.node, []).append(write)
            for node in self._needing_the_pass(storage):
                if node not in self.inside and node not in self.lent:
                    self.inside.add(node)
                    waiting += self._touched.get(node, ())

    def _needing_the_pass(self, storage: Storage) -> Iterator[fx.Node]:
        replay = self._replay
        accesses = (*storage.views, *storage.writes, *storage.moves)
        yield from (access.node for access in accesses)
        yield from self.findings.taken_whole.intersection(storage.users)
        touching = self._touching.get(storage, [])
        yield from (node for node in touching if node is not storage.origin)
        if touching.count(storage.origin) > 1:
            yield storage.origin
        # Such a write does not count as one, so it changes what autograd has saved before.
        is_uncounted = len(storage.slots) > 1 or any(
            step == DATA or "unsafe_split" in step
            for write in storage.writes
            for step in write.alias.path
        )
        if (
            is_uncounted
            and not storage.slots
            and self._has_only_operators(storage.origin)
        ):
            yield storage.origin
        for node in storage.users:
            names = map(name_of, replay.calls.get(node, ()))
            # A value cannot have these strides or bits, and a result's layout follows them.
            is_irregular = any(
                alias.geometry.may_overlap_itself or any(alias.geometry.key[4:])
                for alias in replay.operands_of(node)
                if alias.storage is storage
            )
            if not self.findings.facts.by_position.isdisjoint(names) or (
                (is_uncounted or is_irregular) and self._has_only_operators(node)
            ):
                yield node

    def _is_on_tensors(self, node: fx.Node) -> bool:
        if not node.op.startswith("call_") or is_item(node):
            return False
        example = example_value(node)
        is_write = example is None and self._replay.operands_of(node)
        return bool(is_write or tensors_in(example))

    def _has_only_operators(self, node: fx.Node) -> bool:
        """Whether it is made of operators on plain tensors."""
        examples = tensors_in([example_value(n) for n in (node, *node.all_input_nodes)])
        is_subclass = not all(map(is_fake_tensor, examples))
        return node in self._replay.calls and not is_subclass

    def _is_pytorchs(self, write: Access) -> bool:
        if write.op is None:
            is_inlined = name_of_target(write.node) in INLINED
            is_whole = is_inlined or write.node in self.findings.taken_whole
            return is_higher_order(write.node.target) and not is_whole
        return is_custom(write) and not needs_our_kernel(write, self.findings.facts)


def _can_be_selected(storage: Storage) -> bool:
    return not (storage.is_pytorchs or holds_float(example_value(storage.origin)))


def is_item(node: fx.Node) -> bool:
    """Whether it takes one result of a call, as against indexing a tensor."""
    if node.target is not operator.getitem:
        return False
    return isinstance(example_value(node.all_input_nodes[0]), list | tuple | type(None))


def _check(storage: Storage) -> None:
    if storage.is_written_in_backward:
        raise NotImplementedError(
            "functionalize: the backward pass of an autograd.Function writes to a tensor"
            " that the compiled function also returns, or reaches through an alias. Keep"
            " that Function out of the graph, with torch.compiler.disable."
        )
    if storage.is_read_through_a_twin:
        raise NotImplementedError(
            "functionalize: the graph writes to memory that it holds both as a tensor"
            " subclass and as a plain tensor, in a way that PyTorch may miscompile. Write"
            " to a clone(), and wrap or unwrap that."
        )
