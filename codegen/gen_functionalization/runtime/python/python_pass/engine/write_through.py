"""Storages whose real memory gets each write at once.

An input or a captured tensor can also be reached past the pass: by another thread, through
a pointer, an array or a file. Where no tracer, mode or backend could see the difference, its
memory is therefore kept current, and the program's views of it are read from there.
"""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from ...compat.operators import direct_call
from ...core.checks import Unsupported
from .aliases import Owner, Storage
from .nodes import Node
from .steps import Step
from .write_back import flush


class MemoryStorage(Storage):
    """Each node's value is a real view of the memory, and so is never behind."""

    writes_through = True

    def __init__(self, owner: Owner, device: torch.device, roots: list[Node]) -> None:
        super().__init__(owner, device, roots)
        self._first = roots[0]
        self._first.seen = 0

    def read(self, node: Node) -> Tensor:
        if node.seen != self.generation:
            node.value = node.geometry.view_of(self._first.value)
            node.seen = self.generation
        return node.value

    def forget(self, views: list[Node]) -> None:
        """They take no memory."""

    def child(self, parent: Node, step: Step, value: Tensor) -> Node:
        return Node(step.geometry, None, parent, step)

    def write(self, path: list[Node], value: Tensor) -> None:
        _copy(self.read(path[-1]), value)
        self.has_written_through = True
        for watcher in self.watchers:
            watcher()

    def prepare_to_grow(self) -> None:
        """The memory does not grow until the call ends, so later writes wait for that too."""
        for root in self.roots:
            self.read(root)
        self.__class__ = Storage  # type: ignore[assignment]


_copy = direct_call(torch.ops.aten.copy_.default)


class LazyAlias(Storage):
    """A lazy input with aliases. It hides where they lie, but its wrapper updates them."""

    writes_through = True

    @classmethod
    def convert(cls, storage: Any) -> None:
        storage.__class__ = cls
        storage._flush()
        storage._forget_views()

    def read(self, node: Node) -> Tensor:
        value = super().read(node)
        self._forget_views()
        return value

    def child(self, parent: Node, step: Step, value: Tensor) -> Node:
        node = super().child(parent, step, value)
        self._forget_views()
        return node

    def write(self, path: list[Node], value: Tensor) -> None:
        super().write(path, value)
        self._flush()

    def _flush(self) -> None:
        # A tensor with other metadata than its memory's has to wait for the end.
        with suppress(Unsupported):
            if self.external is not None:
                flush(self, self.external)
                self.has_written_through = True

    def _forget_views(self) -> None:
        if not self.written:
            self.generation += 1
            for root in self.roots:
                root.stamp += 1
