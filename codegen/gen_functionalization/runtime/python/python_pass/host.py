"""Calls that a dispatch mode does not see right: `tolist`, `numpy`, printing, pickling."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .. import torch_private as private
from ..checks import Unsupported
from . import in_place_views
from .externals import is_opaque
from .handle import Handle

if TYPE_CHECKING:
    from .aliases import Node, Storage
    from .session import Session

_SET_DATA = private.set_data
_READS = {
    Tensor.__array__,
    Tensor.__dlpack__,
    Tensor.__format__,
    Tensor.__reduce_ex__,
    Tensor.__repr__,
    Tensor.data_ptr,
    Tensor.numpy,
    Tensor.tolist,
}
_RAW_WRITES = {Tensor.apply_, Tensor.map_, Tensor.map2_}
# These read numbers out of tensors in a list, or out of their indices, unseen by any mode.
_FROM_LISTS = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor}
_FROM_INDICES = {torch.tensor_split, Tensor.tensor_split}
# Under any dispatch mode, these check and resize `out` but never write to it.
_FORGETS_OUT = {torch.linalg.matrix_rank}
_WATCHED = {*_READS, *_RAW_WRITES, *_FROM_LISTS, *_FROM_INDICES}
_WATCHED |= {
    *in_place_views.OUT_OF_PLACE,
    *_FORGETS_OUT,
    _SET_DATA,
    Tensor.__deepcopy__,
}


class HostMode(TorchFunctionMode):
    """Does for captured tensors, whose memory lags behind, what a handle does by itself."""

    def __init__(self, session: Session) -> None:
        self.session = session

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func not in _WATCHED:
            return func(*args, **kwargs) if kwargs else func(*args)
        session, kwargs = self.session, kwargs or {}
        if func in _FROM_LISTS or func in _FROM_INDICES:
            return self._with_snapshots(func, args, kwargs)
        if func in in_place_views.OUT_OF_PLACE:
            return in_place_views.apply(func, args, kwargs)
        if func in _FORGETS_OUT:
            return _with_out_filled(func, args, kwargs)
        tensor = args[0]
        if func in _RAW_WRITES:
            raise Unsupported("it writes to memory directly. Use operators").naming(
                f"Tensor.{func.__name__}"
            )
        if type(tensor) is Handle or not _is_tracked(tensor):
            return func(*args, **kwargs)
        if func == _SET_DATA:
            return session.assign_data(*args)
        with session.below(func.__name__):
            storage = session.locate(tensor)[0]
            external = session.externals.by_id[id(tensor)]
        if func is Tensor.__deepcopy__:
            return Handle.__deepcopy__(*args)
        is_stale = storage.written or external.place is not external.origin
        if is_stale or func in (Tensor.numpy, Tensor.__array__):
            return session.on_host(tensor, func, *args[1:], **kwargs)
        return func(*args, **kwargs)

    def _with_snapshots(self, func: Any, args: Any, kwargs: Any) -> Any:
        def snapshot(item: Any) -> Any:
            is_tracked = isinstance(item, Tensor) and _is_tracked(item)
            return self.session.on_host(item, _itself) if is_tracked else item

        def prepared(argument: Any, is_first: bool) -> Any:
            if func in _FROM_INDICES:
                return argument if is_first else snapshot(argument)
            is_list = isinstance(argument, (list, tuple))
            return private.tree_map(snapshot, argument) if is_list else argument

        return func(
            *[prepared(a, position == 0) for position, a in enumerate(args)],
            **{name: prepared(a, name == "input") for name, a in kwargs.items()},
        )


def _itself(tensor: Tensor) -> Tensor:
    return tensor


def _with_out_filled(func: Any, args: Any, kwargs: Any) -> Any:
    result, out = func(*args, **kwargs), kwargs.get("out")
    return result if out is None else out.copy_(func(*args, **{**kwargs, "out": None}))


def _is_tracked(tensor: Tensor) -> bool:
    is_dense = tensor.layout is torch.strided and not tensor.is_nested
    return is_dense and not (is_opaque(tensor) or private.is_transformed(tensor))


def read(session: Session, tensor: Tensor, method: Any, args: Any, kwargs: Any) -> Any:
    """Call `method` on a snapshot of the current value."""
    if method is Tensor.data_ptr:
        raise Unsupported(
            "a tensor inside the pass has no address. Wrap the code that needs one in a custom"
            " operator"
        )
    value = session.read(tensor)
    if type(value) is not Tensor or private.is_transformed(value):
        return method(value, *args, **kwargs)
    with private.silently():
        snapshot = value.clone().requires_grad_(tensor.requires_grad)
        result = method(snapshot, *args, **kwargs)
    if method is Tensor.numpy or (
        method is Tensor.__array__ and result.base is not None
    ):
        _keep_current(result, *session.locate(tensor))
    return result


def _keep_current(array: Any, storage: Storage, node: Node) -> None:
    """The array follows later writes. A write to it could not be seen, so it raises."""
    # Arrays taken from this one keep its base alive, not itself.
    memory = weakref.ref(array.base)
    storage_ref = weakref.ref(storage)
    array.flags.writeable = False

    def refresh() -> None:
        tensor, storage = memory(), storage_ref()
        if tensor is not None and storage is not None:
            value = storage.read(node)
            with private.silently():
                tensor.copy_(value)

    storage.watchers += (refresh,)
