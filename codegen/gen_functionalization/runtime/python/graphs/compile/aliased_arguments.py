"""A custom operator that reads, through one argument, what it writes through another.

PyTorch gives the kernel a copy of each written base, and the old values for all else. If the
argument that it reads counts as written too, both are views of that one copy, as in eager.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from ...compat.operators import find_or_none, name_of, overloads_of
from ..hazards.accesses import Access
from ..hazards.rules import overlapping_arguments

_NAMESPACE = "gen_functionalization"


def with_aliases_written(node: fx.Node, writes: Sequence[Access]) -> Any:
    """The target for `node`."""
    names = {name for w in writes if w.op for name in overlapping_arguments(w)}
    if not names:
        return node.target
    op = writes[0].op
    names -= {argument.name for argument in op._schema.arguments if argument.is_write}
    if names and op not in overloads_of(node.target):
        raise NotImplementedError(
            f"functionalize: {name_of(op)} writes to a tensor that overlaps another of its"
            " arguments, inside a function that Dynamo does not look into. Call it"
            " directly, or pass a clone() for the other."
        )
    return _twin(op, tuple(sorted(names))) if names else node.target


@functools.cache
def _twin(op: Any, names: tuple[str, ...]) -> Any:
    name = f"{_NAMESPACE}::" + re.sub(r"\W+", "_", "_".join([name_of(op), *names]))
    if find_or_none(name) is None:
        schema = str(op._schema)
        schema = schema[schema.index("(") :]
        for index, argument in enumerate(names):
            pattern = rf"Tensor([?\[\]]* {argument}[,)=])"
            schema = re.sub(pattern, rf"Tensor(alias{index}!)\1", schema, count=1)
        torch.library.define(name, schema, tags=op.tags)
        torch.library.impl(name, "CompositeExplicitAutograd", op)
        torch.library.register_fake(name, op)
    return find_or_none(name)
