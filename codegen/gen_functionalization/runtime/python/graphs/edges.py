"""What a traced program did at its edge, as results of the graph and steps of an epilogue."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..compat.sizes import surely
from ..compat.tensors import base_of
from ..compat.whole_graphs import follows_its_base
from ..core.geometry import Geometry, geometry_of, same_sizes
from ..python_pass.engine.aliases import Storage
from . import epilogue
from .tracing import SYMBOLS, Input, Recording
from .windows import Window, view_at, window_of


class Edges:
    """Made before the program runs, and finished after.

    `inputs` are the program's tensors by slot, and `passed` those that the graph takes.
    """

    def __init__(
        self, recording: Recording, inputs: Sequence[Any], passed: dict[int, Input]
    ) -> None:
        self._recording, self._passed = recording, passed
        self._tensors = {s: t for s, t in enumerate(inputs) if isinstance(t, Tensor)}
        self._before = {
            slot: (*self._place_of(tensor), tensor.grad_fn, tensor._version)
            for slot, tensor in self._tensors.items()
        }
        # What each call's `known` starts as. The inputs come first.
        self.known: list[Any] = [None] * len(inputs)
        self.steps: list[epilogue.Step] = []
        # The graph's results by their place in `known`, and the tensors of those with history.
        self.values: dict[int, Any] = {}
        self.histories: dict[int, Tensor] = {}
        self.outputs: list[int] = []
        self.written: set[int] = set()
        # Places in `known`: of tensors, by id, and of the one that holds each storage.
        self._places = {id(tensor): slot for slot, tensor in self._tensors.items()}
        self._homes: dict[Storage, tuple[int, Geometry]] = {}
        self._unchecked: dict[int, Geometry] = {}
        self._alive: list[Tensor] = []

    def finish(self, outputs: Sequence[Any]) -> None:
        tensors, before = self._tensors, self._before
        moved = [slot for slot in tensors if self._has_moved(slot)]
        rewritten = [
            slot
            for slot, tensor in tensors.items()
            if tensor.grad_fn is not before[slot][2] and tensor.grad_fn is not None
            if self._holder(tensor) is tensor or slot in moved
        ]
        for slot, passed in self._passed.items():
            self._write_back(slot, passed, slot in rewritten, slot in moved)
        for slot, tensor in tensors.items():
            if slot not in self._passed and tensor._version != before[slot][3]:
                self.steps.append(epilogue.CountWrite(slot))

        visible: dict[Storage, dict[int, Tensor]] = {}
        for tensor in [*outputs, *(tensors[slot] for slot in moved)]:
            if isinstance(tensor, Tensor) and tensor.layout is torch.strided:
                storage = self._recording.storage_of(tensor)
                visible.setdefault(storage, {})[id(tensor)] = tensor
        for storage, aliases in visible.items():
            if storage not in self._homes:
                self._choose_home(storage, list(aliases.values()))

        for slot in moved:
            source = self._memory_of(tensors[slot])
            self.steps.append(epilogue.Move(slot, source, slot in rewritten))
        for slot in rewritten:
            value = self._add_value(tensors[slot], has_history=True)
            self.steps.append(epilogue.WriteWithHistory(slot, value))
        self.outputs = [self._output(output) for output in outputs]

    def _place_of(self, tensor: Tensor) -> tuple[Storage, Geometry]:
        return self._recording.storage_of(tensor), self._recording.geometry_of(tensor)

    def _has_moved(self, slot: int) -> bool:
        storage, geometry = self._place_of(self._tensors[slot])
        first_storage, first_geometry = self._before[slot][:2]
        return storage is not first_storage or not geometry.same_as(first_geometry)

    def _write_back(
        self, slot: int, passed: Input, is_rewritten: bool, is_moved: bool
    ) -> None:
        storage, geometry = passed.storage, passed.root.geometry
        if storage.written:
            self.written.add(slot)
        if storage.written and (is_moved or not is_rewritten):
            tensor = self._recording.tensor_at(storage, passed.root)
            if surely(storage.nbytes > geometry.span[1]):
                count = storage.nbytes // geometry.dtype.itemsize
                tensor = view_at(tensor, Window((count,), (1,), 0, geometry.dtype))
            # batch_norm and `.data` write without counting, and a backward pass relies on it.
            is_counted = self._tensors[slot]._version != self._before[slot][3]
            self.steps.append(epilogue.Write(slot, self._add_value(tensor), is_counted))
        home = slot
        if is_moved:
            home = self._new_place()
            self.steps.append(epilogue.Detach(home, slot))
        self._homes[storage] = home, geometry

    def _holder(self, tensor: Tensor) -> Tensor:
        """The tensor that holds the history of this one."""
        if not follows_its_base(tensor):
            return tensor
        base: Tensor = base_of(tensor)
        storage_of = self._recording.storage_of
        return base if storage_of(base) is storage_of(tensor) else tensor

    def _choose_home(self, storage: Storage, aliases: list[Tensor]) -> None:
        """The graph returns a fresh storage once, as a tensor that covers all of it."""
        root = storage.roots[0]
        holders = [self._holder(t) for t in aliases if t.grad_fn is not None]
        is_alone = len(aliases) == 1
        candidates = [t for t in aliases if is_alone and self._has_strides(t)]
        for home in [*candidates, *holders, *(t for t in aliases if not holders)]:
            geometry = self._recording.geometry_of(home)
            if id(home) not in self._places and (
                geometry.same_as(root.geometry) or _fills(geometry, root.geometry)
            ):
                break
        else:
            home, geometry = self._recording.tensor_at(storage, root), root.geometry
        place = self._add_value(home, home.grad_fn is not None, restrided=True)
        self._remember(home, place)
        self._homes[storage] = place, geometry
        self._unchecked[place] = geometry

    def _has_strides(self, tensor: Tensor) -> bool:
        value = geometry_of(self._recording.value_of(tensor))
        return same_sizes(value.stride, tensor.stride())

    def _output(self, item: Any) -> int:
        if isinstance(item, SYMBOLS):
            return self._add_value(item)
        if not isinstance(item, Tensor):
            self.known.append(item)
            return len(self.known) - 1
        if item.layout is not torch.strided:
            return self._add_value(item, item.grad_fn is not None)
        if id(item) in self._places:
            return self._places[id(item)]
        holder = self._holder(item)
        if item.grad_fn is None:
            base = base_of(item)
            is_known = id(base) in self._places and not self._is_elsewhere(base, item)
            # A write through a view of an input has to reach that input's history.
            place = self._view_of(item, base) if is_known else self._memory_of(item)
        elif holder is item:
            memory, value = self._memory_of(item), self._add_value(item, True)
            place = self._new_place()
            self.steps.append(epilogue.GiveHistory(place, memory, value))
        else:
            self._output(holder)
            place = self._view_of(item, holder)
        self._remember(item, place)
        return place

    def _is_elsewhere(self, first: Tensor, second: Tensor) -> bool:
        storage_of = self._recording.storage_of
        return storage_of(first) is not storage_of(second)

    def _view_of(self, tensor: Tensor, base: Tensor) -> int:
        source, geometry = self._places[id(base)], self._recording.geometry_of(base)
        self._check_strides(source)
        has_history = tensor.grad_fn is not None or not tensor.requires_grad
        return self._take_view(tensor, source, geometry, has_history)

    def _memory_of(self, tensor: Tensor) -> int:
        """A place for its elements, without history."""
        home, geometry = self._homes[self._recording.storage_of(tensor)]
        self._check_strides(home)
        detached = self._new_place()
        self.steps.append(epilogue.Detach(detached, home))
        return self._take_view(tensor, detached, geometry, True)

    def _check_strides(self, place: int) -> None:
        if (geometry := self._unchecked.pop(place, None)) is not None:
            window = self._window(geometry, geometry)
            self.steps.append(epilogue.Restride(place, window))

    def _take_view(
        self, tensor: Tensor, source: int, around: Geometry, has_history: bool
    ) -> int:
        window = self._window(self._recording.geometry_of(tensor), around)
        place = self._new_place()
        self.steps.append(epilogue.TakeView(place, source, window, has_history))
        return place

    def _window(self, geometry: Geometry, around: Geometry) -> Window:
        def number(size: Any) -> Any:
            if isinstance(size, int) or size.node.expr.is_number:
                return int(size)
            return epilogue.Symbol(self._add_value(size))

        origin = around.offset * around.dtype.itemsize
        return window_of(geometry, origin).with_numbers(number)

    def _add_value(
        self, item: Any, has_history: bool = False, restrided: bool = False
    ) -> int:
        place = self._new_place()
        self.values[place] = self._recording.value_of(item, restrided)
        if has_history:
            self.histories[place] = item
        return place

    def _remember(self, tensor: Tensor, place: int) -> None:
        self._places[id(tensor)] = place
        self._alive.append(tensor)

    def _new_place(self) -> int:
        self.known.append(None)
        return len(self.known) - 1


def _fills(geometry: Geometry, root: Geometry) -> bool:
    is_plain = geometry.dense and geometry.dtype is root.dtype
    if not is_plain or geometry.conj or geometry.neg:
        return False
    return surely(geometry.offset == root.offset) and surely(
        geometry.numel == root.extent
    )
