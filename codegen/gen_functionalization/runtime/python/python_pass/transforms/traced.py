"""The pass under a tracer. Its graph may be differentiated later, as it stands."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from ... import compat
from ...core.arguments import tensors_in
from ...core.library import View
from ..engine import values, views
from ..engine.aliases import Node, Storage
from ..engine.state import Settings
from ..engine.steps import Step
from . import complex_views
from .cuts import CUTTING, with_gradient_of
from .differentiated import DifferentiatedPass
from .hidden_bases import HiddenBases


class TracedPass(DifferentiatedPass):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._hidden: HiddenBases | None = None
        self._has_gradients = False
        self._with_history: weakref.WeakSet[Storage] = weakref.WeakSet()
        # Aliases that autograd does not connect, of tensors with a history.
        self._cuts: weakref.WeakSet[Node] = weakref.WeakSet()
        # Where such an alias has a history of its own, which taking it again would lose.
        self._split: weakref.WeakSet[Storage] = weakref.WeakSet()

    def enter(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with compat.NoTorchFunction():
            hidden = HiddenBases(tensors_in(compat.tree_leaves((args, kwargs))))
        self._hidden = hidden if hidden.by_id else None
        return super().enter(args, kwargs)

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
            if not compat.owner_of(tensor).is_leaf:
                self._with_history.add(self.locate(tensor)[0])

    # Views.

    def view(self, record: View, *args: Any) -> Any:
        if self._hidden and id(args[record.base]) in self._hidden.by_id:
            return self._hidden.view(self, record, args)
        self._note(args[record.base])
        return views.view(self, record, *args)

    def take(self, step: Step, base: Tensor) -> Tensor:
        if self._has_gradients:
            if step.view.inverse == "detach":
                return values.without_history(base, self.copies)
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

    def put_back_all(self, base: Tensor, views: list[Node]) -> Tensor:
        value = super().put_back_all(base, views)
        if views[0] in self._cuts:
            return with_gradient_of(base, value, self.copies)
        return value

    # Mutations.

    def check_overlap(self, policy: str, targets: list[Any], inputs: list[Any]) -> None:
        super().check_overlap(policy, targets, inputs)
        is_recorded = self.is_differentiated_later and torch.is_grad_enabled()
        if is_recorded and any(tensor.requires_grad for tensor in tensors_in(inputs)):
            self._has_gradients = True
            for storage, node in map(self.locate, tensors_in(targets)):
                (self._split if _cuts_above(node) else self._with_history).add(storage)

    def store(
        self, target: Tensor, storage: Storage, node: Node, value: Tensor
    ) -> None:
        self._note(target)
        if storage in self._with_history:
            self._cuts.update(_cuts_above(node))
            if target.requires_grad and _is_in_no_grad():
                value = with_gradient_of(storage.read(node), value, self.copies)
        super().store(target, storage, node, value)


def _cuts_above(node: Node) -> list[Node]:
    return [
        link
        for parent, link in pairwise(node.path())
        if link.step.view.inverse in CUTTING and _is_inexact(parent)
    ]


def _is_inexact(node: Node) -> bool:
    dtype: torch.dtype = node.geometry.dtype
    return dtype.is_floating_point or dtype.is_complex


def _is_in_no_grad() -> bool:
    return not (torch.is_grad_enabled() or compat.is_inside_function_forward())
