"""Mutations: eager's checks, and the write of a functional result."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ...compat.sizes import guard_or_false
from ...core.arguments import paired, tensors_in
from ...core.checks import (
    check_write,
    needs_no_resize,
    order_dependent_error,
)
from ...core.geometry import sizes_agree
from ...core.overlap import Region, check_input, check_regions, items_share_elements
from . import storage_kernels, values
from .handle import Handle
from .opaque import is_opaque
from .state import PassState

aten = torch.ops.aten


def check_overlap(
    state: PassState, policy: str, targets: list[Any], inputs: list[Any]
) -> None:
    if len(targets) == 1 and len(inputs) < 2 and type(targets[0]) is Handle:
        storage, node = state.locate(targets[0])
        source = inputs[0] if inputs else None
        is_simple = type(source) is Handle or not isinstance(source, (Tensor, list))
        if is_simple and not node.geometry.overlaps_itself:
            state.write_is_defined, state.write_is_uniform = True, False
            if type(source) is Handle and (other := state.locate(source))[0] is storage:
                check_input(policy, node.geometry, other[1].geometry)
            return
    state.write_is_defined = check_regions(policy, targets, inputs, _regions_in(state))
    state.write_is_uniform = _is_uniform(policy, tensors_in(inputs))


def _is_uniform(policy: str, inputs: list[Tensor]) -> bool:
    """A fill that no mask or index narrows, or a copy of one element."""
    if policy == "fill":
        return not inputs
    is_one = len(inputs) == 1 and guard_or_false(inputs[0].numel() == 1)
    return is_one and policy in ("store", "copy")


def items_overlap(state: PassState, targets: list[Any], inputs: list[Any]) -> bool:
    return items_share_elements(targets, inputs, _regions_in(state))


def regions_of(state: PassState, tensors: list[Tensor]) -> list[Region | None]:
    return [*map(_regions_in(state), tensors)]


def _regions_in(state: PassState) -> Any:
    def region_of(tensor: Tensor) -> Region | None:
        if is_opaque(tensor):
            return None
        storage, node = state.locate(tensor)
        return Region(storage, node.geometry)

    return region_of


def write(state: PassState, target: Any, value: Any, dtype: str) -> None:
    if not isinstance(target, Tensor):
        for pair in paired(target, value):
            write(state, *pair, dtype)
            state.locate(pair[0])[1].is_list_item = True
        return
    storage, node = state.locate(target)
    geometry = node.geometry
    if (
        not (
            value.shape == geometry.size
            if geometry.is_concrete and type(value) is Tensor
            else sizes_agree(value.shape, geometry.size)
        )
        or value.dtype is not geometry.dtype
        or value.device != storage.device
    ):
        check_write(target, value, dtype)
        if value.device != storage.device:
            value = aten._to_copy.default(value, device=storage.device)
        if value.dtype is not geometry.dtype:
            value = aten._to_copy.default(value, dtype=geometry.dtype)
    if not state.write_is_defined:
        state.write_is_defined = True
        raise order_dependent_error()
    state.store(target, storage, node, values.conformed(value, geometry))
    state.write_is_uniform = False


def assign(
    state: PassState, targets: Any, results: Any, dtype: str, resizes: bool = False
) -> None:
    # Nothing says what a custom operator fills with.
    state.write_is_uniform = False
    for target, result in paired(targets, results):
        value = state.read(result)
        if resizes and not needs_no_resize(value.shape, target.shape):
            check_write(target, value, dtype, resizes)
            storage_kernels.resize_for(state, target, state.geometry_of(result))
        write(state, target, value, dtype)
        state.locate(target)[1].is_list_item = type(targets) is list
