"""The state of one storage: a tree of views, read forwards and written back lazily.

A write replaces the value of one node, and marks the nodes above it as *pending*. Only when
one of those, or a view that may overlap, is read are the newer values folded into their
parents, by each view's inverse. So a hundred writes to one row cost one `select_scatter`.
A view whose parent has changed is taken again when it is next read.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Set
from contextlib import contextmanager
from functools import cached_property
from itertools import pairwise, takewhile
from typing import Any, Protocol

import torch
from torch import Tensor

from ...compat.bindings import Overload
from ...compat.dispatch import without_modes
from ...compat.sizes import guard_or_false, statically_known_true
from ...compat.tensors import set_data
from ...compat.wrapper import is_only_lazy_alias, is_wrapped_below
from ...core.geometry import Geometry, geometry_of
from ...core.geometry_index import GeometryIndex
from . import values
from .nodes import Newer
from .nodes import Node as Node
from .steps import WINDOW, Step

aten = torch.ops.aten


class Owner(Protocol):
    """What a storage, and a tensor on it, ask of the pass that made them."""

    copies: bool
    is_active: bool
    is_observed: bool
    is_eager: bool
    has_autograd_above: bool
    has_sizes_from_data: bool
    serial: int

    def stop_shortcuts(self) -> None: ...

    def take(self, step: Step, base: Tensor) -> Tensor: ...

    def put_back_all(self, base: Tensor, views: list[Node]) -> Tensor: ...

    def is_differentiated_below(self, value: Tensor) -> bool: ...

    def keeps_derivatives(self, tensor: Tensor) -> bool: ...

    def dispatch_outside(self, op: Overload, args: Any, kwargs: Any) -> Any: ...

    def on_host(
        self, tensor: Tensor, method: Any, /, *args: Any, **kwargs: Any
    ) -> Any: ...

    def change_view(self, method: Any, args: Any, kwargs: Any) -> Any: ...

    def assign_data(self, tensor: Tensor, source: Tensor) -> None: ...

    def deep_copy(self, tensor: Tensor, memo: dict[Any, Any]) -> Tensor: ...

    def real_of(self, place: Place) -> Tensor: ...


class Storage:
    """What all aliases of one piece of eager's memory share.

    There are several roots only where tensors from outside the pass share a storage.
    Nodes never point back here, so that a dead tensor is freed at once.
    """

    generation = 0
    # Whether it is kept equal to real memory throughout, and whether it has written to that.
    writes_through = has_written_through = False
    _nbytes: int | None = None
    # The roots that have been written to, and the nodes whose values are behind.
    written: Set[Node] = frozenset()
    pending: dict[Node, Newer] = {}  # noqa: RUF012 (the first write gives it its own)
    # One root in one dimension, for the views that are reached by position.
    flat: Node | None = None
    # What the last masked fill of repeating elements made, for the next one.
    last_mask: Any = None
    # The roots by their place, once there are many.
    index: GeometryIndex[Node] | None = None
    # Whether the program named a position in it, as as_strided and resize_ do.
    is_addressed = False
    # The elements that the pass has, where eager's storage holds other values around them.
    partial: Geometry | None = None
    # For memory that exists outside the pass: one tensor on it, and which nodes to write back.
    external: External | None = None
    sinks: dict[Node, External]
    # The tensors within a flat root, to be written back in its place while no write has gone
    # between them. Writing to a gap would take the gradient from what lies there.
    parts: dict[Node, External] | None = None
    # For a vector of indices: the handles that lie on its value's memory.
    on_memory: Any = None
    # Called after each write, by those who hold a copy in real memory.
    watchers: tuple[Callable[[], object], ...] = ()
    # The generation at which it was last pickled, and the copy that was made for that.
    snapshot: tuple[int, weakref.ref[Any]] | None = None
    # Once the pass has ended: the plain tensors that stand for nodes, and their version.
    reals: dict[Node, torch.Tensor] | None = None
    version: int | None = None

    def __init__(self, owner: Owner, device: torch.device, roots: list[Node]) -> None:
        self.owner, self.device, self.roots = owner, device, roots

    @property
    def nbytes(self) -> int:
        return self.roots[0].geometry.span[1] if self._nbytes is None else self._nbytes

    @nbytes.setter
    def nbytes(self, nbytes: int) -> None:
        self._nbytes = nbytes

    @cached_property
    def taken(self) -> weakref.WeakValueDictionary[tuple[Node, Step], Node]:
        """In a graph, a view that is taken twice is one node."""
        return weakref.WeakValueDictionary()

    def prepare_to_grow(self) -> None:
        """Before its size changes."""

    def read(self, node: Node) -> torch.Tensor:
        if node.seen != self.generation:
            if node.parent is not None:
                self._refresh(node.path())
            if node in self.pending:
                self._fold(node)
            node.seen = self.generation
        return node.value

    def child(self, parent: Node, step: Step, value: torch.Tensor) -> Node:
        """A view whose value was just taken from the parent's current one."""
        node = Node(step.geometry, value, parent, step)
        node.source, node.seen = parent.stamp, self.generation
        return node

    def read_for(self, parent: Node, step: Step) -> torch.Tensor:
        """The parent's value, current at least where that view of it lies."""
        newer = self.pending.get(parent)
        # A graph stays easier to put in place again if each new view has the latest base.
        if newer and self.owner.is_eager and newer.leave_alone(step):
            return parent.value
        return self.read(parent)

    def write(self, path: list[Node], value: torch.Tensor) -> None:
        """Every step of the path must be invertible."""
        node, pending = path[-1], self.pending
        if node.parent is not None:
            if not pending:
                pending = self.pending = {}
            if node.seen != self.generation:
                self._refresh(path[:-1])
                self._make_way(node.parent, node)
            for parent, child in pairwise(path):
                if parent not in pending:
                    pending[parent] = Newer()
                pending[parent].add(child)
            if node.step.is_whole and self._saves_memory(node):
                for link in takewhile(lambda link: link.step.is_whole, path[:0:-1]):
                    link.parent.drop_value()  # type: ignore[union-attr]
        if node in pending:
            for behind in self._behind(node):
                for child in pending.pop(behind).in_order:
                    child.source = -1
        self.generation = node.seen = self.generation + 1
        node.value = value
        node.stamp += 1
        node.writes += 1
        if path[0] not in self.written:
            self.mark_written(path[0], True)
        if self.on_memory is not None:
            self.move_to(self.index_memory(node))
        for watcher in self.watchers:
            watcher()

    def _saves_memory(self, node: Node) -> bool:
        """Whether to drop values that can be made again, which nobody below would see."""
        owner, geometry = self.owner, node.geometry
        return owner.is_eager and not owner.is_observed and geometry.is_large

    def forget(self, views: list[Node]) -> None:
        """Free their values. Autograd keeps every tensor of a chain of views alive."""
        self.generation += 1
        for node in reversed(views):
            newer = self.pending.get(node.parent)  # type: ignore[arg-type]
            if node in self.pending or (newer and newer.by_step.get(node.step) is node):
                return
            node.drop_value()
            node.source = -1

    def mark_written(self, root: Node, is_written: bool) -> None:
        if not isinstance(self.written, set):
            self.written = set(self.written)
        (self.written.add if is_written else self.written.discard)(root)

    def index_memory(self, node: Node) -> Any:
        """A storage object on the node's value, if that is a whole vector of CPU indices."""
        value, geometry = node.value, node.geometry
        if geometry.dtype is not torch.int64 or not geometry.is_concrete:
            return None
        if type(value) is not Tensor or not value.is_cpu or is_wrapped_below(value):
            return None
        is_whole = self.roots == [node] and geometry.span == (0, self.nbytes)
        if not is_whole or geometry.stride not in ((), (1,)):
            return None
        start = int(value.storage_offset()) * 8
        return value.untyped_storage()[start : start + self.nbytes]

    def move_to(self, memory: Any) -> None:
        """Give the handles that lie on an old value other memory, or with None take it away."""
        if self.on_memory is not None:
            self.on_memory.put_on(self, memory)
            if memory is None:
                self.on_memory = None

    def _refresh(self, path: list[Node]) -> None:
        """Make the last node current, but for what is pending below it."""
        for parent, node in pairwise(path):
            is_newer = self._make_way(parent, node)
            if not is_newer and node.source != parent.stamp:
                node.value = self.owner.take(node.step, parent.value)
                node.source = parent.stamp
                node.stamp += 1
                node.retakes += node.writes > 0

    def _make_way(self, parent: Node, node: Node) -> bool:
        """Fold in the siblings that may overlap `node`. Whether it is newer than `parent`."""
        newer = self.pending.get(parent)
        if newer is None:
            return False
        if newer.by_step.get(node.step) is node:
            return True
        if not newer.leave_alone(node.step):
            self._fold(parent)
        return False

    def _behind(self, top: Node) -> list[Node]:
        """The nodes from `top` down that have newer views, parents first."""
        behind = [top]
        for node in behind:
            behind += [c for c in self.pending[node].in_order if c in self.pending]
        return behind

    def _fold(self, top: Node) -> None:
        for parent in reversed(self._behind(top)):
            views = self.pending[parent].in_order
            parent.value = self.owner.put_back_all(parent.value, views)
            parent.stamp += 1
            for view in views:
                view.source = parent.stamp
            del self.pending[parent]
            if views[0].step.is_whole and self._saves_memory(parent):
                self.forget(views)


