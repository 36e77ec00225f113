"""Running a generated kernel, with the care that a schema cannot ask for."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..compat.functorch import is_functional_wrapper
from ..compat.operators import composite_kernel, takes_numbers_as_tensors
from ..compat.wrapper import below_functionalization, is_on_lazy_device
from ..core.arguments import as_list, as_result, map_tensors, tensors_in
from ..core.checks import Unsupported
from ..core.context import Context
from ..wrapper.context import WrapperContext
from .declared import DeclaredOp
from .dry_run import detaches, works_on_memory
from .variants import require_schema


def run_kernel(op: DeclaredOp, ctx: Context, *values: Any) -> Any:
    arguments = list(values)
    try:
        is_derivable = op.is_custom and op.kernel.kind == "mutation"
        if is_derivable and (layout := op.layout(ctx, arguments)):
            return run_on_copies(op, ctx, arguments, layout)
        result = op.kernel.function(ctx, *values)
    except Unsupported as why:
        raise why.naming(op.name) from None
    if op.view is not None and detaches(op, arguments):
        return ctx.inline(map_tensors, Tensor.detach, result)
    return result


def run_on_copies(
    op: DeclaredOp, ctx: Context, values: list[Any], layout: list[int]
) -> Any:
    """Call a form that is derived from the schema alone, and write its results."""
    form = op.with_layout
    overload = form.variant.overload
    results = as_list(overload, ctx.call(overload, *values, layout))
    for at, result in zip(form.places_in(values), results, strict=True):
        if at in op.written_in(values):
            ctx.assign(values[at], result, "cast", resizes=True)
    pairs = zip(form.returned_in(values), results, strict=False)
    return as_result([result if at is None else values[at] for at, result in pairs])


def run_on_wrappers(op: DeclaredOp, values: list[Any]) -> Any:
    """What a Functionalize kernel does."""
    overload, tensors, ctx = op.overload, tensors_in(values), WrapperContext()
    if not op.matches():
        require_schema(overload, op.kernel.schema)
    values = _numbers_as_tensors(op, values, tensors)
    wrappers, targets = [*filter(is_functional_wrapper, tensors)], op.targets(values)
    if tensors and not wrappers:
        with below_functionalization():
            return op(*values)
    # Copying out of a lazy device is how its values reach ordinary tensors.
    is_to_host = targets and not any(map(is_functional_wrapper, targets))
    if is_to_host and all(map(is_on_lazy_device, wrappers)):
        args, kwargs = op.signature.split(values)
        return ctx.compute(overload, *args, **kwargs)
    if op.kernel.kind == "view" and composite_kernel(overload):
        return ctx.decompose(overload, *values)
    is_decomposed = op.is_custom and op.kernel.kind == "composite"
    if is_decomposed and targets and works_on_memory(op, values):
        return run_on_copies(op, ctx, values, op.layout(ctx, values))
    return run_kernel(op, ctx, *values)


def _numbers_as_tensors(
    op: DeclaredOp, values: list[Any], tensors: list[Tensor]
) -> list[Any]:
    """A number that C++ wrapped reaches Python bare, and few operators take it back."""
    if not tensors or takes_numbers_as_tensors(op.overload):
        return values

    def restored(value: Any, argument: Any) -> Any:
        is_number = isinstance(value, int | float | complex)
        if not is_number or str(argument.type) != "Tensor":
            return value
        with below_functionalization():
            dtype = torch.result_type(tensors[0], value)
            return torch.scalar_tensor(value, dtype=dtype)

    return list(map(restored, values, op.schema.arguments))
