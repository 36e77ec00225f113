"""The tensors among an operator's arguments and results."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor

from ..compat.bindings import Overload
from .geometry import geometry_of, is_strided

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


def clone_with_strides(tensor: Tensor) -> Tensor:
    """A kernel may depend on the strides of what it is given, gaps included."""
    if tensor.is_quantized or not is_strided(tensor):
        return tensor.clone()
    geometry = geometry_of(tensor)
    if geometry.contiguous or geometry.may_overlap_itself:
        return tensor.clone()
    return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)


def paired(targets: Any, results: Any) -> Iterator[tuple[Tensor, Tensor]]:
    """Each written tensor with its result. An absent tensor has none."""
    if targets is None or results is None:
        return
    if isinstance(targets, Tensor):
        yield targets, results
        return
    if len(targets) != len(results):
        raise RuntimeError(
            f"Expected {len(results)} tensors to write to, got {len(targets)}"
        )
    for pair in zip(targets, results, strict=True):
        yield from paired(*pair)
