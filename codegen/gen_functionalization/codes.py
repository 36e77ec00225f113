"""The stable codes of diagnostics. docs/diagnostics.md explains each."""

from __future__ import annotations

# About one entry or rule, which --keep-going leaves out.
ENTRY_ERRORS = frozenset(
    {
        "bad-argument",
        "bad-autogen",
        "bad-default",
        "bad-entry",
        "bad-rule",
        "clashing-duplicate",
        "dangling-alias",
        "duplicate-key",
        "reserved-name",
        "schema-limit",
        "schema-syntax",
        "unknown-operator",
        "unknown-type",
        "unsupported-type",
    }
)

# About a whole file, the options or the machine.
RUN_ERRORS = frozenset(
    {
        "bad-layout",
        "bad-option",
        "bad-template",
        "build-failed",
        "encoding",
        "file-limit",
        "foreign-file",
        "import-failed",
        "no-operators",
        "no-torch",
        "program-failed",
        "unreadable",
        "unwritable",
        "yaml-syntax",
    }
)

WARNINGS = frozenset(
    {
        "empty-file",
        "likely-slip",
        "not-in-aten",
        "returns-nothing",
        "unmarked-write",
        "unsupported",
        "unused-accept",
        "unused-ops",
        "unused-template",
    }
)


def stops_the_run(code: str) -> bool:
    return code in RUN_ERRORS
