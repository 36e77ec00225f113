"""Functional operators: run on current values, with eager's strides on the results."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...compat.bindings import Overload, tree_map
from ...compat.dispatch import with_callers_autocast
from ...compat.functorch import is_batched, layers_of
from ...compat.operators import (
    composite_kernel,
    default_kernel,
    direct_call,
    has_backend_kernel,
    has_kernel,
)
from ...compat.sizes import guard_or_false
from ...compat.tracing import tracer_decomposes_all
from ...core.arguments import tensors_in
from ...core.checks import Unsupported
from ...core.geometry import Geometry, geometry_of, same_sizes
from ...core.library import signature_of
from . import strides, values
from .handle import Handle
from .kernel_table import has_aliases
from .opaque import is_opaque
from .state import PassState, map_items
from .strides import draws_numbers

aten = torch.ops.aten


_MAY_HOLD_TENSORS = (Tensor, list)


def call(state: PassState, op: Overload, /, *args: Any, **kwargs: Any) -> Any:
    """Run an operator that mutates nothing. Takes and returns tensors of the program."""
    if op in state.settings.decompositions:
        result = decomposed(state, op, args, kwargs)
        if result is not NotImplemented:
            return result
    return run(state, op, args, kwargs)


def compute(state: PassState, op: Overload, /, *args: Any, **kwargs: Any) -> Any:
    """`call` for a result that only `write` will see: it returns bare values."""
    read = state.read
    if state.settings.decompositions and op in state.settings.decompositions:
        return read(call(state, op, *args, **kwargs))
    if strides.may_matter(op) and _needs_strides(state, op, args, kwargs):
        read = state.read_restrided
    for name, argument in kwargs.items():
        if isinstance(argument, _MAY_HOLD_TENSORS):
            kwargs[name] = read(argument)
    return op(*map(read, args), **kwargs)


def run(state: PassState, op: Overload, args: Any, kwargs: Any) -> Any:
    if op.namespace == "aten":
        return run_aten(state, op, args, kwargs)
    # Nothing says how a custom kernel treats strides, so it gets eager's.
    read = state.read_restrided
    args, kwargs = [*map(read, args)], read(kwargs or {})
    with with_callers_autocast(op):
        result = op(*args, **kwargs)
    return _wrap(state, result, None)


def run_aten(state: PassState, op: Overload, args: Any, kwargs: Any) -> Any:
    is_contiguous = True
    operands = []
    for argument in args:
        if type(argument) is Handle:
            is_contiguous = (
                is_contiguous and argument.place[1].geometry.has_contiguous_format
            )
            argument = state.read(argument)
        elif isinstance(argument, _MAY_HOLD_TENSORS):
            is_contiguous = is_contiguous and all(
                g.has_contiguous_format for g in _geometries(state, argument)
            )
            argument = state.read(argument)
        operands.append(argument)
    if (
        not is_contiguous
        and strides.may_matter(op)
        and _needs_strides(state, op, args, kwargs)
    ):
        restrided, keywords = state.read_restrided((args, kwargs or {}))
        return _wrap(state, op(*restrided, **keywords), None)
    has_format = not is_contiguous and _follows_memory_format(state, op, args, kwargs)
    has_format = has_format and not _is_batched(operands)
    if has_format:
        operands = [_read_in_format(state, argument) for argument in args]
    call = direct_call(op)
    result = call(*operands, **state.read(kwargs)) if kwargs else call(*operands)
    if is_contiguous or has_format or _has_eagers_order(state, args):
        if type(result) is Tensor:
            return state.fresh(result)
        return _wrap(state, result, None)
    geometries = strides.eager_geometries(op, (args, kwargs or {}), state.geometry_of)
    return _wrap(state, result, geometries and geometries[::-1])


def run_sized_by_data(state: PassState, op: Overload, args: Any, kwargs: Any) -> Any:
    """An operator whose results may have sizes that depend on its arguments' values."""
    result = run_aten(state, op, args, kwargs)
    if not (state.is_eager or state.has_sizes_from_data):
        # A list of indices decides sizes only if it holds a mask.
        indices = [t for a in args if type(a) is list for t in tensors_in(a)]
        is_decided = not indices or any(t.dtype.itemsize == 1 for t in indices)
        is_real = all(type(v) is Tensor for v in state.read(tensors_in(result)))
        state.has_sizes_from_data = is_decided and is_real
    return result


def run_transfer(state: PassState, op: Overload, args: Any, kwargs: Any) -> Any:
    """`_to_copy`. A copy of a view is taken before the program waits for a transfer's end."""
    if state.copies and kwargs and kwargs.get("non_blocking") and not args[0].is_cpu:
        device = kwargs.get("device")
        kwargs = {**kwargs, "non_blocking": device is None or device.type != "cpu"}
    return run_aten(state, op, args, kwargs)


