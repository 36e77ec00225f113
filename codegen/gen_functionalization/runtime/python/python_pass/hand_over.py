"""While aten is registered, `torch.func.functionalize` runs its function under this pass.

What PyTorch's own pass can run must still run. So a subclass that only it takes stays there,
and a custom operator that no registered module lists is served from its schema.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..compat.bindings import tree_map
from ..compat.dispatch import disabled_torch_function, has_python_key, no_dispatch
from ..compat.operators import (
    composite_kernel,
    find,
    find_or_none,
    has_kernel,
    schema_text,
)
from ..compat.registrations import has_authors_autograd
from ..compat.wrapper import call_on_wrappers, share_memory
from ..core.arguments import map_tensors, tensors_in, with_tensors
from ..core.checks import Unsupported
from ..core.context import Context
from ..core.geometry import geometry_of
from ..core.library import Kernel, Library, Op
from ..custom_ops.declared import DeclaredOp
from ..custom_ops.kernels import run_on_copies
from ..custom_ops.module_library import ModuleLibrary, for_the_pass
from .functionalize import functionalize


def hand_over(
    fn: Callable[..., Any], remove: str, libraries: list[Library], inputs: list[Any]
) -> Callable[..., Any] | None:
    unusual = [tensor for tensor in tensors_in(inputs) if _has_torch_function(tensor)]
    if any(map(has_python_key, unusual)):
        return None
    pure = functionalize(fn, [_UNLISTED, *map(for_the_pass, libraries)], remove, None)

    def on_plain_tensors(*args: Any, **kwargs: Any) -> Any:
        """PyTorch's wrappers hide such a subclass too."""
        args, kwargs = tree_map(_without_torch_function, (args, kwargs))
        return pure(*args, **kwargs)

    return on_plain_tensors if unusual else pure


def _has_torch_function(tensor: Tensor) -> bool:
    own: Any = type(tensor).__torch_function__
    usual = disabled_torch_function, vars(Tensor)["__torch_function__"].__func__
    return getattr(own, "__func__", own) not in usual


def _without_torch_function(item: Any) -> Any:
    is_unusual = isinstance(item, Tensor) and _has_torch_function(item)
    return item.as_subclass(Tensor) if is_unusual else item


class _UnlistedKernels(dict[str, Kernel]):
    """Kernels for the operators that write or alias, made when the pass first meets one."""

    def __contains__(self, name: Any) -> bool:
        op = find_or_none(name)
        if op is None or composite_kernel(op) or torch.Tag.inplace_view in op.tags:
            return False
        is_mutation = op._schema.is_mutable and op.namespace != "prims"
        return is_mutation or (op.is_view and has_kernel(op, "Functionalize"))

    def __missing__(self, name: str) -> Kernel:
        def function(ctx: Context, *values: Any) -> Any:
            return _call_unlisted(op, ctx, list(values))

        op = DeclaredOp(Kernel("plain", schema_text(find(name)), function))
        return op.kernel


_UNLISTED = ModuleLibrary()
_UNLISTED.kernels = _UnlistedKernels()


def _call_unlisted(op: DeclaredOp, ctx: Context, values: list[Any]) -> Any:
    overload, tensors = op.overload, tensors_in(values)
    is_recorded = torch.is_grad_enabled() and any(t.requires_grad for t in tensors)
    if is_recorded and not has_authors_autograd(overload, tensors[0].device):
        raise Unsupported(
            "its gradient would be lost. Give it an Autograd kernel, or generate a Python"
            " module for it with this release, and call its register()"
        )
    if overload.is_view:
        return _as_strided_views(op, ctx, values)
    if not has_kernel(overload, "Functionalize"):
        return run_on_copies(op, ctx, values, op.layout(ctx, values))
    results, changes = ctx.inline(
        call_on_wrappers, lambda *given: op(*with_tensors(values, given)), tensors
    )
    for tensor, value in changes:
        ctx.assign(tensor, value, "cast", resizes=True)
    return results


def _as_strided_views(op: Op, ctx: Context, values: Any) -> Any:
    tensors = tensors_in(values)
    geometries = [geometry_of(tensor) for tensor in tensors]
    with no_dispatch():
        blanks = [geometry.scratch() for geometry in geometries]
        views = op(*with_tensors(values, blanks))

    def taken(view: Tensor) -> Any:
        for tensor, blank in zip(tensors, blanks, strict=True):
            if share_memory(view, blank):
                return ctx.inline(geometry_of(view).view_of, tensor)
        raise Unsupported(
            "it copies here. Generate a Python module for it, and register that"
        )

    return map_tensors(taken, views)
