"""Reads that Inductor may move across a write to what they read.

It computes a pointwise value only inside the kernels of its users. So each value is followed
to the views that it reads in the end, and gets a copy where one of them meets a write.
"""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from ....compat.backends import written_parts
from ....compat.fx_graphs import (
    auto_functionalized_version,
)
from ....core.geometry import Geometry, make_geometry
from ..accesses import Hazard
from .messages import hazard
from .nodes import (
    geometry,
    has_own_kernel,
    is_tensor,
    kept_copy,
    root_of,
    same_shape,
    value_of,
)
from .writes import (
    VIEW_OF_SCATTER,
    Writes,
    is_masked_fill,
)

aten = torch.ops.aten


# What a fused kernel reads of one storage: each view, and whether element by element.
Reads = frozenset[tuple[Geometry | None, bool]]
_ANYWHERE: Reads = frozenset({(None, False)})
_SAME_POSITIONS = (aten.copy.default, torch.ops.prims.convert_element_type.default)


class Reader:
    def __init__(self, writes: Writes) -> None:
        self._writes = writes
        # For each value, and by home.
        self._reads: dict[Any, dict[fx.Node, Reads]] = {}
        # By home, the values that read it and may not have been computed yet.
        self._lazy: dict[fx.Node, list[fx.Node]] = defaultdict(list)
        # Values in whose kernel something that was computed from a read is permuted.
        self._permuted: set[fx.Node] = set()

    def guard(self) -> Iterator[Hazard]:
        homes = self._writes.homes
        for node in list(self._writes.graph.nodes):
            self._reads[node] = self._reads_of(node)
            for home in self._reads[node]:
                self._lazy[home].append(node)
            if _is_foreach(node):
                yield from self._guard_lists(node)
            for target, region in self._writes.written_by(node):
                if auto_functionalized_version(node.target):
                    yield from self._finish_reads(
                        node, homes.get(target, target), region
                    )
                yield from self._guard_operands(node, target, region)

    def _reads_of(self, node: fx.Node) -> dict[fx.Node, Reads]:
        home, writes = self._writes.homes.get(node, node), self._writes
        if not (is_tensor(node) and (home in writes.changed or home in writes.inputs)):
            return self._reads_of_operands(node)
        others = self._reads_of_operands(node) if node is home else {}
        return {**others, home: frozenset({(geometry(node), True)})}

    def _reads_of_operands(self, node: fx.Node) -> dict[fx.Node, Reads]:
        if has_own_kernel(node) or _is_foreach(node):
            return {}
        if node.target is aten.permute.default and self._reads.get(node.args[0]):
            self._permuted.add(node)
            return {
                each: frozenset(_permuted(*read, node.args[1]) for read in views)
                for each, views in self._reads[node.args[0]].items()
            }
        if not self._permuted.isdisjoint(node.all_input_nodes):
            self._permuted.add(node)
        is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
        is_pointwise = is_pointwise or node.target in _SAME_POSITIONS
        operands = node.all_input_nodes
        if node.target is operator.getitem and _is_foreach(call := operands[0]):
            index: Any = node.args[1]
            items = (a[index] for a in call.args if isinstance(a, list))
            operands, is_pointwise = [n for n in items if same_shape(n, node)], True
        found: dict[fx.Node, Reads] = {}
        for operand in filter(is_tensor, operands):
            is_aligned = is_pointwise and same_shape(operand, node)
            for each, views in self._reads.get(operand, {}).items():
                more = {(view, is_aligned and aligned) for view, aligned in views}
                views = found.get(each, frozenset()) | more
                found[each] = views if len(views) <= 8 else _ANYWHERE
        return found

    def _guard_operands(
        self, node: fx.Node, target: fx.Node, region: Geometry | None
    ) -> Iterator[Hazard]:
        home, is_final = (
            self._writes.homes.get(target, target),
            node in self._writes.final,
        )
        # Its scheduler only loses sight of a read where an earlier write renamed the buffer,
        # or where it reorders the loops afterwards.
        has_changed = (
            home in self._writes.changed if is_final else target in self._writes.stored
        )
        may_be_fused = (
            is_final or node.target in VIEW_OF_SCATTER or is_masked_fill(node)
        )

        def guarded(operand: fx.Node) -> fx.Node:
            views: Any
            if self._writes.homes.get(operand) is not home:
                is_fused = may_be_fused and (has_changed or operand in self._permuted)
                views = self._reads.get(operand, {}).get(home, ()) if is_fused else ()
                if is_final and has_changed:
                    views = {*views, *self._reads_beside(target)}
            elif is_final:
                is_whole = geometry(operand).same_layout(geometry(target))
                views = () if is_whole else _ANYWHERE
            elif root_of(operand) is root_of(target):
                views = {(geometry(operand), node.target in VIEW_OF_SCATTER)}
            else:
                # An older or a newer value, for whose sake one of the two is copied.
                views = ()
            if all(_is_harmless(read, aligned, region) for read, aligned in views):
                return operand
            return kept_copy(operand)

        before = node.all_input_nodes
        kept = {name: node.kwargs[name] for name in _written_keywords(node)}
        others = {k: v for k, v in node.kwargs.items() if k not in kept}
        node.args = (*node.args[:1], *fx.map_arg(node.args[1:], guarded))
        node.kwargs = {**node.kwargs, **fx.map_arg(others, guarded)}
        if node.all_input_nodes != before:
            yield hazard(node, "reads target")

    def _reads_beside(self, target: fx.Node) -> Iterator[tuple[Geometry | None, bool]]:
        """Those of other values of its shape, whose loop the write to `target` may join."""
        for node in self._lazy[target]:
            if self._writes.homes.get(node) is not target and same_shape(node, target):
                yield from self._reads[node][target]

    def _guard_lists(self, node: fx.Node) -> Iterator[Hazard]:
        """Foreach writes to one input after another, while it computes the other operands."""
        targets: Any = node.args[0]
        written, before = (
            self._writes.inputs.intersection(targets),
            node.all_input_nodes,
        )

        def guarded(operand: Any, target: fx.Node) -> Any:
            is_harmless = all(
                home is target and _is_harmless(*read, geometry(target))
                for home, views in self._reads.get(operand, {}).items()
                if home in written
                for read in views
            )
            return operand if is_harmless else kept_copy(operand)

        for position, operands in enumerate(node.args[1:] if written else (), 1):
            if isinstance(operands, list):
                node.update_arg(position, [*map(guarded, operands, targets)])
        if set(node.all_input_nodes) != set(before):
            yield hazard(node, "reads target")

    def _finish_reads(
        self, write: fx.Node, home: fx.Node, region: Geometry | None
    ) -> Iterator[Hazard]:
        """Inductor puts off these values until they are used, even past a custom write."""

        homes = self._writes.homes

        def is_late(user: fx.Node) -> bool:
            if user < write:
                return user.target in VIEW_OF_SCATTER and homes[user] is not home
            if user is write or homes.get(node) is home:
                return False  # Inductor sees a later use of the target itself.
            # It computes a result at once, unless that has no dimension.
            return user.op != "output" or not value_of(node).dim()

        waiting = []
        for node in filter(is_tensor, self._lazy[home]):
            if not any(map(is_late, node.users)):
                continue
            if all(
                _is_harmless(read, False, region) for read, _ in self._reads[node][home]
            ):
                waiting.append(node)
            else:
                node.replace_all_uses_with(kept_copy(node), is_late)
                yield hazard(node, "late read")
        self._lazy[home] = waiting


