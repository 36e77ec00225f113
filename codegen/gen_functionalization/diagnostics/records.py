"""Problems in a user's input, collected so that one run reports them all."""

from __future__ import annotations

import re
from typing import Literal, NamedTuple

_LINE_BREAK = re.compile("[\n\x85\u2028\u2029]")


class Position(NamedTuple):
    """Lines and columns count from 1."""

    path: str
    line: int = 1
    column: int = 1

    def __str__(self) -> str:
        return f"{self.path}:{self.line}:{self.column}"


def split_lines(text: str) -> list[str]:
    """Lines as YAML counts them."""
    return _LINE_BREAK.split(text)


class Diagnostic(NamedTuple):
    severity: Literal["error", "warning"]
    code: str
    message: str
    remedy: str
    position: Position | None


class Diagnostics:
    """A sink. Whoever reports an error leaves the faulty entry out and goes on.

    `sources` holds the text of each file that was read, by the path in its positions.
    """

    def __init__(self) -> None:
        self.items: list[Diagnostic] = []
        self.sources: dict[str, str] = {}

    @property
    def errors(self) -> list[Diagnostic]:
        return [item for item in self.items if item.severity == "error"]

    def error(
        self, code: str, message: str, remedy: str, position: Position | None = None
    ) -> None:
        self.items.append(Diagnostic("error", code, message, remedy, position))

    def warning(
        self, code: str, message: str, remedy: str, position: Position | None = None
    ) -> None:
        self.items.append(Diagnostic("warning", code, message, remedy, position))
