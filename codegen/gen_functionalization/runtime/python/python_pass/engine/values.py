"""Pure changes to the memory geometry of a value, for operators that depend on it."""

from __future__ import annotations

import torch

from ...compat.sizes import guard_or_false
from ...compat.tracing import tracer_drops_detach
from ...core.geometry import Geometry, contiguous_strides, geometry_of, same_sizes

aten = torch.ops.aten


def repacked(value: torch.Tensor) -> torch.Tensor:
    result: torch.Tensor = aten.clone.default(
        value, memory_format=torch.contiguous_format
    )
    return result


def contiguous(value: torch.Tensor) -> torch.Tensor:
    return value if value.is_contiguous() else repacked(value)


def without_history(value: torch.Tensor, copies: bool) -> torch.Tensor:
    """`detach` for a graph that may be differentiated, which `detach_copy` does not allow."""
    if not (copies or tracer_drops_detach()):
        return value.detach()
    plain = repacked(value) if value.is_conj() or value.is_neg() else value
    result: torch.Tensor = (aten.view_copy if copies else aten.view).dtype(
        plain, value.dtype
    )
    return result


def conformed(value: torch.Tensor, geometry: Geometry) -> torch.Tensor:
    """A value is contiguous where eager's tensor is, and has no bit that eager's lacks."""
    # PyTorch's own test may ask a tracer about sizes that it does not know.
    is_unknown = geometry.depends_on_data
    if (
        (
            geometry.contiguous
            and not (
                geometry_of(value).contiguous if is_unknown else value.is_contiguous()
            )
        )
        or (value.is_conj() and not geometry.conj)
        or (value.is_neg() and not geometry.neg)
    ):
        return repacked(value)
    return value


def canonical(value: torch.Tensor) -> torch.Tensor:
    """Fit to be seen as another dtype, which even asks about strides of single elements."""
    geometry = (*value.stride(), value.storage_offset())
    is_canonical = same_sizes(geometry, (*contiguous_strides(value.shape), 0))
    return value if is_canonical else repacked(value)


def has_strides(value: torch.Tensor, geometry: Geometry) -> bool:
    return geometry.contiguous or same_sizes(value.stride(), geometry.stride)


def restrided(value: torch.Tensor, geometry: Geometry) -> torch.Tensor:
    """With eager's strides, unless those overlap."""
    if has_strides(value, geometry):
        return value
    stride = _without_repeats(geometry) if geometry.overlaps_itself else geometry.stride
    if stride is None:
        return contiguous(value)
    blank = aten.empty_strided.default(
        geometry.size, stride, dtype=value.dtype, device=value.device
    )
    # Unlike aten.copy, this has derivatives. It keeps the strides of its first argument.
    result: torch.Tensor = aten.slice_scatter.default(blank, value)
    return result


def _without_repeats(geometry: Geometry) -> list[int] | None:
    """Strides that keep the padding of an expanded tensor's rows. None if it has none."""
    repeated = [guard_or_false(stride == 0) for stride in geometry.stride]
    size = [1 if each else n for each, n in zip(repeated, geometry.size, strict=True)]
    rest = geometry.reshaped(size, geometry.stride, 0)
    if rest.dense or rest.overlaps_itself:
        return None
    strides = list(geometry.stride)
    reach = strides[rest.order[0]] * size[rest.order[0]]
    for dim in reversed(range(len(size))):
        if repeated[dim]:
            strides[dim], reach = reach, reach * geometry.size[dim]
    return strides


def in_format(value: torch.Tensor, geometry: Geometry) -> torch.Tensor:
    """With strides from which a kernel takes the memory format that it does in eager."""
    if not geometry.is_channels_last:
        return restrided(value, geometry)
    if geometry_of(value).is_channels_last:
        return value
    last = torch.channels_last if value.dim() == 4 else torch.channels_last_3d
    result: torch.Tensor = aten.clone.default(value, memory_format=last)
    return result
