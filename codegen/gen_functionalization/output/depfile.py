"""Dependencies in the syntax that Make, ninja and CMake all read."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from pathlib import Path

from ..diagnostics import GenerationError

_ESCAPES = str.maketrans({" ": "\\ ", "#": "\\#", "$": "$$", ":": "\\:"})
# ninja has no escape for these, and Make reads `a(b)` as a member of an archive.
_UNSPELLABLE = r"[;|*<>^`\x00-\x1f]|\\(?=[ #$:]|$)|\)$"
# Make reads `=` in the first word on either side of the colon as an assignment, and a
# target with `%` as a pattern. Its escapes for them are none to ninja.
_IN_A_TARGET = re.compile(f"{_UNSPELLABLE}|[=%]")
_IN_THE_FIRST = re.compile(f"{_UNSPELLABLE}|=")
_IN_THE_OTHERS = re.compile(_UNSPELLABLE)


def depfile_text(targets: Iterable[Path], dependencies: Iterable[Path]) -> str:
    """Raises GenerationError for a path that Make and ninja would not both read."""
    needed = sorted(map(_plainest, dependencies), key=lambda path: "=" in str(path))
    lines = [" ".join(_escaped(path, _IN_A_TARGET) for path in targets) + ":"]
    lines += [_escaped(path, _IN_THE_FIRST) for path in needed[:1]]
    lines += [_escaped(path, _IN_THE_OTHERS) for path in needed[1:]]
    return " \\\n  ".join(lines) + "\n"


def _plainest(path: Path) -> Path:
    """A relative path leaves out an awkward name above the working folder."""
    if _IN_THE_FIRST.search(path.as_posix()) and path.drive == Path.cwd().drive:
        relative = Path(os.path.relpath(path))
        if not _IN_THE_FIRST.search(relative.as_posix()):
            return relative
    return path


def _escaped(path: Path, refused: re.Pattern[str]) -> str:
    if found := refused.search(path.as_posix()):
        raise GenerationError.of(
            "bad-option",
            f"--depfile cannot name {path}: Make or ninja would misread its `{found[0]}`",
            "rename it, or reach it through a symbolic link with a plain name",
        )
    # A drive's colon stays as it is; any other would end the targets.
    return path.drive + path.as_posix().removeprefix(path.drive).translate(_ESCAPES)
