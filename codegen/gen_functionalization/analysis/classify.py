"""The facts that an entry states about its operator, and the kind that follows."""

from __future__ import annotations

from typing import NamedTuple

from ..reader.declarations import Rule
from .catalog import Entry, why_composite
from .plan import Kind
from .signatures import written


class Facts(NamedTuple):
    kind: Kind
    reason: str
    is_composite: bool
    is_view: bool
    mutated: tuple[str, ...]
    mutates_metadata: bool


def classify(entry: Entry, rule: Rule) -> Facts:
    mutated = tuple([a.name for a in written(entry.schema)])
    mutates_metadata = bool(mutated) and _is_inplace_view(entry, rule)
    composite = None if entry.is_autogen else why_composite(entry.declaration)
    view = (
        "it changes the metadata of a tensor" if mutates_metadata else _why_view(entry)
    )
    kind: Kind
    if composite:
        kind, reason = "composite", composite
    elif view:
        kind, reason = "view", view
    elif mutated:
        kind, reason = "mutable", f"it writes to {', '.join(mutated)}"
    else:
        kind, reason = (
            "functional",
            "its schema declares no write and no aliasing return",
        )
    return Facts(kind, reason, bool(composite), bool(view), mutated, mutates_metadata)


def _is_inplace_view(entry: Entry, rule: Rule) -> bool:
    if rule.inplace_view is not None:
        return rule.inplace_view
    return not entry.is_autogen and "inplace_view" in entry.declaration.tags


def _why_view(entry: Entry) -> str | None:
    for result in entry.schema.returns:
        base = entry.schema.aliased_by(result)
        if base is not None and base.type.holds_tensors and not base.is_written:
            return f"it returns an alias of {base.name}"
    return None
