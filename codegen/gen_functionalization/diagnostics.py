"""Problems in a user's input, collected so that one run reports them all."""

from __future__ import annotations

from typing import Literal, NamedTuple


class Position(NamedTuple):
    """Lines and columns count from 1."""

    path: str
    line: int = 1
    column: int = 1

    def __str__(self) -> str:
        return f"{self.path}:{self.line}:{self.column}"


class Diagnostic(NamedTuple):
    severity: Literal["error", "warning"]
    code: str
    message: str
    remedy: str
    position: Position | None


class Diagnostics:
    """A sink. Whoever reports an error leaves the faulty entry out and goes on."""

    def __init__(self) -> None:
        self.items: list[Diagnostic] = []

    def error(
        self, code: str, message: str, remedy: str, position: Position | None = None
    ) -> None:
        self.items.append(Diagnostic("error", code, message, remedy, position))

    def warning(
        self, code: str, message: str, remedy: str, position: Position | None = None
    ) -> None:
        self.items.append(Diagnostic("warning", code, message, remedy, position))
