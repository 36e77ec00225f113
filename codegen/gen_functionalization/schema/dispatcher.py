"""Schemas as the dispatcher prints them, which is not quite how it reads them."""

from __future__ import annotations

import re

from .model import Schema
from .parser import parse_schema

_UNREADABLE = re.compile(
    r"""(?P<string>"(?:[^"\\]|\\.)*")
      | (?P<optional>\?(?=\([^()]*\)\[))?(?P<alias>\((?:\$\d+!\ ->\ |[\w|*!\ >-]+)\))
      | (?P<device>\bDevice\??\ \w+=)(?!None\b)(?P<value>[a-z]\w*(?::\d+)?)
      | (?<==)-?0\.(?:\+|(?=-))(?P<imaginary>[-+.\de]+j)""",
    re.VERBOSE,
)


def parse_printed(text: str) -> Schema:
    """Raises SchemaError."""
    return parse_schema(_UNREADABLE.sub(_repaired, text))


def _repaired(match: re.Match[str]) -> str:
    if alias := match["alias"]:
        return ("!" if "$" in alias else alias) + (match["optional"] or "")
    if match["device"]:
        return f'{match["device"]}"{match["value"]}"'
    return match["string"] or match["imaginary"]
