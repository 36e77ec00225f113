"""Where the shipped data lies, in a wheel and in a checkout."""

from __future__ import annotations

from pathlib import Path
from typing import Literal

_PACKAGE = Path(__file__).resolve().parent


def resource_dir(name: Literal["templates", "yaml", "runtime", "cmake"]) -> Path:
    """A wheel holds all of them. A checkout keeps templates/ and yaml/ at its top."""
    packaged = _PACKAGE / name
    return packaged if packaged.is_dir() else _PACKAGE.parent.parent / name


def include_dir() -> Path:
    """Where a compiler finds `<gen_functionalization/runtime/cpp/...>`."""
    return _PACKAGE.parent


def aten_yaml_beside(torch: Path) -> Path:
    """Not found by import: a package of someone else's on PyPI is also named torchgen."""
    return torch.parent / "torchgen/packaged/ATen/native/native_functions.yaml"
