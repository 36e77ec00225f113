"""Calls that a dispatch mode does not see right: `tolist`, `numpy`, printing, pickling.

They read memory directly, and the memory of a captured tensor may lag behind its value. A
torch function mode meets them first, and gives them the current value or refuses.
"""

from __future__ import annotations

import weakref
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...compat.bindings import tree_map
from ...compat.dispatch import no_dispatch, without_modes
from ...compat.functorch import is_transformed
from ...compat.higher_order import higher_order_operators
from ...compat.tensors import data_setter, end_of_loading, get_data, tensor_ref
from ...core.checks import Unsupported
from ...core.geometry import geometry_of, is_strided
from ..engine import positions, write_back
from ..engine.aliases import Node, Storage
from ..engine.handle import Handle
from ..engine.state import PassState
from ..engine.subclasses import unwraps_above
from . import copies, in_place_views, long_chains

aten = torch.ops.aten

_GET_DATA, _SET_DATA = get_data, data_setter
_READS = {
    Tensor.__array__,
    Tensor.__format__,
    Tensor.__reduce_ex__,
    Tensor.__repr__,
    Tensor.numpy,
    Tensor.tolist,
}
_RAW_ACCESS = {
    Tensor.__dlpack__,
    Tensor.data_ptr,
    Tensor.share_memory_,
    Tensor.untyped_storage,
}
DETACH_IN_PLACE = {Tensor.detach_, torch.detach_, aten.detach_, aten.detach_.default}
# After these, a view's gradient may be other than its base's history gives.
_HOOKS = {Tensor.register_hook, Tensor.retain_grad, *DETACH_IN_PLACE}
_WINDOWS = {Tensor.as_strided, torch.as_strided}
_RAW_WRITES = {Tensor.apply_, Tensor.map_, Tensor.map2_}
# These read numbers out of tensors in a list, or out of their indices, unseen by any mode.
_FROM_LISTS = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor}
_FROM_INDICES = {torch.tensor_split, Tensor.tensor_split}
# Under any dispatch mode, these check and resize `out` but never write to it.
_FORGETS_OUT = {torch.linalg.matrix_rank}
_HIGHER_ORDER: set[Any] = set()
_WATCHED: set[Any] = {*_READS, *_RAW_WRITES, *_FROM_LISTS, *_FROM_INDICES}
_WATCHED |= {
    *in_place_views.OUT_OF_PLACE,
    *_FORGETS_OUT,
    *_RAW_ACCESS,
    *_HOOKS,
    *_WINDOWS,
    _GET_DATA,
    _SET_DATA,
    end_of_loading,
    Tensor.__deepcopy__,
}


class HostMode(TorchFunctionMode):
    """Does for captured tensors, whose memory lags behind, what a handle does by itself."""

    def __init__(self, state: PassState) -> None:
        self.state = state
        # Modules define more of them as they are imported.
        if len(_HIGHER_ORDER) != len(higher_order_operators):
            _HIGHER_ORDER.update(higher_order_operators.values())
            _WATCHED.update(_HIGHER_ORDER)

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        state = self.state
        for argument in args:
            if type(argument) is not Handle and (
                id(argument) in state.externals.stand_ins or type(argument) is list
            ):
                # An input that the program also reaches as a captured tensor.
                args = [
                    _with_stand_ins(state.externals.stand_ins, item) for item in args
                ]
                break
        if kwargs:
            kwargs = {
                k: state.externals.stand_ins.get(id(a), a) for k, a in kwargs.items()
            }
        if func not in _WATCHED:
            result = func(*args, **kwargs) if kwargs else func(*args)
            if state.deep_view is None:
                return result
            return long_chains.shortened(state, result)
        kwargs = kwargs or {}
        if func in _HIGHER_ORDER:
            return state.settings.kernels[func](state, args, kwargs)
        if func in _FROM_LISTS or func in _FROM_INDICES:
            return self._with_snapshots(func, args, kwargs)
        if func in in_place_views.OUT_OF_PLACE:
            return in_place_views.apply(func, args, kwargs)
        if func in _WINDOWS:
            return in_place_views.window(func, args, kwargs)
        if func in _FORGETS_OUT:
            return _with_out_filled(func, args, kwargs)
        tensor = args[0]
        if func in _RAW_WRITES:
            raise Unsupported("it writes to memory directly. Use operators").naming(
                f"Tensor.{func.__name__}"
            )
        if func == _GET_DATA:
            # A lazy parameter has no shape to track yet.
            is_lazy = torch.nn.parameter.is_lazy(tensor)
            with without_modes() if is_lazy else nullcontext():
                return func(*args)
        if func == end_of_loading:
            _take_bits(state, tensor)
            return func(*args)
        if func in DETACH_IN_PLACE and in_place_views.has_nothing_to_detach(tensor):
            return tensor
        if func in _HOOKS:
            state.has_hooks = True
            return func(*args, **kwargs)
        if type(tensor) is Handle:
            return _on_handle(func, args, kwargs)
        if func == _SET_DATA and _is_tracked(state, tensor):
            return state.assign_data(*args)
        if torch.nn.parameter.is_lazy(tensor) or not _is_tracked(state, tensor):
            return func(*args, **kwargs)
        if func in _RAW_ACCESS and not state.externals.knows_memory_of(tensor):
            return func(*args, **kwargs)
        if func is Tensor.__deepcopy__:
            return state.deep_copy(*args)
        with state.in_kernel(func.__name__):
            storage = state.locate(tensor)[0]
            external = state.externals.by_id[id(tensor)]
            if func in _RAW_ACCESS:
                write_back.flush(storage, external)
        is_stale = storage.written or external.place is not external.origin
        if func not in _RAW_ACCESS and (
            is_stale or func in (Tensor.numpy, Tensor.__array__)
        ):
            return state.on_host(tensor, func, *args[1:], **kwargs)
        return func(*args, **kwargs)

    def _with_snapshots(self, func: Any, args: Any, kwargs: Any) -> Any:
        def snapshot(item: Any) -> Any:
            is_tracked = isinstance(item, Tensor) and _is_tracked(self.state, item)
            return self.state.on_host(item, _itself) if is_tracked else item

        def prepared(argument: Any, is_first: bool) -> Any:
            if func in _FROM_INDICES:
                return argument if is_first else snapshot(argument)
            is_list = isinstance(argument, (list, tuple))
            return tree_map(snapshot, argument) if is_list else argument

        return func(
            *[prepared(a, position == 0) for position, a in enumerate(args)],
            **{name: prepared(a, name == "input") for name, a in kwargs.items()},
        )


