"""The options that `backend` and `export` hand on to `functionalize`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from ..compat.operators import overloads_of
from ..custom_ops.module_library import ModuleLibrary
from ..python_pass.functionalize import functionalize


class Options(NamedTuple):
    libraries: list[ModuleLibrary]
    remove: str
    decompositions: Mapping[Any, Callable[..., Any]] | None
    preserve: Iterable[Any] | None

    @property
    def changes_operators(self) -> bool:
        return bool(self.decompositions or self.preserve)

    def functionalize(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        return functionalize(fn, *self[:3], self.preserve or ())


def checked_options(
    libraries: list[ModuleLibrary],
    remove: str,
    decompositions: Mapping[Any, Callable[..., Any]] | None,
    preserve: Iterable[Any] | None,
) -> Options:
    """What the pass refuses is refused here, before anything is traced."""
    if preserve is not None:
        is_one = isinstance(preserve, str) or overloads_of(preserve)
        preserve = (preserve,) if is_one else tuple(preserve)
    options = Options(libraries, remove, decompositions, preserve)
    options.functionalize(checked_options)
    return options
