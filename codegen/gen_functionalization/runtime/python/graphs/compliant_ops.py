"""Operators from `torch.library.custom_op` that write, and that no generated module knows.

PyTorch's compilers take them as `auto_functionalized`, so a program keeps working with us.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from ..compat.bindings import Overload
from ..compat.operators import name_of
from ..compat.tensors import is_alias_of
from ..compat.whole_graphs import can_auto_functionalize
from ..core.arguments import tensors_in
from ..core.checks import Unsupported
from ..core.geometry import geometry_of
from ..core.library import Library, signature_of
from .tidying import graphs_in, has_tag


def decompositions_for(
    program: fx.GraphModule, libraries: Sequence[Library]
) -> dict[Overload, Callable[..., Any]]:
    operators = {
        node.target
        for each in graphs_in(program)
        for node in each.graph.nodes
        if has_tag(node, torch.Tag.pt2_compliant_tag)
    }
    return {
        op: functools.partial(_call, op)
        for op in operators
        if not any(name_of(op) in library.kernels for library in libraries)
        if can_auto_functionalize(op)
    }


def _call(op: Overload, /, *args: Any, **kwargs: Any) -> Any:
    schema = op._schema
    values = signature_of(op).flatten(args, kwargs)
    named = {a.name: value for a, value in zip(schema.arguments, values, strict=True)}
    written = [named[a.name] for a in schema.arguments if a.alias_info]
    targets = tensors_in(written)
    for position, first in enumerate(targets):
        for second in targets[:position]:
            is_alias = is_alias_of(first, second)
            if is_alias and geometry_of(first).shares_elements(geometry_of(second)):
                raise Unsupported(
                    "two of the tensors that it writes to overlap. Give each its own memory"
                )
    results = torch.ops.higher_order.auto_functionalized(op, **named)
    count = len(results) - len(written)
    for target, value in zip(targets, tensors_in(results[count:]), strict=True):
        target.copy_(value)
    return results[0] if count == 1 else tuple(results[:count])
