"""Findings as text and as JSON."""

from __future__ import annotations

import os
import sys
from textwrap import indent

import yaml

from .findings import Finding
from .mends import Mend

_LISTED_NAMES = 8


def as_json(findings: list[Finding]) -> list[dict[str, object]]:
    return [
        {
            "name": str(finding.operator.name),
            "kind": finding.kind,
            "is_note": finding.is_note,
            "message": finding.message,
            "file": finding.operator.position.path,
            "line": finding.operator.position.line,
            "caller": _shortened(finding.caller) or None,
            "schema": finding.mend.schema and str(finding.mend.schema),
            "rule": _row(finding) or None,
            "drop_rules": list(finding.mend.dropped),
            "advice": finding.mend.advice or None,
        }
        for finding in findings
    ]


def as_text(findings: list[Finding], operators: int) -> str:
    unused = [finding for finding in findings if finding.kind == "not-called"]
    faults = [finding for finding in findings if not finding.is_note]
    blocks = [_block(finding) for finding in findings if finding.kind != "not-called"]
    if unused:
        lines = [_headline(finding) for finding in unused[:_LISTED_NAMES]]
        if more := len(unused) - len(lines):
            lines.append(f"... and {more} more; --format json lists them")
        blocks.append("\n".join(lines))
    if rows := dict.fromkeys(filter(None, map(_row, faults))):
        listed = indent("\n".join(rows), "  ")
        blocks.append(
            f"# Those rules, as a file for --rules:\nversion: 1\nrules:\n{listed}"
        )
    summary = f"# {len(faults)} finding{'' if len(faults) == 1 else 's'}"
    if unused:
        summary += f"; {len(unused)} of {operators} operators were not called"
    return "\n\n".join([*blocks, summary])


def _headline(finding: Finding) -> str:
    path, line, _ = finding.operator.position
    level = "note" if finding.is_note else "error"
    return f"{path}:{line}: {level}[{finding.kind}]: {finding.operator.name}: {finding.message}"


def _block(finding: Finding) -> str:
    mend, lines = finding.mend, []
    if finding.caller:
        lines.append(f"called at {_shortened(finding.caller)}")
    if mend.schema is not None:
        lines += ["corrected schema:", f"  {mend.schema}"]
    if row := _row(finding):
        title = "or this rule" if mend.schema else "rule"
        if replaced := _replaced_keys(finding):
            title += f", in place of its present {replaced}"
        lines += [f"{title}:", indent(row, "  ")]
    if mend.dropped:
        lines.append(f"take out its rule {_quoted(mend.dropped)}")
    if mend.advice:
        lines.append(f"help: {mend.advice}")
    return "\n".join([_headline(finding), *(indent(line, "  ") for line in lines)])


def _row(finding: Finding) -> str:
    """One item of a rules file."""
    mend: Mend = finding.mend
    if not mend.rule:
        return ""
    lines = [f"op: {finding.operator.name}"]
    for key, value in mend.rule.items():
        # As the one item of a list, so that YAML spells any value on one line.
        spelled = yaml.safe_dump([value], default_flow_style=True, width=sys.maxsize)
        lines.append(f"{key}: {spelled.strip()[1:-1]}")
    return "- " + "\n  ".join(lines)


def _replaced_keys(finding: Finding) -> str:
    present = finding.operator.rule
    return _quoted(
        [key for key in finding.mend.rule if getattr(present, key) is not None]
    )


def _quoted(keys: list[str] | tuple[str, ...]) -> str:
    return " and ".join(f"`{key}`" for key in keys)


def _shortened(caller: str) -> str:
    return caller.removeprefix(os.getcwd() + os.sep)
