"""Print a folder that a build needs: one of ours, or PyTorch's headers or libraries."""

from __future__ import annotations

import argparse

from .. import resources
from ..diagnostics import Diagnostics
from ..reader.installed import include_dir, require_torch
from . import console
from .commands import CLEAN

EXAMPLES = """
  cmake -B build -DGenFunctionalization_DIR="$(gen-functionalization path cmake)"
  ls "$(gen-functionalization path templates)"
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "what",
        choices=(
            "cmake",
            "include",
            "templates",
            "rules",
            "torch-include",
            "torch-lib",
        ),
    )


def run(arguments: argparse.Namespace, diagnostics: Diagnostics) -> int:
    what = arguments.what
    if what.startswith("torch-"):
        torch = require_torch(f"path {what}")
        folder = include_dir(torch) if what == "torch-include" else torch / "lib"
    elif what == "include":
        folder = resources.include_dir()
    else:
        folder = resources.resource_dir("yaml" if what == "rules" else what)
    console.write(folder.as_posix())
    return CLEAN
