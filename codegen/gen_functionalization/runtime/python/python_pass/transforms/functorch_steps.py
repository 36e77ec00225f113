"""The same views in the forms that functorch differentiates and batches rightly."""

from __future__ import annotations

import torch
from torch import Tensor

from ...compat.functorch import is_batched, layers_of
from ..engine import values
from ..engine.handle import Handle
from ..engine.steps import RETYPE, SLICE, UNSQUEEZE, Step


def splits_or_joins_parts(step: Step) -> bool:
    """Whether the pass itself looks at flat complex memory as real, or the reverse."""
    first, second = step.base.dtype, step.geometry.dtype
    is_pair = (
        first.is_complex != second.is_complex and first.to_real() is second.to_real()
    )
    return step.view is RETYPE and is_pair


def with_other_parts(flat: Tensor) -> Tensor:
    """Unlike `view(dtype)`, this has derivatives."""
    if flat.is_complex():
        return torch.view_as_real(flat).reshape(-1)
    return torch.view_as_complex(values.repacked(flat).view(-1, 2))


def may_be_batched(*operands: Tensor) -> bool:
    layers = [layer for value in operands for layer in layers_of(value)]
    return any(is_batched(t) or type(t) is Handle for t in layers)


def as_slice(select: Step, view: Tensor, copies: bool) -> tuple[Step, Tensor]:
    """vmap's select_scatter writes each element many times, which multiplies its gradient."""
    dim, index = select.others
    start = index + select.base.size[dim] if index < 0 else index
    step = Step(SLICE, (dim, start, start + 1, 1), select.base, select.geometry)
    return step, (UNSQUEEZE.copy if copies else UNSQUEEZE.op)(view, dim)


def with_plain_bounds(step: Step) -> Step:
    """vmap's slice_scatter neither wraps nor clamps its bounds."""
    if step.view.name != SLICE.name or not step.base.is_concrete:
        return step
    dim, *bounds = step.others
    start, end, stride = slice(*bounds).indices(step.base.size[dim])
    return Step(SLICE, (dim, start, max(start, end), stride), step.base, step.geometry)
