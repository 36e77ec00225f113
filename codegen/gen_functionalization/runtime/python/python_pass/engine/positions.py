"""Reach elements by their position in the storage, where a chain of views cannot.

Some views have no inverse (`expand`, overlapping `unfold`, `as_strided`), and inputs that
overlap have no common parent. Eager's geometry still says where each element lies. So the
storage is seen as one flat root, and such a node is hung on that, as a window.
"""

from __future__ import annotations

from collections.abc import Collection
from functools import partial, reduce
from typing import Any

import torch

from ...compat.lazy_devices import is_lazy_device, misreads_views
from ...compat.sizes import guard_or_false
from ...core.checks import Unsupported
from ...core.geometry import Geometry, make_geometry
from ...core.geometry_index import GeometryIndex
from ...core.library import View
from . import steps
from .aliases import Storage
from .nodes import Node
from .view_steps import steps_of
from .write_through import MemoryStorage

aten = torch.ops.aten


_MANY_ROOTS = 8


def write(
    storage: Storage, node: Node, value: torch.Tensor, is_uniform: bool = False
) -> None:
    """Write through the chain of views if each has an inverse, and by position if not.

    `is_uniform` says that all elements of `value` are equal.
    """
    if type(storage) is MemoryStorage:
        is_uniform = is_uniform and not node.geometry.is_broadcast
        if is_uniform or not node.geometry.overlaps_itself:
            storage.write([node], value)
            return
    if len(storage.roots) > 1:
        _join_overlapping_roots(storage, node.path()[0])
    path, geometry = [node] if node.parent is None else node.path(), node.geometry
    # A size that is 0 now may be another when a graph runs.
    is_empty = guard_or_false(geometry.numel == 0)
    if is_empty and storage.owner.is_eager:
        return
    if storage.parts and not _is_within(storage.parts, path):
        storage.parts = None
    is_indexed = type(node.step) is steps.IndexedStep
    for link in path[:-1] if is_indexed and is_uniform else path:
        if link.geometry.overlaps_itself or not (
            link.parent is None or link.step.invertible
        ):
            break
    else:
        if node.retakes and len(path) > 2 and not is_indexed:
            path = _shortened(storage, path)
        storage.write(path, value)
        return
    if is_empty:
        return
    if not geometry.overlaps_itself:
        _become(storage, node, node_at(storage, geometry))
    elif not (is_uniform and _hang_by_index(storage, node)):
        _write_overlapping(storage, node_at(storage, geometry), value)
        return
    storage.write(node.path(), value)


def replace(storage: Storage, root: Node, value: torch.Tensor) -> None:
    """Give a root, or what was one before the last write, equal values with another history."""
    if root.parent is None and not root.geometry.overlaps_itself:
        storage.write([root], value)
    else:
        write(storage, root, value)


def _is_within(parts: Collection[Node], path: list[Node]) -> bool:
    geometry = path[-1].geometry
    return any(link in parts for link in path) or any(
        geometry.is_concrete
        and part.geometry.is_concrete
        and part.geometry.holds(geometry)
        for part in parts
    )


def _shortened(storage: Storage, path: list[Node]) -> list[Node]:
    """Views that overlap and are written in turn would go down and up their chains each time."""
    node = path[-1]
    is_wanted = node.geometry.is_concrete and not storage.owner.is_eager
    is_settled = node not in storage.pending and node.parent not in storage.pending
    if is_wanted and is_settled and _hang_by_index(storage, node):
        return node.path()
    return path


def _hang_by_index(storage: Storage, node: Node) -> bool:
    """Whether that was possible."""
    indexed = None if node.parent is None else _indexed(storage, node.geometry)
    if indexed is not None:
        _become(storage, node, indexed)
    return indexed is not None


def flat_host(storage: Storage, geometry: Geometry) -> Node | None:
    """A flat view in which an index reaches each element of `geometry`, if there is one."""
    if storage.owner.has_sizes_from_data:
        return None
    host = _host_of(storage, [geometry])
    if host is None or host.geometry.element_type != geometry.element_type:
        return None
    if storage.owner.is_differentiated_below(host.value):
        return None
    return _flat(storage, host)


