"""Kernels for the operators that act on storage itself. Rules name them as `builtin`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...compat.bindings import Overload
from ...compat.dispatch import no_dispatch
from ...compat.functorch import is_transformed
from ...compat.operators import default_kernel
from ...compat.sizes import guard_or_false
from ...compat.tensors import set_data, storage_key
from ...core.checks import Unsupported
from ...core.geometry import Geometry, contiguous_strides, geometry_of, same_sizes
from ...core.library import signature_of
from . import positions
from .aliases import Storage
from .handle import Handle
from .nodes import Node
from .state import PassState

aten = torch.ops.aten


def resize_for(state: PassState, out: Tensor, result: Geometry) -> None:
    """Give `out` the shape of a result. Like eager's, it takes the result's strides too."""
    old = state.locate(out)[1].geometry
    stride = result.stride if result.dense else contiguous_strides(result.size)
    _place(
        state, out, state.locate(out)[0], old.reshaped(result.size, stride, old.offset)
    )


def _place(
    state: PassState, tensor: Tensor, storage: Storage, geometry: Geometry
) -> None:
    """Put `tensor` on `storage`, which grows if it must."""
    needed, storage.is_addressed = geometry.span[1], True
    if guard_or_false(geometry.numel == 0) or guard_or_false(needed <= storage.nbytes):
        state.move(tensor, (storage, positions.node_at(storage, geometry)))
        return
    external = storage.external
    storage.prepare_to_grow()
    if (
        guard_or_false(storage.nbytes == 0)
        and geometry.dense
        and guard_or_false(geometry.offset == 0)
    ):
        # There is nothing to keep, which is the usual case of out=torch.empty(0).
        blank = aten.empty_strided.default(
            geometry.size, geometry.stride, dtype=geometry.dtype, device=storage.device
        )
        root = Node(geometry, blank)
        storage.roots, storage.nbytes, storage.written = [root], needed, {root}
        if external is not None:
            storage.sinks = {root: external}
        state.move(tensor, (storage, root))
        return
    if external and not (external.is_addressable or external.is_only_lazy_alias):
        raise Unsupported(
            "it grows an input whose storage the pass cannot see. Resize a clone() instead"
        )
    flat, storage.nbytes = positions.flatten(storage, 0, needed), needed
    storage.write([flat], storage.read(flat))
    state.move(tensor, (storage, positions.node_at(storage, geometry)))


def _resize(
    state: PassState,
    op: Overload,
    tensor: Tensor,
    size: Sequence[int],
    memory_format: Any,
) -> Tensor:
    storage, node = state.locate(tensor)
    if memory_format is None and same_sizes(size, node.geometry.size):
        return tensor
    with no_dispatch():
        stride = torch.empty(size, device="meta", memory_format=memory_format).stride()
    _place(
        state,
        tensor,
        storage,
        node.geometry.reshaped(size, stride, node.geometry.offset),
    )
    return tensor


def _resize_as(
    state: PassState, op: Overload, tensor: Tensor, template: Tensor, memory_format: Any
) -> Tensor:
    if memory_format == torch.preserve_format:
        geometry = state.locate(template)[1].geometry
        formats = (torch.channels_last, torch.channels_last_3d)
        fitting = [f for f in formats if template.is_contiguous(memory_format=f)]
        memory_format = torch.contiguous_format
        if fitting and not geometry.contiguous:
            memory_format = fitting[0]
    return _resize(state, op, tensor, template.shape, memory_format)


def _set_empty(state: PassState, op: Overload, tensor: Tensor) -> Tensor:
    state.locate(tensor)
    empty = aten.zeros.default([0], dtype=tensor.dtype, device=tensor.device)
    state.move(tensor, state.locate(state.fresh(empty)))
    return tensor


def _set_tensor(
    state: PassState, op: Overload, tensor: Tensor, source: Tensor
) -> Tensor:
    if (tensor.dtype, tensor.device) != (source.dtype, source.device):
        raise RuntimeError(
            f"Could not set a tensor of {tensor.dtype} on {tensor.device} to a tensor of"
            f" {source.dtype} on {source.device}"
        )
    own, (storage, node) = state.locate(tensor)[1].geometry, state.locate(source)
    # The conj and neg bits stay with the tensor.
    geometry = own.reshaped(*node.geometry.key[:3])
    same = geometry.same_as(node.geometry)
    state.move(
        tensor, (storage, node if same else positions.node_at(storage, geometry))
    )
    return tensor


def _set_storage(
    state: PassState,
    op: Overload,
    tensor: Tensor,
    source: Any,
    offset: int = 0,
    size: Sequence[int] | None = None,
    stride: Sequence[int] = (),
) -> Tensor:
    own, storage = state.locate(tensor)[1].geometry, _storage_behind(
        state, source, tensor
    )
    if size is None:
        size = [storage.nbytes // own.dtype.itemsize]
    geometry = own.reshaped(size, stride or contiguous_strides(size), offset)
    _place(state, tensor, storage, geometry)
    if type(tensor) is Handle and storage.external is not None and state.is_eager:
        # torch.load takes the storage back from the tensor, and drops the tensor.
        set_data(tensor, state.handle_like(storage.external.tensor, tensor.place))
    return tensor


def _storage_behind(state: PassState, source: Any, like: Tensor) -> Storage:
    key = storage_key(source)
    holders: list[Any] = state.handles.alive()
    holders += [external.tensor for external in state.externals.by_id.values()]
    for holder in holders:
        if is_transformed(holder):
            continue
        if storage_key(holder.untyped_storage()) == key:
            return state.locate(holder)[0]
    with no_dispatch():
        whole = torch.empty(0, dtype=like.dtype, device=source.device).set_(source)
        if whole.numel() and not whole.data_ptr():
            raise Unsupported(
                "the storage outlived its tensor, which the pass cannot follow. Pass the"
                " tensor to set_ instead"
            )
    return state.locate(whole)[0]


def _lift(state: PassState, op: Overload, tensor: Tensor) -> Tensor:
    if hasattr(tensor, "place"):
        return tensor
    # A tensor over foreign memory, as from_numpy gives, goes on sharing it, except in a graph.
    if not (state.below.is_traced or tensor.untyped_storage().resizable()):
        return tensor if state.has_autograd_above else state.handle_of(op(tensor))
    return state.fresh(aten.lift_fresh_copy.default(tensor), geometry_of(tensor))


def _through_default_kernel(state: PassState, op: Overload, *args: Any) -> Any:
    """Above the pass, the default kernel sees eager's strides and storage."""
    positional, keywords = signature_of(op).split(args)
    kernel = default_kernel(op)
    if kernel is not None:
        return state.inline(kernel, *positional, **keywords)
    # is_set_to alone has none.
    (storage, node), (other_storage, other) = map(state.locate, args)
    return storage is other_storage and node.geometry.key[:3] == other.geometry.key[:3]


_BUILTINS: dict[str, Callable[..., Any]] = {
    "resize": _resize,
    "resize_as": _resize_as,
    "set_empty": _set_empty,
    "set_tensor": _set_tensor,
    "set_storage": _set_storage,
    "lift": _lift,
    "storage_copy": _through_default_kernel,
    "storage_scatter": _through_default_kernel,
    "layout_query": _through_default_kernel,
}


def builtin(state: PassState, name: str, op: Overload, *args: Any) -> Any:
    return _BUILTINS[name](state, op, *args)
