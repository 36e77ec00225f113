"""Generate PyTorch functionalization kernels from operator schemas.

The names below are imported on first use, since a program that only runs kernels
(`gen_functionalization.aten`, or output of `--runtime import`) needs no generator.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

from .version import __version__

if TYPE_CHECKING:
    from .api import Drift, Result, build, check, generate, list_outputs
    from .config import Config
    from .diagnostics import Diagnostic, GenerationError, Position
else:

    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        home = ".diagnostics" if name == "Position" else ".api"
        return getattr(import_module(home, __name__), name)

    def __dir__():
        return sorted({*globals(), *__all__})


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
