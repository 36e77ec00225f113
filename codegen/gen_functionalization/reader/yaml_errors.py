"""The YAML parser's complaints, in terms of what the user did."""

from __future__ import annotations

import re

import yaml

from ..diagnostics import Position, split_lines
from ..schema.tokens import describe_character
from .pasted import pasted_definition
from .source import position_after

_CONTROL = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x84\x86-\x9f\ufffe\uffff]")
_FALSE_SPACE = re.compile(r"[^\S\x00-\x7f]")
_TIGHT_DASH = re.compile(r" *-[A-Za-z_]")
_STRAY_LINES = {
    ("<<<<<<<", "=======", ">>>>>>>"): "resolve the merge conflict",
    ("```",): "remove the Markdown fence",
}


def explain(error: yaml.YAMLError, path: str, text: str) -> tuple[str, str, Position]:
    """A message, a remedy and a place."""
    if not isinstance(error, yaml.MarkedYAMLError) or error.problem_mark is None:
        control = _CONTROL.search(text)
        what = describe_character(control[0]) if control else "a character"
        position = position_after(path, text[: control.start()] if control else "")
        return f"YAML forbids {what}", "remove it, if this is a text file", position

    mark = error.problem_mark
    is_unfinished = any(w in (error.context or "") for w in ("quoted", "simple key"))
    if error.context_mark and is_unfinished:
        mark = error.context_mark
    lines = [*split_lines(text), ""]
    number = min(mark.line, len(lines) - 1)
    line = lines[number]
    if "\t" in line[: mark.column + 1]:
        position = Position(path, number + 1, line.index("\t") + 1)
        return "YAML allows no tab here", "indent with spaces", position
    # The parser may notice such a space only on the next line.
    for near in (number, max(number - 1, 0)):
        if space := _FALSE_SPACE.search(lines[near]):
            message = f"YAML does not take {describe_character(space[0])} as a space"
            return message, "type a plain one", Position(path, near + 1, space.end())
    if pasted := pasted_definition(line):
        return *pasted, Position(path, number + 1, mark.column + 1)
    if _TIGHT_DASH.match(line):
        position = Position(path, number + 1, line.index("-") + 1)
        return "an item of a list starts with `- `", "put a space after `-`", position
    remedy = next(
        (remedy for start, remedy in _STRAY_LINES.items() if line.startswith(start)),
        "check the indentation, and quote text that holds `: ` or ` #`",
    )
    message = " ".join(filter(None, (error.problem, error.context)))
    return message, remedy, Position(path, number + 1, mark.column + 1)