Place = tuple[Storage, Node]


class External:
    """`real` keeps its data and, as far as anything below sees, its metadata until the end.

    The program holds `handle` instead, if there is one. `place` is where the tensor stands
    now, and `origin` where it stood at first.
    """

    origin: Place
    place: Place

    def __init__(self, tensor: torch.Tensor, real: torch.Tensor) -> None:
        self.tensor, self.real = tensor, real
        self.geometry = geometry_of(real)
        self.is_addressable = not is_wrapped_below(real)
        self.is_only_lazy_alias = not self.is_addressable and is_only_lazy_alias(real)
        self.nbytes = self.geometry.span[1]
        # Where they are equal, the span is the one that a tracer can work out from sizes.
        if self.is_addressable and not statically_known_true(
            real.untyped_storage().nbytes() == self.nbytes
        ):
            self.nbytes = real.untyped_storage().nbytes()
        self.handle: Any = None
        # In-place views so far, for a tensor that cannot be given strides directly.
        self.replay: list[Step] | None = []
        self._original: torch.Tensor | None = None

    def show_metadata(self, geometry: Geometry) -> None:
        """Show the program other metadata on the real tensor, unseen by any tracer."""
        if geometry.same_as(geometry_of(self.tensor)):
            return
        root = self.origin[1]
        is_value = self._original is None and root.value is self.real
        if is_value and not (self.origin[0].writes_through and self.is_addressable):
            root.value = values.restrided(values.repacked(self.real), root.geometry)
        with without_modes():
            if self._original is None:
                self._original = self.tensor.data
            if is_value and root.value is self.real:
                root.value = self._original
            size = geometry.offset + geometry.extent
            flat = self.tensor.new_empty(size, dtype=geometry.dtype)
            shaped = flat.as_strided(geometry.size, geometry.stride, geometry.offset)
            set_data(self.tensor, geometry.with_bits(shaped))

    def restore_metadata(self) -> None:
        if self._original is not None:
            set_data(self.tensor, self._original)
            self._original = None

    @contextmanager
    def _as_it_was(self) -> Iterator[None]:
        if self._original is None:
            yield
            return
        with without_modes():
            shown = self.tensor.data
        set_data(self.tensor, self._original)
        try:
            yield
        finally:
            set_data(self.tensor, shown)

    def flat_storage(self, offset: int, count: int) -> Any:
        """`count` elements of its storage, or as many as there are."""
        held = self.nbytes // self.geometry.dtype.itemsize - offset
        start = None if guard_or_false(offset == self.geometry.offset) else offset
        count = held if guard_or_false(held < count) else count
        with self._as_it_was():
            # A copying operator would resolve a bit first, and so lose the rest of the storage.
            real = aten._conj.default(self.real) if self.geometry.conj else self.real
            real = aten._neg_view.default(real) if self.geometry.neg else real
            flat = WINDOW.copy(real, [count], [1], start)
        flat = aten.conj_physical.default(flat) if self.geometry.conj else flat
        return aten.neg.default(flat) if self.geometry.neg else flat
