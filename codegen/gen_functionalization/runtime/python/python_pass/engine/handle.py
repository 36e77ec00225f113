"""The tensor that the program holds: eager's metadata, and no data of its own.

A handle only names a place in a storage's tree, so a write never has to change the object.
Whatever needs its data on the host, such as `tolist` or printing, is sent to its pass.
"""

from __future__ import annotations

import operator
import weakref
from typing import Any

import torch

from ...compat.bindings import tree_leaves
from ...compat.dispatch import disabled_torch_function, never_compile, no_dispatch
from ...compat.sizes import depends_on_data, guard_or_false
from ...compat.tensors import (
    ZERO_KEYS,
    forbid_raw_access,
    make_subclass,
    make_wrapper,
    put_on_storage,
    python_key_is_off,
    set_conj,
    set_neg,
    tensor_ref,
)
from .aliases import External, Place, Storage
from .nodes import Node


class Handle(torch.Tensor):
    """Autograd records on handles, above the pass, exactly as it does in eager."""

    place: Place
    # The outside tensor that this one stands in for.
    external: External | None = None
    # Under a transform: how it is cut off from its base's gradient.
    cut: Any = None
    # How many views autograd would replay to reach it from its base.
    depth: int = 0
    # Whether it is a view to autograd only because an in-place view was taken out of place.
    was_a_base: bool = False
    # Whether a pass inside this one has left it as the value of a storage.
    is_root_of_another: bool = False

    __torch_function__ = disabled_torch_function

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """Reached from another thread, or once the pass has ended."""
        handles = [x for x in tree_leaves((args, kwargs)) if type(x) is Handle]
        owners = [handle.place[0].owner for handle in handles]
        owner = max(owners, key=lambda o: (o.is_active, o.serial))
        return owner.dispatch_outside(op, args, kwargs or {})

    def _on_host(self, method: Any, *args: Any, **kwargs: Any) -> Any:
        return self.place[0].owner.on_host(self, method, *args, **kwargs)

    def as_strided_(self, *args: Any, **kwargs: Any) -> Any:
        """The Autograd kernel of a custom in-place view calls this, unseen by HostMode."""
        return self.place[0].owner.change_view(
            torch.Tensor.as_strided_, (self, *args), kwargs
        )

    def tolist(self) -> Any:
        return self._on_host(torch.Tensor.tolist)

    def numpy(self, *, force: bool = False) -> Any:
        return self._on_host(torch.Tensor.numpy, force=force)

    def data_ptr(self) -> Any:
        return self._on_host(torch.Tensor.data_ptr)

    def share_memory_(self) -> Any:
        self._on_host(torch.Tensor.share_memory_)
        return self

    def _as_number(self, kind: Any, method: Any) -> Any:
        # PyTorch reads the numbers of a list with modes and subclasses switched off.
        return self._on_host(kind) if python_key_is_off() else method(self)

    def __float__(self) -> Any:
        return self._as_number(float, torch.Tensor.__float__)

    def __int__(self) -> Any:
        return self._as_number(int, torch.Tensor.__int__)

    def __index__(self) -> Any:
        return self._as_number(operator.index, torch.Tensor.__index__)

    def __copy__(self) -> torch.Tensor:
        return self.detach().requires_grad_(self.requires_grad)

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        return self._on_host(torch.Tensor.__dlpack__, *args, **kwargs)

    def __repr__(self, *, tensor_contents: Any = None) -> Any:  # type: ignore[override]
        return self._on_host(repr)

    def __format__(self, spec: str) -> Any:
        return self._on_host(format, spec)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._on_host(torch.Tensor.__reduce_ex__, protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self.place[0].owner.deep_copy(self, memo)

    def as_subclass(self, cls: Any) -> Any:
        """PyTorch calls this on the results for a subclass. One that is only a type loses it."""
        hook = getattr(cls.__torch_function__, "__func__", None)
        if hook not in (None, vars(torch.Tensor)["__torch_function__"].__func__):
            raise NotImplementedError(
                f"functionalize: {cls.__name__} has its own __torch_function__, and a tensor"
                " inside the pass cannot become one. Pass a plain tensor."
            )
        return self

    @property
    def data(self) -> Any:
        return super().data

    @data.setter
    def data(self, source: torch.Tensor) -> None:
        self.place[0].owner.assign_data(self, source)


never_compile(Handle.__torch_dispatch__.__func__)  # type: ignore[attr-defined]


class Handles(list[weakref.ref[Handle]]):
    """Those that one pass has made, held weakly."""

    prune_at = 1024

    def add(self, handle: Handle) -> Handle:
        self.append(tensor_ref(handle))
        if len(self) > self.prune_at:
            self[:] = [reference for reference in self if reference() is not None]
            self.prune_at = 1024 + 2 * len(self)
        others = handle.place[0].on_memory
        if others is not None and others is not self:
            others.add(handle)
        return handle

    def alive(self) -> list[Handle]:
        return [h for reference in self if type(h := reference()) is Handle]

    def put_on(self, storage: Storage, memory: Any) -> None:
        """With None for `memory`, a kernel that reads theirs raises."""
        if memory is None:
            root = storage.roots[0]
            memory = make_handle(storage, root, storage.nbytes).untyped_storage()
        for handle in self.alive():
            if handle.place[0] is storage:
                put_on_storage(handle, memory)


def attributes_of(tensor: torch.Tensor) -> dict[str, Any]:
    """Those that the program set."""
    return {k: v for k, v in vars(tensor).items() if k not in Handle.__annotations__}


def _placed(handle: Handle, storage: Storage, node: Node) -> Handle:
    handle.place = (storage, node)
    return handle


def make_handle(storage: Storage, node: Node, nbytes: int | None = None) -> Handle:
    geometry = node.geometry
    if nbytes is None:
        handle: Handle = make_wrapper(
            Handle,
            geometry.size,
            geometry.stride,
            geometry.offset,
            None,
            geometry.dtype,
            torch.strided,
            storage.device,
        )
    else:
        handle = make_wrapper(
            Handle,
            *geometry.key[:3],
            dtype=geometry.dtype,
            device=storage.device,
            storage_size=nbytes,
        )
    if geometry.conj or geometry.neg:
        geometry.with_bits(handle)
    forbid_raw_access(handle)
    handle.place = storage, node
    return handle


def make_alias_handle(
    base: torch.Tensor, storage: Storage, node: Node, guard: Any
) -> Handle:
    """On the storage object of `base`, as `is_alias_of` expects, unless that has grown."""
    geometry = node.geometry
    # as_strided would pin a symbolic size of the storage to the example's.
    is_concrete = geometry.is_concrete and type(storage.nbytes) is int
    if base.is_cpu and is_concrete and base.dtype is geometry.dtype:
        try:
            with guard:
                view = base.as_strided(geometry.size, geometry.stride, geometry.offset)
                handle: Handle = make_subclass(Handle, view)
        except RuntimeError:
            pass  # The base has symbolic sizes, or too little storage.
        else:
            if geometry.conj or geometry.neg or base.is_conj() or base.is_neg():
                set_conj(handle, geometry.conj)
                set_neg(handle, geometry.neg)
            handle.place = storage, node
            return handle
    memory = base.untyped_storage()
    is_unknown = any(map(depends_on_data, geometry.stride))
    if is_unknown or not guard_or_false(geometry.span[1] <= memory.nbytes()):
        return make_handle(storage, node, storage.nbytes)
    handle = make_handle(storage, node)
    put_on_storage(handle, memory)
    return handle


def make_zero_handle(storage: Storage, node: Node) -> Handle:
    """One of forward AD's constant zeros. Their shortcuts take views, so they run above."""
    handle: Handle = make_wrapper(
        Handle,
        *node.geometry.key[:3],
        dtype=node.geometry.dtype,
        device=storage.device,
        _extra_dispatch_keys=ZERO_KEYS,
    )
    return _placed(handle, storage, node)


def make_own_handle(storage: Storage, node: Node) -> Handle:
    handle = _make_index_handle(storage, node)
    return make_handle(storage, node, storage.nbytes) if handle is None else handle


def _make_index_handle(storage: Storage, node: Node) -> Handle | None:
    """A handle on its value's memory, if it looks like a list of lengths or indices.

    Composite kernels read and fill those on the host: tensor_split, packed sequences. A copy
    would not do, since a transfer to the host may not have ended yet.
    """
    is_new = not storage.generation and storage.on_memory is None
    memory = storage.index_memory(node) if is_new else None
    if memory is None:
        return None
    with no_dispatch():
        plain = node.value.new_empty(0).set_(memory, 0, *node.geometry.key[:2])
        handle: Handle = make_subclass(Handle, plain)
    storage.on_memory = Handles()
    return _placed(handle, storage, node)
