"""Diagnostics -> text for a person, a program or GitHub Actions."""

from __future__ import annotations

import json
import os
import unicodedata
from collections.abc import Collection
from contextlib import suppress
from typing import Literal

from .records import Diagnostic, Diagnostics, Position, split_lines

Format = Literal["text", "json", "github"]

_EXCERPT_WIDTH = 120
_MAX_TEMPLATE_LENGTH = 1 << 20


def format_diagnostics(
    diagnostics: Diagnostics, style: Format, silenced: Collection[str] = ()
) -> str:
    """In order of file and line, each once. `silenced` are codes of warnings."""
    items = [
        item
        for item in dict.fromkeys(diagnostics.items)
        if item.severity == "error" or item.code not in silenced
    ]
    items.sort(key=lambda item: (item.position is None, item.position or ()))
    if style == "json":
        return json.dumps([_record(item) for item in items]) + "\n"
    if style == "github":
        return "".join(map(_annotation, items))
    paths = {item.position.path for item in items if item.position}
    lines = {path: _source_lines(path, diagnostics) for path in paths}
    return "".join(_paragraph(item, lines) for item in items)


def _source_lines(path: str, diagnostics: Diagnostics) -> list[str]:
    text = diagnostics.sources.get(path)
    if text is None and os.path.isfile(path):
        # A template, which Jinja has read and we have not.
        with (
            suppress(OSError),
            open(path, encoding="utf-8-sig", errors="replace") as file,
        ):
            text = file.read(_MAX_TEMPLATE_LENGTH)
    return split_lines(text) if text else []


def _paragraph(item: Diagnostic, lines: dict[str, list[str]]) -> str:
    place = _one_line(str(item.position or "gen-functionalization"))
    message = _one_line(item.message)
    text = f"{place}: {item.severity}[{item.code}]: {message}\n"
    if item.position and 0 < item.position.line <= len(lines[item.position.path]):
        line = lines[item.position.path][item.position.line - 1]
        text += _excerpt(line, item.position)
    return text + f"  help: {_one_line(item.remedy)}\n"


def _excerpt(line: str, position: Position) -> str:
    """The line, cut to a window if it is long, over a caret."""
    column = max(position.column - 1, 0)
    start = max(0, min(column - _EXCERPT_WIDTH // 2, len(line) - _EXCERPT_WIDTH))
    end = start + _EXCERPT_WIDTH
    before = "..." * (start > 0) + _printable(line[start:column])
    after = _printable(line[column:end]) + "..." * (end < len(line))
    number = str(position.line)
    return (
        f"  {number} | {before}{after}".rstrip()
        + f"\n  {' ' * len(number)} | {' ' * sum(map(_width, before))}^\n"
    )


def _one_line(text: str) -> str:
    """Messages quote the user's text, which must not start a line of a log."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def _printable(text: str) -> str:
    """A file's control characters must not reach the terminal."""
    text = text.replace("\t", "    ")
    return "".join(char if char.isprintable() else "?" for char in text)


def _width(char: str) -> int:
    if unicodedata.combining(char):
        return 0
    return 2 if unicodedata.east_asian_width(char) in "WF" else 1


def _record(item: Diagnostic) -> dict[str, object]:
    path, line, column = item.position or (None, None, None)
    return {
        "severity": item.severity,
        "code": item.code,
        "message": item.message,
        "remedy": item.remedy,
        "file": path,
        "line": line,
        "column": column,
    }


def _annotation(item: Diagnostic) -> str:
    def escaped(text: str, special: str) -> str:
        return "".join(f"%{ord(c):02X}" if c in special else c for c in text)

    place = ""
    if item.position:
        path, line, column = item.position
        path = escaped(_one_line(path), "%:,")
        place = f"file={path},line={line},col={column},"
    message = escaped(
        f"{_one_line(item.message)}\nhelp: {_one_line(item.remedy)}", "%\n"
    )
    return f"::{item.severity} {place}title={item.code}::{message}\n"
