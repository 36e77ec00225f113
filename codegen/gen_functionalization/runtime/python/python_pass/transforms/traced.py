"""The pass where what it emits is differentiated: in a graph, or under a transform."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...compat import Overload
from ...core.arguments import tensors_in
from ...core.library import View
from ..boundary.running import RunningPass
from ..engine import calls, mutations, values, views
from ..engine.aliases import Storage
from ..engine.steps import Step

aten = torch.ops.aten


class TracedPass(RunningPass):
    """Where the tensors require grad, it emits only what has a derivative."""

    _detaches_history = False

    def view(self, record: View, *args: Any) -> Any:
        if record.inverse == "detach" and self.may_differentiate(args[record.base]):
            self._detaches_history = True
        return views.view(self, record, *args)

    def take(self, step: Step, base: Tensor) -> Tensor:
        if self._detaches_history and self.copies and step.view.inverse == "detach":
            return values.without_history(base, copies=True)
        return super().take(step, base)

    def compute(self, op: Overload, /, *args: Any, **kwargs: Any) -> Any:
        other = _WITH_DERIVATIVE.get(op)
        if other is not None and self.may_differentiate(*tensors_in(args)):
            return other(self, *args, **kwargs)
        return calls.compute(self, op, *args, **kwargs)

    def check_overlap(self, policy: str, targets: list[Any], inputs: list[Any]) -> None:
        mutations.check_overlap(self, policy, targets, inputs)
        if torch.is_grad_enabled() and self.may_save(policy, targets, inputs):
            for target in tensors_in(targets):
                _shield(self.locate(target)[0])

    def may_save(self, policy: str, targets: list[Any], inputs: list[Any]) -> bool:
        """Whether the derivative of a mutation may need the old value of its target."""
        is_overwritten = policy in ("copy", "fill")
        return not is_overwritten and self.may_differentiate(
            *tensors_in([targets, inputs])
        )


def _shield(storage: Storage) -> None:
    """Autograd may save an operand, and the write-back would then spoil it."""
    if storage.external is None or storage.written:
        return
    for root in storage.roots:
        root.value = aten.clone.default(root.value)
        root.stamp += 1
    storage.generation += 1


def _zero(state: TracedPass, target: Tensor) -> Any:
    if target.is_complex():
        return calls.compute(state, aten.fill.Scalar, target, 0)
    return calls.compute(state, aten.zero.default, target)


def _copy_each(
    state: TracedPass, targets: Any, sources: Any, non_blocking: bool = False
) -> Any:
    pairs = zip(targets, sources, strict=True)
    return [state.copy(aten.copy.default, *pair, non_blocking) for pair in pairs]


# PyTorch differentiates these in place, but not always out of place.
_WITH_DERIVATIVE: dict[Overload, Callable[..., Any]] = {
    aten.zero.default: _zero,
    aten._foreach_zero.default: lambda state, ts: [_zero(state, t) for t in ts],
    aten._foreach_copy.default: _copy_each,
}
