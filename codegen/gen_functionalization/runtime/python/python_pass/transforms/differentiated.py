"""What a graph and a transform share: autograd may run on what the pass emits.

That autograd knows nothing of the program's `no_grad` and `detach`, so they are said again
on the values, here. A read through a cut (cuts.py) gives a value without history. After a
write that eager's autograd would not see, the new value gets the gradient of the old one.
A subclass says how those two are done, and where there is a history at all.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...compat.bindings import Overload
from ...core.arguments import tensors_in
from ...core.library import View
from ...core.noise import RRELU, draws_noise
from ..boundary.running import RunningPass
from ..engine import calls, mutations, positions, views
from ..engine.aliases import Storage
from ..engine.handle import Handle
from ..engine.nodes import Node
from .cuts import CUTTING, Cut, is_inexact

aten = torch.ops.aten


class DifferentiatedPass(RunningPass):
    """Where the tensors require grad, it emits only what has a derivative."""

    @abstractmethod
    def has_history(self, storage: Storage, value: Tensor) -> bool:
        """Whether a gradient may reach this value of that storage."""

    @abstractmethod
    def takes_history(self, value: Tensor) -> bool:
        """Whether the value that is being written brings a history along."""

    @abstractmethod
    def without_history(self, value: Tensor, is_detached: bool) -> Tensor: ...

    @abstractmethod
    def with_gradient_of(
        self, old: Tensor, new: Tensor, is_detached: bool
    ) -> Tensor: ...

    @abstractmethod
    def is_recorded(self, target: Tensor) -> bool:
        """Whether eager's autograd would see a write to it now."""

    def cut_of(self, record: View, base: Tensor, node: Node) -> Cut | None:
        """For a view of `base` that is being taken."""
        return (
            Cut(True, node) if record.inverse in CUTTING else getattr(base, "cut", None)
        )

    def view(self, record: View, *args: Any) -> Any:
        result = views.view(self, record, *args)
        for handle in tensors_in(result):
            if type(handle) is Handle:
                handle.cut = self.cut_of(record, args[record.base], handle.place[1])
        return result

    def read(self, argument: Any) -> Any:
        value = super().read(argument)
        if (
            type(argument) is Handle
            and argument.cut
            and argument.place[0].owner is self
        ):
            return self.output_of(argument, value)
        return value

    def output_of(self, handle: Handle, value: Tensor) -> Tensor:
        """With the history that the handle has, whichever way its node is reached."""
        cut, node = handle.cut, handle.place[1]
        if cut is None or not is_inexact(node):
            return value
        if cut.history is not None:
            history, place = cut.in_history(node)
            return self.with_gradient_of(history.read(place), value, True)
        return self.without_history(value, cut.is_detached)

    def store(
        self, target: Tensor, storage: Storage, node: Node, value: Tensor
    ) -> None:
        cut, is_recorded = getattr(target, "cut", None), self.is_recorded(target)
        with torch.enable_grad():
            if cut is None:
                if not is_recorded and self.has_history(
                    storage, old := storage.read(node)
                ):
                    value = self.with_gradient_of(old, value, False)
                super().store(target, storage, node, value)
                return
            if cut.is_detached and is_inexact(node):
                self._store_history(cut, storage, node, value, is_recorded)
            if is_inexact(node) and self.takes_history(value):
                value = self.without_history(value, cut.is_detached)
            # No link between the two need have a derivative, so the root gets its own back.
            root = node.path()[0]
            old = storage.read(root)
            super().store(target, storage, node, value)
            if is_inexact(root) and self.has_history(storage, old):
                kept = self.with_gradient_of(old, storage.read(root), cut.is_detached)
                positions.replace(storage, root, kept)

    def _store_history(
        self, cut: Cut, storage: Storage, node: Node, value: Tensor, is_recorded: bool
    ) -> None:
        if cut.history is None and self.takes_history(value):
            cut.start_history(
                storage, self.without_history(storage.read(cut.node), True)
            )
        if cut.history is not None:
            history, place = cut.in_history(node)
            if not is_recorded:
                value = self.with_gradient_of(history.read(place), value, False)
            positions.write(history, place, value, self.write_is_uniform)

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
