"""The tensors among an operator's arguments and results, and the memory that they cover."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from . import torch_private as private
from .torch_private import Overload, surely

_ON_LIST_ITEMS = re.compile(r"Tensor\(([\w$|]+)[^()]*\)\??\[\d*\](?!\()")


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    items = value.values() if isinstance(value, dict) else value
    if not isinstance(value, list | tuple | dict):
        return []
    return [tensor for item in items for tensor in tensors_in(item)]


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    if isinstance(value, Tensor):
        return function(value)
    if type(value) in (list, tuple):
        return type(value)([map_tensors(function, item) for item in value])
    if type(value) is dict:
        return {key: map_tensors(function, item) for key, item in value.items()}
    return value


def with_tensors(value: Any, tensors: Iterable[Any]) -> Any:
    """`value` with `tensors` in place of its own, in order."""
    remaining = iter(tensors)
    return map_tensors(lambda _: next(remaining), value)


def as_list(op: Overload, result: Any) -> list[Any]:
    """One item for each return of `op`."""
    count = len(op._schema.returns)
    return [result] if count == 1 else list(result or ())


def as_result(items: Sequence[Any]) -> Any:
    return tuple(items) if len(items) > 1 else next(iter(items), None)


def returned_arguments(schema: Any) -> list[int | None]:
    """For each return, the position of the mutated argument that it is, if any."""
    before, _, after = str(schema).rpartition(") -> ")
    sets = _alias_sets(schema.arguments, before)
    written = {sets[i]: i for i, a in enumerate(schema.arguments) if a.is_write}
    return [written.get(each) for each in _alias_sets(schema.returns, after)]


def _alias_sets(items: Sequence[Any], text: str) -> list[frozenset[str] | None]:
    """Python is not shown the sets of `Tensor(a!)[]`, so those are read from the text."""
    labels = iter(_ON_LIST_ITEMS.findall(text))
    return [
        (
            frozenset(item.alias_info.before_set or next(labels, "").split("|"))
            if item.alias_info
            else None
        )
        for item in items
    ]


def is_differentiable(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def is_broadcast(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and any(
        surely(stride == 0) and surely(size > 1) and surely(tensor.numel() > 0)
        for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )


def may_repeat(tensor: Tensor) -> bool:
    """False if the strides alone show that no two elements share memory."""
    steps = [
        (stride, size)
        for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
        if not surely(size <= 1)
    ]
    reach = 0
    while steps:
        least = next(
            (s for s in steps if all(surely(s[0] <= other[0]) for other in steps)), None
        )
        if least is None or not surely(least[0] > reach):
            return True
        steps = [step for step in steps if step is not least]
        reach += least[0] * (least[1] - 1)
    return False


def repeats_elements(tensor: Tensor) -> bool:
    if not tensor.numel() or not may_repeat(tensor):
        return False
    with private.silently():
        marks = torch.zeros(_span(tensor)[1], dtype=torch.bool, device="cpu")
        _bytes_of(tensor, marks).fill_(True)
        return bool(marks.sum() < tensor.numel() * tensor.element_size())


def share_elements(first: Tensor, second: Tensor) -> bool:
    """For tensors on one storage."""
    if surely(first.numel() == 0) or surely(second.numel() == 0):
        return False
    (start, end), (other_start, other_end) = _span(first), _span(second)
    if end <= other_start or other_end <= start:
        return False
    if first.is_contiguous() and second.is_contiguous():
        return True
    with private.silently():
        marks = torch.zeros(int(max(end, other_end)), dtype=torch.bool, device="cpu")
        _bytes_of(first, marks).fill_(True)
        return bool(_bytes_of(second, marks).any())


def _span(tensor: Tensor) -> tuple[Any, Any]:
    pairs = zip(tensor.shape, tensor.stride(), strict=True)
    first, width = tensor.storage_offset(), tensor.element_size()
    return first * width, (first + 1 + sum((n - 1) * s for n, s in pairs)) * width


def _bytes_of(tensor: Tensor, storage: Tensor) -> Tensor:
    width = tensor.element_size()
    return storage.as_strided(
        [*map(int, tensor.shape), width],
        [*(int(stride) * width for stride in tensor.stride()), 1],
        int(tensor.storage_offset()) * width,
    )


def clone_with_strides(tensor: Tensor) -> Tensor:
    """A kernel may depend on the strides of what it is given, gaps included."""
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        return tensor.clone()
    if _is_surely_contiguous(tensor) or may_repeat(tensor):
        return tensor.clone()
    return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)


def _is_surely_contiguous(tensor: Tensor) -> bool:
    expected = 1
    for size, stride in zip(tensor.shape[::-1], tensor.stride()[::-1], strict=True):
        if not (surely(stride == expected) or surely(size == 1)):
            return False
        expected *= size
    return True