def _indexed(storage: Storage, geometry: Geometry) -> Node | None:
    flat = flat_host(storage, geometry)
    if flat is None:
        return None
    step = steps.IndexedStep(flat.geometry, geometry, storage.device)
    return Node(geometry, None, flat, step)


def is_being_written(storage: Storage) -> bool:
    """Whether a graph's last write to it went by position, as the next is likely to."""
    is_traced = not storage.owner.is_eager
    return is_traced and storage.flat is not None and storage.flat in storage.pending


def node_to_write(storage: Storage, geometry: Geometry) -> Node:
    """`node_at`, with the fewest operators there and back."""
    is_short = geometry.contiguous or not geometry.is_concrete
    return (not is_short and _indexed(storage, geometry)) or node_at(storage, geometry)


def node_at(storage: Storage, geometry: Geometry) -> Node:
    """A view of the storage with any geometry. Its value is taken when it is first read."""
    if guard_or_false(geometry.numel == 0):
        empty = aten.zeros.default(
            geometry.size, dtype=geometry.dtype, device=storage.device
        )
        return Node(geometry, empty)
    _check_reachable(storage, geometry)
    if guard_or_false(geometry.span[1] > storage.nbytes):
        raise RuntimeError(
            f"setStorage: sizes {list(geometry.size)}, strides {list(geometry.stride)}, storage"
            f" offset {geometry.offset}, and itemsize {geometry.dtype.itemsize} requiring a storage"
            f" size of {geometry.span[1]} are out of bounds for storage of size {storage.nbytes}"
        )
    if len(storage.roots) > 1:
        for root in _overlapping_roots(storage, geometry)[:1]:
            _join_overlapping_roots(storage, root)
    host = _host_of(storage, [geometry])
    if host is None:
        host = flatten(storage, *_part_to_flatten(storage, geometry))
    return _window(storage, host, geometry)


def add_root(storage: Storage, root: Node) -> None:
    """Another tensor from outside on this storage. It joins the others once that matters."""
    storage.roots.append(root)
    if storage.index is not None:
        storage.index.add(root.geometry, root)
    if storage.written and any(
        other in storage.written for other in _overlapping_roots(storage, root.geometry)
    ):
        _join_overlapping_roots(storage, root)


def roots_near(storage: Storage, geometry: Geometry) -> list[Node]:
    """All roots that overlap `geometry`, and a few more."""
    if len(storage.roots) < _MANY_ROOTS:
        return storage.roots
    if storage.index is None:
        storage.index = GeometryIndex()
        for root in storage.roots:
            storage.index.add(root.geometry, root)
    return [root for root in storage.index.near(geometry) if root.parent is None]


def _overlapping_roots(storage: Storage, geometry: Geometry) -> list[Node]:
    near = roots_near(storage, geometry)
    return [root for root in near if root.geometry.shares_elements(geometry)]


def _part_to_flatten(storage: Storage, wanted: Geometry) -> tuple[int, int]:
    """In bytes. A graph's input may lie elsewhere when it runs, in a storage of another size."""
    external, roots = storage.external, storage.roots
    if external is None or not external.is_addressable or storage.owner.is_eager:
        return 0, storage.nbytes
    own = external.geometry
    is_alone = roots == [external.origin[1]] and wanted.dtype is own.dtype
    is_relative = is_alone and guard_or_false(own.offset == wanted.offset)
    if not is_relative and isinstance(storage.nbytes, int):
        return 0, storage.nbytes
    ends = [wanted.span[1], *[root.geometry.span[1] for root in roots]]
    end = reduce(
        lambda a, b: a if guard_or_false(a >= b) else torch.sym_max(a, b), ends
    )
    return own.span[0] if is_relative else 0, end


