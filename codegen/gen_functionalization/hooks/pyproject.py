"""`[tool.gen-functionalization]` in pyproject.toml -> what to generate, and where."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ..config import Config
from ..diagnostics import Diagnostics, GenerationError, Position, suggest
from ..diagnostics.spelling import letters_of, near_miss

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

PYPROJECT = Path("pyproject.toml")
SECTION = "gen-functionalization"
_LIKE_SECTION = (SECTION, "gen-functionalize", "functionalization", "functionalize")

# A list is one of strings, or a single string.
_KEY_TYPES: dict[str, type] = {
    "aten": bool,
    "extension": str,
    "keep-going": bool,
    "name": str,
    "namespace": str,
    "ops": list,
    "package": str,
    "rules": list,
    "runtime": str,
    "shards": int,
    "templates": str,
    "yaml": list,
}
_TYPE_WORDS = {bool: "a boolean", int: "a number", list: "strings", str: "a string"}


class Job(NamedTuple):
    """The Python module goes into `package`, and the C++ into `extension`."""

    config: Config
    package: str | None
    extension: str | None


def read_tables(diagnostics: Diagnostics | None = None) -> list[Any]:
    """One table, several or none. `diagnostics` hears of headings that are nearly ours."""
    try:
        document = tomllib.loads(PYPROJECT.read_text(encoding="utf-8"))
    except (OSError, ValueError):
        return []  # A broken file is left for setuptools to report.
    tables = []
    for parent, name, value in _headings(document):
        if parent == "tool" and letters_of(name) == letters_of(SECTION):
            tables += value if isinstance(value, list) else [value]
        elif diagnostics is not None and near_miss(name, _LIKE_SECTION):
            heading = f"{parent}.{name}".lstrip(".")
            diagnostics.warning(
                "likely-slip",
                f"[{heading}] is ignored, so no kernels are generated from it",
                f"did you mean [tool.{SECTION}]?",
                _position(rf"\[+[^\n=]*{re.escape(name)}"),
            )
    return tables


def _headings(document: dict[str, Any]) -> Iterator[tuple[str, str, Any]]:
    """What stands at the top, and under `tool` or a slip for it."""
    for parent, tables in (("", document), *document.items()):
        if isinstance(tables, dict) and (not parent or near_miss(parent, ["tool"])):
            yield from ((parent, name, value) for name, value in tables.items())


def _position(pattern: str) -> Position:
    """The line on which the first match ends. tomllib keeps no positions."""
    text = PYPROJECT.read_text(encoding="utf-8")
    match = re.search(rf"^[ \t]*{pattern}", text, re.MULTILINE)
    return Position(
        str(PYPROJECT), text.count("\n", 0, match.end()) + 1 if match else 1
    )


def job_from(table: Any) -> Job:
    """Raises GenerationError."""
    if not isinstance(table, dict):
        raise bad_setting("expected a table", f"write [tool.{SECTION}] as a heading")
    for key, value in table.items():
        if key not in _KEY_TYPES:
            remedy = suggest(key, _KEY_TYPES, f"the keys are {', '.join(_KEY_TYPES)}")
            raise bad_setting(f"unknown key `{key}`", remedy, key)
        wanted = _KEY_TYPES[key]
        items = value if wanted is list and isinstance(value, list) else [value]
        if any(type(item) is not (str if wanted is list else wanted) for item in items):
            remedy = f"it takes {_TYPE_WORDS[wanted]}"
            raise bad_setting(f"`{key}` cannot be {value!r}", remedy, key)
    settings = {key.replace("-", "_"): value for key, value in table.items()}
    package, extension = settings.pop("package", None), settings.pop("extension", None)
    if package is None and extension is None:
        remedy = (
            "give `package` for the Python module, `extension` for the C++, or both"
        )
        raise bad_setting("the output has nowhere to go", remedy)
    return Job(Config(**settings), package, extension)


def bad_setting(message: str, remedy: str, key: str | None = None) -> GenerationError:
    position = None
    if key is not None:
        heading = r"\[+[ \t]*tool\.\W?(?i:gen.?functionalization)(?s:.*?)^[ \t]*"
        position = _position(rf"""{heading}["']?{re.escape(key)}["']?[ \t]*=""")
    message = f"in [tool.{SECTION}] of {PYPROJECT}: {message}"
    return GenerationError.of("bad-option", message, remedy, position)
