"""Steps for the out= forms that do more than store the functional form's result."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .arguments import paired
from .context import Context

aten = torch.ops.aten


def with_dtype_of(ctx: Context, argument: Tensor, out: Tensor) -> Any:
    """Where `out` cannot hold the argument, the operator itself decides."""
    if argument.dtype == out.dtype or not torch.can_cast(argument.dtype, out.dtype):
        return argument
    return ctx.call(aten._to_copy.default, argument, dtype=out.dtype)


def with_shape_of(ctx: Context, argument: Tensor, out: Tensor) -> Any:
    if argument.shape == out.shape:
        return argument
    shape = torch.broadcast_shapes(argument.shape, out.shape)
    return ctx.call(aten.expand_copy.default, argument, shape)


def stored(ctx: Context, how: str, out: Any, result: Any) -> Any:
    """What eager leaves in `out`. `how` is the value of the rule `stores`."""
    if not isinstance(out, Tensor):
        return [stored(ctx, how, *pair) for pair in paired(out, result)]
    if how == "clone":
        return ctx.call(aten.clone.default, result)
    if result.shape == out.shape:
        return result
    if how == "reshaped" and result.numel() == out.numel():
        return ctx.call(aten.view_copy.default, result, out.shape)
    if how == "contiguous" and not result.is_contiguous():
        layout = torch.contiguous_format
        return ctx.call(aten.clone.default, result, memory_format=layout)
    return result
