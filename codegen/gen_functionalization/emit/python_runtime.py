"""The support package of a Python module: the rooms of the runtime that it needs.

A module with aten gets every room as it is. A custom library's owner has to commit and
review the output, so there each of the few rooms that it needs is joined into one file.
"""

from __future__ import annotations

import re
import sys
from graphlib import TopologicalSorter
from pathlib import Path
from typing import NamedTuple

from ..resources import resource_dir
from .python_syntax import WIDTH

_CUSTOM_ROOMS = ("compat", "core", "wrapper", "custom_ops")

_DOCSTRING = re.compile(r'"""(.*?)"""\n+', re.DOTALL)
_IMPORT = re.compile(
    r"^(?:from (\S+) import (\([^)]*\)|.*)|(import .*))\n", re.MULTILINE
)


class _Part(NamedTuple):
    """`imports` are pairs of a module and one name from it, or of "" and a statement."""

    docstring: str
    imports: list[tuple[str, str]]
    body: str


def support_files(holds_aten: bool) -> dict[str, str]:
    """By path within the package."""
    root = resource_dir("runtime") / "python"
    if holds_aten:
        return {
            path.relative_to(root).as_posix(): path.read_text("utf-8")
            for path in root.rglob("*.py")
        }
    rooms = {room: _parts_in(root / room) for room in _CUSTOM_ROOMS}
    rooms["compat"] = _reached(rooms["compat"], rooms)
    files = {f"{room}.py": _joined(parts) for room, parts in rooms.items()}
    files["release.py"] = (root / "release.py").read_text("utf-8")
    package = _part_of((root / "kernel_api.py").read_text("utf-8"))
    imports = [(".".join(m.split(".")[:2]), name) for m, name in package.imports]
    files["__init__.py"] = _text(package.docstring, imports, [package.body])
    return files


def _parts_in(room: Path) -> dict[str, _Part]:
    return {p.stem: _part_of(p.read_text("utf-8")) for p in sorted(room.glob("*.py"))}


def _part_of(source: str) -> _Part:
    docstring = _DOCSTRING.match(source)
    assert docstring is not None
    imports: list[tuple[str, str]] = []
    for module, names, statement in _IMPORT.findall(source):
        listed = [name.strip() for name in names.strip("()").split(",")]
        imports += [(module, name) for name in listed if name] or [("", statement)]
    body = _IMPORT.sub("", source[docstring.end() :])
    return _Part(docstring[1], imports, body.strip("\n"))


def _siblings(part: _Part) -> list[str]:
    return sorted({m[1:] for m, _ in part.imports if re.fullmatch(r"\.\w+", m)})


def _reached(
    compat: dict[str, _Part], rooms: dict[str, dict[str, _Part]]
) -> dict[str, _Part]:
    """Without the files of `compat` that only other rooms use."""
    used: set[str] = set()
    for part in (p for parts in rooms.values() for p in parts.values()):
        used.update(module for module, _ in part.imports)
    kept = [stem for stem in compat if f"..compat.{stem}" in used]
    for stem in kept:
        kept += [other for other in _siblings(compat[stem]) if other not in kept]
    return {stem: p for stem, p in compat.items() if stem in ("__init__", *kept)}


def _joined(room: dict[str, _Part]) -> str:
    parts = {stem: part for stem, part in room.items() if stem != "__init__"}
    order = TopologicalSorter({stem: _siblings(part) for stem, part in parts.items()})
    imports, bodies = [], []
    for stem in order.static_order():
        for module, name in parts[stem].imports:
            if module.startswith(".."):
                imports.append(("." + module.split(".")[2], name))
            elif not module.startswith("."):
                imports.append((module, name))
        lines = parts[stem].docstring.strip().splitlines()
        bodies += ["\n".join(f"# {line}".rstrip() for line in lines), parts[stem].body]
    return _text(room["__init__"].docstring, imports, bodies)


def _text(docstring: str, imports: list[tuple[str, str]], bodies: list[str]) -> str:
    head = f'"""{docstring}"""\n\n{_import_block(imports)}'
    gap = "\n\n\n" if bodies[0].startswith(("def ", "class ", "@")) else "\n\n"
    return head + gap + "\n\n\n".join(bodies) + "\n"


def _import_block(imports: list[tuple[str, str]]) -> str:
    """In the order and layout that isort and black give."""
    names: dict[str, set[str]] = {}
    for module, name in imports:
        names.setdefault(module, set()).add(name)
    lines = [(text.split()[1], text) for text in sorted(names.pop("", ()))]
    for module in sorted(names):
        ordered = sorted(names[module], key=_isort_key)
        plain = [name for name in ordered if " as " not in name]
        # A name that is renamed has a line of its own.
        groups = [plain if n in plain else [n] for n in ordered if n not in plain[1:]]
        lines += [(module, _from_import(module, group)) for group in groups]
    sections: dict[int, list[str]] = {}
    for module, line in lines:
        sections.setdefault(_section_of(module), []).append(line)
    return "\n\n".join("\n".join(sections[number]) for number in sorted(sections))


def _isort_key(name: str) -> tuple[bool, bool, str]:
    return not name.isupper(), not name[0].isupper(), name.lower()


def _from_import(module: str, names: list[str]) -> str:
    line = f"from {module} import {', '.join(names)}"
    if len(line) <= WIDTH:
        return line
    return "\n".join([f"from {module} import (", *(f"    {n}," for n in names), ")"])


def _section_of(module: str) -> int:
    package = module.partition(".")[0]
    if package in sys.stdlib_module_names:
        return 0 if package == "__future__" else 1
    return 2 if package else 3
