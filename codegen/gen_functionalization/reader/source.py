"""A file's bytes -> its text, however an editor saved it."""

from __future__ import annotations

import codecs
import os
import re

from ..diagnostics import Diagnostics, Position

MAX_FILE_BYTES = 16 << 20

# UTF-32 first: its little-endian mark starts with that of UTF-16.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_LINE_BREAK = re.compile("[\n\x85\u2028\u2029]")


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
    encoding = _encoding_of(data)
    try:
        text = _tidied(data.decode(encoding))
    except UnicodeDecodeError as error:
        diagnostics.sources[path] = _tidied(data.decode(encoding, "replace"))
        before = _tidied(data[: error.start].decode(encoding, "replace"))
        message = f"the file is not valid {encoding.upper()}"
        position = position_after(path, before)
        diagnostics.error("encoding", message, "save it as UTF-8", position)
        return None
    diagnostics.sources[path] = text
    return text


def split_lines(text: str) -> list[str]:
    """Lines as YAML counts them."""
    return _LINE_BREAK.split(text)


def position_after(path: str, before: str) -> Position:
    """The position of the character that follows the text `before`."""
    lines = split_lines(before)
    return Position(path, len(lines), len(lines[-1]) + 1)


def _encoding_of(data: bytes) -> str:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    # With no mark, YAML tells by the zero bytes of a first character in ASCII.
    zeros = "".join("0" if byte == 0 else "x" for byte in data[:4])
    unmarked = {
        "000x": "utf-32-be",
        "x000": "utf-32-le",
        "0x0x": "utf-16-be",
        "x0x0": "utf-16-le",
    }
    return unmarked.get(zeros, "utf-8")


def _tidied(text: str) -> str:
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    if "\ufeff" in text:
        # Files that were joined keep their marks, at the start of a line.
        text = re.sub("(?m)^\ufeff+", "", text)
    return text
