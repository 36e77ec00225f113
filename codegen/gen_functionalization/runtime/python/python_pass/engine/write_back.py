"""The only mutations that the pass makes: outside tensors get their final state."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from ...compat.operators import find
from ...compat.sizes import guard_or_false, record_now
from ...compat.tensors import set_data
from ...compat.wrapper import is_on_lazy_device
from ...core.checks import Unsupported
from ...core.geometry import Geometry, geometry_of, same_sizes
from .aliases import External, Storage
from .nodes import Node
from .steps import IndexedStep

aten = torch.ops.aten


class Update(NamedTuple):
    storage: Storage
    node: Node
    external: External
    value: Tensor


def pending_updates(storage: Storage) -> list[Update]:
    return [
        Update(storage, node, external, storage.read(node))
        for node, external in (storage.parts or storage.sinks).items()
        if node.path()[0] in storage.written
    ]


def write_data(update: Update) -> None:
    real, geometry = update.external.real, update.node.geometry
    if _needs_a_view(update):
        offset = (
            None
            if guard_or_false(real.storage_offset() == geometry.offset)
            else geometry.offset
        )
        real = aten.as_strided.default(real, geometry.size, geometry.stride, offset)
    elif update.external.is_addressable:
        give_geometry(real, geometry)
    elif not same_sizes(real.shape, geometry.size):
        aten.resize_.default(real, geometry.size)
    aten.copy_.default(real, update.value)


def _needs_a_view(update: Update) -> bool:
    """For a flat root that is wider than the tensor: as_strided_ would lose its gradient."""
    external, geometry = update.external, update.node.geometry
    holder = external.tensor if external.handle is None else external.handle
    return (
        external.is_addressable
        and update.storage.owner.keeps_derivatives(holder)
        and not geometry.same_as(geometry_of(external.real))
        and guard_or_false(geometry.span[1] <= external.nbytes)
    )


def flush(storage: Storage, external: External) -> None:
    """Write back early, because the program is about to use the memory itself."""
    updates = pending_updates(storage) if storage.external is not None else []
    is_moved = any(u.external.place != (storage, u.node) for u in updates)
    if is_moved or external.place is not external.origin:
        raise Unsupported(
            "the memory of this tensor does not match it until the call ends. Use it afterwards"
        )
    for update in updates:
        write_data(update)
        update.node.value = update.external.real
        update.node.stamp += 1
    storage.written = frozenset()
    storage.generation += 1


def give_geometry(real: Tensor, geometry: Geometry) -> None:
    """On the storage that it has, which grows if it must."""
    own = geometry_of(real)
    if geometry.same_as(own):
        return
    record_now((*own.size, *own.stride, own.offset))
    has_room = guard_or_false(geometry.span[1] <= real.untyped_storage().nbytes())
    if not (has_room or guard_or_false(geometry.numel == 0)):
        if not guard_or_false(real.storage_offset() == geometry.offset):
            aten.as_strided_.default(real, [0], [1], geometry.offset)
        aten.resize_.default(
            real, geometry.size if geometry.dense else [geometry.extent]
        )
        if geometry.same_as(geometry_of(real)):
            return
    # Leaving the offset out keeps a traced graph right for inputs that start elsewhere.
    offset = (
        None
        if guard_or_false(real.storage_offset() == geometry.offset)
        else geometry.offset
    )
    aten.as_strided_.default(real, geometry.size, geometry.stride, offset)


def moves_storage(external: External) -> bool:
    storage, node = external.place
    is_retyped = node.geometry.element_type != external.geometry.element_type
    return storage is not external.origin[0] or is_retyped


def _is_replayed(external: External) -> bool:
    """A pass that lies between this one and a transform cannot hand strides on to that."""
    return (
        bool(external.replay)
        and not external.place[0].owner.has_autograd_above
        and hasattr(external.real, "place")
    )


def _moved_lazy_tensor(external: External) -> Tensor:
    """A view of the tensor as it was, since it cannot be given strides."""
    view, (storage, node) = external.real, external.place
    root, *views = node.path()
    is_copy = any(type(each.step) is IndexedStep for each in views)
    if root is external.origin[1] and not is_copy:
        for each in views:
            view = each.step.alias_of(view)
        return view
    if not external.is_only_lazy_alias:
        raise Unsupported(
            "it grows or restrides a lazy input that has other aliases. Pass a clone()"
        )
    return storage.read(node)


def write_metadata(external: External, source: Tensor | None) -> None:
    """`source` is the tensor to become, for one that `moves_storage`."""
    real, (storage, node) = external.real, external.place
    if (
        source is not None
        and geometry_of(source).element_type != external.geometry.element_type
    ):
        set_data(real, source)
    elif source is not None:
        aten.set_.source_Tensor(real, source)
    elif external.is_addressable and not _is_replayed(external):
        give_geometry(real, node.geometry)
    elif node not in storage.sinks and not node.geometry.same_as(external.geometry):
        if storage.owner.is_eager and is_on_lazy_device(real):
            set_data(real, _moved_lazy_tensor(external))
            return
        if external.replay is None:
            raise Unsupported(
                "it resizes an input whose storage the pass cannot see. Resize a clone()"
            )
        for step in external.replay:
            packet = step.view.name.partition(".")[0]
            if step.view.in_place:
                find(step.view.name)(real, *step.others)
            else:
                getattr(aten, f"{packet.removeprefix('aten::')}_")(real, *step.others)
