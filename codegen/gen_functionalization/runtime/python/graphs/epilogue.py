"""What follows a compiled graph on each call: writes to the inputs, and results that alias.

The graph itself mutates nothing, and none of its results is an alias. Each step here works
on `known`, a list of the call's inputs, the graph's results, and what earlier steps made.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..compat.tensors import is_alias_of, set_data
from .windows import Window, view_at, with_history

Step = Callable[[list[Any]], None]


class Symbol(NamedTuple):
    """A size that differs between calls, by its place in `known`."""

    place: int


def _resolved(window: Window, known: list[Any]) -> Window:
    return window.with_numbers(lambda n: known[n.place] if type(n) is Symbol else n)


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
        value, window = known[self.value], _resolved(self.window, known)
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
            window = _resolved(self.window, known)
            known[self.result] = view_at(known[self.source], window)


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
