"""The same views in forms that XLA gets right."""

from __future__ import annotations

from typing import Any

import torch

from .steps import ALIAS, PERMUTE, SLICE, Step


def adapted(step: Step) -> Step:
    view, base = step.view, step.base
    # It lets no dimension of a scalar be named.
    if view.inverse in ("reshape", "view") and not base.size:
        return Step(ALIAS, (), base, base) if step.geometry.same_as(base) else step
    if view.name == SLICE.name and base.is_concrete:
        # It refuses a negative bound that lies before the start.
        dim, start, stop, stride = step.others
        start, stop, _ = slice(start, stop).indices(base.size[dim])
        return Step(view, (dim, start, max(start, stop), stride), base, step.geometry)
    if view.name == "aten::diagonal":
        return _Diagonal(view, step.others, base, step.geometry)
    return step


class _Diagonal(Step):
    """It is right only over the last two dimensions, in rising order."""

    __slots__ = ()

    def _order(self) -> list[int]:
        dims = range(len(self.base.size))
        last = [dims[dim] for dim in self.others[1:]]
        return [dim for dim in dims if dim not in last] + last

    def outputs(self, base: torch.Tensor, copies: bool) -> Any:
        permute, take = (v.copy if copies else v.op for v in (PERMUTE, self.view))
        return take(permute(base, self._order()), self.others[0], -2, -1)

    def _inverse(self, base: torch.Tensor, view: torch.Tensor, copies: bool) -> Any:
        order = self._order()
        moved = PERMUTE.copy(base, order)
        moved = self.view.inverse_op(moved, view, self.others[0], -2, -1)
        return PERMUTE.copy(moved, [order.index(dim) for dim in range(len(order))])
