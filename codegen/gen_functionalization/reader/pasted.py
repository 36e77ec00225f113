"""A line of C++ or Python that defines an operator, where its schema was wanted."""

from __future__ import annotations

import re

_DEFINITION = re.compile(
    r"""(?:(?:\.|->)(?:def|define)|\b(?:def|TORCH_SELECTIVE_SCHEMA))\s*\(\s*
        (?:TORCH_SELECTIVE_SCHEMA\s*\(\s*)?(?P<strings>(?:"[^"]*"\s*|'[^']*'\s*)*)
        (?:(?<=["'\s])|(?=["'])|$)""",
    re.VERBOSE,
)


def pasted_definition(text: str) -> tuple[str, str] | None:
    """A message and a remedy, if the text holds `m.def("...")` or the like."""
    match = _DEFINITION.search(text)
    if match is None:
        return None
    pieces = re.findall(r'"([^"]*)"' + r"|'([^']*)'", match["strings"])
    schema = "".join(map("".join, pieces))
    remedy = "keep only the schema inside its quotes, after `- func: `"
    if "->" in schema and len(schema) < 500:
        remedy = f"keep only the schema inside its quotes: `- func: {schema}`"
    return "this is the code that defines an operator, not its schema", remedy
