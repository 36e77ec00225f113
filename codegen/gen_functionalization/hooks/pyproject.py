"""`[tool.gen-functionalization]` in pyproject.toml -> what to generate, and where."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any, NamedTuple

from ..config import Config
from ..diagnostics import GenerationError, suggest

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

SECTION = "gen-functionalization"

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


def read_tables(pyproject: Path) -> list[Any]:
    """One table, several or none. A broken file is left for setuptools to report."""
    try:
        text = pyproject.read_text(encoding="utf-8")
        found = tomllib.loads(text)["tool"][SECTION] if SECTION in text else []
    except (OSError, ValueError, KeyError, TypeError):
        return []
    return found if isinstance(found, list) else [found]


def job_from(table: Any) -> Job:
    """Raises GenerationError."""
    if not isinstance(table, dict):
        raise bad_setting("expected a table", f"write [tool.{SECTION}] as a heading")
    for key, value in table.items():
        if key not in _KEY_TYPES:
            remedy = suggest(key, _KEY_TYPES, f"the keys are {', '.join(_KEY_TYPES)}")
            raise bad_setting(f"unknown key `{key}`", remedy)
        wanted = _KEY_TYPES[key]
        items = value if wanted is list and isinstance(value, list) else [value]
        if any(type(item) is not (str if wanted is list else wanted) for item in items):
            remedy = f"it takes {_TYPE_WORDS[wanted]}"
            raise bad_setting(f"`{key}` cannot be {value!r}", remedy)
    settings = {key.replace("-", "_"): value for key, value in table.items()}
    package, extension = settings.pop("package", None), settings.pop("extension", None)
    if package is None and extension is None:
        remedy = (
            "give `package` for the Python module, `extension` for the C++, or both"
        )
        raise bad_setting("the output has nowhere to go", remedy)
    return Job(Config(**settings), package, extension)


def bad_setting(message: str, remedy: str) -> GenerationError:
    message = f"in [tool.{SECTION}] of pyproject.toml: {message}"
    return GenerationError.of("bad-option", message, remedy)
