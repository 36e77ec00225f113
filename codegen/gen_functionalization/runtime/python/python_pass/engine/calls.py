"""Functional operators: run on current values, with eager's strides on the results."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ... import compat
from ...compat import Overload
from ...core.arguments import tensors_in
from ...core.checks import Unsupported
from ...core.geometry import Geometry, geometry_of, same_sizes
from ...core.library import signature_of
from . import strides, values
from .externals import is_opaque
from .handle import (
    Handle,
)
from .kernel_table import has_aliases
from .state import PassState, map_items

aten = torch.ops.aten


_MAY_HOLD_TENSORS = (Tensor, list)


def call(state: PassState, op: compat.Overload, /, *args: Any, **kwargs: Any) -> Any:
    """Run an operator that mutates nothing. Takes and returns tensors of the program."""
    if op in state.decompositions:
        result = decomposed(state, op, args, kwargs)
        if result is not NotImplemented:
            return result
    return run(state, op, args, kwargs)


def compute(state: PassState, op: compat.Overload, /, *args: Any, **kwargs: Any) -> Any:
    """`call` for a result that only `write` will see: it returns bare values."""
    read = state.read
    if state.decompositions and op in state.decompositions:
        return read(call(state, op, *args, **kwargs))
    for name, argument in kwargs.items():
        if isinstance(argument, _MAY_HOLD_TENSORS):
            kwargs[name] = read(argument)
    return op(*[read(argument) for argument in args], **kwargs)


def run(state: PassState, op: compat.Overload, args: Any, kwargs: Any) -> Any:
    if op.namespace == "aten":
        return run_aten(state, op, args, kwargs)
    # Nothing says how a custom kernel treats strides, so it gets eager's.
    read = state.read_restrided
    args, kwargs = [*map(read, args)], read(kwargs or {})
    with compat.with_callers_autocast(op):
        result = op(*args, **kwargs)
    return _wrap(state, result, None)


def run_aten(state: PassState, op: compat.Overload, args: Any, kwargs: Any) -> Any:
    is_contiguous = True
    operands = []
    for argument in args:
        if type(argument) is Handle:
            is_contiguous = is_contiguous and argument.place[1].geometry.contiguous
            argument = state.read(argument)
        elif isinstance(argument, _MAY_HOLD_TENSORS):
            is_contiguous = is_contiguous and _all_contiguous(state, argument)
            argument = state.read(argument)
        operands.append(argument)
    call = compat.direct_call(op)
    result = call(*operands, **state.read(kwargs)) if kwargs else call(*operands)
    if is_contiguous or _has_eagers_order(state, args):
        return (
            state.fresh(result)
            if type(result) is Tensor
            else _wrap(state, result, None)
        )
    geometries = strides.eager_geometries(op, (args, kwargs or {}), state.geometry_of)
    return _wrap(state, result, geometries and geometries[::-1])


def _all_contiguous(state: PassState, argument: Any) -> bool:
    return all(
        is_opaque(t) or state.geometry_of(t).contiguous for t in tensors_in(argument)
    )


def _has_eagers_order(state: PassState, args: Sequence[Any]) -> bool:
    """Whether the values' strides lead to the same result strides as eager's would."""
    nodes = [state.locate(t)[1] for t in tensors_in(args) if not is_opaque(t)]
    if all(values.has_strides(node.value, node.geometry) for node in nodes):
        return True
    return all(n.geometry.row_major and geometry_of(n.value).row_major for n in nodes)


def _wrap(state: PassState, result: Any, geometries: list[Geometry] | None) -> Any:
    """`layouts` are eager's for the tensors in `result`, the first one last."""
    if not isinstance(result, Tensor):
        return map_items(lambda item: _wrap(state, item, geometries), result)
    geometry = geometries.pop() if geometries else None
    fits = (
        geometry
        and geometry.dtype is result.dtype
        and same_sizes(geometry.size, result.shape)
    )
    return state.fresh(result, geometry if fits else None)


def copy(
    state: PassState,
    op: compat.Overload,
    target: Tensor,
    source: Any,
    non_blocking: bool,
) -> Any:
    """The value of `target` after `copy_`. `op` has no derivative or batching rule."""
    old, new = state.read(target), state.read(source)
    if not (isinstance(source, Tensor) and state.may_differentiate(target, source)):
        return op(old, new, non_blocking)
    if new.dtype is not old.dtype or new.device != old.device:
        new = aten._to_copy.default(new, dtype=old.dtype, device=old.device)
    always = aten.scalar_tensor.default(True, dtype=torch.bool, device=old.device)
    return aten.where.self(always, new, old)


def decomposed(state: PassState, op: Overload, args: Any, kwargs: Any) -> Any:
    """NotImplemented if the decomposition declines, or is the one calling."""
    if op in state.decomposing:
        return NotImplemented
    state.decomposing.add(op)
    try:
        result = state.inline(state.decompositions[op], *args, **kwargs)
    finally:
        state.decomposing.remove(op)
    if result is NotImplemented or has_aliases(op) or compat.composite_kernel(op):
        return result
    taken = {state.locate(t)[0] for t in tensors_in([*args, *kwargs.values()])}

    def unaliased(item: Any) -> Any:
        # The operator promises fresh results, whatever its decomposition returns.
        if not isinstance(item, Tensor):
            return item
        storage = state.locate(item)[0]
        if storage in taken or storage.external is not None:
            return run(state, torch.ops.aten.clone.default, (item,), None)
        taken.add(storage)
        return item

    return compat.tree_map(unaliased, result)


def run_unknown(state: PassState, op: Overload, args: Any, kwargs: Any) -> Any:
    """Decompose a composite. Anything else must be functional to do without a kernel."""
    composite, aliases = compat.composite_kernel(op), has_aliases(op)
    if composite is not None:
        devices = [tensor.device for tensor in tensors_in(args)[:1]]
        if aliases or not any(compat.has_backend_kernel(op, d) for d in devices):
            is_tracked = state.decomposing or compat.has_kernel(op, "ADInplaceOrView")
            with state.in_program(tracks_views=not is_tracked):
                return composite(*args, **kwargs)
    if not aliases:
        return run(state, op, args, kwargs)
    # The decompositions of torch._decomp call prims, which are written in aten.
    if op.namespace == "prims" and (default := compat.default_kernel(op)):
        return state.inline(default, *args, **kwargs)
    if op.namespace == "aten":
        raise Unsupported(
            "this module has no kernel that fits it. Generate one for this PyTorch, with"
            " --aten and without --ops"
        )
    raise Unsupported(
        "it mutates or aliases its arguments, and no generated module has a kernel for it."
        " Generate one from its schema with gen-functionalization, and pass it in"
        " `libraries=`"
    )


def decompose(state: PassState, op: compat.Overload, *args: Any) -> Any:
    positional, keywords = signature_of(op).split(args)
    return run_unknown(state, op, positional, keywords)
