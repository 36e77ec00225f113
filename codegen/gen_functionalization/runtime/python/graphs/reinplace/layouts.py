"""Facts about where tensors lie. Each is true only if it holds for all symbolic sizes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...compat.fx_graphs import expression_of, is_fake_tensor, proven
from ...compat.sizes import example_of
from ...compat.tensors import is_zero_tensor
from ...core.geometry import geometry_of

# A stand-in for a size that depends on data, where only costs are compared.
_UNKNOWN_SIZE = 64


def is_plain(value: Any) -> bool:
    """A tensor that its sizes and strides describe in full."""
    if type(value) not in (Tensor, torch.nn.Parameter) and not is_fake_tensor(value):
        return False
    is_special = value.is_nested or value.is_quantized or is_zero_tensor(value)
    return value.layout is torch.strided and not is_special


def key_of(tensor: Tensor) -> tuple[Any, ...]:
    numbers = (*tensor.shape, *tensor.stride(), tensor.storage_offset())
    return *map(expression_of, numbers), *_element_type(tensor)


def _element_type(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.dtype, tensor.device, tensor.is_conj(), tensor.is_neg()


def has_bits(tensor: Tensor) -> bool:
    return tensor.is_conj() or tensor.is_neg()


def equal(a: Sequence[Any], b: Sequence[Any]) -> bool:
    return len(a) == len(b) and all(proven(x == y) for x, y in zip(a, b, strict=True))


def same_type(a: Tensor, b: Tensor) -> bool:
    return a.dtype is b.dtype and a.device == b.device and equal(a.shape, b.shape)


def same_layout(a: Tensor, b: Tensor) -> bool:
    """All but the offset."""
    if a is b:
        return True
    if _element_type(a) != _element_type(b) or not equal(a.shape, b.shape):
        return False
    dims = zip(a.shape, a.stride(), b.stride(), strict=True)
    return is_empty(a) or all(proven(x == y) or proven(n == 1) for n, x, y in dims)


def same_elements(a: Tensor, b: Tensor) -> bool:
    """For two tensors on one storage."""
    return same_layout(a, b) and proven(a.storage_offset() == b.storage_offset())


def is_empty(tensor: Tensor) -> bool:
    return any(proven(size == 0) for size in tensor.shape)


def order_of(tensor: Tensor) -> list[int]:
    """The dimensions from the outermost in memory to the innermost, at the traced sizes."""
    if is_contiguous(tensor):
        return list(range(tensor.dim()))
    strides = [example_of(stride, _UNKNOWN_SIZE) for stride in tensor.stride()]
    return sorted(range(tensor.dim()), key=lambda dim: -strides[dim])


def _steps(tensor: Tensor, order: Sequence[int]) -> list[tuple[Any, Any]]:
    """Stride and size of each dimension that may have several elements, innermost first."""
    sizes, strides = tensor.shape, tensor.stride()
    return [(strides[d], sizes[d]) for d in order[::-1] if not proven(sizes[d] == 1)]


def _is_packed(steps: list[tuple[Any, Any]]) -> bool:
    packed = padded = 1
    for stride, size in steps:
        # PyTorch's strides count a size that may be zero as at least one.
        if not (proven(stride == packed) or proven(stride == padded)):
            return False
        packed, padded = packed * size, padded * torch.sym_max(size, 1)
    return True


def is_contiguous(tensor: Tensor) -> bool:
    return is_empty(tensor) or _is_packed(_steps(tensor, range(tensor.dim())))


def is_dense(tensor: Tensor) -> bool:
    """No gaps and no repeats, in any order of dimensions."""
    return is_empty(tensor) or _is_packed(_steps(tensor, order_of(tensor)))


def may_repeat(tensor: Tensor) -> bool:
    """Whether two of its elements may be one in memory."""
    if is_dense(tensor):
        return False
    reach = 0
    for stride, size in _steps(tensor, order_of(tensor)):
        if not proven(stride > reach):
            return True
        reach = reach + stride * (size - 1)
    return False


def extent(sizes: Sequence[Any], strides: Sequence[Any]) -> Any:
    return 1 + sum(s * (n - 1) for n, s in zip(sizes, strides, strict=True))


def span(tensor: Tensor) -> tuple[Any, Any]:
    """In bytes, from the start of the storage."""
    start, width = tensor.storage_offset(), tensor.dtype.itemsize
    length = (
        tensor.numel() if is_dense(tensor) else extent(tensor.shape, tensor.stride())
    )
    return start * width, (start + length) * width


def covers(outer: Tensor, inner: Tensor) -> bool:
    """For two tensors on one storage: whether `outer` has every element of `inner`."""
    if same_elements(outer, inner) or is_empty(inner):
        return True
    if not is_dense(outer):
        return False
    (start, end), (first, last) = span(outer), span(inner)
    return proven(start <= first) and proven(last <= end)


def is_concrete(tensor: Tensor) -> bool:
    numbers = (*tensor.shape, *tensor.stride(), tensor.storage_offset())
    return all(type(number) is int for number in numbers)


def are_apart(a: Tensor, b: Tensor) -> bool:
    """For two tensors on one storage: whether they have no element in common."""
    if is_concrete(a) and is_concrete(b):
        return not geometry_of(a).shares_elements(geometry_of(b))
    (start, end), (first, last) = span(a), span(b)
    return proven(end <= first) or proven(last <= start)


def cost_of(tensor: Tensor) -> int:
    """The bytes that a copy takes, at the traced sizes."""
    sizes = (example_of(size, _UNKNOWN_SIZE) for size in tensor.shape)
    return math.prod(sizes) * tensor.dtype.itemsize
