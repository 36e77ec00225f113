"""Selects and slices whose bounds depend on data, where no kernel may ask how they compare."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import torch

from ...compat.sizes import assume, depends_on_data, guard_or_false
from ...core.geometry import Geometry


def depend_on_data(base: Geometry, arguments: Sequence[Any]) -> bool:
    return base.depends_on_data or any(map(depends_on_data, arguments))


def has_step(arguments: Sequence[Any]) -> bool:
    return len(arguments) == 4 and not guard_or_false(arguments[3] == 1)


def normalized(base: Geometry, dim: int, start: Any, *slicing: Any) -> tuple[Any, ...]:
    """The same arguments, with bounds that the tracer knows to be in order and in range."""
    length = base.size[dim]
    if not slicing:
        _in_order(-length, start, length - 1)
        index = start if guard_or_false(start >= 0) else start % length
        _in_order(0, index, length - 1)
        assume(-1 - index < length)  # The form in which select asks.
        return dim, index
    stop, step = slicing
    start = 0 if start is None else _clamped(_from_the_start(start, length), 0, length)
    if stop is None or (type(stop) is int and stop >= sys.maxsize):
        stop = length
    else:
        stop = _clamped(_from_the_start(stop, length), start, length)
    if not guard_or_false(step == 1):
        # The tracer knows that the size is not negative only from its form.
        stop = start + torch.sym_max(stop - start, 0)
    _in_order(0, start, stop, length)
    return dim, start, stop, step


def geometry_of_cut(base: Geometry, *arguments: Any) -> Geometry:
    dim, start, *slicing = normalized(base, *arguments)
    size, stride = list(base.size), list(base.stride)
    offset = base.offset + start * stride[dim]
    if slicing:
        stop, step = slicing
        size[dim], stride[dim] = (stop - start + step - 1) // step, stride[dim] * step
    else:
        del size[dim], stride[dim]
    return base.reshaped(size, stride, offset)


def _from_the_start(index: Any, length: Any) -> Any:
    if guard_or_false(index >= 0):
        return index
    is_negative = 1 if guard_or_false(index < 0) else _clamped(-index, 0, 1)
    return index + is_negative * length


def _clamped(number: Any, low: Any, high: Any) -> Any:
    number = number if guard_or_false(number >= low) else torch.sym_max(number, low)
    return number if guard_or_false(number <= high) else torch.sym_min(number, high)


def _in_order(*numbers: Any) -> None:
    for place, low in enumerate(numbers):
        for high in numbers[place + 1 :]:
            assume(low <= high)
