"""The tree of views over a storage's value."""

from __future__ import annotations

from bisect import bisect_left
from typing import Any

from torch import Tensor

from ...core.geometry import Geometry
from .steps import Step


class Node:
    """A root, or a view of `parent`.

    `stamp` counts the changes of `value`, and `source` is the parent's stamp that the value
    agrees with. `seen` is the storage's generation at which the value was last current.
    """

    source = -1
    stamp = 0
    # How often it was written to, and how often it had to be taken again since.
    writes = retakes = 0
    # Whether its last write was that of a list, as a foreach operator makes.
    is_list_item = False

    def __init__(
        self,
        geometry: Geometry,
        value: Any,
        parent: Node | None = None,
        step: Step | None = None,
        seen: int = -1,
    ) -> None:
        self.geometry, self.parent, self.seen = geometry, parent, seen
        self.value: Tensor = value
        self.step: Any = step

    def drop_value(self) -> None:
        self.value, self.seen = None, -1  # type: ignore[assignment]

    def path(self) -> list[Node]:
        """From the root down to this node."""
        path = [self]
        while (parent := path[-1].parent) is not None:
            path.append(parent)
        path.reverse()
        return path


class Newer:
    """The views of one node that hold newer values than it does.

    There are several only if they are intervals along one axis that do not meet.
    """

    def __init__(self) -> None:
        self.by_step: dict[Step, Node] = {}
        self.in_order: list[Node] = []
        self._starts: list[int] = []

    def add(self, node: Node) -> None:
        if node.step not in self.by_step:
            self.by_step[node.step] = node
            start = node.step.interval.start if node.step.interval else 0
            place = bisect_left(self._starts, start)
            self._starts.insert(place, start)
            self.in_order.insert(place, node)

    def leave_alone(self, step: Step) -> bool:
        """Whether none of them has an element of that view."""
        own, first = step.interval, self.in_order[0].step.interval
        if own is None or first is None or own.axis != first.axis:
            return False
        place = bisect_left(self._starts, own.stop)
        return place == 0 or self.in_order[place - 1].step.interval.stop <= own.start
