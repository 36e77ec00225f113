"""Which function serves each operator, worked out on first use."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from ... import compat
from ...core.library import Library, Signature

Handler = Callable[[Any, Any, Any], Any]


class KernelTable(dict[compat.Overload, Handler]):
    """A handler takes `ctx`, and the arguments as the dispatcher passes them."""

    def __init__(self, libraries: tuple[Library, ...]) -> None:
        self._libraries = [
            (library, library.foreign) for library in reversed(libraries)
        ]

    def __missing__(self, op: compat.Overload) -> Handler:
        handler = self[op] = self._bind(op)
        return handler

    def _bind(self, op: compat.Overload) -> Handler:
        name = compat.name_of(op)
        for library, foreign in self._libraries:
            kernel = library.kernels.get(name)
            if kernel is None or name in foreign:
                continue
            if not compat.is_defined_as(name, kernel.schema):
                raise RuntimeError(
                    f"{name} was generated from `{kernel.schema}`, but is defined as"
                    f" `{op._schema}`. Correct the YAML and generate again."
                )
            return _with_flat_arguments(kernel.function, Signature(op).flatten)
        if has_aliases(op) or compat.composite_kernel(op):
            return lambda ctx, args, kwargs: ctx.run_unknown(op, args, kwargs or {})
        if op.namespace == "aten":
            return lambda ctx, args, kwargs: ctx.run_aten(op, args, kwargs)
        return lambda ctx, args, kwargs: ctx.run(op, args, kwargs)


def _with_flat_arguments(
    function: Callable[..., Any], flatten: Callable[..., Any]
) -> Handler:
    return lambda ctx, args, kwargs: function(ctx, *flatten(args, kwargs))


@lru_cache(maxsize=32)
def table_for(libraries: tuple[Library, ...]) -> KernelTable:
    return KernelTable(libraries)


def has_aliases(op: compat.Overload) -> bool:
    schema = op._schema
    return any(
        item.alias_info is not None for item in (*schema.arguments, *schema.returns)
    )
