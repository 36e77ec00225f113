"""What PyTorch's functionalization is known to get right. All else is a hazard.

Each rule looks at one storage, and yields a kind, a node and a sentence for what it does
not trust. The lists name what is safe, so an operator that they do not know is a hazard.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import combinations
from typing import NamedTuple

import torch
from torch import fx

from ...compat.compilers import is_auto_functionalized
from ...compat.operators import name_of
from ...core.geometry import geometry_of
from .accesses import DATA, NO_GRAD, STRIDED_VIEW, UNKNOWN_VIEW, Access, Alias, Storage
from .nodes import example_value
from .replay import Replay


def _aten(names: str) -> frozenset[str]:
    return frozenset(f"aten::{name}" for name in names.split())


_PIECES = _aten("split.Tensor split_with_sizes unbind.int")
# A write through these reaches the right elements of the base.
_INVERTIBLE = _PIECES | {DATA, NO_GRAD}
_INVERTIBLE |= _aten("alias detach lift_fresh select.int slice.Tensor diagonal view")
_INVERTIBLE |= _aten(
    "t transpose.int permute squeeze squeeze.dim squeeze.dims unsqueeze"
)
# These are taken again rightly from a base that has changed.
_REPLAYABLE = _INVERTIBLE | _aten("expand unfold") | {STRIDED_VIEW, UNKNOWN_VIEW}
_SCATTERS = _aten("select_scatter slice_scatter diagonal_scatter")
# These name elements by their position in the storage.
_BY_POSITION = _aten(
    "as_strided as_strided_copy as_strided_scatter _reshape_alias _reshape_alias_copy"
)
# Autograd does not connect these to their base.
CUTS = frozenset({DATA, NO_GRAD, "aten::detach"})
# Their out-of-place forms keep the target's strides, as pointwise operators do.
_KEEP_STRIDES = tuple(
    _aten(
        "copy_ fill_ zero_ index_put_ hardswish_ hardsigmoid_ hardtanh_ mish_ silu_ gelu_ elu_ leaky_relu_"
    )
)
_ON_LISTS = ("aten::_foreach_", "aten::_fused_", "aten::_amp_foreach_")

Found = Iterator[tuple[str, fx.Node, str]]


class GraphFacts(NamedTuple):
    replay: Replay
    is_differentiated: bool
    # Written inputs that a gradient may be computed from, and where they are first read.
    recomputed: dict[Storage, fx.Node]
    # Whether the compiler was promised that no result is an alias, and no custom write.
    is_strict: bool
    by_position: frozenset[str]


def position_operators(replay: Replay) -> frozenset[str]:
    """A scatter's result lies as its base does, which only another of these can see."""
    names = {name_of(op) for op in replay.operators()}
    is_seen = not names.isdisjoint(_BY_POSITION) or any(
        s.moves for s in replay.storages
    )
    return _BY_POSITION | _SCATTERS if is_seen else _BY_POSITION


def needs_our_kernel(access: Access, facts: GraphFacts) -> bool:
    """For a custom operator: whether PyTorch lacks what `libraries=` knows of it."""
    op, kernel = access.op, facts.replay.kernel_of(access.op)
    if kernel is None:
        return False
    if facts.is_strict or kernel.hidden or kernel.hides_results:
        return True
    operands = facts.replay.operands_of(access.node)
    if any(alias.geometry.dtype.is_complex for alias in operands):
        return True  # Inductor cannot lower `auto_functionalized` then.
    has_grad = access.has_grad and any(a.storage.requires_grad for a in operands)
    return has_grad or not is_auto_functionalized(op)


def is_custom(access: Access) -> bool:
    return access.op is not None and access.op.namespace not in ("aten", "prims")


def overlapping_arguments(access: Access) -> list[str]:
    """Those through which the operator reaches its target too, other than elementwise."""
    name = name_of(access.op)
    is_elementwise = not is_custom(access) and (
        torch.Tag.pointwise in access.op.tags
        or name.startswith(("aten::copy_", *_ON_LISTS))
    )
    # The result of these depends on the overlap, so the answer needs a guard on the sizes.
    is_guarded = is_custom(access) or name.startswith(_ON_LISTS)

    def overlaps(other: Alias, is_beside: bool) -> bool:
        first, second = (
            (
                geometry_of(each.symbolic)
                if is_guarded and each.symbolic is not None
                else each.geometry
            )
            for each in (access.alias, other)
        )
        is_same = is_elementwise and is_beside and first.same_as(second)
        return not is_same and first.shares_elements(second)

    return [
        argument
        for argument, other, beside in access.operands
        if overlaps(other, beside)
    ]


def _views(storage: Storage, facts: GraphFacts) -> Found:
    for write in storage.writes:
        trusted = _INVERTIBLE | {STRIDED_VIEW} if is_custom(write) else _INVERTIBLE
        for step in (step for step in write.alias.path if step not in trusted):
            yield "view", write.node, (
                f"This writes through {step}, and PyTorch may put the new values at the"
                " wrong elements of the base, or lose them."
            )
    for view in storage.views if storage.writes else ():
        if (step := view.alias.path[-1]) not in _REPLAYABLE and not storage.is_subclass:
            yield "view", view.node, (
                f"Memory that is written is also seen through {step}, and PyTorch may"
                " take that view wrongly from the new values."
            )


def _positions(storage: Storage, facts: GraphFacts) -> Found:
    for node in storage.users:
        names = facts.by_position.intersection(
            map(name_of, facts.replay.calls.get(node, ()))
        )
        for name in names:
            yield "position", node, (
                f"{name} names elements by their position in memory, and a compiled"
                " graph may lay the tensor out otherwise."
            )