def _on_handle(func: Any, args: Any, kwargs: Any) -> Any:
    """A stand-in may just have taken the place of the tensor whose method this is."""
    if func == _SET_DATA:
        return setattr(args[0], "data", args[1])
    return getattr(args[0], func.__name__)(*args[1:], **kwargs)


def _take_bits(state: PassState, tensor: Tensor) -> None:
    """torch.load sets the conj and neg bits of a tensor that it has made, with no operator."""
    if type(tensor) is Handle and tensor.place[0].owner is state:
        with state.in_kernel("torch.load"):
            (storage, node), geometry = tensor.place, geometry_of(tensor)
            if geometry.element_type != node.geometry.element_type:
                tensor.place = storage, positions.node_at(storage, geometry)


def _with_stand_ins(stand_ins: dict[int, Handle], argument: Any) -> Any:
    if type(argument) is list and any(id(item) in stand_ins for item in argument):
        return [stand_ins.get(id(item), item) for item in argument]
    return stand_ins.get(id(argument), argument)


def _itself(tensor: Tensor) -> Tensor:
    return tensor


def _with_out_filled(func: Any, args: Any, kwargs: Any) -> Any:
    result, out = func(*args, **kwargs), kwargs.get("out")
    return result if out is None else out.copy_(func(*args, **{**kwargs, "out": None}))


def _is_tracked(state: PassState, tensor: Tensor) -> bool:
    if unwraps_above(tensor, state):
        return False
    return is_strided(tensor) and not (tensor.is_quantized or is_transformed(tensor))


def read(state: PassState, tensor: Tensor, method: Any, args: Any, kwargs: Any) -> Any:
    """Call `method` on a snapshot of the current value."""
    if method in (Tensor.data_ptr, Tensor.share_memory_):
        raise Unsupported(
            "a tensor inside the pass has no address. Wrap the code that needs one in a custom"
            " operator"
        )
    is_pickled = method is Tensor.__reduce_ex__
    if is_pickled and (plain := copies.for_pickling(state, tensor)) is not None:
        return method(plain, *args, **kwargs)
    value = state.read(tensor)
    if type(value) is not Tensor or is_transformed(value):
        return method(value, *args, **kwargs)
    with no_dispatch():
        snapshot = value.clone().requires_grad_(tensor.requires_grad)
        result = method(snapshot, *args, **kwargs)
        is_array = method is Tensor.numpy or (
            method is Tensor.__array__ and result.base is not None
        )
        if is_array:
            result.flags.writeable = False  # A write to it could not be seen.
        if is_array or method is Tensor.__dlpack__:
            _keep_current(snapshot, *state.locate(tensor))
            state.externals.lent.add(snapshot.untyped_storage())
    return result


def symbols_in(tensor: Tensor) -> Any:
    """`tolist` where a tracer has no data."""
    if tensor.dim() == 0:
        return tensor.item()
    return [symbols_in(tensor[index]) for index in range(tensor.shape[0])]


def _keep_current(snapshot: Tensor, storage: Storage, node: Node) -> None:
    """Memory that was given out follows later writes, for as long as anything holds it."""
    memory_ref = tensor_ref(snapshot.untyped_storage())
    storage_ref = weakref.ref(storage)
    size, stride = snapshot.shape, snapshot.stride()

    def refresh() -> None:
        memory, storage = memory_ref(), storage_ref()
        if memory is not None and storage is not None:
            value = storage.read(node)
            with no_dispatch():
                value.new_empty(0).set_(memory, 0, size, stride).copy_(value)

    storage.watchers += (refresh,)