def copy_overwritten_values(writes: Writes) -> Iterator[Hazard]:
    for user in (*writes.final, writes.graph.output_node()):
        is_result = user.op == "output"
        for node in user.all_input_nodes:
            is_exposed = node in writes.stored or not is_result
            home = writes.homes.get(node)
            if is_exposed and home in writes.inputs and home is not user.args[0]:
                user.replace_input_with(node, kept_copy(node))
                yield hazard(node, "overwritten")


def _is_foreach(node: fx.Node) -> bool:
    return "._foreach_" in str(node.target) and isinstance(node.args[0], list)


def _permuted(
    read: Geometry | None, is_aligned: bool, dims: Any
) -> tuple[Geometry | None, bool]:
    if read is None or not is_aligned:
        return read, False
    size, stride = (tuple(each[dim] for dim in dims) for each in read.key[:2])
    return make_geometry((torch.Size(size), stride, *read.key[2:]), guards=False), True


def _is_harmless(
    read: Geometry | None, is_aligned: bool, region: Geometry | None
) -> bool:
    if read is None or region is None:
        return False
    return (is_aligned and read.same_elements(region)) or not read.shares_elements(
        region
    )


def _written_keywords(node: fx.Node) -> list[str]:
    if "_all_bases" in node.kwargs:
        return ["_all_bases"]
    bases = [base for base, *_ in written_parts(node)]
    schema = getattr(node.args[0], "_schema", None) if bases and node.args else None
    written = [a.name for a in schema.arguments if a.is_write] if schema else ["kwargs"]
    return [name for name in written if name in node.kwargs]
