"""Show each operator's kind and kernel, or the reason that it has none.

With no input, it lists the installed aten.
"""

from __future__ import annotations

import argparse

from ..describe.facts import facts_of, kernel_summary
from ..diagnostics import Diagnostics
from ..pipeline import make_plan
from . import console
from .arguments import add_input_arguments, config_or_aten
from .commands import CLEAN

EXAMPLES = """
  gen-functionalization list --kind view
  gen-functionalization list --yaml ops.yaml --namespace mylib --format json
"""

_MAX_NAME_COLUMN = 48


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_input_arguments(parser)
    parser.add_argument(
        "--kind",
        action="append",
        choices=("composite", "view", "mutable", "functional"),
        help="only operators of this kind; may be repeated",
    )
    parser.add_argument("--format", choices=("table", "text", "json"), default="table")


def run(arguments: argparse.Namespace, diagnostics: Diagnostics) -> int:
    plan = make_plan(config_or_aten(arguments), diagnostics)
    operators = [
        op for op in plan.operators if op.kind in (arguments.kind or [op.kind])
    ]
    if arguments.format == "json":
        console.write_json([facts_of(op) for op in operators])
        return CLEAN
    rows = [("OPERATOR", "KIND", "KERNEL")]
    rows += [(str(op.name), op.kind, kernel_summary(op)) for op in operators]
    width = min(max(len(name) for name, _, _ in rows), _MAX_NAME_COLUMN)
    console.write("\n".join(f"{n:<{width}}  {kind:<10}  {k}" for n, kind, k in rows))
    return CLEAN
