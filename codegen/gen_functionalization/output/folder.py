"""How an output folder differs from what a run would write."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from .manifest import Manifest, has_mark, manifest_name


class Comparison(NamedTuple):
    """`outdated` maps each file to write to its present bytes, or None if it is absent.

    `foreign` are those of them that stand there and that we did not write.
    """

    manifest: Manifest
    outdated: dict[str, bytes | None]
    foreign: list[str]
    leftovers: list[str]


def compare(directory: Path, name: str, files: Mapping[str, str]) -> Comparison:
    manifest = Manifest.read(directory / manifest_name(name))
    outdated: dict[str, bytes | None] = {}
    foreign = []
    for path, text in files.items():
        target = directory / path
        if not target.is_file():
            outdated[path] = None
            if os.path.lexists(target):
                foreign.append(path)
        elif (present := target.read_bytes()) != text.encode():
            outdated[path] = present
            # A file that a crash of the machine cut short may have lost its header.
            is_cut = path in manifest.files and text.encode().startswith(present)
            if not (is_cut or has_mark(present) or path == manifest_name(name)):
                foreign.append(path)
    return Comparison(manifest, outdated, foreign, manifest.leftovers(directory, files))


@contextmanager
def locked(directory: Path) -> Iterator[bool]:
    """Wait for other runs in the folder. False where the system has no such lock.

    The folder itself is locked, so no lock file is left, and a killed run holds nothing.
    """
    descriptor = None
    is_locked = False
    try:
        with suppress(ImportError, OSError):
            import fcntl

            descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            is_locked = True
        yield is_locked
    finally:
        if descriptor is not None:
            os.close(descriptor)
