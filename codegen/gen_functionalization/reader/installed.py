"""The installed PyTorch's operator list and headers, found without importing torch."""

from __future__ import annotations

import os
import re
import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from ..diagnostics import GenerationError
from ..resources import aten_yaml_beside

INSTALL_TORCH = (
    "install torch 2.9 or later beside the generator; in an isolated build, add it to "
    "`build-system.requires`, and under pre-commit to `additional_dependencies`"
)


def aten_yaml_path() -> Path | None:
    torch = torch_dir()
    path = torch and aten_yaml_beside(torch)
    return path if path and path.is_file() else None


@cache
def aten_names() -> frozenset[str]:
    """Such as `add.out` and `add`. Far cheaper than reading the entries."""
    path = aten_yaml_path()
    text = path.read_text("utf-8") if path else ""
    listed = re.findall(r"\n(?:- func|  autogen): ([\w., ]+)", text)
    names = ",".join(listed).replace(" ", "").split(",")
    return frozenset(filter(None, [*names, *(n.partition(".")[0] for n in names)]))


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


def require_torch(command: str) -> Path:
    """Its folder, for a command that runs or links PyTorch. Raises GenerationError."""
    torch = torch_dir()
    if torch is None:
        message = f"`{command}` needs PyTorch, and {sys.executable} has none"
        raise GenerationError.of("no-torch", message, INSTALL_TORCH)
    return torch


def include_dir(torch: Path) -> Path:
    """A wheel holds its headers. conda's lie under the prefix, which its libraries link to."""
    linked = (Path(os.path.realpath(path)) for path in torch.glob("lib/libc10.*"))
    roots = (torch, *(path.parents[1] for path in linked), Path(sys.base_prefix))
    found = (root / "include" for root in roots if (root / "include/ATen").is_dir())
    return next(found, torch / "include")
