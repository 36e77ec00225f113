"""Generate PyTorch functionalization kernels from operator schemas."""

from __future__ import annotations

from .api import Drift, Result, build, check, generate, list_outputs
from .config import Config
from .diagnostics import Diagnostic, GenerationError, Position
from .version import __version__

__all__ = [
    "Config",
    "Diagnostic",
    "Drift",
    "GenerationError",
    "Position",
    "Result",
    "__version__",
    "build",
    "check",
    "generate",
    "list_outputs",
]
