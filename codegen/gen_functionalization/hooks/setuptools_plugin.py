"""Joins a setuptools build, if its pyproject.toml asks for that.

setuptools calls `configure` in every build of an environment that has this package.
"""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

from ..diagnostics import Diagnostics, format_diagnostics
from .pyproject import read_tables

if TYPE_CHECKING:
    from setuptools import Distribution

COMMAND = "build_functionalization"


def configure(distribution: Distribution) -> None:
    diagnostics = Diagnostics()
    tables = read_tables(diagnostics)
    sys.stderr.write(format_diagnostics(diagnostics, "text"))
    if not tables:
        return
    from setuptools.command.build import build

    if COMMAND not in dict(build.sub_commands):
        build.sub_commands.append((COMMAND, _is_wanted))

    # `build_ext` also runs without `build`, and its class is the project's to choose.
    run_command = distribution.run_command

    def generate_first(command: str) -> None:
        if command == "build_ext":
            run_command(COMMAND)
        run_command(command)

    distribution.run_command = generate_first  # type: ignore[method-assign]


def _is_wanted(build: Any) -> bool:
    return bool(read_tables())
