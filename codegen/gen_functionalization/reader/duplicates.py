"""Entries that declare one operator more than once."""

from __future__ import annotations

from collections.abc import Iterable

from ..diagnostics import Diagnostics
from ..schema.meaning import same_meaning
from ..schema.model import Name
from .declarations import Declaration


def merge_duplicates(
    declarations: Iterable[Declaration],
    installed: dict[Name, Declaration],
    diagnostics: Diagnostics,
) -> tuple[dict[Name, Declaration], set[Name]]:
    """One declaration per name, and the names that were lost to a clash.

    Of clashing entries only one that agrees with the installed aten is kept: nothing
    else says which is right.
    """
    merged: dict[Name, Declaration] = {}
    clashing: set[Name] = set()
    for declaration in declarations:
        name = declaration.schema.name
        first = merged.setdefault(name, declaration)
        if first is declaration:
            continue
        if same_meaning(first.schema, declaration.schema):
            merged[name] = _joined(first, declaration)
            continue
        diagnostics.error(
            "clashing-duplicate",
            f"{name} is declared with another schema at {first.position}",
            "keep one of them, or give one an overload name",
            declaration.position,
        )
        clashing.add(name)
        if _is_installed(declaration, installed):
            merged[name] = declaration
    lost = {name for name in clashing if not _is_installed(merged[name], installed)}
    return {name: each for name, each in merged.items() if name not in lost}, lost


def _is_installed(declaration: Declaration, installed: dict[Name, Declaration]) -> bool:
    own = installed.get(declaration.schema.name)
    return own is not None and same_meaning(own.schema, declaration.schema)


def _joined(first: Declaration, second: Declaration) -> Declaration:
    """What both say, whichever came first."""
    listed = [each.dispatch for each in (first, second) if each.dispatch is not None]
    return first._replace(
        schema=min(first.schema, second.schema, key=str),
        dispatch=frozenset().union(*listed) if listed else None,
        has_structured_delegate=first.has_structured_delegate
        or second.has_structured_delegate,
        autogen=tuple(sorted({*first.autogen, *second.autogen})),
        tags=first.tags | second.tags,
    )
