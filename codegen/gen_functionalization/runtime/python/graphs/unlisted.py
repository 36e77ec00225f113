"""Custom operators that write, and that no generated module knows.

They become `auto_functionalized`, which PyTorch's consumers know. It gives the kernel a copy of
each written argument, so the kernel cannot see that one overlaps another argument.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from ..compat.bindings import Overload
from ..compat.exporting import can_auto_functionalize
from ..compat.operators import name_of
from ..core.arguments import tensors_in
from ..core.checks import Unsupported
from ..core.library import Library, signature_of
from ..core.overlap import overlapping_tensors


def decompositions_for(
    ops: Iterable[Any], libraries: Sequence[Library]
) -> dict[Overload, Callable[..., Any]]:
    return {
        op: functools.partial(_call, op)
        for op in ops
        if can_auto_functionalize(op)
        and not any(name_of(op) in library.kernels for library in libraries)
    }


def _call(op: Overload, /, *args: Any, **kwargs: Any) -> Any:
    arguments = op._schema.arguments
    values = signature_of(op).flatten(args, kwargs)
    named = {a.name: value for a, value in zip(arguments, values, strict=True)}
    written = [named[a.name] for a in arguments if a.is_write]
    targets = tensors_in(written)
    others = tensors_in([named[a.name] for a in arguments if not a.is_write])
    if any(i < len(targets) for i, _ in overlapping_tensors([*targets, *others])):
        raise Unsupported(
            "a tensor that it writes to overlaps another of its arguments, and the graph"
            " would hide that from its kernel. Pass a clone() for the other, or generate a"
            " module for the operator and name that in libraries="
        )
    results = torch.ops.higher_order.auto_functionalized(op, **named)
    count = len(results) - len(written)
    for target, value in zip(targets, tensors_in(results[count:]), strict=True):
        target.copy_(value)
    # One that is tagged `inplace` or `out` returns its arguments.
    aliases = [result.alias_info for result in op._schema.returns]
    returned = written[: len(aliases)] if any(aliases) else results[:count]
    return returned[0] if count == 1 else tuple(returned)
