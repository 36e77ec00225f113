"""What one call did to its arguments and with its results, as facts to record."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import Any

from torch import Tensor

from ..runtime.python.core.arguments import tensors_in
from .memory import Snapshot, parts_of, storages_of
from .records import Returned, Spared, Wrote

# An argument's name and one of its tensors.
Named = tuple[str, Tensor]


def writes(
    snapshots: list[Snapshot], allowed: Collection[str]
) -> Iterator[Wrote | Spared]:
    targets = [each for each in snapshots if each.name in allowed]
    written = {each.name for each in targets if each.has_moved() or each.has_changed()}
    for name in {each.name for each in targets}:
        yield Wrote((name,), True) if name in written else Spared(name)
    others = [each for each in snapshots if each.name not in allowed]
    for each in others:
        if each.has_moved() and all(each.tensor is not t.tensor for t in targets):
            same_tensor = [
                other.name for other in others if other.tensor is each.tensor
            ]
            yield Wrote(_distinct(same_tensor), False)
        elif each.has_changed(apart_from=targets):
            rivals = [o for o in others if o.name != each.name and o.overlaps(each)]
            is_certain = not rivals or each.has_changed(apart_from=targets + rivals)
            names = [
                o.name for o in others if o is each or (o in rivals and not is_certain)
            ]
            yield Wrote(_distinct(names), False)


def counted_writes(
    counted: list[Named], tensors: list[Named], allowed: Collection[str]
) -> Iterator[Wrote]:
    """From the tensors whose version moved, as it does even where the values stay.

    All views of a base share one counter, so any argument on that storage may be the cause.
    """
    for name, tensor in counted:
        own = storages_of(tensor)
        sharing = [
            n for n, other in tensors if other is tensor or own & storages_of(other)
        ]
        if name in allowed:
            yield Wrote((name,), True)
        elif not any(other in allowed for other in sharing):
            yield Wrote(_distinct(sharing), False)


def results(items: list[Any], arguments: dict[str, Any]) -> Iterator[Returned]:
    """A result without elements says nothing either way."""
    given = {n: held for n, value in arguments.items() if (held := tensors_in(value))}
    parts = {n: [p for t in held for p in parts_of(t)] for n, held in given.items()}
    for index, item in enumerate(items):
        tensors = tensors_in(item)
        own = [part for tensor in tensors for part in parts_of(tensor)]
        if all(part.geometry.is_empty for part in own):
            continue
        same = [
            n
            for n, held in given.items()
            if list(map(id, held)) == list(map(id, tensors))
        ]
        equal = same or [
            name
            for name, theirs in parts.items()
            if len(theirs) == len(own) and all(map(type(own[0]).equals, own, theirs))
        ]
        overlapping = equal or [
            name
            for name, theirs in parts.items()
            if any(mine.overlaps(other) for mine in own for other in theirs)
        ]
        is_list = not isinstance(item, Tensor)
        equal = [n for n in equal if isinstance(arguments[n], Tensor) != is_list]
        yield Returned(
            index, tuple(overlapping), tuple(equal), bool(same), frozenset(given)
        )


def _distinct(names: list[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(names))
