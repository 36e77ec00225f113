"""Tensors that exist outside the pass: inputs, parameters, buffers and other captures.

Each gets a place when the program first touches it. Those on one storage become roots of one
`Storage`, so a write to one is seen through the others. write_back.py updates them at the end.
"""

from __future__ import annotations

import weakref
from typing import Any

import torch

from ...compat.dispatch import NoTorchFunction, has_python_key, without_modes
from ...compat.functorch import is_functional_wrapper, layers_of, unwrap_if_dead
from ...compat.lazy_devices import DEVICES_WITH_VIEWS
from ...compat.sizes import guard_or_false
from ...compat.tensors import storage_key
from ...compat.wrapper import is_on_lazy_device, is_wrapped_below
from ...core.checks import Unsupported
from ...core.geometry import geometry_of, is_strided
from ...core.overlap import overlapping_tensors
from . import opaque, positions
from .aliases import External, Owner, Storage
from .handle import Handle
from .nodes import Node
from .subclasses import UnwrapFirst, inner_tensors, unwraps_above
from .write_through import LazyAlias, MemoryStorage

aten = torch.ops.aten

_FOREIGN = "foreign memory"


class Externals:
    """Finds the storage and the node of each outside tensor that the program touches."""

    def __init__(self, owner: Owner) -> None:
        self._owner = owner
        self.by_id: dict[int, External] = {}
        # The handles that the program holds in place of some, by the `id` of those.
        self.stand_ins: dict[int, Handle] = {}
        self.storages: dict[Any, Storage] = {}
        # Storages that are one memory, though the pass cannot relate their elements.
        self._entangled: dict[Any, list[Storage]] = {}
        # The copies that `numpy()` and DLPack gave out.
        self.lent: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def add(self, tensor: torch.Tensor) -> External:
        if type(tensor) is not torch.Tensor and unwraps_above(tensor, self._owner):
            raise UnwrapFirst(tensor)
        if tensor.is_quantized or not is_strided(tensor):
            raise opaque.refusal("writes to or keeps track of")
        real = unwrap_if_dead(tensor)
        while type(real) is Handle and not real.place[0].owner.is_active:
            real = real.place[0].owner.real_of(real.place)
        external = External(tensor, real)
        if has_python_key(real):
            self._owner.is_observed = True
        if self._owner.is_observed or not external.is_addressable:
            self._owner.stop_shortcuts()
        key = _memory_key(layers_of(real)[-1])
        storage = self.storages.get(key) if external.is_addressable else None
        if storage is None:
            is_foreign = _is_foreign_memory(layers_of(real)[-1])
            storage = self._new_storage(external, is_foreign)
            root = storage.roots[0]
            self.storages[key if external.is_addressable else id(tensor)] = storage
            group = _FOREIGN if is_foreign else key
            self._entangled.setdefault(group, []).append(storage)
        else:
            root = self._root_in(storage, external)
        external.origin = external.place = (storage, root)
        self.by_id[id(tensor)] = external
        if is_on_lazy_device(real) and self._owner.is_eager:
            _leave_aliasing_to_the_wrapper(self._entangled.get(key, []))
        return external

    def _new_storage(self, external: External, is_foreign: bool) -> Storage:
        owner, real = self._owner, external.real
        root = Node(external.geometry, real)
        is_lent = is_foreign and self._is_lent(layers_of(real)[-1].data_ptr())
        is_unseen = owner.is_eager and not owner.is_observed and external.is_addressable
        is_direct = is_unseen and not is_lent and real.device.type in DEVICES_WITH_VIEWS
        storage = (MemoryStorage if is_direct else Storage)(owner, real.device, [root])
        if is_lent:
            storage.watchers = (_refuse_write_to_a_copy,)
        storage.external, storage.nbytes = external, external.nbytes
        storage.sinks = {root: external}
        return storage

    def keep_metadata(self, tensor: torch.Tensor) -> None:
        """A pass inside this one is about to show it otherwise, and views are taken on first use."""
        external = self.by_id.get(id(tensor))
        if external is None and type(tensor) is not Handle:
            external = self.add(tensor)
        if external is not None and external.origin[1].value is tensor:
            with without_modes():
                external.origin[1].value = tensor.data

    def _is_lent(self, address: int) -> bool:
        return any(0 <= address - m.data_ptr() < m.nbytes() for m in self.lent)

    def knows_memory_of(self, tensor: torch.Tensor) -> bool:
        with NoTorchFunction():
            return id(tensor) in self.by_id or _memory_key(tensor) in self.storages

    def _root_in(self, storage: Storage, external: External) -> Node:
        for root in positions.roots_near(storage, external.geometry):
            if root.geometry.same_as(external.geometry):
                return root
        root = Node(external.geometry, external.real)
        storage.sinks[root] = external
        positions.add_root(storage, root)
        return root

    def check_independent(self) -> None:
        """Refuse writes to inputs that alias each other behind a wrapper."""
        for group in self._entangled.values():
            behind = [s for s in group if s.written or not s.writes_through]
            for lagging in behind if len(group) > 1 else ():
                if any(_one_misses_a_write(lagging, other) for other in group):
                    raise NotImplementedError(
                        "functionalize: the program writes to a tensor that shares memory with"
                        " another one, through a functorch transform, a lazy device or a NumPy"
                        " array. That is not supported: clone one of them, or pass their base."
                    )
        for external in self.by_id.values():
            for slot in inner_tensors(external.real):
                part = self.storages.get(_memory_key(getattr(*slot)))
                if part and (part.written or external.origin[0].written):
                    raise NotImplementedError(
                        f"functionalize: the program uses a {type(external.real).__name__} and"
                        " its inner tensor, and writes to one of them. Pass the inner tensor"
                        " as the input, and wrap it inside the function."
                    )

    def clear(self) -> None:
        self.by_id.clear()
        self.stand_ins.clear()
        self.storages.clear()
        self._entangled.clear()


def _leave_aliasing_to_the_wrapper(group: list[Storage]) -> None:
    """Lazy inputs that alias see one another's writes, if each is made at once."""
    for storage in group[-2:] if len(group) > 1 else ():
        if not storage.writes_through:
            LazyAlias.convert(storage)


def _refuse_write_to_a_copy() -> None:
    raise Unsupported(
        "it writes to memory that came from numpy() or DLPack, which is a copy inside the"
        " pass. Write to the tensor that it came from"
    )


def _memory_key(tensor: torch.Tensor) -> Any:
    # The views of an enclosing pass, of this module or another, share only its state.
    if type(tensor).__name__ == Handle.__name__ and hasattr(tensor, "place"):
        return tensor.place[0]
    return storage_key(tensor.untyped_storage())


def _is_foreign_memory(tensor: torch.Tensor) -> bool:
    """Several storages may lie on one NumPy array."""
    is_bare = type(tensor) is torch.Tensor and not is_wrapped_below(tensor)
    return is_bare and tensor.is_cpu and not tensor.untyped_storage().resizable()


def _one_misses_a_write(lagging: Storage, other: Storage) -> bool:
    is_written = lagging.written or other.written or other.has_written_through
    return other is not lagging and bool(is_written) and _share_memory(lagging, other)


def _share_memory(a: Storage, b: Storage) -> bool:
    assert a.external is not None and b.external is not None
    first, second = (layers_of(s.real)[-1] for s in (a.external, b.external))
    if is_functional_wrapper(first):
        return not guard_or_false(first.numel() == 0)
    if _is_foreign_memory(first):
        return any(overlapping_tensors([first, second]))
    return geometry_of(first).shares_elements(geometry_of(second))
