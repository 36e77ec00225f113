"""`preserve=`: composite operators that reach what lies below the pass in one piece."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...compat.bindings import (
    Overload,
    tree_flatten,
    tree_leaves,
    tree_map,
    tree_unflatten,
)
from ...compat.dispatch import (
    AUTOCAST_KEYS,
    AUTOGRAD_KEYS,
    PRE_AUTOGRAD_KEYS,
    DispatchMode,
    ExcludeKeys,
)
from ...compat.functorch import has_tangent, transforms_cleared
from ...compat.operators import composite_kernel, name_of, overloads_of
from ...compat.tensors import is_alias_of
from ...compat.tracing import composites_recorded, dry_run, may_alias_or_mutate
from ...core.arguments import tensors_in
from ...core.checks import Unsupported
from ...core.geometry import CACHE_LIMIT, geometry_of
from ...core.library import signature_of
from ..boundary import escaped, recomputed
from ..boundary.running import RunningPass
from ..engine.kernel_table import KernelTable, has_aliases
from ..engine.strides import draws_numbers
from ..engine.subclasses import unwraps_above

_WAY_OUT = "Leave it out of preserve="
# Calls that are known to neither alias nor write.
_checked: set[Any] = set()


def as_set(preserve: Iterable[Any], kernels: KernelTable) -> frozenset[Overload]:
    """An item is an overload, or a packet that stands for its functional overloads."""
    items = [preserve] if overloads_of(preserve) else preserve
    kept: set[Overload] = set()
    for item in [items] if isinstance(items, str) else items:
        overloads = overloads_of(item)
        if not overloads:
            raise TypeError(
                "preserve= takes operators, such as torch.ops.aten.linear.default;"
                f" got {item!r}"
            )
        for op in [op for op in overloads if not _has_out(op)] or overloads:
            kernel = kernels.kernel_of(op)
            writes = kernel is not None and kernel.kind in ("mutation", "view")
            if writes or has_aliases(op) or may_alias_or_mutate(op):
                raise ValueError(
                    f"{op} ({name_of(op)}) cannot be preserved: it may alias or"
                    f" mutate its arguments. {_WAY_OUT}"
                )
            kept.add(op)
    return frozenset(kept)


def _has_out(op: Overload) -> bool:
    return any(argument.is_out for argument in op._schema.arguments)


def kernel(op: Overload, state: RunningPass, args: Any, kwargs: Any) -> Any:
    kwargs = kwargs or {}
    _check(op, state, args, kwargs)
    with composites_recorded():
        return state.run(op, args, kwargs)


def call(op: Overload, state: RunningPass, args: Any, kwargs: Any) -> Any:
    """Ahead of autograd, which has no derivative for `op` but that of its pieces."""
    leaves, spec = tree_flatten((args, kwargs))
    tensors = tensors_in(leaves)
    if any(unwraps_above(tensor, state) for tensor in tensors):
        return NotImplemented
    is_differentiated = recomputed.needs_gradient(tensors)
    is_random = is_differentiated and draws_numbers(op, args, kwargs)
    if any(map(has_tangent, tensors)) or (is_random and state.is_eager):
        return NotImplemented
    _check_autocast(op, state, args, kwargs)

    def whole(*args: Any, **kwargs: Any) -> Any:
        with ExcludeKeys(AUTOGRAD_KEYS | PRE_AUTOGRAD_KEYS):
            return op(*args, **kwargs)

    if not is_differentiated:
        return whole(*args, **kwargs)
    # The backward pass must not keep the tensors alive through this list.
    constants = [Tensor if isinstance(leaf, Tensor) else leaf for leaf in leaves]
    structure: list[Any] = []

    def on(function: Callable[..., Any], *tensors: Tensor) -> list[Any]:
        given = iter(tensors)
        filled = [next(given) if leaf is Tensor else leaf for leaf in constants]
        args, kwargs = tree_unflatten(filled, spec)
        results, structure[:] = _flattened(function(*args, **kwargs))
        return results

    def backward(saved: Sequence[Tensor], gradients: Sequence[Any]) -> Any:
        if is_random:
            why = Unsupported(f"its gradient needs the numbers it drew. {_WAY_OUT}")
            raise why.naming(name_of(op))
        create_graph = torch.is_grad_enabled()
        with torch.enable_grad(), ExcludeKeys(AUTOCAST_KEYS):
            # Each slot gets a node of its own, as one argument may come from another.
            own = [_alias(t, state) if t.requires_grad else t for t in saved]
            composite: Any = composite_kernel(op)
            results = on(composite, *own)
            return recomputed.gradients_of(
                results, own, gradients, create_graph=create_graph
            )

    held = [_kept_for_backward(state, tensor) for tensor in tensors]
    results = recomputed.apply(partial(on, whole), backward, held)
    return tree_unflatten(results, structure[0])


def _alias(tensor: Tensor, state: RunningPass) -> Any:
    return _Alias.apply(tensor, state)  # type: ignore[no-untyped-call, unused-ignore]


def _flattened(result: Any) -> tuple[list[Any], list[Any]]:
    leaves, spec = tree_flatten(result)
    return leaves, [spec]


def _kept_for_backward(state: RunningPass, tensor: Tensor) -> Any:
    """The pieces may not save an argument, and then the program is free to overwrite it."""
    with state.in_kernel("functionalize"):
        is_outside = state.locate(tensor)[0].external is not None
    return tensor if is_outside else _alias(tensor, state)


class _Alias(torch.autograd.Function):
    """A clone that costs no operator while the pass runs, as values never change."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, state: RunningPass) -> Tensor:
        if not state.is_active:
            return escaped.detached(escaped.settled(tensor))
        with state.in_kernel("functionalize"):
            return state.fresh(state.read(tensor), state.geometry_of(tensor))

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        return gradients[0], None


