"""Results go to stdout and diagnostics to stderr, whatever state those are in."""

from __future__ import annotations

import errno
import io
import json
import os
import sys
from collections.abc import Collection
from contextlib import suppress
from typing import TextIO

from ..diagnostics import Diagnostics, Format, GenerationError, format_diagnostics


def prepare() -> None:
    """Results are UTF-8 in any locale, and a path's bytes pass unchanged."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")


def write(text: str) -> None:
    """Print a result and end its last line. A reader that has left is no error."""
    try:
        _send(sys.stdout, text)
    except OSError as error:
        if error.errno != errno.EPIPE:
            message = f"cannot write the result: {error.strerror}"
            remedy = "check where standard output goes"
            raise GenerationError.of("unwritable", message, remedy) from None


def write_json(value: object) -> None:
    write(json.dumps(value, indent=2))


def note(text: str) -> None:
    with suppress(OSError):
        _send(sys.stderr, text)


def report(diagnostics: Diagnostics, style: Format, silenced: Collection[str]) -> None:
    if diagnostics.items or style == "json":
        note(format_diagnostics(diagnostics, style, silenced))


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _send(stream: TextIO | None, text: str) -> None:
    if stream is None or not text:
        return
    try:
        stream.write(text if text.endswith("\n") else text + "\n")
        stream.flush()
    except OSError:
        # Otherwise Python flushes again as it exits, and prints that failure.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        raise
