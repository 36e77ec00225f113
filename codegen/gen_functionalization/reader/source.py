"""A file's bytes -> its text, however an editor saved it."""

from __future__ import annotations

import json
import os
import re

from ..diagnostics import Diagnostics, Position, split_lines

MAX_FILE_BYTES = 16 << 20


def read_text(path: str, diagnostics: Diagnostics) -> str | None:
    """The text with LF line ends, or None once the fault is reported."""
    if path in diagnostics.sources:
        return diagnostics.sources[path]
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        remedy = "name a file, not a folder" if os.path.isdir(path) else None
        message = f"cannot read {path}: {error.strerror}"
        diagnostics.error("unreadable", message, remedy or "check the path")
        return None
    if len(data) > MAX_FILE_BYTES:
        message = f"the file is larger than {MAX_FILE_BYTES >> 20} MiB"
        diagnostics.error("file-limit", message, "split it", Position(path))
        return None
    # JSON and YAML allow the same encodings, and tell them apart in the same way.
    encoding = json.detect_encoding(data)
    try:
        text = _tidied(data.decode(encoding))
    except UnicodeDecodeError as error:
        diagnostics.sources[path] = _tidied(data.decode(encoding, "replace"))
        before = _tidied(error.object[: error.start].decode(encoding, "replace"))
        message = f"the file is not valid {error.encoding.upper()}"
        position = position_after(path, before)
        diagnostics.error("encoding", message, "save it as UTF-8", position)
        return None
    diagnostics.sources[path] = text
    return text


def position_after(path: str, before: str) -> Position:
    """The position of the character that follows the text `before`."""
    lines = split_lines(before)
    return Position(path, len(lines), len(lines[-1]) + 1)


def _tidied(text: str) -> str:
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    if "\ufeff" in text:
        # Files that were joined keep their marks, at the start of a line.
        text = re.sub("(?m)^\ufeff+", "", text)
    return text
