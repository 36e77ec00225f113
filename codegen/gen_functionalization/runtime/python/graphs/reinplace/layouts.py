"""The layouts of traced tensors. An answer is true only if it holds for all symbolic sizes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...compat.bindings import WeakTensorDict
from ...compat.fx_graphs import expression_of, is_fake_tensor
from ...compat.sizes import example_of, statically_known_true
from ...compat.tensors import is_zero_tensor
from ...core.geometry import Geometry, geometry_of, is_strided
from ...core.geometry import same_sizes as sizes_are_equal

# A stand-in for a size that depends on data, where only costs are compared.
_UNKNOWN_SIZE = 64

# What a symbolic geometry has worked out is too dear to throw away.
_geometries = WeakTensorDict()


def has_geometry(value: Any) -> bool:
    """Whether it is a tensor that its sizes and strides describe in full."""
    if type(value) not in (Tensor, torch.nn.Parameter) and not is_fake_tensor(value):
        return False
    return is_strided(value) and not (value.is_quantized or is_zero_tensor(value))


def geometry(tensor: Tensor) -> Geometry:
    found: Geometry | None = _geometries.get(tensor)
    if found is None:
        found = _geometries[tensor] = geometry_of(tensor, guards=False)
    return found


def key_of(tensor: Tensor) -> tuple[Any, ...]:
    own = geometry(tensor)
    return *map(expression_of, (*own.size, *own.stride, own.offset)), *own.element_type


def same_sizes(a: Sequence[Any], b: Sequence[Any]) -> bool:
    return sizes_are_equal(a, b, statically_known_true)


def same_type(a: Tensor, b: Tensor) -> bool:
    return a.dtype is b.dtype and a.device == b.device and same_sizes(a.shape, b.shape)


def same_layout(a: Tensor, b: Tensor) -> bool:
    """All but the offset."""
    return a is b or (a.device == b.device and geometry(a).same_layout(geometry(b)))


def same_offset(a: Tensor, b: Tensor) -> bool:
    return statically_known_true(a.storage_offset() == b.storage_offset())


def same_elements(a: Tensor, b: Tensor) -> bool:
    return same_offset(a, b) and same_layout(a, b)


def same_order(a: Tensor, b: Tensor) -> bool:
    """Whether the two step through memory alike, whatever their shapes."""

    def runs(tensor: Tensor) -> list[Any]:
        found: list[Any] = []
        for stride, size in geometry(tensor).long_dims:
            if found and statically_known_true(found[-2] == stride * size):
                found[-2:] = stride, found[-1] * size
            else:
                found += stride, size
        return found

    return same_sizes(runs(a), runs(b))


def cost_of(tensor: Tensor) -> int:
    """The bytes that a copy takes, at the traced sizes."""
    sizes = (example_of(size, _UNKNOWN_SIZE) for size in tensor.shape)
    return math.prod(sizes) * tensor.dtype.itemsize