def _moves(storage: Storage, facts: GraphFacts) -> Found:
    for move in storage.moves:
        yield "metadata", move.node, (
            f"{name_of(move.op)} changes a tensor's sizes, strides or storage in place,"
            " and PyTorch may lose track of its aliases."
        )


def _writes(storage: Storage, facts: GraphFacts) -> Found:
    for write in storage.writes:
        if write.op is not None and overlapping_arguments(write):
            yield "overlap", write.node, (
                f"{name_of(write.op)} writes memory that another of its arguments also"
                " holds, and PyTorch gives that one the old values."
            )
        elif storage.geometry.overlaps_itself or any(storage.geometry.key[4:]):
            yield "layout", write.node, (
                "This writes to a tensor that repeats its elements or has a conj or neg"
                " bit, and PyTorch writes it back as an ordinary one."
            )
        elif write.op is not None and not (is_custom(write) or _keeps_layout(write)):
            yield "layout", write.node, (
                f"Out of place, {name_of(write.op)} may give other strides or another"
                " dtype than this target has, and PyTorch goes on with those."
            )


def _keeps_layout(write: Access) -> bool:
    op, target = write.op, write.alias.geometry
    if not write.alias.storage.geometry.dense:
        return False
    if any(a.is_out and a.name == write.argument for a in op._schema.arguments):
        return False
    follows_target = name_of(op).startswith((*_KEEP_STRIDES, *_ON_LISTS))
    return target.row_major or follows_target or torch.Tag.pointwise in op.tags


def _custom_operators(storage: Storage, facts: GraphFacts) -> Found:
    for access in filter(is_custom, [*storage.views, *storage.writes]):
        if needs_our_kernel(access, facts):
            yield "operator", access.node, (
                f"PyTorch cannot see or cannot keep what {name_of(access.op)} writes or"
                " returns, which its generated module knows."
            )
    for write in filter(is_custom, storage.writes):
        if not {DATA, "aten::detach"}.isdisjoint(write.alias.path):
            yield "operator", write.node, (
                f"{name_of(write.op)} writes to a detached alias, which PyTorch does not"
                " connect to its base."
            )


def _gradients(storage: Storage, facts: GraphFacts) -> Found:
    is_leaf = storage.slots and getattr(example_value(storage.origin), "is_leaf", True)
    for write in storage.writes if storage.requires_grad else ():
        is_cut = write.has_grad and not CUTS.isdisjoint(write.alias.path)
        is_watched = facts.is_differentiated or storage.slots
        if is_cut or (not write.has_grad and is_watched and not is_leaf):
            yield "gradient", write.node, (
                "Autograd does not see this write to a tensor that has a history, and"
                " PyTorch may record it, or drop the history."
            )


def _recomputation(storage: Storage, facts: GraphFacts) -> Found:
    if storage in facts.recomputed:
        yield "recompute", facts.recomputed[storage], (
            "A gradient depends on an input that is also written, and PyTorch's backward"
            " pass may compute from that input after the write."
        )


def _backward_writes(storage: Storage, facts: GraphFacts) -> Found:
    if storage.is_written_in_backward and storage.results and not storage.slots:
        yield "backward", storage.origin, (
            "A backward pass writes to this result, and PyTorch writes to a copy of it."
        )


def _inputs(storage: Storage, facts: GraphFacts) -> Found:
    if len(storage.slots) > 1 and (storage.writes or storage.moves):
        yield "inputs", [*storage.writes, *storage.moves][0].node, (
            "This writes to an input that shares memory with another, and PyTorch may"
            " not show the write through that one."
        )


def _results(storage: Storage, facts: GraphFacts) -> Found:
    results = [alias for alias in storage.results if alias.path or not storage.slots]
    for alias in results:
        path, geometry = set(alias.path), alias.geometry
        is_safe = not any(geometry.key[4:]) and not (
            NO_GRAD in path and facts.is_differentiated
        )
        if storage.slots:
            is_safe = is_safe and not (storage.writes or facts.is_strict)
            is_safe = is_safe and path <= _REPLAYABLE - {"aten::unfold", DATA}
        elif len(results) > 1:
            is_safe = is_safe and not facts.is_strict and _are_pieces(storage)
        elif facts.is_strict:
            is_safe = is_safe and (geometry.contiguous or not path)
        else:
            is_safe = is_safe and (
                geometry.is_broadcast or not geometry.overlaps_itself
            )
        if not is_safe:
            yield "result", alias.node, (
                "This result is an alias, and PyTorch may return a copy or another view,"
                " so that a later write to it goes astray."
            )


def _are_pieces(storage: Storage) -> bool:
    results = storage.results
    return all(
        _PIECES.intersection(each.path) and _INVERTIBLE.issuperset(each.path)
        for each in results
    ) and not any(
        first.geometry.shares_elements(second.geometry)
        for first, second in combinations(results, 2)
    )


Rule = Callable[[Storage, GraphFacts], Found]

# The others are precautions, and do not apply to a storage that is best left to PyTorch.
CERTAIN_RULES: tuple[Rule, ...] = (_views, _backward_writes)
BODY_RULES = (
    *CERTAIN_RULES,
    _positions,
    _moves,
    _writes,
    _custom_operators,
    _gradients,
)
# AOTAutograd's wrappers are at work only around the whole graph.
RULES = (*BODY_RULES, _recomputation, _inputs, _results)