class _Pieces(DispatchMode):
    """Lists the operators that a composite calls, and the tensors that they write."""

    def __init__(self, kernels: KernelTable) -> None:
        super().__init__()
        self._kernels = kernels
        self.ops: list[Overload] = []
        self.written: list[Tensor] = []

    def __torch_dispatch__(
        self, func: Overload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        arguments, kernel = func._schema.arguments, self._kernels.kernel_of(func)
        values = signature_of(func).flatten(tuple(args), kwargs)
        given = {a.name: v for a, v in zip(arguments, values, strict=True)}
        names = [argument.name for argument in arguments if argument.is_write]
        if kernel is not None and given.get(kernel.when, True):
            names += kernel.hidden
        self.ops.append(func)
        self.written += tensors_in([given[name] for name in names])
        return func(*args, **(kwargs or {}))


def _dry_run(op: Overload, state: RunningPass, args: Any, kwargs: Any) -> Any:
    """The pieces of this call, and whether it writes to an argument or returns an alias."""
    composite: Any = composite_kernel(op)

    def blank(item: Any) -> Any:
        is_tensor = isinstance(item, Tensor)
        return geometry_of(item).scratch(item.device) if is_tensor else item

    with transforms_cleared(), dry_run(), torch.no_grad():
        args, kwargs = tree_map(blank, (args, kwargs))
        with _Pieces(state.settings.kernels) as pieces:
            try:
                results = tensors_in(tree_leaves(composite(*args, **kwargs)))
            except Exception:
                # It needs data, or the real call is about to fail as well.
                results = []
        is_shared = any(
            is_alias_of(a, b)
            for a in tensors_in([*args, *kwargs.values()])
            for b in (*results, *pieces.written)
        )
    return pieces.ops, is_shared


def _is_new(*call: Any) -> Any:
    """A key for `_checked`, or None if the call is there."""
    leaves = tree_leaves(call)
    key = tuple(geometry_of(x).key if isinstance(x, Tensor) else x for x in leaves)
    if len(_checked) >= CACHE_LIMIT:
        _checked.clear()
    try:
        return None if key in _checked else key
    except TypeError:  # Symbolic sizes have no hash.
        return (object(),)


def _check(op: Overload, state: RunningPass, args: Any, kwargs: Any) -> None:
    if key := _is_new(op, args, kwargs):
        if _dry_run(op, state, args, kwargs)[1]:
            raise Unsupported(
                "with these arguments it writes to one or returns an alias of one, so it"
                f" cannot be preserved. {_WAY_OUT}"
            )
        _checked.add(key)


def _check_autocast(op: Overload, state: RunningPass, args: Any, kwargs: Any) -> None:
    devices = {tensor.device.type for tensor in tensors_in(args)} - {"meta"}
    if not any(map(torch.is_autocast_enabled, devices)):
        return
    if key := _is_new("autocast", op, args, kwargs):
        with ExcludeKeys(AUTOCAST_KEYS):
            plain = _dry_run(op, state, args, kwargs)[0]
        if plain != _dry_run(op, state, args, kwargs)[0]:
            why = Unsupported(f"autocast acts on its pieces. {_WAY_OUT}")
            raise why.naming(name_of(op))
        _checked.add(key)
