"""Compile generated C++ against the installed PyTorch, through ninja."""

from __future__ import annotations

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from . import resources
from .config import EmitOptions
from .emit.cpp import source_files
from .reader.installed import include_dir, require_torch

COMPILE_FLAGS = (
    *("-std=c++20", "-O1", "-fPIC", "-fno-plt", "-Wall", "-Wextra"),
    *("-fvisibility=hidden", "-fvisibility-inlines-hidden"),
)

# The library is renamed into place, so that a failed link leaves the old one whole.
_RULES = """\
rule compile
  command = $cxx $cflags -MD -MF $out.d -c $in -o $out
  depfile = $out.d
  deps = gcc
  description = Compiling $source
rule link
  command = $cxx -shared $in $ldflags -o library.tmp && mv -f library.tmp $out
  description = Linking $library
"""


class BuildError(Exception):
    """The message says what failed. The compiler's own output is already on stderr."""


def compile_library(directory: Path, options: EmitOptions) -> Path:
    """Compile only what changed. CXX, CXXFLAGS, LDFLAGS and MAX_JOBS are respected."""
    library = directory / f"lib{options.name}.so"
    script = _ninja_script(options, library.name)
    command = [_ninja()]
    if os.environ.get("MAX_JOBS", "").isdecimal():
        command += ["-j", os.environ["MAX_JOBS"]]
    build = directory / f".{options.name}.build"
    try:
        build.mkdir(exist_ok=True)
        (build / ".gitignore").write_text("*\n", encoding="utf-8")
        (build / "build.ninja").write_bytes(os.fsencode(script))
        status = _run_showing_progress(command, build)
    except OSError as error:
        raise BuildError(f"cannot build in {build}: {error.strerror}") from None
    if status != 0:
        raise BuildError(f"compiling {library.name} failed; the messages are above")
    return library


def _run_showing_progress(command: list[str], folder: Path) -> int:
    # Off a terminal, ninja names a step only once it is done.
    print("Compiling against the installed PyTorch", file=sys.stderr, flush=True)
    if sys.stderr.isatty():
        return subprocess.run(command, cwd=folder, stdout=sys.stderr).returncode
    with subprocess.Popen(
        command,
        cwd=folder,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
    ) as ninja:
        for line in ninja.stdout or ():
            print(line, end="", file=sys.stderr, flush=True)
    return ninja.returncode


def _ninja_script(options: EmitOptions, library: str) -> str:
    torch, sources = require_torch("build"), source_files(options)
    compile_flags = [*COMPILE_FLAGS, "-isystem", str(include_dir(torch))]
    if options.runtime == "import":
        compile_flags += ["-iquote", str(resources.include_dir())]
    no_undefined = "-undefined,error" if sys.platform == "darwin" else "--no-undefined"
    link_flags = [f"-L{torch / 'lib'}", "-ltorch_cpu", "-lc10", f"-Wl,{no_undefined}"]
    lines = [
        f"cxx = {_words(_compiler())}",
        f"cflags = {_words([*compile_flags, *_from_environment('CXXFLAGS')])}",
        f"ldflags = {_words([*link_flags, *_from_environment('LDFLAGS')])}",
        _RULES,
    ]
    for source in sources:
        lines += [f"build {source}.o: compile ../{source}", f"  source = {source}"]
    objects = " ".join(f"{source}.o" for source in sources)
    lines += [f"build ../{library}: link {objects}", f"  library = {library}", ""]
    return "\n".join(lines)


def _words(words: list[str]) -> str:
    return shlex.join(words).replace("$", "$$")


def _from_environment(variable: str) -> list[str]:
    try:
        return shlex.split(os.environ.get(variable, ""))
    except ValueError as error:
        raise BuildError(f"cannot read ${variable}: {error}") from None


def _compiler() -> list[str]:
    if chosen := _from_environment("CXX"):
        if shutil.which(chosen[0]) is None:
            raise BuildError(
                f"the C++ compiler that CXX names, {chosen[0]}, was not found"
            )
        return chosen
    for name in ("c++", "g++", "clang++"):
        if shutil.which(name):
            return [name]
    raise BuildError("no C++ compiler was found; install g++ or clang++, or set CXX")


def _ninja() -> str:
    # The environment's own scripts are on PATH only once it is activated.
    found = shutil.which("ninja", path=sysconfig.get_path("scripts")) or shutil.which(
        "ninja"
    )
    if found is None:
        raise BuildError("ninja was not found; install it with `pip install ninja`")
    return found
