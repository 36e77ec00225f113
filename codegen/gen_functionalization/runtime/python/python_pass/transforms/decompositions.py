"""Tables for `decompositions=`, and a way to meet composites before autograd takes them apart."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from ...compat.bindings import Overload
from ...compat.dispatch import running_passes
from ...compat.functorch import transforms_depth
from ...compat.higher_order import is_cast_next, redispatch, register_pre_autograd
from ...compat.operators import composite_kernel, has_backend_kernel, overloads_of
from ...core.arguments import tensors_in

Table = dict[Overload, Callable[..., Any]]

_calling = threading.local()


def as_table(decompositions: Mapping[Any, Callable[..., Any]] | None) -> Table:
    """A key is an overload, or a packet that stands for all of its overloads."""
    if decompositions is None:
        return {}
    table: Table = {}
    for key, function in decompositions.items():
        if not callable(function) or not (callable(key) and hasattr(key, "__name__")):
            raise TypeError(
                "decompositions= maps operators, such as torch.ops.aten.addmm.default, to"
                f" functions; got {key!r}: {function!r}"
            )
        for op in overloads_of(key):
            if op is key or op not in table:
                table[op] = function
    return table


def composites_in(table: Table) -> Table:
    return {
        op: partial(_decompose, op, function)
        for op, function in table.items()
        if composite_kernel(op) is not None
    }


def _decompose(op: Overload, function: Any, state: Any, args: Any, kwargs: Any) -> Any:
    calling = vars(_calling).setdefault("ops", set())
    if op in calling:
        return NotImplemented
    try:
        calling.add(op)
        return function(*args, **kwargs)
    finally:
        calling.discard(op)


def intercept_composite(op: Overload) -> None:
    """Autograd runs a composite's own kernel before any mode sees the call."""

    def kernel(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        state: Any = (running_passes() or [None])[-1]
        serve = state and state.settings.composites.get(op)
        if serve and _is_taken_apart_next(op, keys, args):
            result = serve(state, args, kwargs)
            if result is not NotImplemented:
                return result
        return redispatch(op, keys, args, kwargs)

    register_pre_autograd(op, kernel)


def _is_taken_apart_next(op: Overload, keys: Any, args: Any) -> bool:
    if transforms_depth() or is_cast_next(op, keys):
        return False
    devices = [tensor.device for tensor in tensors_in(args)[:1]]
    return not any(has_backend_kernel(op, device) for device in devices)
