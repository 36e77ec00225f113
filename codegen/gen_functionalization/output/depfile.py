"""Dependencies in the syntax that Make, ninja and CMake all read."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

_ESCAPES = str.maketrans({" ": "\\ ", "#": "\\#", "$": "$$"})


def depfile_text(targets: Iterable[Path], dependencies: Iterable[Path]) -> str:
    lines = [" ".join(map(_escaped, targets)) + ":", *map(_escaped, dependencies)]
    return " \\\n  ".join(lines) + "\n"


def _escaped(path: Path) -> str:
    # A drive's colon stays as it is; any other would end the targets.
    rest = path.as_posix().removeprefix(path.drive)
    return path.drive + rest.translate(_ESCAPES).replace(":", "\\:")