def flatten(storage: Storage, start: int, end: int) -> Node:
    """Put one flat root over those bytes of the storage, which hold all other roots."""
    storage.move_to(None)
    external = storage.external
    reads_memory = external is not None and external.is_addressable
    like = external.geometry if external else storage.roots[0].geometry
    key = like.element_type if reads_memory else (like.dtype, False, False)
    width = key[0].itemsize
    offset, count = start // width, (end - start + width - 1) // width
    geometry = make_geometry((torch.Size([count]), (1,), offset, *key))
    if external is not None and reads_memory:
        value = external.flat_storage(offset, count)
        if guard_or_false(value.shape[0] < count):
            rest = [count - value.shape[0]]
            padding = aten.zeros.default(rest, dtype=key[0], device=storage.device)
            value = aten.cat.default([value, padding])
        geometry = geometry.reshaped(value.shape, (1,), offset)
    else:
        value = aten.zeros.default([count], dtype=key[0], device=storage.device)
    flat, others = Node(geometry, value), storage.roots
    storage.roots, storage.index = [flat], None
    if external is not None and reads_memory:
        storage.sinks[flat] = external
    is_whole = reads_memory
    if external and reads_memory and storage.owner.keeps_derivatives(external.real):
        # as_strided gives no gradient to what lies outside its argument.
        is_whole = len(others) == 1
        can_be_written = not any(root.geometry.overlaps_itself for root in others)
        storage.parts = (
            {} if can_be_written and guard_or_false(end <= storage.nbytes) else None
        )
    for root in others:
        _adopt(storage, flat, root, is_current=is_whole and root not in storage.written)
    return flat


def _check_reachable(storage: Storage, geometry: Geometry) -> None:
    if storage.partial and not storage.partial.holds(geometry):
        raise Unsupported(
            "it reaches outside the result of a scatter, into memory that was copied from"
            " around its base. Scatter into the whole tensor instead"
        )
    external = storage.external
    if external is None or external.is_addressable:
        return
    # Once it has grown, all of it is the pass's own.
    if guard_or_false(
        storage.nbytes <= external.nbytes
    ) and not external.geometry.holds(geometry):
        raise Unsupported(
            "it reaches outside an input whose storage the pass cannot see. Pass the base"
            " tensor as the input instead"
        )


def _host_of(storage: Storage, geometries: list[Geometry]) -> Node | None:
    """A root without gaps that holds all of `geometries`, at whole elements."""
    for root in roots_near(storage, geometries[0]):
        if root.geometry.dense and all(
            root.geometry.covers(each) for each in geometries
        ):
            start = root.geometry.span[0]
            if all(_fits(root.geometry, each, start) for each in geometries):
                return root
    return None


def _fits(host: Geometry, geometry: Geometry, start: int) -> bool:
    wider = max(host.dtype.itemsize, geometry.dtype.itemsize)
    return host.dtype is geometry.dtype or guard_or_false(start % wider == 0)


def _join_overlapping_roots(storage: Storage, root: Node) -> None:
    group, members = [root], {root}
    for member in group:
        if len(group) == len(storage.roots):
            break
        found = _overlapping_roots(storage, member.geometry)
        group += [other for other in found if other not in members]
        members.update(found)
    if len(group) == 1:
        return
    host = _host_of(storage, [member.geometry for member in group])
    if host is None:
        flatten(storage, *_part_to_flatten(storage, root.geometry))
        return
    storage.roots = [r for r in storage.roots if r is host or r not in members]
    for member in group:
        if member is not host:
            _adopt(storage, host, member, is_current=member not in storage.written)


def _adopt(storage: Storage, host: Node, root: Node, is_current: bool) -> None:
    """Make a former root a view of `host`. Unless `is_current`, the host lacks its values."""
    if storage.flat is not None and storage.flat.path()[0] is root:
        storage.flat = None
    if guard_or_false(root.geometry.numel == 0):
        return
    value = None if is_current else storage.read(root)
    was_written = root in storage.written
    storage.mark_written(root, False)
    if storage.external is not None and storage.external.is_addressable:
        sink = storage.sinks.pop(root, None)
        if sink and storage.parts is not None:
            storage.parts[root] = sink
    # Slices of one node are known to lie apart, so their writes go back together.
    as_slice = root.geometry.dense
    _become(storage, root, _window(storage, host, root.geometry, as_slice))
    if value is not None:
        was_written = was_written or host in storage.written
        storage.write(root.path(), value)
        if root.geometry.overlaps_itself:
            storage.read(host)
        storage.mark_written(host, was_written)


