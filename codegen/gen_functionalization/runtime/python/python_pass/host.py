"""Reads that bypass the dispatcher: `tolist`, `numpy`, printing, pickling."""

from __future__ import annotations

import weakref
from types import BuiltinFunctionType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .. import torch_private as private
from ..checks import Unsupported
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
_WATCHED = {*_READS, *_RAW_WRITES, _SET_DATA, Tensor.__deepcopy__}


class HostMode(TorchFunctionMode):
    """Does for captured tensors, whose memory lags behind, what a handle does by itself."""

    def __init__(self, session: Session) -> None:
        self.session = session

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func not in _WATCHED:
            if not kwargs:
                return func(*args)
            result = func(*args, **kwargs)
            # Only in PyTorch's own bindings does `out=` have a known meaning.
            is_binding = "out" in kwargs and isinstance(func, BuiltinFunctionType)
            return _filled(kwargs["out"], result) if is_binding else result
        session, tensor, kwargs = self.session, args[0], kwargs or {}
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


def _filled(out: Any, result: Any) -> Any:
    """Under a mode, some composites (matrix_rank) return their result and forget `out`."""
    if not (isinstance(out, Tensor) and isinstance(result, Tensor)) or result is out:
        return result
    return out.resize_(result.shape).copy_(result)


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
