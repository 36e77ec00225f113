"""What follows a mended graph on each call: writes to the inputs, and results that alias.

None of the results that the graph returns for a mended storage is an alias. Each step here works
on `known`, a list of the call's inputs, the graph's results, and what earlier steps made.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...compat.tensors import is_alias_of, set_data
from ...core.geometry import Geometry, make_geometry
from ...python_pass.boundary.outputs import TakeHistory

Step = Callable[[list[Any]], None]


class Epilogue(NamedTuple):
    """`results` and `outputs` are places in `known`: the graph's, and the program's."""

    size: int
    results: list[int]
    steps: list[Step]
    outputs: list[int]

    def __call__(self, inputs: Sequence[Any], values: Sequence[Any]) -> tuple[Any, ...]:
        known = [*inputs, *[None] * (self.size - len(inputs))]
        for place, value in zip(self.results, values, strict=True):
            known[place] = value
        for step in self.steps:
            step(known)
        return tuple([known[place] for place in self.outputs])


class Symbol(NamedTuple):
    """A size that differs between calls, by its place in `known`."""

    place: int


class Window(NamedTuple):
    """Where a tensor lies in another: `start` bytes after that one's first element."""

    size: tuple[Any, ...]
    stride: tuple[Any, ...]
    start: Any
    element_type: tuple[Any, ...]

    def with_numbers(self, convert: Callable[[Any], Any]) -> Window:
        size, stride = (tuple(map(convert, each)) for each in self[:2])
        return Window(size, stride, convert(self.start), self.element_type)

    def resolved(self, known: list[Any]) -> Window:
        return self.with_numbers(lambda n: known[n.place] if type(n) is Symbol else n)

    def of(self, source: Tensor) -> Tensor:
        key = torch.Size(self.size), self.stride, 0, *self.element_type
        first = source.storage_offset() * source.dtype.itemsize
        return make_geometry(key).view_of(source, first + self.start)


def window_of(geometry: Geometry, origin: Any) -> Window:
    """`origin` is the byte of the storage from which it is counted."""
    start = geometry.offset * geometry.dtype.itemsize - origin
    return Window(tuple(geometry.size), geometry.stride, start, geometry.element_type)


def with_history(memory: Tensor, history: Tensor) -> Tensor:
    """`memory` itself, which must be no view, with a gradient that goes to `history`."""
    with torch.enable_grad():
        result: Tensor = TakeHistory.apply(history, [memory])  # type: ignore[no-untyped-call, unused-ignore]
    return result


@dataclass
class Write:
    """A write that autograd does not record. `is_counted` bumps the version."""

    target: int
    value: int
    is_counted: bool

    def __call__(self, known: list[Any]) -> None:
        target, value = known[self.target], known[self.value]
        target = target.detach() if self.is_counted else target.data
        if target.shape != value.shape:
            target.resize_(value.shape)
        target.copy_(value.detach())


@dataclass
class CountWrite:
    target: int

    def __call__(self, known: list[Any]) -> None:
        torch.autograd.graph.increment_version(known[self.target])


@dataclass
class WriteWithHistory:
    target: int
    value: int

    def __call__(self, known: list[Any]) -> None:
        with torch.enable_grad():
            known[self.target].copy_(known[self.value])


@dataclass
class Restride:
    """A compiler may choose other strides, and views of the value rely on the traced ones."""

    value: int
    window: Window

    def __call__(self, known: list[Any]) -> None:
        value, window = known[self.value], self.window.resolved(known)
        pairs = zip(window.size, window.stride, value.stride(), strict=True)
        if any(size > 1 and wanted != actual for size, wanted, actual in pairs):
            with torch.enable_grad():
                blank = value.new_empty_strided(window.size, window.stride)
                known[self.value] = blank.copy_(value)


@dataclass
class Detach:
    result: int
    source: int

    def __call__(self, known: list[Any]) -> None:
        known[self.result] = known[self.source].detach()


@dataclass
class TakeView:
    result: int
    source: int
    window: Window
    has_history: bool

    def __call__(self, known: list[Any]) -> None:
        with torch.set_grad_enabled(self.has_history):
            window = self.window.resolved(known)
            known[self.result] = window.of(known[self.source])


@dataclass
class GiveHistory:
    result: int
    memory: int
    value: int

    def __call__(self, known: list[Any]) -> None:
        memory = known[self.memory].detach()
        known[self.result] = with_history(memory, known[self.value])


@dataclass
class Move:
    """An in-place view of an input, or `set_`. `source` lies where it is to be."""

    target: int
    source: int
    has_history: bool

    def __call__(self, known: list[Any]) -> None:
        target: Tensor = known[self.target]
        source: Tensor = known[self.source]
        if is_alias_of(target, source) and target.dtype is source.dtype:
            with torch.set_grad_enabled(self.has_history):
                target.as_strided_(
                    source.shape, source.stride(), source.storage_offset()
                )
        else:
            set_data(target, source)
