"""The exception that ends a run."""

from __future__ import annotations

from .records import Diagnostics, Position
from .report import format_diagnostics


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
        return format_diagnostics(self.diagnostics, "text").rstrip()
