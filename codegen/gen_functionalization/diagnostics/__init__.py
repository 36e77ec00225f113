"""Problems in a user's input: their records, their hints and their text."""

from .error import GenerationError
from .records import Diagnostic, Diagnostics, Position, split_lines
from .report import Format, format_diagnostics
from .spelling import suggest

__all__ = [
    "Diagnostic",
    "Diagnostics",
    "Format",
    "GenerationError",
    "Position",
    "format_diagnostics",
    "split_lines",
    "suggest",
]
