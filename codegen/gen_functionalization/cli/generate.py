"""Generate PyTorch functionalization kernels, in Python and C++, from schemas."""

from __future__ import annotations

import argparse
import shlex

from .. import api
from ..config import Config
from ..diagnostics import Diagnostics
from . import console
from .arguments import add_input_arguments, add_output_arguments, config_from
from .commands import CLEAN, FINDINGS, PROGRAM

EXAMPLES = """
  gen-functionalization --aten
  gen-functionalization --yaml ops.yaml --namespace mylib -o mylib/generated
  gen-functionalization --yaml ops.yaml --namespace mylib -o mylib/generated --check
  gen-functionalization explain select.int
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_input_arguments(parser)
    add_output_arguments(parser)
    instead = parser.add_argument_group("instead of writing")
    choice = instead.add_mutually_exclusive_group()
    choice.add_argument(
        "--check",
        action="store_true",
        help="show how the folder differs from a fresh run, and exit 1 if it does",
    )
    choice.add_argument(
        "--list-outputs", action="store_true", help="print the paths of the output"
    )


def run(arguments: argparse.Namespace, diagnostics: Diagnostics) -> int:
    config = config_from(arguments)
    if arguments.list_outputs:
        paths = api.list_outputs(config, diagnostics)
        console.write("\n".join(path.as_posix() for path in paths))
    elif arguments.check:
        drift = api.check(config, diagnostics)
        if not drift.is_clean:
            console.write(_describe_drift(drift, arguments.command_line))
            return FINDINGS
        if not arguments.quiet:
            console.write(f"{config.output} is up to date")
    else:
        result = api.generate(config, diagnostics)
        if not arguments.quiet:
            console.write(summary(config, result))
    return CLEAN


def summary(config: Config, result: api.Result) -> str:
    parts = [console.count(result.operator_count, "operator")]
    if result.written:
        parts.append(f"{console.count(len(result.written), 'file')} written")
    if result.removed:
        parts.append(f"{console.count(len(result.removed), 'file')} removed")
    if len(parts) == 1:
        parts.append("up to date")
    if errors := {item for item in result.diagnostics if item.severity == "error"}:
        parts.append(f"{console.count(len(errors), 'error')} passed over")
    return f"{config.output}: {', '.join(parts)}"


def _describe_drift(drift: api.Drift, command_line: list[str]) -> str:
    mend = shlex.join([PROGRAM, *(word for word in command_line if word != "--check")])
    lines = [
        *(f"changed: {path}" for path in drift.changed),
        *(f"missing: {path}" for path in drift.missing),
        *(f"leftover: {path}" for path in drift.leftover),
        *(f"note: {note}" for note in drift.notes),
        f"To bring the output up to date, run:\n  {mend}",
    ]
    return drift.diff + "\n".join(lines)
