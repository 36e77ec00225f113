"""Compare two schema files by meaning, and mark the changes that break callers.

It reports operators that were added, removed or reclassified, and changed schemas,
pairings, inverses and derived variants. Order, spacing and comments do not count.
"""

from __future__ import annotations

import argparse
from dataclasses import replace

from ..analysis.plan import Plan
from ..describe.changes import Change, compare_plans
from ..diagnostics import Diagnostic, Diagnostics, GenerationError
from ..pipeline import make_plan
from . import console
from .arguments import add_input_arguments, config_from
from .commands import CLEAN, FINDINGS

EXAMPLES = """
  gen-functionalization diff old.yaml new.yaml --namespace mylib
  gen-functionalization diff old.yaml new.yaml --format markdown --fail-on breaking
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("old", metavar="OLD.yaml")
    parser.add_argument("new", metavar="NEW.yaml")
    add_input_arguments(parser, files=False)
    parser.add_argument(
        "--old-rules",
        action="append",
        metavar="FILE",
        help="the rules of OLD (default: those of --rules)",
    )
    parser.add_argument(
        "--format", choices=("text", "json", "markdown"), default="text"
    )
    parser.add_argument(
        "--fail-on",
        choices=("any", "breaking", "never"),
        default="any",
        help="the changes that make it exit 1 (default: any)",
    )


def run(arguments: argparse.Namespace, diagnostics: Diagnostics) -> int:
    changes = compare_plans(*_plans(arguments, diagnostics))
    if arguments.format == "json":
        console.write_json([_record(change) for change in changes])
    else:
        as_lines = _as_markdown if arguments.format == "markdown" else _as_text
        console.write("\n".join(as_lines(changes)))
    findings = {"any": changes, "breaking": [c for c in changes if c.breaks]}
    return FINDINGS if findings.get(arguments.fail_on) else CLEAN


def _plans(arguments: argparse.Namespace, diagnostics: Diagnostics) -> list[Plan]:
    new = config_from(arguments, yaml=[arguments.new], keep_going=True)
    old = replace(new, yaml=[arguments.old], rules=arguments.old_rules or new.rules)
    plans, stopped, sinks = [], [], []
    for config in (old, new):
        sink = Diagnostics()
        sink.sources = diagnostics.sources
        sinks.append(sink)
        try:
            plans.append(make_plan(config, sink))
        except GenerationError:
            plans.append(Plan((), {}, {}))
            stopped.append(sink)

    def is_real(item: Diagnostic) -> bool:
        """A rule or a glob may be about an operator that only one side has."""
        in_rules = item.position is not None and item.position.path in new.rules
        may_be_one_sided = (item.code == "unknown-operator" and in_rules) or (
            item.code == "no-operators" and item.position is None
        )
        return not may_be_one_sided or all(
            any((o.code, o.position) == (item.code, item.position) for o in sink.items)
            for sink in sinks
        )

    diagnostics.items += [item for s in sinks for item in s.items if is_real(item)]
    has_failed = any(is_real(error) for sink in stopped for error in sink.errors)
    if has_failed or (diagnostics.errors and not arguments.keep_going):
        raise GenerationError(diagnostics)
    return plans


def _record(change: Change) -> dict[str, object]:
    return {
        "name": change.name,
        "change": change.change,
        "old": change.old,
        "new": change.new,
        "breaking": change.breaks is not None,
        "reason": change.breaks,
    }


def _summary(changes: list[Change]) -> str:
    if not changes:
        return "No changes."
    breaking = sum(change.breaks is not None for change in changes)
    operators = console.count(len({change.name for change in changes}), "operator")
    summary = f"{console.count(len(changes), 'change')} in {operators}"
    return f"{summary}, {breaking:,} breaking." if breaking else f"{summary}."


def _as_text(changes: list[Change]) -> list[str]:
    lines = []
    for name, change, old, new, breaks in changes:
        lines.append(f"{name}: {change}" + (f" (breaking: {breaks})" if breaks else ""))
        lines += [f"  {sign} {text}" for sign, text in (("-", old), ("+", new)) if text]
    return [*lines, _summary(changes)]


def _as_markdown(changes: list[Change]) -> list[str]:
    lines = [_summary(changes)]
    if changes:
        lines += ["", "| Operator | Change | Old | New | Callers |", "| --- " * 5 + "|"]
    for name, change, old, new, breaks in sorted(changes, key=lambda c: not c.breaks):
        verdict = f"**breaking**: {breaks}" if breaks else "safe"
        cells = (_code(name), change, _code(old), _code(new), verdict)
        lines.append(f"| {' | '.join(cells)} |")
    return lines


def _code(text: str | None) -> str:
    if text is None:
        return ""
    text = " ".join(text.split()).replace("|", "\\|")
    fence = "`" * (text.count("`") + 1)
    return f"`{text}`" if fence == "`" else f"{fence} {text} {fence}"
