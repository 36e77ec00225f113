"""Which tensors share memory, and eager's refusals to write where they do.

`overlapping_pairs` is the one test: it takes regions, each a geometry on some memory.
`overlapping_tensors` finds the regions of real or fake tensors for it.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Hashable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..compat.tensors import storage_key
from .arguments import tensors_in
from .checks import Unsupported, input_overlap_error, self_overlap_error
from .geometry import Geometry, geometry_of, is_strided, make_geometry, same_sizes
from .geometry_index import GeometryIndex

_READS_FIRST = ("unchecked", "fill", "store")


class Region(NamedTuple):
    """Where a tensor lies. `memory` is equal for the tensors of one storage."""

    memory: Hashable
    geometry: Geometry


# None for a tensor without strides, which overlaps nothing.
Locate = Callable[[Tensor], Region | None]


def check_regions(
    policy: str, targets: list[Any], inputs: list[Any], locate: Locate
) -> bool:
    """Raise where eager would. Whether the write has one right result."""
    written, sources = tensors_in(targets), tensors_in(inputs)
    # Eager returns at once from a copy onto itself.
    if policy == "copy" and len(written) == 1 and any(s is written[0] for s in sources):
        return True
    if policy == "store" and _is_scalar_from_elsewhere(sources, written):
        policy = "fill"
    regions = [region for region in map(locate, written) if region is not None]
    count = len(regions)
    repeating = [geometry for _, geometry in regions if geometry.overlaps_itself]
    if policy != "fill" and any(geometry.is_broadcast for geometry in repeating):
        raise self_overlap_error()
    if policy not in _READS_FIRST:
        regions += [region for region in map(locate, sources) if region is not None]
    for first, second in overlapping_pairs(regions):
        if second < count:
            raise Unsupported(
                "two of the tensors that it writes to overlap. Give each its own memory"
            )
        if first < count:
            check_input(policy, regions[first].geometry, regions[second].geometry)
    return not repeating or policy in ("fill", "store", "copy")


def _is_scalar_from_elsewhere(sources: list[Tensor], written: list[Tensor]) -> bool:
    """Eager's `fill_` reads such a tensor as a number."""
    if len(sources) != 1 or len(written) != 1:
        return False
    return not sources[0].dim() and sources[0].device != written[0].device


def items_share_elements(targets: list[Any], inputs: list[Any], locate: Locate) -> bool:
    """Whether one index of some lists writes what another index reads or writes."""
    if len(targets[0]) < 2:
        return False
    items = [
        (position < len(targets), index if isinstance(argument, list) else None, region)
        for position, argument in enumerate([*targets, *inputs])
        for index, region in enumerate(map(locate, tensors_in(argument)))
        if region is not None
    ]
    pairs = overlapping_pairs([item[2] for item in items])
    return any(items[i][0] and items[i][1] != items[j][1] for i, j in pairs)


def check_input(policy: str, target: Geometry, source: Geometry) -> None:
    """For an input on the target's storage. Eager only compares tensors without gaps."""
    if policy in _READS_FIRST or target.depends_on_data or source.depends_on_data:
        return
    if not (target.dense and source.dense and target.shares_elements(source)):
        return
    is_same = same_sizes((*target.span, *target.stride), (*source.span, *source.stride))
    if policy == "disjoint" or not is_same:
        raise input_overlap_error()


def overlapping_pairs(regions: Sequence[Region]) -> Iterator[tuple[int, int]]:
    """Positions `i < j` of tensors that have an element in common."""
    groups: dict[Hashable, list[int]] = {}
    for position, (memory, _) in enumerate(regions):
        groups.setdefault(memory, []).append(position)
    for group in groups.values():
        if len(group) == 1:
            continue
        earlier: GeometryIndex[int] = GeometryIndex()
        for position in group:
            geometry = regions[position].geometry
            for other in earlier.near(geometry):
                if regions[other].geometry.shares_elements(geometry):
                    yield other, position
            earlier.add(geometry, position)


def overlapping_tensors(
    tensors: Sequence[Any], whole_storage: Container[int] = (), guards: bool = True
) -> Iterator[tuple[int, int]]:
    """Positions `i < j` of tensors that have a byte in common.

    Those at the positions in `whole_storage` count as all of their storage.
    """
    for group in storage_groups(tensors):
        regions = []
        addresses = [_address_of(tensors[position]) for position in group]
        for position, address in zip(group, addresses, strict=True):
            geometry = geometry_of(tensors[position], guards)
            if position in whole_storage:
                size = torch.Size([tensors[position].untyped_storage().nbytes()])
                key = size, (1,), 0, torch.uint8, False, False
                geometry = make_geometry(key, guards)
            if address != addresses[0]:
                geometry = geometry.in_bytes(address - addresses[0])
            regions.append(Region(0, geometry))
        for first, second in overlapping_pairs(regions):
            yield min(group[first], group[second]), max(group[first], group[second])


def storage_groups(tensors: Sequence[Any]) -> list[list[int]]:
    """Positions of tensors whose storages meet, in groups of two or more, lowest address first.

    Several storages may lie on one NumPy array. Items that are no strided tensors are skipped.
    """
    spans = []
    for position, tensor in enumerate(tensors):
        if isinstance(tensor, Tensor) and is_strided(tensor):
            start = _address_of(tensor)
            length = tensor.untyped_storage().nbytes() if start > 0 else 1
            spans.append((str(tensor.device), start, position, start + length))
    groups: list[list[int]] = []
    reached = "", 0
    for device, start, position, end in sorted(spans):
        if (device, start) >= reached:
            groups.append([])
        groups[-1].append(position)
        reached = max(reached, (device, end))
    return [group for group in groups if len(group) > 1]


def _address_of(tensor: Tensor) -> int:
    """Of its storage. One with no memory has a negative number of its own."""
    storage = tensor.untyped_storage()
    with suppress(RuntimeError):  # A wrapper's storage has no pointer.
        if storage.device.type != "meta" and storage.data_ptr():
            return storage.data_ptr()
    return -storage_key(storage)
