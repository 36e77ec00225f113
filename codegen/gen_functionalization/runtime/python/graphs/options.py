"""The options that `backend` and `export` hand on to `functionalize`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from ..custom_ops.module_library import ModuleLibrary
from ..python_pass.functionalize import functionalize


class Options(NamedTuple):
    libraries: list[ModuleLibrary]
    remove: str
    decompositions: Mapping[Any, Callable[..., Any]] | None
    preserve: Iterable[Any] | None

    def functionalize(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        return functionalize(fn, *self[:3], self.preserve or ())


def checked_options(
    libraries: list[ModuleLibrary],
    remove: str,
    decompositions: Mapping[Any, Callable[..., Any]] | None,
    preserve: Iterable[Any] | None,
) -> Options:
    """What the pass refuses is refused here, before anything is traced."""
    preserve = tuple(preserve) if isinstance(preserve, Iterator) else preserve
    options = Options(libraries, remove, decompositions, preserve)
    options.functionalize(checked_options)
    return options
