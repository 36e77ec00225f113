"""The pass under a tracer. Its graph may be differentiated later, as it stands.

Autograd runs above the pass, so a value does not say whether it will have a history then.
That is noted for each storage, from the program's tensors. Until one of them requires grad,
the graph gets nothing for the sake of gradients.
"""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from ...compat.autograd import is_inside_function_forward, owner_of
from ...compat.bindings import tree_leaves
from ...compat.dispatch import NoTorchFunction
from ...core.arguments import tensors_in
from ...core.library import View
from ..boundary.running import RunningPass
from ..engine import values
from ..engine.aliases import Node, Storage
from ..engine.state import Settings
from ..engine.steps import Step
from . import complex_views
from .cuts import only_cuts, with_gradient_of
from .differentiated import DifferentiatedPass
from .hidden_bases import HiddenBases


class TracedPass(DifferentiatedPass):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._hidden: HiddenBases | None = None
        self._has_gradients = False
        self._with_history: weakref.WeakSet[Storage] = weakref.WeakSet()
        # Where a detached alias has a history of its own, which taking it again would lose.
        self._split: weakref.WeakSet[Storage] = weakref.WeakSet()
        # Whether the mutation that is running has an operand with a history.
        self._takes_history = False

    def enter(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with NoTorchFunction():
            inputs = tensors_in(tree_leaves((args, kwargs)))
            hidden = HiddenBases(inputs)
            aliases = [t for t in _aliases_among(inputs) if self.keeps_derivatives(t)]
        self._hidden = hidden if hidden.by_id else None
        # The gradient of each element has to go to an input that holds it.
        with self.in_kernel("functionalize"):
            for tensor in aliases:
                self.locate(tensor)
        return super().enter(args, kwargs)

    def keeps_derivatives(self, tensor: Tensor) -> bool:
        return self.is_differentiated_later and tensor.requires_grad

    @contextmanager
    def function_modes(self) -> Iterator[None]:
        with super().function_modes(), self._hidden or nullcontext():
            yield

    def close(self) -> None:
        self._hidden = None
        super().close()

    def outputs_alias(self, storage: Storage) -> bool:
        return storage not in self._split and super().outputs_alias(storage)

    def _note(self, tensor: Any) -> None:
        if self.is_differentiated_later and getattr(tensor, "requires_grad", False):
            self._has_gradients = True
            if not owner_of(tensor).is_leaf:
                self._with_history.add(self.locate(tensor)[0])

    # Views.

    def view(self, record: View, *args: Any) -> Any:
        if self._hidden and id(args[record.base]) in self._hidden.by_id:
            return self._hidden.view(self, record, args)
        self._note(args[record.base])
        return super().view(record, *args)

    def take(self, step: Step, base: Tensor) -> Tensor:
        if self._has_gradients:
            if only_cuts(step):
                return base
            if self.copies and (value := complex_views.take(step, base)) is not None:
                return value
        return step.forward(base, self.copies)

    def take_all(self, whole: Step, steps: list[Step], base: Tensor) -> list[Tensor]:
        if self._has_gradients and self.copies and base.is_complex():
            return [self.take(step, base) for step in steps]
        return super().take_all(whole, steps, base)

    def put_back(self, step: Step, base: Tensor, view: Tensor) -> Tensor:
        if self._has_gradients:
            value = complex_views.put_back(step, base, view, self.copies)
            if value is not None:
                return value
        return super().put_back(step, base, view)

    # Mutations.

    def check_overlap(self, policy: str, targets: list[Any], inputs: list[Any]) -> None:
        super().check_overlap(policy, targets, inputs)
        is_recorded = self.is_differentiated_later and torch.is_grad_enabled()
        operands = tensors_in(inputs) if is_recorded else []
        self._takes_history = any(tensor.requires_grad for tensor in operands)
        if self._takes_history:
            self._has_gradients = True
            for target in tensors_in(targets):
                is_cut = getattr(target, "cut", None) is not None
                storage = self.locate(target)[0]
                (self._split if is_cut else self._with_history).add(storage)

    def store(
        self, target: Tensor, storage: Storage, node: Node, value: Tensor
    ) -> None:
        if getattr(target, "cut", None) is None:
            self._note(target)
        if self._has_gradients:
            super().store(target, storage, node, value)
        else:
            RunningPass.store(self, target, storage, node, value)

    # no_grad and detach.

    def has_history(self, storage: Storage, value: Tensor) -> bool:
        return storage in self._with_history

    def takes_history(self, value: Tensor) -> bool:
        return self._takes_history

    def without_history(self, value: Tensor, is_detached: bool) -> Tensor:
        # Also where none is noted: a graph forgets that a value was computed under no_grad.
        return (
            values.without_history(value, self.copies) if self._has_gradients else value
        )

    def with_gradient_of(self, old: Tensor, new: Tensor, is_detached: bool) -> Tensor:
        return with_gradient_of(old, new, self.copies)

    def is_recorded(self, target: Tensor) -> bool:
        is_on = torch.is_grad_enabled() or is_inside_function_forward()
        return is_on or not target.requires_grad


def _aliases_among(inputs: list[Tensor]) -> list[Tensor]:
    owners = Counter(id(owner_of(tensor)) for tensor in inputs)
    return [tensor for tensor in inputs if owners[id(owner_of(tensor))] > 1]
