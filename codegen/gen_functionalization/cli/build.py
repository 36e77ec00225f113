"""Generate the kernels, and compile the C++ against the installed PyTorch.

The last line of the result is the library's path, for torch.ops.load_library.
Only what changed is compiled again.
"""

from __future__ import annotations

import argparse

from .. import api
from ..diagnostics import Diagnostics
from . import console
from .arguments import add_input_arguments, add_output_arguments, config_from
from .commands import CLEAN
from .generate import summary

EXAMPLES = """
  gen-functionalization build --aten
  gen-functionalization build --yaml ops.yaml --namespace mylib --name mylib_kernels
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_input_arguments(parser)
    add_output_arguments(parser)


def run(arguments: argparse.Namespace, diagnostics: Diagnostics) -> int:
    config = config_from(arguments)
    result = api.build(config, diagnostics)
    if not arguments.quiet:
        console.write(summary(config, result))
    console.write(str(result.library))
    return CLEAN
