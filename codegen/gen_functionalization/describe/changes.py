"""What differs between two plans, and which of it breaks callers."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from ..analysis.plan import Operator, Plan
from ..schema.compatibility import breaking_difference
from ..schema.meaning import same_meaning
from ..schema.model import Name, Schema
from .facts import facts_of

# Facts that are compared as they are, with the name of each change.
_COMPARED = {
    "kind": "reclassified",
    "mutated": "mutated",
    "kernel": "kernel",
    "functional": "functional",
    "copy": "copy",
    "inverse": "inverse",
    "decomposition": "decomposition",
}


class Change(NamedTuple):
    """`breaks` says how callers suffer, or is None if they do not."""

    name: str
    change: str
    old: str | None
    new: str | None
    breaks: str | None = None


def compare_plans(old: Plan, new: Plan) -> list[Change]:
    """Sorted by operator."""
    before = {op.name: op for op in old.operators}
    after = {op.name: op for op in new.operators}
    offered = {name: each.schema for name, each in new.variants.items()}
    offered |= {name: op.schema for name, op in after.items()}
    changes: list[Change] = []
    for name in sorted(before.keys() | after.keys()):
        was, now = before.get(name), after.get(name)
        if was and now:
            changes += _operator_changes(was, now)
            changes += _variant_changes(was, now, offered)
        elif was:
            breaks = _loss(was.schema, offered.get(name))
            changes.append(Change(str(name), "removed", str(was.schema), None, breaks))
        elif now:
            changes.append(Change(str(name), "added", None, str(now.schema)))
    return changes


def _operator_changes(was: Operator, now: Operator) -> Iterator[Change]:
    name = str(now.name)
    if not same_meaning(was.schema, now.schema):
        breaks = breaking_difference(was.schema, now.schema)
        yield Change(name, "schema", str(was.schema), str(now.schema), breaks)
    before, after = dict(facts_of(was)), dict(facts_of(now))
    for key, change in _COMPARED.items():
        if before[key] != after[key]:
            old, new = _text(before[key]), _text(after[key])
            yield Change(name, change, old, new, _harm(key, new, was, now))


def _harm(key: str, new: str | None, was: Operator, now: Operator) -> str | None:
    newly_written = [name for name in now.mutated if name not in was.mutated]
    if key in ("kind", "mutated") and newly_written:
        return f"it now writes to `{newly_written[0]}`"
    if key == "kind" and was.is_view != now.is_view:
        return f"its result is {'now' if now.is_view else 'no longer'} a view"
    if key == "kind" and was.mutated and not now.mutated:
        return f"it no longer writes to `{was.mutated[0]}`"
    if key == "kernel" and new == "refuse" and now.decomposition is None:
        return "the pass now refuses it"
    if key == "kernel" and new is None and now.kind != "functional":
        return "it no longer has a kernel"
    if key == "inverse" and new == "none":
        return "a write through it is now refused"
    return None


def _variant_changes(
    was: Operator, now: Operator, offered: dict[Name, Schema]
) -> Iterator[Change]:
    """Saved graphs call the derived variants, so those are interface too."""
    name = str(now.name)
    before = {variant.schema.name: variant.schema for variant in was.variants}
    after = {variant.schema.name: variant.schema for variant in now.variants}
    for variant in sorted(before.keys() | after.keys()):
        old, new = before.get(variant), after.get(variant)
        if not (old and new and same_meaning(old, new)):
            breaks = _loss(old, offered.get(variant)) if old else None
            yield Change(name, "variant", _text(old), _text(new), breaks)


def _loss(old: Schema, new: Schema | None) -> str | None:
    return breaking_difference(old, new) if new else f"{old.name} no longer exists"


def _text(value: object) -> str | None:
    if isinstance(value, list):
        return ", ".join(value) or None
    return None if value is None else str(value)
