"""`self.state = new` in a forward, as a write to the old tensor when the forward ends.

A graph has no attributes to assign to. torch.export makes a write of an assignment to a buffer
of the outermost module, one at a time, and drops all others.
"""

from __future__ import annotations

from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from ...compat.bindings import tree_leaves, tree_map
from ...compat.exporting import attributes_of
from ...compat.tensors import is_alias_of
from ...core.geometry import is_strided, same_sizes

# Enough for a cache object with a list of layers, and no walk through all that a module can reach.
_DEPTH = 6


class Assignments:
    """`start` and `finish` are hooks on the forward. `note_read` sees all that it is passed."""

    def __init__(self) -> None:
        self._before: dict[str, tuple[Any, Any, Tensor]] = {}
        self._unread: set[int] = set()
        self.has_state = False

    def start(self, module: nn.Module, args: Any) -> None:
        self._before = {path: (at, key, at[key]) for path, at, key in _slots(module)}
        self._unread = {id(old) for _, _, old in self._before.values()}

    def note_read(self, arguments: Any) -> None:
        if self._unread:
            self._unread -= {*map(id, tree_leaves(arguments))}

    def finish(self, module: nn.Module, args: Any, result: Any) -> Any:
        now = {path: at[key] for path, at, key in _slots(module)}
        now = {
            path: new
            for path, new in now.items()
            if path in self._before and new is not self._before[path][2]
        }
        self.note_read([result, now])
        buffers = dict(module.named_buffers(remove_duplicate=False))
        pairs = []
        for path, new in now.items():
            old, is_buffer = self._before[path][2], path in buffers
            is_read = id(old) not in self._unread
            fits = new.dtype is old.dtype and same_sizes(new.shape, old.shape)
            self.has_state |= is_read or (fits and is_buffer)
            if is_read and not fits:
                raise NotImplementedError(
                    f"functionalize: cannot export {path!r}: the program reads it, and"
                    " assigns it a tensor of another shape or dtype. Give it its full size"
                    " and final dtype from the start, and write to it in place."
                )
            # An attribute that is only stored, as for debugging, is no state.
            if fits and (is_read or is_buffer):
                pairs.append((path, old, new))
        if not pairs:
            return None

        def kept(item: Any) -> Any:
            is_plain = isinstance(item, Tensor) and is_strided(item)
            is_old = is_plain and any(is_alias_of(item, old) for _, old, _ in pairs)
            return item.clone() if is_old else item

        result, news = tree_map(kept, (result, [new for _, _, new in pairs]))
        for (path, old, _), new in zip(pairs, news, strict=True):
            with torch.set_grad_enabled(
                torch.is_grad_enabled() and not old.requires_grad
            ):
                old.copy_(new)
            if path in buffers and "." not in path:
                # torch.export then only adds a copy of the buffer onto itself.
                setattr(module, path, old)
        return result

    def restore(self) -> None:
        """torch.export restores the attributes themselves, but not the objects that they hold."""
        for at, key, old in self._before.values():
            is_open = isinstance(at, dict) or (isinstance(at, list) and key < len(at))
            if is_open and type(old) is Tensor:
                at[key] = old


def _slots(module: nn.Module) -> Iterator[tuple[str, Any, Any]]:
    """The path, the container and the key of each tensor that the module holds."""
    seen: set[int] = set()

    def inside(prefix: str, at: Any, depth: int) -> Iterator[tuple[str, Any, Any]]:
        seen.add(id(at))
        for key, item in at.items() if isinstance(at, dict) else enumerate(at):
            if isinstance(item, Tensor):
                yield f"{prefix}{key}", at, key
            elif depth and not (callable(item) or isinstance(item, ModuleType)):
                is_container = isinstance(item, (dict, list, tuple))
                inner = item if is_container else getattr(item, "__dict__", None)
                if inner and id(inner) not in seen:
                    yield from inside(f"{prefix}{key}.", inner, depth - 1)

    for name, each in module.named_modules():
        for attributes in attributes_of(each):
            yield from inside(f"{name}." if name else "", attributes, _DEPTH)
