"""What to render."""

from __future__ import annotations

from pathlib import Path
from typing import Literal, NamedTuple

from ..config import DEFAULT_NAME

Language = Literal["python", "cpp"]


class EmitOptions(NamedTuple):
    """`shards` of 0 writes no parts. `templates` overrides single built-in templates."""

    name: str = DEFAULT_NAME
    languages: tuple[Language, ...] = ("python", "cpp")
    shards: int = 0
    templates: Path | None = None
