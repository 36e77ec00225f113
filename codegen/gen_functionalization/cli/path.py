"""Print the folder of the CMake module, of the templates or of the built-in rules."""

from __future__ import annotations

import argparse

from ..diagnostics import Diagnostics
from ..resources import resource_dir
from . import console
from .commands import CLEAN

EXAMPLES = """
  cmake -B build -DGenFunctionalization_DIR="$(gen-functionalization path cmake)"
  ls "$(gen-functionalization path templates)"
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("what", choices=("cmake", "templates", "rules"))


def run(arguments: argparse.Namespace, diagnostics: Diagnostics) -> int:
    folder = resource_dir("yaml" if arguments.what == "rules" else arguments.what)
    console.write(folder.as_posix())
    return CLEAN
