"""The settings of one run, checked once for the command, the API and the hooks."""

from __future__ import annotations

import keyword
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from .diagnostics import GenerationError
from .schema.tokens import RESERVED, is_word

Language = Literal["python", "cpp"]
Runtime = Literal["embed", "import"]
StrPath = str | os.PathLike[str]

DEFAULT_NAME = "RegisterFunctionalizationEverything"
LANGUAGES: tuple[Language, ...] = ("python", "cpp")
RUNTIMES: tuple[Runtime, ...] = ("embed", "import")
MAX_SHARDS = 256
MAX_NAME_LENGTH = 128


class EmitOptions(NamedTuple):
    """`shards` of 0 writes no parts. `templates` overrides single built-in templates.

    With a `runtime` of "import" the kernels use the installed package's, and not a copy.
    """

    name: str = DEFAULT_NAME
    languages: tuple[Language, ...] = LANGUAGES
    shards: int = 0
    templates: Path | None = None
    runtime: Runtime = "embed"


@dataclass(frozen=True, kw_only=True)
class Config:
    """Each field is the command's option of that name. Raises GenerationError."""

    yaml: Sequence[StrPath] = ()
    aten: bool = False
    output: StrPath = "generated"
    namespace: str | None = None
    rules: Sequence[StrPath] = ()
    ops: Sequence[str] = ()
    lang: Sequence[Language] = LANGUAGES
    name: str = DEFAULT_NAME
    runtime: Runtime = "embed"
    shards: int = 0
    templates: StrPath | None = None
    keep_going: bool = False
    depfile: StrPath | None = None
    stamp: StrPath | None = None

    def __post_init__(self) -> None:
        for field in ("yaml", "rules", "ops", "lang"):
            value = getattr(self, field)
            is_single = isinstance(value, str | os.PathLike)
            object.__setattr__(self, field, (value,) if is_single else tuple(value))
        if not self.yaml and not self.aten:
            raise _bad("there is no input", "give --yaml FILE, --aten or both")
        if not self.lang or not set(self.lang) <= set(LANGUAGES):
            raise _bad(f"--lang cannot be {list(self.lang)}", "it takes python or cpp")
        if self.runtime not in RUNTIMES:
            message = f"--runtime cannot be {self.runtime!r}"
            raise _bad(message, "it takes embed or import")
        if not 0 <= self.shards <= MAX_SHARDS:
            message = f"--shards cannot be {self.shards}"
            raise _bad(message, f"it takes a number from 0 to {MAX_SHARDS}")
        if self.templates is not None and not os.path.isdir(self.templates):
            message = f"--templates names no folder: {os.fspath(self.templates)}"
            raise _bad(message, "check the path")
        self._check_names()

    def _check_names(self) -> None:
        word_shape = "use ASCII letters, digits and underscores, with no digit first"
        space = self.namespace
        if space is not None and (not is_word(space) or space in RESERVED):
            raise _bad(f"the dispatcher refuses `{space}` as a namespace", word_shape)
        name = self.name
        if not is_word(name) or keyword.iskeyword(name) or len(name) > MAX_NAME_LENGTH:
            raise _bad(f"--name `{name}` cannot name a Python module", word_shape)
        if name in (*sys.stdlib_module_names, "torch", __package__, "__init__"):
            message = f"--name `{name}` would hide the Python module of that name"
            raise _bad(message, f"choose another, such as `{name}_functional`")

    def emit_options(self) -> EmitOptions:
        languages = tuple(each for each in LANGUAGES if each in self.lang)
        templates = None if self.templates is None else Path(self.templates)
        return EmitOptions(self.name, languages, self.shards, templates, self.runtime)


def _bad(message: str, remedy: str) -> GenerationError:
    return GenerationError.of("bad-option", message, remedy)
