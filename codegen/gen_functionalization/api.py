"""The Python API, on which the command and the build hooks stand.

Each function raises GenerationError where the command would exit with 2.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from .config import Config
from .diagnostics import Diagnostic, Diagnostics, GenerationError
from .output.depfile import depfile_text
from .output.drift import Drift, find_drift
from .output.folder import locked
from .output.writer import ForeignFiles, remove_staged_files, update_folder, write_file
from .pipeline import dependencies, make_plan, render_files

__all__ = ["Drift", "Result", "build", "check", "generate", "list_outputs"]


class Result(NamedTuple):
    """`outputs` are all files of the output; `written`, those that had to change.

    `diagnostics` holds warnings, and with `keep_going` the errors of skipped entries.
    `library` is set by `build`.
    """

    outputs: tuple[Path, ...]
    written: tuple[Path, ...]
    removed: tuple[Path, ...]
    operator_count: int
    diagnostics: tuple[Diagnostic, ...]
    library: Path | None = None


def generate(config: Config, diagnostics: Diagnostics | None = None) -> Result:
    """Bring the output folder up to date."""
    with _generated(config, diagnostics or Diagnostics()) as result:
        return result


def build(config: Config, diagnostics: Diagnostics | None = None) -> Result:
    """Generate, then compile whatever changed into `lib<name>.so`."""
    from .reader.installed import require_torch

    diagnostics = diagnostics or Diagnostics()
    if "cpp" not in config.lang:
        message = "`build` compiles the C++, which --lang leaves out"
        raise GenerationError.of("bad-option", message, "drop --lang, or add cpp")
    require_torch("build")
    with _generated(config, diagnostics) as result:
        from .compiler import BuildError, compile_library

        try:
            library = compile_library(Path(config.output), config.emit_options())
        except BuildError as error:
            remedy = "the sources are written, and the Python module needs no compiler"
            diagnostics.error("build-failed", str(error), remedy)
            raise GenerationError(diagnostics) from None
    return result._replace(library=library)


def check(config: Config, diagnostics: Diagnostics | None = None) -> Drift:
    """Compare the output folder with a fresh run, and write nothing."""
    diagnostics = diagnostics or Diagnostics()
    files = render_files(config, make_plan(config, diagnostics), diagnostics)
    directory = Path(config.output)
    try:
        with suppress(FileNotFoundError, NotADirectoryError):
            directory.stat()  # Path.is_file would take a loop of links for no file.
        with locked(directory):
            drift = find_drift(directory, config.name, files)
    except OSError as error:
        message = f"cannot read {error.filename or directory}: {error.strerror}"
        diagnostics.error("unreadable", message, "check its permissions")
        raise GenerationError(diagnostics) from None
    return drift._replace(diagnostics=tuple(diagnostics.items))


def list_outputs(config: Config, diagnostics: Diagnostics | None = None) -> list[Path]:
    """The files that `generate` would write. Writes nothing."""
    diagnostics = diagnostics or Diagnostics()
    files = render_files(config, make_plan(config, diagnostics), diagnostics)
    return [Path(config.output, path) for path in files]


@contextmanager
def _generated(config: Config, diagnostics: Diagnostics) -> Iterator[Result]:
    """Generate, and keep other runs out of the folder until the block ends."""
    plan = make_plan(config, diagnostics)
    files = render_files(config, plan, diagnostics)
    directory = Path(config.output)
    outputs = tuple(directory / path for path in files)
    try:
        _check_side_files(config, outputs, diagnostics)
        depfile = _depfile_text(config, outputs, diagnostics)
        directory.mkdir(parents=True, exist_ok=True)
        with locked(directory) as is_locked:
            if is_locked:
                remove_staged_files(directory, config.name, files)
            changes = update_folder(directory, config.name, files)
            _write_side_files(config, depfile, diagnostics)
            yield Result(
                outputs=outputs,
                written=tuple(directory / path for path in changes.written),
                removed=tuple(directory / path for path in changes.removed),
                operator_count=len(plan.operators),
                diagnostics=tuple(diagnostics.items),
            )
    except ForeignFiles as error:
        for path in error.paths:
            message = f"{directory / path} exists, and was not written by this tool"
            remedy = "move it away, or choose another -o or --name"
            diagnostics.error("foreign-file", message, remedy)
        raise GenerationError(diagnostics) from None
    except OSError as error:
        is_file = isinstance(error, FileExistsError)
        reason = "it is not a folder" if is_file else error.strerror or error
        message = f"cannot write {error.filename or directory}: {reason}"
        remedy = "check the path, its permissions and the free space, then run again"
        diagnostics.error("unwritable", message, remedy)
        raise GenerationError(diagnostics) from None


def _check_side_files(
    config: Config, outputs: tuple[Path, ...], diagnostics: Diagnostics
) -> None:
    for option, path in (("--depfile", config.depfile), ("--stamp", config.stamp)):
        if path is None:
            continue
        taken = {
            os.path.realpath(each)
            for each in (*diagnostics.sources, *map(str, outputs))
        }
        if os.path.realpath(path) in taken or os.path.isdir(path or "."):
            message = f"{option} names an input, an output or a folder: {path}"
            diagnostics.error("bad-option", message, "give it a file of its own")
            raise GenerationError(diagnostics)


def _depfile_text(
    config: Config, outputs: tuple[Path, ...], diagnostics: Diagnostics
) -> str:
    if config.depfile is None:
        return ""
    targets = outputs if config.stamp is None else [Path(config.stamp)]
    return depfile_text(targets, dependencies(config, diagnostics))


def _write_side_files(config: Config, depfile: str, diagnostics: Diagnostics) -> None:
    stamp = None if config.stamp is None else Path(config.stamp)
    if config.depfile is not None:
        write_file(Path(config.depfile), depfile)
    # A run that skipped entries fails its build step, which must then run again.
    if stamp is not None and not diagnostics.errors:
        stamp.parent.mkdir(parents=True, exist_ok=True)
        stamp.touch()
