"""Where the tensors under PyTorch's pass lie, for the rules on overlap."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..compat.autograd import owner_of
from ..compat.sizes import guard_or_false
from ..compat.tensors import storage_key
from ..compat.wrapper import (
    innermost_value,
    is_on_lazy_device,
    share_memory,
    view_steps,
    wrapper_in,
)
from ..core.arguments import tensors_in
from ..core.checks import Unsupported, order_dependent_error
from ..core.geometry import geometry_of
from ..core.overlap import Region, check_regions, items_share_elements


def check_overlap(policy: str, targets: list[Any], inputs: list[Any], /) -> None:
    if not check_regions(policy, targets, inputs, _region_of):
        raise order_dependent_error()
    for pair in _unplaced_aliases(tensors_in(targets)):
        if not _are_cut_apart(*pair):
            raise Unsupported(
                "two of the tensors that it writes to have one base, and may overlap. Give"
                " each its own memory, or cut them apart along one dimension, with indices"
                " of one sign"
            )


def items_overlap(targets: list[Any], inputs: list[Any], /) -> bool:
    if len(targets[0]) > 1 and any(_unplaced_aliases(tensors_in([targets, inputs]))):
        return True
    return items_share_elements(targets, inputs, _region_of)


def _region_of(tensor: Tensor) -> Region | None:
    if tensor.layout is not torch.strided or tensor.is_nested:
        return None
    if wrapper_in(tensor) is None:
        return Region(id(owner_of(tensor)), geometry_of(tensor))
    value = innermost_value(tensor)
    if is_on_lazy_device(value):
        return Region(id(value), geometry_of(tensor))
    return Region(storage_key(value.untyped_storage()), geometry_of(value))


def _unplaced_aliases(tensors: list[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
    """Wrappers of one base whose views are taken as copies, and so leave no strides."""
    groups: dict[int, list[Tensor]] = {}
    for wrapper in map(wrapper_in, tensors if len(tensors) > 1 else ()):
        if wrapper is None or wrapper.layout is not torch.strided:
            continue
        if not guard_or_false(wrapper.numel() == 0):
            key = storage_key(wrapper.untyped_storage())
            groups.setdefault(key, []).append(wrapper)
    for group in groups.values():
        first, *others = map(innermost_value, group)
        if not all(share_memory(first, other) for other in others):
            yield from itertools.combinations(group, 2)


def _are_cut_apart(first: Tensor, second: Tensor) -> bool:
    """Whether the chains of views part at two cuts of one dimension that do not meet."""
    chains = view_steps(first) or (), view_steps(second) or ()
    for one, other in zip(*chains, strict=False):
        if one.key != other.key:
            return bool(one.cut and other.cut and _apart(one.cut, other.cut))
        if one.may_repeat:
            break
    return False


def _apart(first: Any, second: Any) -> bool:
    """The size of the dimension is not known, so only indices of one sign compare."""

    def ends_before(stop: int | None, start: int) -> bool:
        return stop is not None and (stop < 0) == (start < 0) and stop <= start

    dim, start, stop, step = first
    other_dim, other_start, other_stop, other_step = second
    interleave = (
        step == other_step
        and min(start, other_start) >= 0
        and (start - other_start) % step != 0
    )
    return bool(dim == other_dim) and bool(
        interleave or ends_before(stop, other_start) or ends_before(other_stop, start)
    )
