"""Eager calls of the in-place and out= operators, and what a kernel would do instead."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils._pytree import tree_map_only

from gen_functionalization.analysis.plan import Mutation, Source
from harness.aten_calls import calls_for, operator
from harness.recorded_calls import Call
from harness.tensors import faithful_copy, is_dense, tensors_in

from .rule_files import underived_plan


@functools.cache
def mutations() -> dict[str, Mutation]:
    """Those that the installed PyTorch has, together with their functional form."""
    return {
        op.name.local: op.kernel
        for op in underived_plan().operators
        if isinstance(op.kernel, Mutation)
        and operator(op.name)
        and operator(op.kernel.functional.name)
    }


def outs_of(op: OpOverload) -> list[str]:
    return [argument.name for argument in op._schema.arguments if argument.is_out]


def seeded(op: OpOverload, call: Call) -> Any:
    torch.default_generator.manual_seed(0)
    return op(**call)


def inputs_for(name: str, count: int) -> list[Call]:
    """Calls without their out= arguments."""
    op, functional = operator(name), operator(mutations()[name].functional.name)
    names = {argument.name for argument in op._schema.arguments}
    calls = calls_for(functional if outs_of(op) else op, count)
    return [{k: v for k, v in call.items() if k in names} for call in calls]


def with_outs(name: str, inputs: Call) -> Call:
    """Add out= tensors of the shapes and dtypes of the functional results."""
    op, mutation = operator(name), mutations()[name]
    if not outs_of(op):
        return inputs
    inputs = {key: value for key, value in inputs.items() if key not in outs_of(op)}
    results = _as_tuple(
        seeded(operator(mutation.functional.name), faithful_copy(inputs))
    )
    outs = {w.argument: results[w.result] for w in mutation.writes}
    return inputs | {key: _blank(outs[key]) for key in outs_of(op)}


def working_calls(name: str, count: int) -> Iterator[Call]:
    for inputs in inputs_for(name, count):
        try:
            call = with_outs(name, inputs)
            seeded(operator(name), faithful_copy(call))
        except Exception:
            continue
        if all(map(is_dense, tensors_in(call))):
            yield call


def retyped(tree: Any, old: torch.dtype | None, new: torch.dtype | None) -> Any:
    return tree_map_only(
        torch.Tensor, lambda t: t.to(new) if t.dtype == old else t, tree
    )


def _blank(result: Any) -> Any:
    if isinstance(result, list):
        return [_blank(item) for item in result]
    return torch.zeros(result.shape, dtype=result.dtype)


def _as_tuple(results: Any) -> tuple[Any, ...]:
    return results if isinstance(results, tuple) else (results,)


def functional_results(
    mutation: Mutation, call: Call, dtype_of_target: bool
) -> tuple[Any, ...]:
    """Call the functional form as the mutation's kernel does."""
    call, arguments = faithful_copy(call), {}
    for argument, source in zip(
        mutation.functional.arguments, mutation.sources, strict=True
    ):
        if dtype_of_target and source.argument == "dtype" and not call.get("dtype"):
            source = Source("dtype_of", target=mutation.writes[0].argument)
        if source.how == "value" and source.argument in call:
            arguments[argument.name] = call[source.argument]
        elif source.how.endswith("_of"):
            target = tensors_in(call[source.target])[0]
            arguments[argument.name] = getattr(target, source.how.removesuffix("_of"))
    return _as_tuple(seeded(operator(mutation.functional.name), arguments))
