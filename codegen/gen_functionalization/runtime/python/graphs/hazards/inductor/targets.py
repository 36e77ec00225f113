"""Targets that Inductor must not write in place get a copy, or a call that it does not know."""

from __future__ import annotations

import re
from collections.abc import Iterator

import torch
from torch import fx

from ....compat.backends import computed_from_sizes
from ....compat.fx_graphs import (
    as_inductor_fallback,
    inductor_has_kernels_for,
)
from ....compat.sizes import statically_known_true
from ..accesses import Hazard
from .messages import hazard
from .nodes import (
    computed,
    geometry,
    has_own_kernel,
    is_tensor,
    kept_copy,
    lineage,
    root_of,
    same_shape,
    value_of,
    viewed,
)
from .writes import (
    BY_INDEX,
    VIEW_OF_SCATTER,
    Writes,
    is_masked_fill,
    target_of,
    updates,
)

aten = torch.ops.aten


_WRITING = re.compile("scatter|_put|index_reduce")


def keep_fallbacks_functional(writes: Writes) -> Iterator[Hazard]:
    """Its scheduler does not see what aten's views and results alias, as of complex tensors."""
    last = {write.args for write in writes.final}
    kept = {n for write in writes.final for n in updates(*write.args[1::-1])}
    for node in writes.graph.nodes:
        if node.target in VIEW_OF_SCATTER:
            is_at_risk = len(node.users) > 1 or (node.args[0], node) not in last
        else:
            is_lost = writes.homes[node] in writes.inputs and node not in kept
            is_at_risk = node.target in BY_INDEX and is_lost
        if is_at_risk and not inductor_has_kernels_for(value_of(node)):
            yield hazard(node, "fallback")
            node.target = as_inductor_fallback(node.target)


def spell_out_offsets(graph: fx.Graph) -> Iterator[Hazard]:
    query = aten.sym_storage_offset.default
    for node in graph.find_nodes(op="call_function", target=query):
        is_of_a_view = node.all_input_nodes[0].op != "placeholder"
        if is_of_a_view and isinstance(value_of(node), torch.SymInt):
            yield hazard(next(iter(node.users), node), "offset")
            node.replace_all_uses_with(computed_from_sizes(node))
            graph.erase_node(node)


def copy_expanded_targets(graph: fx.Graph) -> Iterator[Hazard]:
    """It goes by their examples, which are those from before a pattern gave the expand."""
    for node in list(graph.nodes):
        if node.target in VIEW_OF_SCATTER or node.target in BY_INDEX:
            target = node.all_input_nodes[0]
            if any(n.target is aten.expand.default for n in lineage(target)):
                node.update_arg(0, kept_copy(target))
                yield hazard(node, "expanded")


def clone_masked_targets(graph: fx.Graph) -> Iterator[Hazard]:
    """For a masked fill it swaps the target's buffer, under earlier writes and views too.

    It also reads a permuted target wrongly afterwards. The clone is fused away.
    """
    for node in filter(is_masked_fill, list(graph.nodes)):
        root = root_of(target := node.all_input_nodes[0])
        is_written = target_of(root) or _WRITING.search(str(root.target))
        if (
            (is_written and not is_masked_fill(root))
            or (root.op != "placeholder" and _is_view_read_before(root, node))
            or any(each.target is aten.permute.default for each in lineage(target))
        ):
            node.update_arg(0, clone := computed(target, [(aten.clone.default,)]))
            clone.meta["is_kept"] = True
            yield hazard(node, "masked")


def _is_view_read_before(root: fx.Node, write: fx.Node) -> bool:
    views = [user for user in root.users if viewed(user) is root]
    for view in views:
        views += [user for user in view.users if viewed(user) is view]
    return any(
        user < write and not viewed(user) for view in views for user in view.users
    )


def copy_misplaced_bases(writes: Writes) -> Iterator[Hazard]:
    for node in [node for node in writes.graph.nodes if "_all_bases" in node.kwargs]:
        bases = node.kwargs["_all_bases"]
        placed = [
            kept_copy(b) if is_tensor(b) and _may_be_misplaced(writes, b) else b
            for b in bases
        ]
        if placed != list(bases):
            node.update_kwarg("_all_bases", placed)
            yield hazard(node, "misplaced")


def _may_be_misplaced(writes: Writes, base: fx.Node) -> bool:
    """Whether Inductor may lay out the base of a custom write otherwise than it assumes."""
    place, home = geometry(base), writes.homes.get(base, base)
    if not statically_known_true(place.offset == 0):
        return True
    if viewed(base) and not place.dense:
        return True
    # It computes a tensor in the order of its operands, and loses a scatter in copying that.
    operands = (n for n in home.all_input_nodes if same_shape(n, home))
    return (
        base in writes.stored
        and not has_own_kernel(home)
        and any(geometry(operand).order != geometry(home).order for operand in operands)
    )
