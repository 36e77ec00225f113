"""Whether tensors under PyTorch's pass have elements in common."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import compat
from ..compat import surely
from ..core.arguments import tensors_in
from ..core.checks import Unsupported, input_overlap_error, self_overlap_error
from ..core.geometry import geometry_of

# Below these, parts of a view that are apart may still be one element of the base.
_REPEATING = ("as_strided", "as_strided_", "_reshape_alias", "expand", "unfold")
_LEAVING = ("as_strided", "as_strided_", "_reshape_alias", "resize_", "slice_inverse")


def check_overlap(policy: str, targets: list[Any], inputs: list[Any]) -> None:
    written = tensors_in(targets)
    if policy != "fill" and any(
        t.layout is torch.strided and geometry_of(t).is_broadcast for t in written
    ):
        raise self_overlap_error()
    sources = [] if policy in ("unchecked", "fill", "store") else tensors_in(inputs)
    tensors = [*written, *sources]
    for first, second in sharing_storage(tensors):
        if second < len(written):
            _check_targets(tensors[first], tensors[second])
        elif first < len(written):
            _check_input(policy, tensors[first], tensors[second])


def sharing_storage(tensors: Sequence[Tensor]) -> Iterator[tuple[int, int]]:
    """Positions `i < j` of tensors that alias, in the program or below it."""
    if len(tensors) < 2:
        return
    groups: dict[int, list[int]] = {}
    for position, tensor in enumerate(tensors):
        for key in _storage_keys(tensor):
            groups.setdefault(key, []).append(position)
    pairs = (itertools.combinations(group, 2) for group in groups.values())
    yield from sorted(set(itertools.chain.from_iterable(pairs)))


def _storage_keys(tensor: Tensor) -> set[int]:
    wrapper = compat.wrapper_in(tensor)
    if wrapper is None:
        return {id(compat.owner_of(tensor))}
    keys = {compat.storage_key(wrapper.untyped_storage())}
    value = _value(wrapper)
    if compat.share_memory(value, value):
        keys.add(compat.storage_key(value.untyped_storage()))
    return keys


def _value(tensor: Tensor) -> Tensor:
    wrapper = compat.wrapper_in(tensor)
    value = tensor if wrapper is None else compat.from_functional_wrapper(wrapper)
    return compat.layers_of(value)[-1]


def _check_targets(first: Tensor, second: Tensor) -> None:
    if surely(first.numel() == 0) or surely(second.numel() == 0):
        return
    one, other = compat.wrapper_in(first), compat.wrapper_in(second)
    if one is not None and other is not None:
        if compat.is_alias_of(one, other) and _are_cut_apart(one, other):
            return
        # Views that are taken as copies leave no strides to compare.
        if not compat.share_memory(_value(one), _value(other)):
            raise Unsupported(
                "two of the tensors that it writes to have one base, and may overlap. Give"
                " each its own memory, or cut them apart along one dimension, with indices"
                " of one sign"
            )
    if geometry_of(_value(first)).shares_elements(geometry_of(_value(second))):
        raise Unsupported(
            "two of the tensors that it writes to overlap. Give each its own memory"
        )


def _check_input(policy: str, target: Tensor, source: Tensor) -> None:
    """Eager only compares tensors without gaps."""
    target, source = _value(target), _value(source)
    is_dense = torch.Tensor.is_contiguous
    if not (compat.share_memory(target, source) and is_dense(target)):
        return
    if is_dense(source) and geometry_of(target).shares_elements(geometry_of(source)):
        is_same = target.storage_offset() == source.storage_offset()
        if policy == "disjoint" or not (is_same and target.numel() == source.numel()):
            raise input_overlap_error()


def _are_cut_apart(first: Tensor, second: Tensor) -> bool:
    """Whether the chains of views part at two cuts of one dimension that do not meet."""
    one, other = compat.view_chain(first), compat.view_chain(second)
    if one is None or other is None or any(v[0] in _LEAVING for v in (*one, *other)):
        return False
    for view, other_view in zip(one, other, strict=False):
        if view != other_view:
            cuts = _cut(*view), _cut(*other_view)
            return cuts[0] is not None and cuts[1] is not None and _apart(*cuts)
        if view[0] in _REPEATING:
            break
    return False


# A dimension, a start, a stop and a step. Without a stop it runs to the end.
Cut = tuple[int, int, int | None, int]


def _cut(name: str, *fields: Any) -> Cut | None:
    if name == "slice_Tensor":
        dim, start, stop, step = fields
        return dim, start or 0, stop, step
    if name in ("select_int", "unbind_int"):
        dim, index = fields if name == "select_int" else fields[::-1]
        return dim, index, None if index == -1 else index + 1, 1
    if name == "split_Tensor":
        number, size, dim = fields
        return dim, number * size, (number + 1) * size, 1
    if name == "split_with_sizes":
        number, sizes, dim = fields
        return dim, sum(sizes[:number]), sum(sizes[: number + 1]), 1
    return None


def _apart(first: Any, second: Any) -> bool:
    """The size of the dimension is not known, so only indices of one sign compare."""

    def ends_before(stop: int | None, start: int) -> bool:
        return stop is not None and (stop < 0) == (start < 0) and stop <= start

    (dim, start, stop, step), (other_dim, other_start, other_stop, other_step) = (
        first,
        second,
    )
    interleave = (
        step == other_step
        and min(start, other_start) >= 0
        and (start - other_start) % step != 0
    )
    return bool(dim == other_dim) and bool(
        interleave or ends_before(stop, other_start) or ends_before(other_stop, start)
    )
