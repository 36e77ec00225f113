"""The state of one storage: trees of views, read forwards and written back lazily."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from ... import compat
from ...core.geometry import Geometry
from .steps import Step

if TYPE_CHECKING:
    from .externals import External
    from .state import State


class Node:
    """A root, or a view of `parent`.

    `stamp` counts the changes of `value`, and `source` is the parent's stamp that the value
    agrees with. `seen` is the storage's generation at which the value was last current.
    """

    __slots__ = ("geometry", "parent", "seen", "source", "stamp", "step", "value")

    def __init__(
        self,
        geometry: Geometry,
        value: Any,
        parent: Node | None = None,
        step: Step | None = None,
    ) -> None:
        self.geometry, self.parent = geometry, parent
        self.value: torch.Tensor = value
        self.step: Any = step
        self.stamp, self.source, self.seen = 0, -1, -1

    def path(self) -> list[Node]:
        """From the root down to this node."""
        path = [self]
        while (parent := path[-1].parent) is not None:
            path.append(parent)
        path.reverse()
        return path


class Storage:
    """What all aliases of one piece of eager's memory share.

    There are several roots only where tensors from outside the pass share a storage.
    Nodes never point back here, so that a dead tensor is freed at once.
    """

    generation = 0
    # For memory that exists outside the pass: one tensor on it, and which nodes to write back.
    external: External | None = None
    sinks: dict[Node, External]
    # Real memory behind an unwritten index tensor, which kernels read and fill on the host.
    mirror: torch.Tensor | None = None
    # Called after each write, by those who hold a copy in real memory.
    watchers: tuple[Callable[[], object], ...] = ()
    # Once the pass has ended: the plain tensors that stand for nodes, and their version.
    reals: dict[Node, torch.Tensor] | None = None
    version: int | None = None

    def __init__(self, owner: State, device: torch.device, roots: list[Node]) -> None:
        self.owner, self.device, self.roots = owner, device, roots
        # For each node that is behind, the child that holds the newer part.
        self.pending: dict[Node, Node] = {}
        self.written: tuple[Node, ...] = ()
        self._nbytes: int | None = None

    @property
    def nbytes(self) -> int:
        return self.roots[0].geometry.span[1] if self._nbytes is None else self._nbytes

    @nbytes.setter
    def nbytes(self, nbytes: int) -> None:
        self._nbytes = nbytes

    def read(self, node: Node) -> torch.Tensor:
        if node.seen != self.generation:
            if node.parent is not None:
                self._refresh(node.path())
            if node in self.pending:
                self._fold(node)
            if self.mirror is None:
                node.seen = self.generation
            elif self.external is None and self.owner.is_active:
                with compat.silently():
                    self.roots[0].value.copy_(self.mirror)
        return node.value

    def child(self, parent: Node, step: Step, value: torch.Tensor) -> Node:
        """A view whose value was just taken from the parent's current one."""
        node = Node(step.geometry, value, parent, step)
        node.source, node.seen = parent.stamp, self.generation
        return node

    def write(self, path: list[Node], value: torch.Tensor) -> None:
        """Every step of the path must be invertible."""
        node, pending = path[-1], self.pending
        if node.parent is not None:
            if node.seen != self.generation:
                self._refresh(path[:-1])
                if pending.get(node.parent, node) is not node:
                    self._fold(node.parent)
            for child in path[1:]:
                pending[child.parent] = child  # type: ignore[index]
        below = pending.pop(node, None)
        while below is not None:
            below.source = -1
            below = pending.pop(below, None)
        self.generation = node.seen = self.generation + 1
        node.value = value
        node.stamp += 1
        if path[0] not in self.written:
            self.written += (path[0],)
        if self.mirror is not None:
            self.drop_mirror()
        for watcher in self.watchers:
            watcher()

    def drop_mirror(self) -> None:
        """Without memory, a kernel that reads it raises instead of seeing old values."""
        if self.mirror is not None:
            self.mirror.untyped_storage().resize_(0)
            self.mirror = None

    def _refresh(self, path: list[Node]) -> None:
        """Make the last node current, but for what is pending below it."""
        parent = path[0]
        for node in path[1:]:
            ahead = self.pending.get(parent)
            if ahead is not node:
                if ahead is not None:
                    self._fold(parent)
                if node.source != parent.stamp:
                    node.value = self.owner.take(node.step, parent.value)
                    node.source = parent.stamp
                    node.stamp += 1
            parent = node

    def _fold(self, top: Node) -> None:
        chain = [top]
        while chain[-1] in self.pending:
            chain.append(self.pending[chain[-1]])
        for parent, child in zip(chain[-2::-1], chain[:0:-1], strict=True):
            parent.value = self.owner.put_back(child.step, parent.value, child.value)
            parent.stamp += 1
            child.source = parent.stamp
            del self.pending[parent]


Place = tuple[Storage, Node]
