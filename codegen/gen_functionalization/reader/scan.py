"""PyTorch's own operator file, read line by line in a third of the time of YAML.

A linter of theirs keeps that file to one plain form. Any line outside that form leaves
the whole file to the general reader.
"""

from __future__ import annotations

import re

from ..diagnostics import Position
from ..schema.model import ATEN
from ..schema.parser import SchemaError, parse_name, parse_schema
from .declarations import Declaration
from .vocabulary import ENTRY_KEYS, unscoped_words

_FUNC = "- func: "
_KEY = re.compile(r"  (\w+):(.*)")
_KERNEL = re.compile(r"    ([\w, ]+): \S.*")
_WORDS = re.compile(r"(?: +\[?([\w., ]+)\]?| \{\})?")


def scan_aten(text: str, path: str) -> list[Declaration] | None:
    entries: list[tuple[int, dict[str, str]]] = []
    key, fields = "func", {}
    for number, whole in enumerate(text.split("\n"), 1):
        if not (line := whole.partition("#")[0].rstrip()):
            continue
        if line.startswith(_FUNC):
            key, fields = "func", {"func": line[len(_FUNC) :]}
            entries.append((number, fields))
        elif match := _KEY.fullmatch(line):
            if (key := match[1]) in ENTRY_KEYS:
                if not (words := _WORDS.fullmatch(match[2])):
                    return None
                fields[key] = words[1] or ""
        elif key == "dispatch" and (match := _KERNEL.fullmatch(line)):
            fields[key] += f",{match[1]}"
        elif key in ENTRY_KEYS or not line.startswith("  "):
            return None
    try:
        column = len(_FUNC) + 1
        return [_declaration(each, Position(path, n, column)) for n, each in entries]
    except SchemaError:
        return None


def _declaration(fields: dict[str, str], position: Position) -> Declaration:
    dispatch, autogen = fields.get("dispatch"), fields.get("autogen")
    return Declaration(
        parse_schema(fields["func"], ATEN),
        position,
        None if dispatch is None else unscoped_words(dispatch),
        "structured_delegate" in fields,
        tuple([parse_name(n.strip()) for n in autogen.split(",")]) if autogen else (),
        unscoped_words(fields.get("tags", "")),
    )
