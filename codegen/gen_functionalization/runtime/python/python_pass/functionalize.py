"""`functionalize`: run a function under the pass."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

from ..custom_ops.module_library import ModuleLibrary
from .engine.kernel_table import table_for
from .engine.state import Settings
from .transforms.decompositions import ahead_of_autograd, as_table, composites_in
from .transforms.transformed import run

Function = Callable[..., Any]

_COPIES = {"mutations": False, "mutations_and_views": True}


def functionalize(
    fn: Function,
    libraries: list[ModuleLibrary],
    remove: str,
    decompositions: Mapping[Any, Function] | None,
) -> Function:
    if remove not in _COPIES:
        raise ValueError(
            f"remove= is 'mutations' or 'mutations_and_views', not {remove!r}"
        )
    table = as_table(decompositions)
    composites = composites_in(table)
    custom = [library for library in libraries if library.has_custom_operators]
    settings = Settings(table_for(tuple(libraries)), _COPIES[remove], table)

    # A module's attributes are not the wrapper's, so only the name and signature carry over.
    @functools.wraps(fn, updated=())
    def functionalized(*args: Any, **kwargs: Any) -> Any:
        if not composites and not custom:
            return run(settings, fn, args, kwargs)
        with ExitStack() as stack:
            for library in custom:
                stack.enter_context(library.tracked())
            stack.enter_context(ahead_of_autograd(composites))
            return run(settings, fn, args, kwargs)

    return functionalized