def _become(storage: Storage, node: Node, window: Node) -> None:
    """Hang `node` where `window` hangs, with the views that were taken from it."""
    node.parent, node.step = window.parent, window.step
    node.source = node.seen = -1
    storage.generation += 1


def _view(storage: Storage, node: Node, record: View, *others: Any) -> Node:
    found = steps_of(record, others, node.geometry, storage.device)
    assert found is not None
    return Node(found[0].geometry, None, node, found[0])


def _flat(storage: Storage, host: Node) -> Node:
    """A node without gaps, as one dimension in the order of its memory."""
    if storage.flat is not None and storage.flat.path()[0] is host:
        return storage.flat
    node = host
    if not node.geometry.contiguous:
        node = _view(storage, node, steps.PERMUTE, node.geometry.order)
    if node.geometry.stride != (1,):
        flat = node.geometry.reshaped([node.geometry.numel], (1,), node.geometry.offset)
        node = Node(
            flat, None, node, steps.Step(steps.VIEW, ([-1],), node.geometry, flat)
        )
    storage.flat = node
    return node


def _window(
    storage: Storage, host: Node, geometry: Geometry, as_slice: bool = False
) -> Node:
    view = partial(_view, storage)

    def sliced(node: Node, start: int, end: int) -> Node:
        width, (first, last) = node.geometry.dtype.itemsize, node.geometry.span
        if guard_or_false(start == first) and guard_or_false(end == last):
            return node
        bounds = (start - first) // width, (end - first) // width
        return view(node, steps.SLICE, 0, *bounds, 1)

    def with_bits(node: Node, conj: bool, neg: bool) -> Node:
        node = view(node, steps.CONJ) if node.geometry.conj != conj else node
        return view(node, steps.NEG) if node.geometry.neg != neg else node

    has_memory = storage.owner.is_eager and not is_lazy_device(storage.device)
    is_direct = has_memory and host.geometry.contiguous and not as_slice
    is_direct = is_direct and host.geometry.element_type == geometry.element_type
    # Reshaping and permuting all of the host costs less, unless each of them copies.
    if geometry.contiguous or (geometry.dense and not storage.owner.copies):
        is_direct = is_direct and not geometry.covers(host.geometry)
    if is_direct and not geometry.overlaps_itself:
        return Node(geometry, None, host, steps.StridedStep(host.geometry, geometry))
    node = _flat(storage, host)
    start, end = geometry.span
    if node.geometry.dtype is not geometry.dtype:
        wider = max(node.geometry.dtype.itemsize, geometry.dtype.itemsize)
        node = sliced(
            with_bits(node, False, False), start - start % wider, end + -end % wider
        )
        node = view(node, steps.RETYPE, geometry.dtype)
    node = with_bits(sliced(node, start, end), geometry.conj, geometry.neg)
    if node is not storage.flat and node.geometry is geometry:
        return node
    if geometry.contiguous:
        step = steps.Step(steps.VIEW, (list(geometry.size),), node.geometry, geometry)
    elif geometry.dense:
        order = geometry.order
        size, stride = ([each[dim] for dim in order] for each in geometry.key[:2])
        packed = geometry.reshaped(size, stride, geometry.offset)
        node = Node(
            packed, None, node, steps.Step(steps.VIEW, (size,), node.geometry, packed)
        )
        back = [order.index(dim) for dim in range(len(order))]
        step = steps.Step(steps.PERMUTE, (back,), packed, geometry)
    elif misreads_views(storage.device):
        step = steps.IndexedStep(node.geometry, geometry, storage.device)
    else:
        step = steps.Step(
            steps.WINDOW,
            (geometry.size, geometry.stride, None),
            node.geometry,
            geometry,
        )
    return Node(geometry, None, node, step)


def _write_overlapping(storage: Storage, window: Node, value: torch.Tensor) -> None:
    flat = window.parent
    assert flat is not None
    old = storage.read(window)
    merged = steps.merge_overlapping(storage.read(flat), old, value, window.geometry)
    storage.write(flat.path(), merged)
