"""What a graph and a transform share: autograd may run on what the pass emits."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...compat.bindings import Overload
from ...core.arguments import tensors_in
from ...core.library import View
from ...core.noise import RRELU, draws_noise
from ..boundary.running import RunningPass
from ..engine import calls, mutations, views
from ..engine.aliases import Storage

aten = torch.ops.aten


class DifferentiatedPass(RunningPass):
    """Where the tensors require grad, it emits only what has a derivative."""

    def view_in_place(self, record: View, *args: Any) -> Any:
        self._shield_all("unchecked", [args[record.base]], [])
        return views.view_in_place(self, record, *args)

    def call(self, op: Overload, /, *args: Any, **kwargs: Any) -> Any:
        results = calls.call(self, op, *args, **kwargs)
        if draws_noise(op, args) and self.may_differentiate(args[0]):
            return calls.call(self, aten.mul.Tensor, args[0], results[1]), results[1]
        return results

    def compute(self, op: Overload, /, *args: Any, **kwargs: Any) -> Any:
        # The target of `zero_` may be a copy that a conj or neg bit led to, below autograd.
        if op is aten.zero.default and args[0].is_complex():
            return _zero(self, *args)
        other = _WITH_DERIVATIVE.get(op)
        if other is not None and self.may_differentiate(*tensors_in(args)):
            return other(self, *args, **kwargs)
        return calls.compute(self, op, *args, **kwargs)

    def check_overlap(self, policy: str, targets: list[Any], inputs: list[Any]) -> None:
        mutations.check_overlap(self, policy, targets, inputs)
        self._shield_all(policy, targets, inputs)

    def items_overlap(self, targets: list[Any], inputs: list[Any]) -> bool:
        """If so, an early item may save what a later one writes."""
        is_so = mutations.items_overlap(self, targets, inputs)
        if is_so:
            self._shield_all("unchecked", targets, inputs)
        return is_so

    def _shield_all(self, policy: str, targets: list[Any], inputs: list[Any]) -> None:
        if torch.is_grad_enabled() and self.may_save(policy, targets, inputs):
            # Out of place, an operator over lists saves operands that it does not in place.
            saved = [targets, inputs] if type(targets[0]) is list else targets
            for storage in {self.locate(t)[0]: None for t in tensors_in(saved)}:
                _shield(storage)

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
        if root.value is getattr(storage.sinks.get(root), "real", None):
            root.value = aten.clone.default(root.value)
            root.stamp += 1
            storage.generation += 1


def _zero(state: DifferentiatedPass, target: Tensor) -> Any:
    if target.is_complex():
        return calls.compute(state, aten.fill.Scalar, target, 0)
    return calls.compute(state, aten.zero.default, target)


def _copy_each(
    state: DifferentiatedPass, targets: Any, sources: Any, non_blocking: bool = False
) -> Any:
    pairs = zip(targets, sources, strict=True)
    return [state.copy(aten.copy.default, *pair, non_blocking) for pair in pairs]


# PyTorch differentiates these in place, but not always out of place.
_WITH_DERIVATIVE: dict[Overload, Callable[..., Any]] = {
    aten._foreach_zero.default: lambda state, ts: [_zero(state, t) for t in ts],
    aten._foreach_copy.default: _copy_each,
    RRELU: lambda state, *args: state.read(state.call(RRELU, *args)),
}
