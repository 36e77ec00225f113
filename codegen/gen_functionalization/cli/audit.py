"""Find the views and mutations that will reach a backend, from its operator list.

It also reports the operators that the backend still needs, and its kernels that the pass
never calls. The exit status is 1 if any finding is not accepted.
"""

from __future__ import annotations

import argparse
from collections.abc import Collection
from fnmatch import fnmatchcase

from ..audit.findings import Finding, audit
from ..audit.lists import Backend, read_accepted, read_backend, read_primitives
from ..config import Config
from ..diagnostics import Diagnostics, GenerationError
from ..pipeline import make_plan
from ..schema.model import ATEN, Name
from . import console
from .commands import CLEAN, FINDINGS

EXAMPLES = """
  gen-functionalization audit --backend xla_native_functions.yaml
  gen-functionalization audit --backend ops.yaml --format accept > known.yaml
  gen-functionalization audit --backend ops.yaml --refunctionalized --accept known.yaml
"""

_HEADINGS = {
    "leak": "Will leak. Call refunctionalize, or write a kernel",
    "faulty": "Has a faulty kernel. Call refunctionalize",
    "missing": "Still needed. Write a kernel",
    "unreachable": "Can never be reached. Remove the kernel",
    "reached_by_leak": "Reached only by leaks. Remove the kernel once they are closed",
}
_MAX_NAME_COLUMN = 40


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def add_files(option: str, help: str, required: bool = False) -> None:
        parser.add_argument(
            option,
            action="append",
            default=[],
            metavar="FILE",
            help=f"{help}; may be repeated",
            required=required,
        )

    add_files("--backend", "the backend's operator list", required=True)
    add_files(
        "--accept", "a YAML list of operators, or globs, whose findings are known"
    )
    add_files("--rules", "a rules file")
    parser.add_argument(
        "--refunctionalized",
        action="store_true",
        help="the backend calls refunctionalize: leave out what that mends",
    )
    parser.add_argument(
        "--format",
        choices=("text", "json", "accept"),
        default="text",
        help="`accept` prints every finding as a file for --accept",
    )


def run(arguments: argparse.Namespace, diagnostics: Diagnostics) -> int:
    backend = read_backend(arguments.backend, diagnostics)
    patterns = read_accepted(arguments.accept, diagnostics)
    primitives = read_primitives(diagnostics)
    if diagnostics.errors:
        raise GenerationError(diagnostics)
    plan = make_plan(Config(aten=True, rules=arguments.rules), diagnostics)
    _warn_of_strangers(backend, {op.name for op in plan.operators}, diagnostics)
    findings = audit(
        plan, backend, primitives, refunctionalized=arguments.refunctionalized
    )

    accepted: set[Name] = set()
    for pattern, position in patterns.items():
        matched = {f.name for f in findings if fnmatchcase(str(f.name), pattern)}
        accepted |= matched
        if not matched:
            message = f"{pattern} is accepted, but has no finding"
            diagnostics.warning("unused-accept", message, "remove the line", position)

    if arguments.format == "accept":
        console.write(
            "\n".join(f"- {f.name}  # {f.kind}: {f.reason}" for f in findings)
        )
        return CLEAN
    if arguments.format == "json":
        described = [_as_json(f, f.name in accepted) for f in findings]
        console.write_json({"backend": backend.key, "findings": described})
    else:
        console.write(
            _as_text([f for f in findings if f.name not in accepted], accepted)
        )
    return FINDINGS if len(findings) > len(accepted) else CLEAN


def _warn_of_strangers(
    backend: Backend, known: set[Name], diagnostics: Diagnostics
) -> None:
    names = [n for n in backend.kernels if n.namespace == ATEN and n not in known]
    if names:
        some = ", ".join(name.local for name in names[:5])
        diagnostics.warning(
            "not-in-aten",
            f"the installed aten lacks {console.count(len(names), 'listed operator')}:"
            f" {some}{', ...' if len(names) > 5 else ''}",
            "check the spelling, or audit with the PyTorch that the backend is built for",
            backend.kernels[names[0]],
        )


def _as_json(finding: Finding, is_accepted: bool) -> dict[str, object]:
    return {
        "name": str(finding.name),
        "kind": finding.kind,
        "reason": finding.reason,
        "through": [str(name) for name in finding.through],
        "source": finding.position and str(finding.position),
        "accepted": is_accepted,
    }


def _as_text(findings: list[Finding], accepted: Collection[Name]) -> str:
    lines = []
    for kind, heading in _HEADINGS.items():
        if group := [finding for finding in findings if finding.kind == kind]:
            width = min(max(len(str(f.name)) for f in group), _MAX_NAME_COLUMN)
            lines += [f"{heading} ({len(group)}):"]
            lines += [f"  {f.name!s:<{width}}  {f.reason}" for f in group]
            lines += [""]
    total = console.count(len(findings), "finding")
    return "\n".join(
        [*lines, f"{total}, {len(accepted)} accepted" if accepted else total]
    )
