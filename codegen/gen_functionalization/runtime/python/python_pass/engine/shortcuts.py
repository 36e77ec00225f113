"""The commonest calls, in one function each, where plain values lie right below the pass.

Such a call is so small that each layer of the general path shows in its time. A shortcut
returns None for any case that it does not know, before it has changed anything.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, is_inference_mode_enabled

from ...compat.bindings import Overload
from ...compat.dispatch import NoTorchFunction
from ...compat.operators import name_of, quickest_call
from ...compat.tensors import forbid_raw_access, make_subclass, make_wrapper
from ...core.geometry import CACHE_LIMIT, Geometry, contiguous_strides, make_geometry
from ...core.library import Library, Signature, View
from .aliases import Storage
from .handle import Handle
from .nodes import Node
from .steps import is_simple

Shortcut = Callable[[Any, tuple[Any, ...]], Any]

_CONSTANTS = frozenset([int, float, bool, str, type(None)])
_STRIDED = torch.strided

_results: dict[tuple[torch.Size, torch.dtype], Geometry] = {}


def for_operator(op: Overload) -> Shortcut | None:
    """For an aten operator that neither mutates nor aliases."""
    schema = op._schema
    if [str(result.type) for result in schema.returns] != ["Tensor"]:
        return None
    types = [str(argument.type) for argument in schema.arguments]
    if any("List" in name and "Tensor" in name for name in types):
        return None
    is_pointwise = torch.Tag.pointwise in op.tags
    return _functional(quickest_call(op), is_pointwise)


def _functional(call: Callable[..., Any], is_pointwise: bool) -> Shortcut:
    """On real numbers in row-major order. A pointwise kernel keeps that, and needs no keys."""

    def shortcut(state: Any, args: tuple[Any, ...]) -> Any:
        operands, storage, is_bare = [], None, True
        for argument in args:
            if type(argument) is Handle:
                storage, node = argument.place
            elif type(argument) in _CONSTANTS or type(argument) is list:
                operands.append(argument)
                continue
            elif (external := state.externals.by_id.get(id(argument))) is not None:
                (storage, node), is_bare = external.place, False
            else:
                return None
            if storage.owner is not state or node.seen != storage.generation:
                return None
            if not node.geometry.has_default_layout:
                return None
            operands.append(node.value)
        if storage is None:
            return None
        if state.streams:
            state.streams.follow()
        if is_pointwise and is_bare:
            value = call(*operands)
        else:
            idle = state.below.idle_guards
            try:
                guards = idle.pop()
            except IndexError:
                guards = state.kernel_keys(), NoTorchFunction()
            with guards[0]:
                value = call(*operands)
            idle.append(guards)
            if (
                type(value) is not Tensor
                or value.layout is not _STRIDED
                or value.is_nested
            ):
                return _general(state, value)
        geometry = _results.get((value.shape, value.dtype)) or _row_major(value)
        if geometry is None or value.stride() != geometry.stride:
            return _general(state, value)
        if not is_pointwise and value.storage_offset():
            return _general(state, value)
        # Only a tensor with no dimensions may be on another device than the result.
        device = storage.device if is_pointwise and node.geometry.size else value.device
        node = Node(geometry, value, None, None, 0)
        handle = make_wrapper(
            Handle, geometry.size, None, None, None, geometry.dtype, _STRIDED, device
        )
        forbid_raw_access(handle)
        handle.place = Storage(state, device, [node]), node
        return state.handles.add(handle)

    return shortcut


def _general(state: Any, value: Any) -> Any:
    with state.lock, state.kernel_keys():
        return state.fresh(value)


def _row_major(value: Tensor) -> Geometry | None:
    """None for a result that needs more than a bare handle."""
    size, dtype = value.shape, value.dtype
    if value.is_quantized or dtype.is_complex or dtype is torch.int64:
        return None
    if len(_results) >= CACHE_LIMIT:
        _results.clear()
    key = size, contiguous_strides(size), 0, dtype, False, False
    geometry = _results[size, dtype] = make_geometry(key)
    return geometry


def for_view(op: Overload, library: Library) -> Shortcut | None:
    """If its kernel does nothing but take a simple view. A user's template may do more."""
    name, signature = name_of(op), Signature(op)
    record = library.views.get("aten::view" if name == "aten::_unsafe_view" else name)
    is_known = library.has_standard_kernels and not signature.keywords
    if is_known and record and is_simple(record) and not record.in_place:
        return _view(record, signature)
    return None


def _view(record: View, signature: Signature) -> Shortcut:
    """One whose step is known, near its root. Its value is taken if it is ever read."""

    def shortcut(state: Any, args: Any) -> Any:
        if len(args) != signature.count:
            args = signature.flatten(args, None)
        base = args[0]
        if type(base) is not Handle or base.depth > 1 or not base.is_cpu:
            return None
        storage, parent = base.place
        owner: Any = storage.owner
        if owner is not state or storage.pending:
            return None
        if parent.parent is not None and parent.parent.parent is not None:
            return None
        is_list = len(args) == 2 and type(args[1]) is list
        key = (record, tuple(args[1])) if is_list else (record, *args[1:])
        try:
            (step,) = parent.geometry.views[key]
        except (KeyError, TypeError):
            return None
        if (
            not step.is_strided_view
            or base.is_inference() != is_inference_mode_enabled()
        ):
            return None
        geometry = step.geometry
        try:
            with state.lock, state.below.no_dispatch:
                alias = base.as_strided(geometry.size, geometry.stride, geometry.offset)
        except RuntimeError:
            return None  # The storage has grown since the base was made.
        handle = make_subclass(Handle, alias)
        handle.place = storage, Node(geometry, None, parent, step)
        handle.depth = base.depth + 1
        return state.handles.add(handle)

    return shortcut
