"""The prologue of a compiled call: which inputs share memory, and one flat tensor for those.

Dynamo does not guard on this, so it is worked out on every call.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...compat.backends import follows_its_base, storage_address
from ...compat.tensors import base_of
from ...core.geometry import geometry_of
from ...core.overlap import overlapping_tensors
from .epilogue import Window, window_of

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Link(NamedTuple):
    """Input `slot` takes its elements from input `source`.

    With `is_view` its gradient goes to the source too. Without a window it is the source.
    """

    slot: int
    source: int
    window: Window | None
    is_view: bool


def shared_groups(
    inputs: Sequence[Any],
    tensors: Sequence[int],
    written: Collection[int],
    is_differentiated: bool,
) -> list[list[int]]:
    """The inputs on each storage where a write to one of them may reach another."""
    addresses = [storage_address(inputs[slot]) for slot in tensors]
    if len(set(addresses)) == len(addresses):
        return []
    groups: dict[int, list[int]] = {}
    for slot, address in zip(tensors, addresses, strict=True):
        groups.setdefault(address, []).append(slot)
    return [
        group
        for group in groups.values()
        if len(group) > 1 and any(slot in written for slot in group)
        # Aliases share a history and a version counter, even where they share no element.
        if is_differentiated
        or reaches_another([inputs[s] for s in group], group, written)
    ]


def reaches_another(
    tensors: Sequence[Tensor], slots: Sequence[int], written: Collection[int]
) -> bool:
    """Whether a write to one slot reaches a tensor of another."""
    pairs = ({slots[i], slots[j]} for i, j in overlapping_tensors(tensors))
    return any(len(pair) > 1 and not pair.isdisjoint(written) for pair in pairs)


def link_group(
    inputs: list[Any], group: list[int], is_whole: bool, has_history: bool
) -> list[Link]:
    """Append a flat tensor for the group to `inputs`, and any bases that hold its history.

    The flat tensor spans the group, or with `is_whole` all of the storage.
    """
    slots = {id(inputs[slot]): slot for slot in reversed(group)}
    bases: dict[int, int] = {}
    for slot in sorted(slots.values()) if has_history else ():
        if (base := _base_with_history(inputs[slot])) is not None:
            if id(base) not in slots:
                slots[id(base)] = len(inputs)
                inputs.append(base)
            bases[slot] = slots[id(base)]
    geometries = {slot: geometry_of(inputs[slot]) for slot in sorted(slots.values())}

    dtypes = {geometry.dtype for geometry in geometries.values()}
    widths = [dtype.itemsize for dtype in dtypes]
    first = inputs[group[0]].detach()
    if is_whole:
        start, end = 0, first.untyped_storage().nbytes()
    else:
        spans = [g.span for g in geometries.values() if g.numel] or [(0, 0)]
        start, end = min(span[0] for span in spans), max(span[1] for span in spans)
        start -= start % max(widths)
    # Integers carry the bits of any other dtype unchanged.
    dtype = first.dtype if len(dtypes) == 1 else _INTEGERS[min(*widths, 8)]
    dtype = torch.uint8 if (end - start) % dtype.itemsize else dtype
    offset = start - geometries[group[0]].span[0]
    flat = len(inputs)
    count = (end - start) // dtype.itemsize
    inputs.append(Window((count,), (1,), offset, (dtype, False, False)).of(first))

    links = [
        Link(slot, flat, window_of(geometry, start), False)
        for slot, geometry in geometries.items()
        if slot not in bases
    ]
    links += [
        Link(slot, base, window_of(geometries[slot], geometries[base].span[0]), True)
        for slot, base in bases.items()
    ]
    repeated = [slot for slot in group if slot not in geometries]
    return links + [Link(s, slots[id(inputs[s])], None, True) for s in repeated]


def _base_with_history(tensor: Tensor) -> Tensor | None:
    """The base whose history a write to this view would change."""
    if not follows_its_base(tensor):
        return None
    base: Tensor = base_of(tensor)
    if tensor.requires_grad != base.requires_grad or (
        base.is_leaf and base.requires_grad
    ):
        return None
    is_on_it = storage_address(base) == storage_address(tensor)
    return base if is_on_it else None
