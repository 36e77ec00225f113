"""Entries and rules that name an operator which no input declares."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from ..diagnostics import Diagnostics, Position, suggest
from ..schema.model import ATEN, Name
from .aten import InstalledAten
from .installed import INSTALL_TORCH

# A search for a similar spelling reads every name, so only the first errors get one.
_MAX_SEARCHES = 10
_SHOWN_NAMES = 3


def report_undeclared(
    mentions: list[tuple[str, Name, Position]],
    declared: Iterable[Name],
    installed: InstalledAten,
    diagnostics: Diagnostics,
) -> None:
    """Each mention says who names the operator, as in "the rule"."""
    if not mentions:
        return
    own = {*declared}
    with_aten = own.union(installed.declarations, installed.variants)
    overloads = defaultdict(list)
    for name in sorted(with_aten, key=lambda name: (name not in own, name)):
        overloads[name.base].append(name)
    for number, (subject, name, position) in enumerate(mentions):
        candidates = with_aten if name.namespace == ATEN else own
        alike = [n for n in overloads[name.base][:_SHOWN_NAMES] if n in candidates]
        remedy = "declare it with `func:`, or check its namespace and overload name"
        if alike:
            remedy = f"did you mean {' or '.join(f'`{n}`' for n in alike)}?"
        elif name.namespace == ATEN and installed.path is None:
            remedy = f"give its namespace; or if it is aten's, {INSTALL_TORCH}"
        elif number < _MAX_SEARCHES:
            remedy = suggest(str(name), map(str, candidates), remedy)
        message = f"{subject} names {name}, which no input declares"
        diagnostics.error("unknown-operator", message, remedy, position)
