"""Problems in a user's input, collected so that one run reports them all."""

from __future__ import annotations

from collections.abc import Iterable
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


class GenerationError(Exception):
    """A run could not go on. `diagnostics` says why, and holds its warnings too."""

    def __init__(self, diagnostics: Diagnostics) -> None:
        super().__init__(diagnostics)
        self.diagnostics = diagnostics

    @classmethod
    def of(
        cls, code: str, message: str, remedy: str, position: Position | None = None
    ) -> GenerationError:
        diagnostics = Diagnostics()
        diagnostics.error(code, message, remedy, position)
        return cls(diagnostics)

    def __str__(self) -> str:
        from .report import format_diagnostics

        return format_diagnostics(self.diagnostics, "text").rstrip()


def suggest(word: str, choices: Iterable[str], otherwise: str) -> str:
    """A remedy that names the nearest choices, if any is near."""
    from difflib import get_close_matches

    spellings = {choice.lower(): choice for choice in sorted(choices)}
    near = get_close_matches(word[:200].lower(), spellings, n=3, cutoff=0.7)
    if not near:
        return otherwise
    return f"did you mean {' or '.join(f'`{spellings[n]}`' for n in near)}?"
