"""Among many tensors on one storage, find those that another may overlap."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from typing import Generic, TypeVar

from .geometry import Geometry

_Item = TypeVar("_Item")


class GeometryIndex(Generic[_Item]):
    """Sorted by where they start: in the storage, or, for columns, in a row."""

    def __init__(self) -> None:
        # By the length of a row, or 0, and by a bound on the length of a member.
        self._groups: dict[tuple[int, int], tuple[list[int], list[_Item]]] = {}
        self._symbolic: list[_Item] = []

    def add(self, geometry: Geometry, item: _Item) -> None:
        if not geometry.is_concrete:
            self._symbolic.append(item)
            return
        row, start, end = _footprint(geometry)
        longest = 1 << (end - start).bit_length()
        starts, items = self._groups.setdefault((row, longest), ([], []))
        place = bisect_right(starts, start)
        starts.insert(place, start)
        items.insert(place, item)

    def near(self, geometry: Geometry) -> Iterator[_Item]:
        """All that share an element with `geometry`, and a few more."""
        yield from self._symbolic
        ranges = {}
        if geometry.is_concrete:
            row, start, end = _footprint(geometry)
            ranges = {row: (start, end), 0: geometry.span}
        for (row, longest), (starts, items) in self._groups.items():
            if row in ranges:
                start, end = ranges[row]
                yield from items[
                    bisect_left(starts, start - longest) : bisect_right(starts, end)
                ]
            else:
                yield from items


def _footprint(geometry: Geometry) -> tuple[int, int, int]:
    """The bytes of a row, and those within each row that it covers. Or 0 and its span."""
    start, end = geometry.span
    if not geometry.dense:
        stride, size = max(geometry.long_dims)
        row = stride * geometry.dtype.itemsize
        width = end - start - row * (size - 1)
        if row and start % row + width <= row:
            return row, start % row, start % row + width
    return 0, start, end
