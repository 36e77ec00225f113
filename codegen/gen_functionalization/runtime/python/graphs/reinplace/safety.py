"""Whether a write may go in place.

A write to some elements of a buffer is safe if nothing that comes later can tell: no value
that holds one of those elements is read again, and autograd keeps nothing of the buffer. A
scatter does not read the part of its base that it replaces. The memory of an input is
written only on the way to that input's own final value, unless the caller has donated it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

from torch.fx import Node

from .forms import ViewOp, is_aten
from .layouts import cost_of, geometry, same_elements
from .liveness import Liveness
from .memory import PlannedTensor
from .options import Options

# Past this many values in one buffer a write copies, which keeps the analysis linear.
MOST_NEIGHBOURS = 128


class Unsafe(Exception):
    """Says why the write has to copy."""


def are_apart(a: PlannedTensor, b: PlannedTensor) -> bool:
    if a.buffer is not b.buffer or not _meet(a, b):
        return True
    if geometry(a.value).is_concrete and geometry(b.value).is_concrete:
        return False
    # Symbolic bounds are simplest where the two views part.
    ours, theirs = list(a.lineage()), list(b.lineage())
    while ours and theirs and ours[-1] is theirs[-1]:
        del ours[-1], theirs[-1]
    return bool(ours and theirs) and not _meet(ours[-1], theirs[-1])


def _meet(a: PlannedTensor, b: PlannedTensor) -> bool:
    return geometry(a.value).shares_elements(geometry(b.value))


def _contains(outer: PlannedTensor, inner: PlannedTensor) -> bool:
    own = geometry(outer.value)
    return any(
        same_elements(outer.value, each.value)
        or (own.dense and own.covers(geometry(each.value)))
        for each in inner.lineage()
    )


class Safety:
    """`places` are where the values lie now, and `take` applies a step to one, if it can.

    Unless `keeps_backward`, a write to an input may spoil a later backward pass where
    eager's own write would. `spoils_backward` then says that one did.
    """

    def __init__(
        self,
        liveness: Liveness,
        places: dict[Node, PlannedTensor],
        take: Callable[[Node, ViewOp], PlannedTensor | None],
        options: Options,
    ) -> None:
        self._liveness, self._places, self._take = liveness, places, take
        self.keeps_backward, self.spoils_backward = options.keeps_backward, False
        self._for_inductor = options.for_inductor

    def check(
        self,
        base: PlannedTensor,
        region: PlannedTensor,
        result: Node | None,
        time: int,
        tracked: bool,
    ) -> list[Node]:
        """For a write to `region` that turns `base` into `result`, with a gradient if `tracked`.

        Returns the values that must be copied out of the way first, which are small.
        """
        buffer = base.buffer
        if buffer.read_only:
            raise Unsafe(buffer.read_only)
        destination = result and self._liveness.destinations.get(result)
        if buffer.owner is not None and buffer.owner is not destination:
            raise Unsafe(f"it is not the next value of the input {buffer.owner.name}")
        if base.may_overlap:
            raise Unsafe("elements of its operand may share memory")
        if self._for_inductor and not region.is_lowered:
            raise Unsafe("Inductor cannot write to a view of this type")
        if self._for_inductor and not (buffer.external or base is base.root):
            raise Unsafe("Inductor may give this view other memory than its base")
        self._check_autograd(region, tracked or buffer.requires_grad)
        needed, budget = [], cost_of(base.value) // 2
        for node in self.overwritten(region, time, MOST_NEIGHBOURS):
            budget -= cost_of(self._places[node].value)
            if budget < 0:
                raise Unsafe(self.why_needed(node))
            needed.append(node)
        return needed

    def why_needed(self, node: Node) -> str:
        scatters = self._liveness.scatters.get(node, [])
        time = max([self._liveness.last_read[node], *(time for time, _ in scatters)])
        reader = self._liveness.order[time]
        use = "returned" if reader.op == "output" else f"read later, by {reader.name}"
        return f"the old value {node.name} is {use}"

    def overwritten(
        self, region: PlannedTensor, time: int, limit: float
    ) -> Iterator[Node]:
        """The values that have elements in `region` which are read after `time`."""
        residents, live, dead = region.buffer.residents, list[Node](), list[Node]()
        for node in residents:
            (live if self._liveness.is_live(node, time) else dead).append(node)
            if len(live) > limit:
                break
        for node in dead:
            del residents[node]
        if len(live) > limit:
            raise Unsafe(f"more than {limit} values in its memory are still needed")
        for node in live:
            if not (
                are_apart(self._places[node], region)
                or self._is_replaced(node, region, time)
            ):
                yield node

    def _is_replaced(self, node: Node, region: PlannedTensor, time: int) -> bool:
        """Whether the value only goes through scatters, until one replaces all of `region`."""
        liveness, carriers = self._liveness, [node]
        for carrier in carriers:
            if liveness.last_read[carrier] > time or len(carriers) > MOST_NEIGHBOURS:
                return False
            for when, step in liveness.scatters[carrier]:
                if when <= time:
                    continue
                is_known = carrier is node or step.needs == "any"
                replaced = self._take(node, step) if is_known else None
                if replaced is None or not _contains(replaced, region):
                    carriers.append(liveness.order[when])
        return not self._places[node].may_overlap

    def _check_autograd(self, region: PlannedTensor, tracked: bool) -> None:
        buffer = region.buffer
        if tracked and hides_history(region):
            raise Unsafe("autograd cannot follow a write through this view")
        # Autograd counts writes for the buffer as a whole.
        is_strict = self.keeps_backward or buffer.external is None
        for place, user in buffer.saved.items():
            if (
                is_strict
                or len(buffer.saved) > MOST_NEIGHBOURS
                or not are_apart(place, region)
            ):
                raise Unsafe(f"the backward pass of {user.name} needs the old value")
        self.spoils_backward |= bool(buffer.saved)


def hides_history(place: PlannedTensor) -> bool:
    """Whether autograd would lose track of a write through this view."""
    return any(
        not is_aten(view.target)
        or view.is_detached
        or view.value.dtype is not view.parent.value.dtype
        for view in place.lineage()
        if view.parent is not None
    )
