"""Calls in which an argument overlaps one that the operator writes to, as in `op(x, x)`.

In eager the kernel then reads what it has just written, but a functional form takes values,
which overlap nothing. So such a call gets a form that also takes a *layout*, and that puts
its tensors on one buffer again. For each of those tensors the layout lists its number among
the call's tensors, the number of its buffer, its offset and its strides.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from itertools import islice

from torch import Tensor

from ..core.context import Context
from ..core.geometry import Geometry, geometry_of
from ..core.overlap import overlapping_pairs

# The widest element. A buffer starts and ends at a multiple of it.
_ALIGNMENT = 16


def overlap_layout(
    ctx: Context, tensors: list[Tensor], are_written: list[bool]
) -> list[int]:
    """It is empty for the usual call."""
    regions = {
        number: region
        for number, region in enumerate(ctx.regions_of(tensors))
        # The dispatcher hands a kernel a copy in place of a conjugate or negative view.
        if region is not None and not (region.geometry.conj or region.geometry.neg)
    }
    numbers, listed = list(regions), set[int]()
    for pair in overlapping_pairs(list(regions.values())):
        both = [numbers[index] for index in pair]
        if any(are_written[number] for number in both):
            listed.update(both)
    layout: list[int] = []
    buffers: dict[Hashable, int] = {}
    for number in sorted(listed):
        memory, geometry = regions[number]
        buffer = buffers.setdefault(memory, len(buffers))
        layout += [number, buffer, geometry.offset, *geometry.stride]
    return layout


def listed_in(layout: list[int], tensors: list[Tensor]) -> Iterator[list[int]]:
    items = iter(layout)
    for number in items:
        yield [number, *islice(items, 2 + tensors[number].dim())]


def laid_out(tensors: list[Tensor], layout: list[int]) -> list[Tensor]:
    """`tensors`, with copies on new buffers in place of those that the layout lists."""
    buffers: dict[int, dict[int, Geometry]] = {}
    for number, buffer, offset, *strides in listed_in(layout, tensors):
        geometry = geometry_of(tensors[number])
        placed = geometry.reshaped(geometry.size, strides, offset)
        buffers.setdefault(buffer, {})[number] = placed
    results = list(tensors)
    for members in buffers.values():
        start = min(g.span[0] for g in members.values()) // _ALIGNMENT * _ALIGNMENT
        end = -(-max(g.span[1] for g in members.values()) // _ALIGNMENT) * _ALIGNMENT
        # Gradients pass only through the buffer's own dtype.
        like = max((tensors[n] for n in members), key=lambda t: t.requires_grad)
        flat = like.new_zeros((end - start) // like.element_size())
        # A detached alias must not cut the history of the others, so it goes first.
        for number in sorted(members, key=lambda n: tensors[n].requires_grad):
            view = results[number] = members[number].view_of(flat, -start)
            once = tuple(slice(None if s else 1) for s in view.stride())
            view[once].copy_(tensors[number][once])
    return results
