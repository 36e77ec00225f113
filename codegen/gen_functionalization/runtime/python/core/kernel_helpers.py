"""Small steps of generated functions that need no state of a pass."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..compat.bindings import Overload
from .context import Context


def writes_any(flag: bool, *tensors: torch.Tensor | None) -> bool:
    return bool(flag) and any(tensor is not None for tensor in tensors)


def dtype_or(dtype: torch.dtype | None, target: torch.Tensor) -> torch.dtype:
    return target.dtype if dtype is None else dtype


def given_or(argument: Any, result: Any) -> Any:
    return result if argument is None else argument


def by_item(
    ctx: Context, kernel: Callable[..., Any], arguments: list[Any], lists: Sequence[int]
) -> None:
    """Run a kernel over lists one index at a time, so that each sees the earlier writes."""
    count = len(arguments[lists[0]])
    if any(len(arguments[position]) not in (0, count) for position in lists):
        raise RuntimeError("Tensor lists must have the same number of tensors")
    for index in range(count):
        item = list(arguments)
        for position in lists:
            whole = arguments[position]
            if isinstance(whole, torch.Tensor):
                item[position] = ctx.inline(torch.narrow, whole, 0, index, 1)
            else:
                item[position] = whole[index : index + 1]
        kernel(ctx, *item)


def copy_of_view(view: Overload, /, *args: Any, **kwargs: Any) -> Any:
    """The view, then a contiguous clone of each output."""
    changed = [i for i, a in enumerate(view._schema.arguments) if a.is_write]
    if changed:
        # An in-place view gets an alias to change, and may return nothing.
        alias = torch.ops.aten.alias.default(args[changed[0]])
        view(*args[: changed[0]], alias, *args[changed[0] + 1 :], **kwargs)
        return contiguous_clone(alias)
    outputs = view(*args, **kwargs)
    if isinstance(outputs, torch.Tensor):
        return contiguous_clone(outputs)
    return type(outputs)(map(contiguous_clone, outputs))


def copy_of_reshape(
    view: Overload, base: torch.Tensor, /, *args: Any, **kwargs: Any
) -> Any:
    """Cloning first lets the view take shapes that the strides of `base` rule out."""
    return view(contiguous_clone(base), *args, **kwargs)


def contiguous_clone(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)