def run_scatter(state: PassState, op: Overload, args: Any, kwargs: Any) -> Any:
    """Eager copies all of the base's storage, and the result lies in that as the base does."""
    result = run_aten(state, op, args, kwargs)
    if type(result) is not Handle or is_opaque(args[0]):
        return result
    storage, node = state.locate(args[0])
    base = node.geometry
    is_part = guard_or_false(base.numel * base.dtype.itemsize < storage.nbytes)
    is_all_there_is = storage.external is None and storage.roots == [node]
    if not is_part or (is_all_there_is and not storage.partial) or base.is_broadcast:
        return result
    if base.element_type == result.place[1].geometry.element_type:
        result = state.fresh(state.read(result), base)
    copy, root = result.place
    copy.partial, copy.nbytes = root.geometry, storage.nbytes
    return result


def _geometries(state: PassState, argument: Any) -> list[Geometry]:
    return [state.geometry_of(t) for t in tensors_in(argument) if not is_opaque(t)]


def _needs_strides(state: PassState, op: Overload, args: Any, kwargs: Any) -> bool:
    if not strides.always_matter(op) and not draws_numbers(op, args, kwargs):
        return False
    return not _is_batched(state.read(tensors_in(args)))


def _follows_memory_format(
    state: PassState, op: Overload, args: Any, kwargs: Any
) -> bool:
    """A device's kernel may do so where the Meta kernel does not, as convolution's does."""
    if torch.Tag.pointwise in op.tags or (kwargs and "memory_format" in kwargs):
        return False
    geometries = _geometries(state, args)
    return any(g.is_channels_last for g in geometries) and not any(
        g.may_overlap_itself for g in geometries
    )


def _is_batched(operands: list[Any]) -> bool:
    """vmap has no rule for a clone into a memory format."""
    layers = [layer for t in tensors_in(operands) for layer in layers_of(t)]
    return any(map(is_batched, layers))


def _read_in_format(state: PassState, argument: Any) -> Any:
    if not isinstance(argument, Tensor):
        return map_items(lambda item: _read_in_format(state, item), argument)
    value = state.read(argument)
    if is_opaque(value):
        return value
    return values.in_format(value, state.geometry_of(argument))


def _has_eagers_order(state: PassState, args: Sequence[Any]) -> bool:
    """Whether the values' strides lead to the same result strides as eager's would."""
    tensors = tensors_in(args)
    if any(map(is_opaque, tensors)):
        return True
    nodes = [state.locate(tensor)[1] for tensor in tensors]
    if all(values.has_strides(node.value, node.geometry) for node in nodes):
        return True
    return all(n.geometry.row_major and geometry_of(n.value).row_major for n in nodes)


def _wrap(state: PassState, result: Any, geometries: list[Geometry] | None) -> Any:
    """`geometries` are eager's for the tensors in `result`, the first one last."""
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
    op: Overload,
    target: Tensor,
    source: Any,
    non_blocking: bool,
) -> Any:
    """The value of `target` after `copy_`. `op` has no derivative or batching rule."""
    old, new = state.read(target), state.read(source)
    is_unseen = state.is_eager and not state.is_observed and type(source) is Handle
    if is_unseen and _type_of(old) == _type_of(new):
        # `op` would first copy all of the memory that the old value spans.
        return aten.clone.default(new)
    if not (isinstance(source, Tensor) and state.may_differentiate(target, source)):
        return op(old, new, non_blocking)
    if new.dtype is not old.dtype or new.device != old.device:
        new = aten._to_copy.default(new, dtype=old.dtype, device=old.device)
    always = aten.scalar_tensor.default(True, dtype=torch.bool, device=old.device)
    return aten.where.self(always, new, old)


def _type_of(value: Tensor) -> tuple[Any, ...]:
    return value.shape, value.dtype, value.device, value.layout


def decomposed(state: PassState, op: Overload, args: Any, kwargs: Any) -> Any:
    """NotImplemented if the decomposition declines, or is the one calling."""
    if op in state.decomposing:
        return NotImplemented
    state.decomposing.add(op)
    try:
        result = state.inline(state.settings.decompositions[op], *args, **kwargs)
    finally:
        state.decomposing.remove(op)
    if result is NotImplemented or has_aliases(op) or composite_kernel(op):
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

    return tree_map(unaliased, result)


def run_unknown(state: PassState, op: Overload, args: Any, kwargs: Any) -> Any:
    """Decompose a composite. Anything else must be functional to do without a kernel."""
    composite, aliases = composite_kernel(op), has_aliases(op)
    if composite is not None:
        devices = [tensor.device for tensor in tensors_in(args)[:1]]
        runs_whole = any(has_backend_kernel(op, d) for d in devices)
        if aliases or not runs_whole or tracer_decomposes_all():
            is_tracked = state.decomposing or has_kernel(op, "ADInplaceOrView")
            with state.in_program(tracks_views=not is_tracked):
                return composite(*args, **kwargs)
    if not aliases:
        return run(state, op, args, kwargs)
    # The decompositions of torch._decomp call prims, which are written in aten.
    if op.namespace == "prims" and (default := default_kernel(op)):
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


def decompose(state: PassState, op: Overload, *args: Any) -> Any:
    positional, keywords = signature_of(op).split(args)
    return run_unknown(state, op, positional, keywords)
