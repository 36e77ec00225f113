"""What a program did to the mended storages, as results of the graph and an epilogue.

AOTAutograd gets each such storage once, as a value that is no alias. Writes to inputs and the
results that are views are then made from those values, by the steps of `epilogue`.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from ...compat.backends import follows_its_base
from ...compat.sizes import guard_or_false
from ...compat.tensors import base_of, is_view, is_view_without_grad
from ...core.geometry import Geometry
from ...python_pass.engine.aliases import Storage
from ...python_pass.engine.handle import Handle
from . import epilogue
from .epilogue import Epilogue, Window, window_of


class Edges:
    """Gets the inputs before the program runs, and its results after."""

    def __init__(
        self, state: Any, count: int, running: Callable[[], Any], value_of: Any
    ) -> None:
        self._state, self._running, self._value_of = state, running, value_of
        # The program's inputs by slot, and how each began.
        self.tensors: dict[int, Tensor] = {}
        self._before: dict[int, tuple[Storage, Geometry, Any, int]] = {}
        # Of those that the graph takes.
        self._roots: dict[int, Any] = {}
        self._size = count
        self._steps: list[epilogue.Step] = []
        # The graph's results by their place in `known`, and its writes by slot.
        self._values: dict[int, Any] = {}
        self._writes: dict[int, Tensor] = {}
        # Places in `known`: of tensors, by id, and of the one that holds each storage.
        self._places: dict[int, int] = {}
        self._homes: dict[Storage, tuple[int, Geometry]] = {}
        self._unchecked: dict[int, Geometry] = {}
        self._alive: list[Tensor] = []

    def add_input(self, slot: int, handle: Any, is_root: bool) -> Tensor:
        self.tensors[slot] = handle
        self._places.setdefault(id(handle), slot)
        self._before[slot] = *self.place_of(handle), handle.grad_fn, _version(handle)
        if is_root:
            self._roots[slot] = handle.place[1]
        return self.tensors[slot]

    def place_of(self, handle: Any) -> tuple[Storage, Geometry]:
        storage, node = handle.place
        return storage, node.geometry

    def all_of(self, storage: Storage, like: Tensor) -> Tensor:
        """The whole storage as a flat tensor without history, in the dtype of `like`."""
        geometry, dtype = self.place_of(like)[1], like.dtype
        count = storage.nbytes // dtype.itemsize
        flat = Window((count,), (1,), -geometry.span[0], (dtype, False, False))
        with self._running():
            return flat.of(like.detach())

    def finish(
        self, outputs: Sequence[Any], writable: Collection[int]
    ) -> tuple[Epilogue, list[Any], dict[int, Tensor]]:
        """Also the graph's results, and its writes to the slots that are `writable`."""
        tensors, before = self.tensors, self._before
        moved = [slot for slot in tensors if self._has_moved(slot)]
        rewritten = [
            slot
            for slot, tensor in tensors.items()
            if tensor.grad_fn is not before[slot][2] and tensor.grad_fn is not None
            if self._holder(tensor) is tensor or slot in moved
        ]
        for slot in self._roots:
            is_late = slot in moved or slot not in writable
            self._write_back(slot, slot in rewritten, slot in moved, is_late)
        for slot, tensor in tensors.items():
            if slot not in self._roots and _version(tensor) != before[slot][3]:
                self._steps.append(epilogue.CountWrite(slot))

        visible: dict[Storage, dict[int, Tensor]] = {}
        for tensor in [*outputs, *(tensors[slot] for slot in moved)]:
            if type(tensor) is Handle:
                visible.setdefault(tensor.place[0], {})[id(tensor)] = tensor
        for storage, aliases in visible.items():
            if storage not in self._homes:
                self._choose_home(storage, list(aliases.values()))

        for slot in moved:
            source = self._memory_of(tensors[slot])
            self._steps.append(epilogue.Move(slot, source, slot in rewritten))
        for slot in rewritten:
            value = self._add_value(tensors[slot])
            self._steps.append(epilogue.WriteWithHistory(slot, value))
        places = [self._output(output) for output in outputs]
        result = Epilogue(self._size, list(self._values), self._steps, places)
        return result, list(self._values.values()), self._writes

    def _has_moved(self, slot: int) -> bool:
        storage, geometry = self.place_of(self.tensors[slot])
        first_storage, first_geometry = self._before[slot][:2]
        return storage is not first_storage or not geometry.same_as(first_geometry)

    def _write_back(
        self, slot: int, is_rewritten: bool, is_moved: bool, is_late: bool
    ) -> None:
        storage, geometry, _, version = self._before[slot]
        if storage.written and (is_moved or not is_rewritten):
            tensor = self._tensor_at(storage, self._roots[slot])
            has_grown = guard_or_false(storage.nbytes > geometry.span[1])
            if has_grown:
                tensor = self.all_of(storage, tensor)
            # batch_norm and `.data` write without counting, and a backward pass relies on it.
            is_counted = version < 0 or _version(self.tensors[slot]) != version
            if is_counted and geometry.dense and not (is_late or has_grown):
                self._writes[slot] = self._value(tensor)
            else:
                self._steps.append(
                    epilogue.Write(slot, self._add_value(tensor), is_counted)
                )
        home = slot
        if is_moved:
            home = self._new_place()
            self._steps.append(epilogue.Detach(home, slot))
        self._homes[storage] = home, geometry

    def _tensor_at(self, storage: Storage, node: Any) -> Tensor:
        """A tensor of the program that autograd knows nothing about."""
        with self._state.in_kernel("functionalize"):
            value = storage.read(node)
            return self._state.handle_like(value, (storage, node), False)  # type: ignore[no-any-return]

    def _holder(self, tensor: Tensor) -> Tensor:
        """The tensor that holds the history of this one."""
        is_view = follows_its_base(tensor) and not self._is_elsewhere(
            base_of(tensor), tensor
        )
        return base_of(tensor) if is_view else tensor

    def _choose_home(self, storage: Storage, aliases: list[Tensor]) -> None:
        """The graph returns a fresh storage once, as a tensor that covers all of it."""
        root = storage.roots[0]
        holders = [self._holder(t) for t in aliases if t.grad_fn is not None]
        bases = [base_of(t) for t in aliases if _is_view_without_grad(t)]
        alone = aliases if len(aliases) == 1 and not bases else []
        holders += bases
        for home in [*alone, *holders, *(t for t in aliases if not holders)]:
            geometry = self.place_of(home)[1]
            if id(home) not in self._places and (
                geometry.same_as(root.geometry) or _fills(geometry, root.geometry)
            ):
                break
        else:
            home, geometry = self._tensor_at(storage, root), root.geometry
        place = self._add_value(home)
        self._remember(home, place)
        self._homes[storage] = place, geometry
        self._unchecked[place] = geometry

    def _output(self, item: Any) -> int:
        if type(item) is not Handle:
            return self._add_value(item)
        if id(item) in self._places:
            return self._places[id(item)]
        holder = self._holder(item)
        if item.grad_fn is None:
            base = base_of(item)
            if _is_view_without_grad(item):
                self._output(base)
            is_known = id(base) in self._places and not self._is_elsewhere(base, item)
            # A write through a view of an input has to reach that input's history.
            place = self._view_of(item, base) if is_known else self._memory_of(item)
        elif holder is item:
            memory, value = self._memory_of(item), self._add_value(item)
            place = self._new_place()
            self._steps.append(epilogue.GiveHistory(place, memory, value))
        else:
            self._output(holder)
            place = self._view_of(item, holder)
        self._remember(item, place)
        return place

    def _is_elsewhere(self, first: Tensor, second: Tensor) -> bool:
        return self.place_of(first)[0] is not self.place_of(second)[0]

    def _view_of(self, tensor: Tensor, base: Tensor) -> int:
        source, geometry = self._places[id(base)], self.place_of(base)[1]
        self._check_strides(source)
        has_history = tensor.grad_fn is not None or not tensor.requires_grad
        return self._take_view(tensor, source, geometry, has_history)

    def _memory_of(self, tensor: Tensor) -> int:
        """A place for its elements, without history."""
        home, geometry = self._homes[self.place_of(tensor)[0]]
        self._check_strides(home)
        detached = self._new_place()
        self._steps.append(epilogue.Detach(detached, home))
        place = self._take_view(tensor, detached, geometry, True)
        if not is_view(tensor):
            self._steps.append(epilogue.Detach(place, place))
        return place

    def _check_strides(self, place: int) -> None:
        if (geometry := self._unchecked.pop(place, None)) is not None:
            self._steps.append(
                epilogue.Restride(place, self._window(geometry, geometry))
            )

    def _take_view(
        self, tensor: Tensor, source: int, around: Geometry, has_history: bool
    ) -> int:
        window = self._window(self.place_of(tensor)[1], around)
        place = self._new_place()
        self._steps.append(epilogue.TakeView(place, source, window, has_history))
        return place

    def _window(self, geometry: Geometry, around: Geometry) -> Window:
        def number(size: Any) -> Any:
            if isinstance(size, int) or size.node.expr.is_number:
                return int(size)
            return epilogue.Symbol(self._add_value(size))

        origin = around.offset * around.dtype.itemsize
        return window_of(geometry, origin).with_numbers(number)

    def _add_value(self, item: Any) -> int:
        place = self._new_place()
        self._values[place] = self._value(item) if type(item) is Handle else item
        return place

    def _value(self, handle: Tensor) -> Tensor:
        """A clone, since AOTAutograd would take the value for a view of another."""
        with torch.set_grad_enabled(handle.grad_fn is not None):
            return self._value_of(handle).clone()  # type: ignore[no-any-return]

    def _remember(self, tensor: Tensor, place: int) -> None:
        self._places[id(tensor)] = place
        self._alive.append(tensor)

    def _new_place(self) -> int:
        self._size += 1
        return self._size - 1


def _is_view_without_grad(tensor: Tensor) -> bool:
    """Taken under no_grad. It requires grad as long as its base does."""
    return tensor.grad_fn is None and is_view_without_grad(tensor)


def _version(tensor: Tensor) -> int:
    return -1 if tensor.is_inference() else tensor._version


def _fills(geometry: Geometry, root: Geometry) -> bool:
    is_dense = geometry.dense and geometry.dtype is root.dtype
    if not is_dense or geometry.conj or geometry.neg:
        return False
    is_at_start = guard_or_false(geometry.offset == root.offset)
    return is_at_start and guard_or_false(geometry.numel == root.extent)
