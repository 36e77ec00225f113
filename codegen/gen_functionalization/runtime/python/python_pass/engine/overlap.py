"""Eager's refusals to write where tensors overlap, decided from geometries alone."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ...compat import surely
from ...core.checks import input_overlap_error, self_overlap_error
from ...core.geometry import Geometry, same_sizes
from .aliases import Place, Storage


def check_target(policy: str, geometry: Geometry) -> bool:
    """For a target that overlaps itself. Whether the write has one right result."""
    if policy != "fill" and geometry.is_broadcast:
        raise self_overlap_error()
    return policy in ("fill", "store", "copy")


def check_input(policy: str, target: Geometry, source: Geometry) -> None:
    """For an input on the target's storage. Eager only compares tensors without gaps."""
    if policy in ("unchecked", "fill", "store"):
        return
    if not (target.dense and source.dense and target.shares_elements(source)):
        return
    is_same = same_sizes((*target.span, *target.stride), (*source.span, *source.stride))
    if policy == "disjoint" or not is_same:
        raise input_overlap_error()


def overlapping_pairs(places: Sequence[Place]) -> Iterator[tuple[int, int]]:
    """Positions `i < j` of tensors that have an element in common."""
    groups: dict[Storage, list[int]] = {}
    for position, (storage, _) in enumerate(places):
        groups.setdefault(storage, []).append(position)
    for group in groups.values():
        if len(group) == 1:
            continue
        geometries = {position: places[position][1].geometry for position in group}
        group.sort(key=lambda position: geometries[position].span[0])
        reaching: list[int] = []
        for position in group:
            geometry = geometries[position]
            reaching = [
                p
                for p in reaching
                if not surely(geometries[p].span[1] <= geometry.span[0])
            ]
            for other in reaching:
                if geometries[other].shares_elements(geometry):
                    yield min(other, position), max(other, position)
            reaching.append(position)
