"""The installed PyTorch's own operator list, found without importing torch."""

from __future__ import annotations

import re
import sys
from importlib.util import find_spec
from pathlib import Path

from ..diagnostics import GenerationError

INSTALL_TORCH = (
    "install torch 2.9 or later beside the generator; in an isolated build, add it to "
    "`build-system.requires`, and under pre-commit to `additional_dependencies`"
)


def aten_yaml_path() -> Path | None:
    torch = torch_dir()
    if torch is None:
        return None
    # Beside torch, since a package of someone else's on PyPI is also named torchgen.
    path = torch.parent / "torchgen/packaged/ATen/native/native_functions.yaml"
    return path if path.is_file() else None


def torch_release() -> str | None:
    """`2.13.0`, without the build's suffix: all builds of a release have one aten."""
    torch = torch_dir()
    if torch is None or not (torch / "version.py").is_file():
        return None
    text = (torch / "version.py").read_text(encoding="utf-8")
    match = re.search(r"""^__version__\b.*?['"]([^'"+]+)""", text, re.MULTILINE)
    return match[1] if match else None


def torch_dir() -> Path | None:
    spec = find_spec("torch")
    return Path(spec.origin).parent if spec and spec.origin else None


def require_torch(command: str) -> None:
    """For commands that run PyTorch or compile against it. Raises GenerationError."""
    if torch_dir() is None:
        message = f"`{command}` needs PyTorch, and {sys.executable} has none"
        raise GenerationError.of("no-torch", message, INSTALL_TORCH)
