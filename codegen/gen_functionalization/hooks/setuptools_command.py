"""The step of `build` that generates. It follows setuptools' SubCommand protocol."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

from setuptools import Command
from setuptools.errors import SetupError

from .. import api, resources
from ..config import Config
from ..diagnostics import Diagnostics, GenerationError, format_diagnostics, suggest
from ..emit.cpp import source_files
from ..reader.installed import include_dir, torch_dir
from .pyproject import Job, bad_setting, job_from, read_tables


class BuildFunctionalization(Command):
    description = "generate functionalization kernels"
    user_options: ClassVar[list[Any]] = []

    def initialize_options(self) -> None:
        self.build_lib: str | None = None
        self.editable_mode = False

    def finalize_options(self) -> None:
        self.set_undefined_options("build_py", ("build_lib", "build_lib"))
        with _reported():
            self._jobs = [job_from(table) for table in read_tables()]
            names = [job.config.name for job in self._jobs]
            if len(set(names)) < len(names):
                raise bad_setting("two tables have one `name`", "give each its own")

    def run(self) -> None:
        build_ext: Any = self.get_finalized_command("build_ext")
        in_place = self.editable_mode or bool(build_ext.inplace)
        diagnostics = Diagnostics()
        with _reported():
            for job in self._jobs:
                if job.package is not None:
                    api.generate(self._python_config(job, in_place), diagnostics)
                if job.extension is not None:
                    self._extend(job, diagnostics)
        sys.stderr.write(format_diagnostics(diagnostics, "text"))

    def get_source_files(self) -> list[str]:
        """What an sdist needs in order to generate."""
        paths: list[Path] = []
        for config, _, _ in self._jobs:
            paths += map(Path, (*config.yaml, *config.rules))
            if config.templates is not None:
                paths += filter(Path.is_file, sorted(Path(config.templates).rglob("*")))
        inside = (p for p in paths if not p.is_absolute() and ".." not in p.parts)
        return [path.as_posix() for path in inside]

    def get_outputs(self) -> list[str]:
        return self._python_outputs(in_place=False)

    def get_output_mapping(self) -> dict[str, str]:
        if not self.editable_mode:
            return {}
        in_place = self._python_outputs(in_place=True)
        return dict(zip(self.get_outputs(), in_place, strict=True))

    def _python_outputs(self, *, in_place: bool) -> list[str]:
        with _reported():
            return [
                str(path)
                for job in self._jobs
                if job.package is not None
                for path in api.list_outputs(self._python_config(job, in_place))
            ]

    def _python_config(self, job: Job, in_place: bool) -> Config:
        package = job.package or ""
        build_py: Any = self.get_finalized_command("build_py")
        tops = {name.partition(".")[0] for name in self.distribution.packages or ()}
        if package.partition(".")[0] not in tops:
            remedy = suggest(package, tops, "name a package that the project installs")
            raise bad_setting(f"the project has no package `{package}`", remedy)
        if in_place:
            folder = build_py.get_package_dir(package)
        else:
            folder = os.path.join(self.build_lib or "", *package.split("."))
        return replace(job.config, output=folder, lang=["python"], shards=0)

    def _extend(self, job: Job, diagnostics: Diagnostics) -> None:
        extensions = {each.name: each for each in self.distribution.ext_modules or ()}
        if job.extension not in extensions:
            remedy = suggest(job.extension or "", extensions, "add it to `ext_modules`")
            raise bad_setting(f"the project has no extension `{job.extension}`", remedy)
        # Not in build_temp, which is a new folder for each editable install.
        build: Any = self.get_finalized_command("build")
        folder = Path(build.build_base, "gen-functionalization", job.config.name)
        config = replace(job.config, output=folder, lang=["cpp"])
        outputs = api.generate(config, diagnostics).outputs
        sources = [folder / path for path in source_files(config.emit_options())]
        extension = extensions[job.extension]
        extension.sources = [*extension.sources, *map(str, sources)]
        extension.depends += [str(path) for path in outputs if path.suffix == ".h"]
        if config.runtime == "import":
            headers = str(resources.include_dir())
            extension.include_dirs = [*extension.include_dirs, headers]
        _equip_for_kernels(extension)


def _equip_for_kernels(extension: Any) -> None:
    """Add what the C++ needs, and the CppExtension of some releases does not give."""
    if (torch := torch_dir()) and str(include_dir(torch)) not in extension.include_dirs:
        extension.include_dirs = [*extension.include_dirs, str(include_dir(torch))]
    given = extension.extra_compile_args
    flags = given.get("cxx", []) if isinstance(given, dict) else given
    if not any(flag.startswith(("-std=", "/std:")) for flag in flags):
        flags = [*flags, "/std:c++20" if os.name == "nt" else "-std=c++20"]
        given = {**given, "cxx": flags} if isinstance(given, dict) else flags
        extension.extra_compile_args = given


@contextmanager
def _reported() -> Iterator[None]:
    """setuptools prints its own errors without a traceback."""
    try:
        yield
    except GenerationError as error:
        raise SetupError(f"gen-functionalization failed:\n{error}") from None
