"""Eager's refusals to write where tensors overlap, decided from layouts alone."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from .. import checks
from ..layout import Layout, same_sizes
from ..torch_private import surely
from .aliases import Place, Storage


def check_target(policy: str, layout: Layout) -> bool:
    """For a target that overlaps itself. Whether the write has one right result."""
    if policy != "fill" and layout.is_broadcast:
        raise checks.self_overlap_error()
    return policy in ("fill", "store", "copy")


def check_input(policy: str, target: Layout, source: Layout) -> None:
    """For an input on the target's storage. Eager only compares tensors without gaps."""
    if policy in ("unchecked", "fill", "store"):
        return
    if not (target.dense and source.dense and target.shares_elements(source)):
        return
    is_same = same_sizes((*target.span, *target.stride), (*source.span, *source.stride))
    if policy == "disjoint" or not is_same:
        raise checks.input_overlap_error()


def overlapping_pairs(places: Sequence[Place]) -> Iterator[tuple[int, int]]:
    """Positions `i < j` of tensors that have an element in common."""
    groups: dict[Storage, list[int]] = {}
    for position, (storage, _) in enumerate(places):
        groups.setdefault(storage, []).append(position)
    for group in groups.values():
        if len(group) == 1:
            continue
        layouts = {position: places[position][1].layout for position in group}
        group.sort(key=lambda position: layouts[position].span[0])
        reaching: list[int] = []
        for position in group:
            layout = layouts[position]
            reaching = [
                p for p in reaching if not surely(layouts[p].span[1] <= layout.span[0])
            ]
            for other in reaching:
                if layouts[other].shares_elements(layout):
                    yield min(other, position), max(other, position)
            reaching.append(position)
