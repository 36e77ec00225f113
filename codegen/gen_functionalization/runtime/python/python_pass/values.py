"""Pure changes to the memory layout of a value, for operators that depend on it."""

from __future__ import annotations

import torch

from ..layout import Layout, contiguous_strides, same_sizes

aten = torch.ops.aten


def repacked(value: torch.Tensor) -> torch.Tensor:
    result: torch.Tensor = aten.clone.default(
        value, memory_format=torch.contiguous_format
    )
    return result


def contiguous(value: torch.Tensor) -> torch.Tensor:
    return value if value.is_contiguous() else repacked(value)


def conformed(value: torch.Tensor, layout: Layout) -> torch.Tensor:
    """A value is contiguous where eager's tensor is, and has no bit that eager's lacks."""
    if (
        (layout.contiguous and not value.is_contiguous())
        or (value.is_conj() and not layout.conj)
        or (value.is_neg() and not layout.neg)
    ):
        return repacked(value)
    return value


def canonical(value: torch.Tensor) -> torch.Tensor:
    """Fit to be seen as another dtype, which even asks about strides of single elements."""
    geometry = (*value.stride(), value.storage_offset())
    is_canonical = same_sizes(geometry, (*contiguous_strides(value.shape), 0))
    return value if is_canonical else repacked(value)


def has_strides(value: torch.Tensor, layout: Layout) -> bool:
    return layout.contiguous or same_sizes(value.stride(), layout.stride)


def restrided(value: torch.Tensor, layout: Layout) -> torch.Tensor:
    """With eager's strides, unless those overlap."""
    if has_strides(value, layout):
        return value
    if layout.overlaps_itself:
        return contiguous(value)
    blank = aten.empty_strided.default(
        layout.size, layout.stride, dtype=value.dtype, device=value.device
    )
    # Unlike aten.copy, this has derivatives. It keeps the strides of its first argument.
    result: torch.Tensor = aten.slice_scatter.default(blank, value)
    return result
