"""Run a program, and compare what its operators do with their schemas and rules.

Everything after `--` goes to this Python: a script or `-m MODULE`, and its arguments.
"""

from __future__ import annotations

import argparse
import os
import sys

from ..diagnostics import Diagnostics, GenerationError
from ..pipeline import make_plan
from ..reader.installed import require_torch
from ..verify.findings import findings_of, unchecked
from ..verify.launch import run_watched, watched_operators
from ..verify.report import as_json, as_text
from . import console
from .arguments import add_input_arguments, config_from
from .commands import CLEAN, FAILED, FINDINGS

EXAMPLES = """
  gen-functionalization verify --yaml ops.yaml -- train.py --steps 2
  gen-functionalization verify --yaml ops.yaml --rules rules.yaml -- -m pytest tests
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_input_arguments(parser)
    parser.add_argument(
        "--format",
        choices=("text", "json"),
        default="text",
        help="with json, the program's own output goes to standard error",
    )
    parser.add_argument(
        "program", nargs="*", metavar="-- SCRIPT [ARGS]", help="or: -- -m MODULE [ARGS]"
    )


def run(arguments: argparse.Namespace, diagnostics: Diagnostics) -> int:
    program = _program_in(arguments.command_line)
    require_torch("verify")
    config = config_from(arguments)
    plan = make_plan(config, diagnostics)
    operators = watched_operators(plan)
    is_json = arguments.format == "json"
    outcome = run_watched(plan, operators, program, hides_stdout=is_json)
    findings = findings_of(operators, outcome.records, is_whole=not outcome.failure)
    if is_json:
        console.write_json(as_json(findings))
    else:
        console.write(as_text(findings, len(operators)))
    if arguments.error_format == "text":
        for name, why in unchecked(outcome.records).items():
            console.note(f"note: {name}: {why}")
    if outcome.failure:
        remedy = f"check that it runs in {sys.executable}; later calls went unchecked"
        diagnostics.error("program-failed", f"the program {outcome.failure}", remedy)
        return FAILED
    return FINDINGS if any(not finding.is_note for finding in findings) else CLEAN


def _program_in(words: list[str]) -> list[str]:
    """Taken from the words themselves, as argparse drops a `--` of the program's own."""
    program = words[words.index("--") + 1 :] if "--" in words else []
    remedy = "end the command with `-- SCRIPT [ARGS]` or `-- -m MODULE [ARGS]`"
    if not program:
        raise GenerationError.of("bad-option", "there is no program to run", remedy)
    if not program[0].startswith("-") and not os.path.exists(program[0]):
        raise GenerationError.of(
            "unreadable", f"there is no script {program[0]}", remedy
        )
    return program
