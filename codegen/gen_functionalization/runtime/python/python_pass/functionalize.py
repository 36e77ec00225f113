"""`functionalize`: run a function under the pass."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from typing import Any

import torch

from ..compat.bindings import Overload
from ..compat.higher_order import HigherOrderOperator
from ..compat.lazy_devices import device_decompositions
from ..compat.operators import composite_kernel
from ..custom_ops.module_library import ModuleLibrary
from ..custom_ops.tracking import tracked
from .engine import masked_fills
from .engine.kernel_table import Handler, KernelTable
from .engine.state import Settings
from .transforms import collectives, higher_order, preserved
from .transforms.decompositions import as_table, composites_in, intercept_composite
from .transforms.transformed import run

Function = Callable[..., Any]

_COPIES = {"mutations": False, "mutations_and_views": True}


def functionalize(
    fn: Function,
    libraries: list[ModuleLibrary],
    remove: str,
    decompositions: Mapping[Any, Function] | None,
    preserve: Iterable[Any] = (),
) -> Function:
    settings = settings_for(tuple(libraries), remove, decompositions, preserve)
    custom = [library for library in libraries if library.has_custom_operators]

    # A module's attributes are not the wrapper's, so only the name and signature carry over.
    @functools.wraps(fn, updated=())
    def functionalized(*args: Any, **kwargs: Any) -> Any:
        if not custom:
            return run(settings, fn, args, kwargs)
        with ExitStack() as stack:
            for library in custom:
                stack.enter_context(tracked(library))
            return run(settings, fn, args, kwargs)

    return functionalized


def settings_for(
    libraries: tuple[ModuleLibrary, ...],
    remove: str,
    decompositions: Mapping[Any, Function] | None,
    preserve: Iterable[Any],
) -> Settings:
    if remove not in _COPIES:
        raise ValueError(
            f"remove= is 'mutations' or 'mutations_and_views', not {remove!r}"
        )
    kept = preserved.as_set(preserve, _kernels(libraries, frozenset()))
    table = device_decompositions() | as_table(decompositions)
    table = {op: f for op, f in table.items() if op not in kept}
    whole = frozenset(op for op in kept if composite_kernel(op))
    composites = composites_in(table)
    composites |= {op: functools.partial(preserved.call, op) for op in whole}
    for op in composites:
        intercept_composite(op)
    return Settings(_kernels(libraries, whole), _COPIES[remove], table, composites)


@functools.lru_cache(maxsize=32)
def _kernels(
    libraries: tuple[ModuleLibrary, ...], whole: frozenset[Overload]
) -> KernelTable:
    def special(op: Any) -> Handler | None:
        if isinstance(op, HigherOrderOperator):
            return functools.partial(higher_order.call, op)
        if op in whole:
            return functools.partial(preserved.kernel, op)
        if op is torch.ops.aten.masked_fill_.Scalar:
            return functools.partial(masked_fills.masked_fill, table.bind(op))
        return collectives.handler_for(op)

    table = KernelTable(libraries, special)
    return table
