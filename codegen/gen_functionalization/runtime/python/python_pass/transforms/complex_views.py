"""Views and inverses for a graph of complex tensors.

PyTorch has no complex derivative for the copying and scatter forms that these replace.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..engine import values
from ..engine.steps import SELECT, SLICE, VIEW, Step

aten = torch.ops.aten

_COPYING: dict[str, Callable[[Tensor], Tensor]] = {
    "aten::_conj": aten._conj_physical.default,
    "aten::_neg_view": aten.neg.default,
    "aten::view_as_complex": lambda parts: aten.complex.default(
        SELECT.copy(parts, -1, 0), SELECT.copy(parts, -1, 1)
    ),
}


def take(step: Step, base: Tensor) -> Tensor | None:
    """None where the usual copying form has a derivative."""
    if not step.geometry.dtype.is_complex:
        return None
    if step.view.name in (SELECT.name, SLICE.name):
        # Not `take`, whose derivative saves a base that the write-back may change.
        flat = VIEW.copy(base, [-1])
        value: Tensor = aten.index.Tensor(flat, [_positions(step, base)])
        return value
    form = _COPYING.get(step.view.name)
    return values.conformed(form(base), step.geometry) if form else None


def put_back(step: Step, base: Tensor, view: Tensor, copies: bool) -> Tensor | None:
    """None where the usual inverse has a derivative."""
    if not step.base.dtype.is_complex:
        return None
    if step.view.name in (SELECT.name, SLICE.name):
        value = aten.put.default(base, _positions(step, base), view)
    elif copies and step.view.inverse == "view":
        form = _COPYING.get(step.view.inverse_op.name)
        value = form(view) if form else None
    else:
        return None
    return None if value is None else values.conformed(value, step.base)


def _positions(step: Step, base: Tensor) -> Any:
    numbers = aten.arange.default(base.numel(), device=base.device)
    return step.outputs(VIEW.copy(numbers, base.shape), True)
