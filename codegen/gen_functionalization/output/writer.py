"""Brings a folder up to date, so that no reader ever meets a half-written file."""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from .folder import Comparison, compare
from .manifest import Manifest, manifest_name

_STAGED = ".gen-functionalization-tmp"


class ForeignFiles(Exception):
    """Files that we did not write stand where the output belongs."""

    def __init__(self, paths: list[str]) -> None:
        super().__init__(paths)
        self.paths = paths


class Changes(NamedTuple):
    written: list[str]
    removed: list[str]


def update_folder(directory: Path, name: str, files: Mapping[str, str]) -> Changes:
    """Write what changed and remove leftovers. Raises ForeignFiles or OSError.

    Every file is staged before any is renamed, so a full disk changes nothing.
    """
    found = compare(directory, name, files)
    if found.foreign:
        raise ForeignFiles(found.foreign)
    manifest = manifest_name(name)
    staged: dict[str, Path] = {}
    try:
        for folder in {os.path.dirname(path) for path in found.outdated}:
            (directory / folder).mkdir(parents=True, exist_ok=True)
        for path in found.outdated:
            staged[path] = _stage(directory / path, files[path])
        _record_intent(directory / manifest, found, files[manifest])
        for path in found.outdated.keys() - {manifest}:
            os.replace(staged[path], target := directory / path)
            del staged[path]
            _forget_bytecode(target)
        for path in found.leftovers:
            _remove(directory, path)
        if manifest in staged:
            os.replace(staged[manifest], directory / manifest)
    finally:
        for temporary in staged.values():
            temporary.unlink(missing_ok=True)
    return Changes(list(found.outdated), found.leftovers)


def remove_staged_files(directory: Path, name: str, files: Mapping[str, str]) -> None:
    """Clear what a killed run left. Safe only while the folder is locked."""
    listed = Manifest.read(directory / manifest_name(name)).files
    for folder in {os.path.dirname(path) for path in (*files, *listed)}:
        for temporary in (directory / folder).glob(f".*{_STAGED}"):
            temporary.unlink(missing_ok=True)


def write_file(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = _stage(path, text)
    try:
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


def _stage(target: Path, text: str) -> Path:
    temporary = target.with_name(f".{os.urandom(6).hex()}{_STAGED}")
    try:
        with temporary.open("xb") as file:
            file.write(text.encode("utf-8", "surrogateescape"))
    except BaseException as error:
        with suppress(OSError):
            temporary.unlink()
        if isinstance(error, OSError):
            error.filename = str(target)
        raise
    return temporary


def _record_intent(path: Path, found: Comparison, final_text: str) -> None:
    """List new files before they appear, so that a killed run leaves no orphans."""
    final = Manifest.parse(final_text)
    if not {*final.files} <= {*found.manifest.files}:
        both = Manifest.of({*final.files, *found.leftovers}, final.torch)
        write_file(path, both.text())


def _remove(directory: Path, path: str) -> None:
    target = directory / path
    target.unlink(missing_ok=True)
    _forget_bytecode(target)
    for folder in Path(path).parents[:-1]:
        for empty in (folder / "__pycache__", folder):
            with suppress(OSError):
                (directory / empty).rmdir()


def _forget_bytecode(source: Path) -> None:
    """Python trusts bytecode if its source has the same size and the same second."""
    folder = os.path.join(os.path.dirname(source), "__pycache__")
    with suppress(OSError):
        for name in os.listdir(folder) if source.suffix == ".py" else ():
            if name.startswith(f"{source.stem}.") and name.endswith(".pyc"):
                os.unlink(os.path.join(folder, name))
