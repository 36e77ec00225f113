"""`functionalize`: run a function under the pass."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

from .. import compat
from ..custom_ops.module_library import ModuleLibrary
from .boundary.containers import holds_no_tensors
from .boundary.session import Session
from .engine.kernel_table import KernelTable, table_for
from .transforms import session as transforms
from .transforms.decompositions import ahead_of_autograd, as_table, composites_in

Function = Callable[..., Any]
Settings = tuple[KernelTable, bool, Mapping[Any, Function]]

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
    settings = table_for(tuple(libraries)), _COPIES[remove], table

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


def run(settings: Settings, fn: Function, args: tuple[Any, ...], kwargs: Any) -> Any:
    with compat.lazy_size_tracing():
        return _run(settings, fn, args, kwargs)


def _run(settings: Settings, fn: Function, args: tuple[Any, ...], kwargs: Any) -> Any:
    is_transformed = transforms.is_needed(compat.tree_leaves((args, kwargs)))
    session = (transforms.TransformedSession if is_transformed else Session)(*settings)
    args, kwargs = session.enter(args, kwargs)
    try:
        with session.running():
            result = fn(*args, **kwargs)
    except BaseException:
        # Eager's writes up to the error have happened, so these do too.
        session.leave([])
        raise
    outputs, spec = compat.tree_flatten(result, holds_no_tensors)
    plain = session.leave(outputs)
    if all(a is b for a, b in zip(plain, outputs, strict=True)):
        return result
    return compat.tree_unflatten(plain, spec)


compat.never_compile(run)
