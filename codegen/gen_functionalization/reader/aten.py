"""The installed aten, and how the inputs stand to it."""

from __future__ import annotations

import os
from collections.abc import Iterable

from ..diagnostics import Diagnostics, Position, suggest
from ..schema.meaning import same_meaning
from ..schema.model import ATEN, Name
from .declarations import Declaration
from .entries import Entries, Reference
from .installed import INSTALL_TORCH, aten_yaml_path, torch_release
from .layouts import read_schema_file
from .scan import scan_aten
from .source import read_text
from .tree import YamlFile

_SHOWN_NAMES = 3


class InstalledAten:
    """Empty until `load`, which reads the file at most once."""

    def __init__(self, diagnostics: Diagnostics) -> None:
        self._diagnostics = diagnostics
        self.path = aten_yaml_path()
        self.is_loaded = False
        self.declarations: dict[Name, Declaration] = {}
        self.variants: frozenset[Name] = frozenset()

    def __contains__(self, name: Name) -> bool:
        return name in self.declarations or name in self.variants

    def has_text(self, text: str) -> bool:
        """Whether an input is the installed file, or a copy of it."""
        if self.path is None or not 0.9 < len(text) / os.path.getsize(self.path) <= 1:
            return False
        return text == read_text(str(self.path), self._diagnostics)

    def load(self, shown_as: str | None = None) -> None:
        if self.is_loaded or self.path is None:
            return
        text = read_text(str(self.path), self._diagnostics)
        if text is None:
            return
        path, entries = shown_as or str(self.path), Entries()
        entries.declarations = scan_aten(text, path) or []
        if not entries.declarations:
            read_schema_file(YamlFile(path, text, self._diagnostics), ATEN, entries)
        self.is_loaded = True
        self.declarations = {each.schema.name: each for each in entries.declarations}
        self.variants = frozenset(
            name for each in entries.declarations for name in each.autogen
        )

    def warn_of_strangers(
        self, declarations: Iterable[Declaration], unknown: list[Reference]
    ) -> None:
        """One warning for all aten operators that this PyTorch does not have as given."""
        absent: list[tuple[Position, Name]] = []
        changed: list[tuple[Position, Name]] = []
        for each in declarations:
            name = each.schema.name
            own = self.declarations.get(name)
            if own is None:
                if name.namespace == ATEN and name not in self.variants:
                    absent.append((each.position, name))
            elif not same_meaning(own.schema, each.schema):
                changed.append((each.position, name))
        named = [(each.position, each.name) for each in unknown]
        parts = [
            template.format(_summary(found))
            for template, found in (
                ("lacks {}", absent),
                ("has another schema for {}", changed),
                (
                    "has no schema for {}, left out because only the name is given",
                    named,
                ),
            )
            if found
        ]
        if not parts:
            return
        remedy = "if they are your own operators, give their namespace with --namespace"
        if not self.is_loaded:
            if absent:
                message = (
                    f"no PyTorch is installed, so {_summary(absent)} of aten cannot be "
                    "paired with aten's other operators"
                )
                remedy += f"; or {INSTALL_TORCH}"
                self._diagnostics.warning(
                    "not-in-aten", message, remedy, min(absent)[0]
                )
            return
        if not absent and not changed:
            remedy = (
                "check the spelling; an operator of your own needs its whole schema"
            )
        if len(named) == 1 and not absent and not changed:
            near = suggest(unknown[0].name.local, self.local_names(), "")
            remedy = f"{near} Or, {remedy}" if near else remedy
        self._diagnostics.warning(
            "not-in-aten",
            f"the installed aten (torch {torch_release()}) {'; and '.join(parts)}",
            remedy,
            min(absent + changed + named)[0],
        )

    def local_names(self) -> list[str]:
        return [name.local for name in (*self.declarations, *self.variants)]


def _summary(found: list[tuple[Position, Name]]) -> str:
    names = sorted({name.local for _, name in found})
    shown = ", ".join(names[:_SHOWN_NAMES]) + ", ..." * (len(names) > _SHOWN_NAMES)
    return f"{len(names):,} operator{'s' * (len(names) > 1)} ({shown})"
