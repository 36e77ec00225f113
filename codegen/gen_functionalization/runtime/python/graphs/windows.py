"""Where one tensor lies in the memory of another, and how to take it from there."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..compat.whole_graphs import negated_view
from ..core.geometry import Geometry


class Window(NamedTuple):
    """`start` counts bytes from the other tensor's first element, wherever that lies."""

    size: tuple[Any, ...]
    stride: tuple[Any, ...]
    start: Any
    dtype: torch.dtype
    conj: bool = False
    neg: bool = False

    def with_numbers(self, convert: Callable[[Any], Any]) -> Window:
        size, stride = (tuple(map(convert, each)) for each in self[:2])
        return Window(size, stride, convert(self.start), *self[3:])


def window_of(geometry: Geometry, origin: Any) -> Window:
    """`origin` is the byte of the storage from which the window is counted."""
    size, stride, offset, dtype, conj, neg = geometry.key
    return Window(
        tuple(size), tuple(stride), offset * dtype.itemsize - origin, dtype, conj, neg
    )


def view_at(source: Tensor, window: Window) -> Tensor:
    """A view of `source`, through which gradients flow wherever eager's could."""
    size, stride, start, dtype, conj, neg = window
    start = start + source.storage_offset() * source.dtype.itemsize
    view = _toggled(source, source.is_conj(), source.is_neg())
    if view.dtype is not dtype and view.dtype.to_real() is dtype:
        view = torch.view_as_real(view)
    if view.dtype is not dtype and view.dtype is dtype.to_real():
        doubled = [2 * step for step in stride]
        offset = start // view.dtype.itemsize
        view = torch.view_as_complex(view.as_strided([*size, 2], [*doubled, 1], offset))
    else:
        if view.dtype is not dtype:
            view = view.as_strided([0], [1], 0).view(dtype)
        view = view.as_strided(size, stride, start // dtype.itemsize)
    return _toggled(view, conj, neg)


def _toggled(tensor: Tensor, conj: bool, neg: bool) -> Tensor:
    tensor = tensor.conj() if conj else tensor
    return negated_view(tensor) if neg else tensor


class _WithHistory(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, history: Tensor, memory: list[Tensor]) -> Tensor:
        ctx.set_materialize_grads(False)
        return memory[0]

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        return gradients[0], None


def with_history(memory: Tensor, history: Tensor) -> Tensor:
    """`memory` itself, which must be no view, with a gradient that goes to `history`."""
    with torch.enable_grad():
        result: Tensor = _WithHistory.apply(history, [memory])  # type: ignore[no-untyped-call, unused-ignore]
    return result
