"""The pass under a tracer. Its graph may be differentiated later, as it stands."""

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
from ..engine import positions, values, views
from ..engine.aliases import Node, Storage
from ..engine.handle import Handle
from ..engine.state import Settings
from ..engine.steps import Step
from . import complex_views
from .cuts import (
    CUTTING,
    Cut,
    has_inverses,
    is_inexact,
    links_that_cut,
    with_gradient_of,
)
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
        result = views.view(self, record, *args)
        inherited = getattr(args[record.base], "cut", None)
        if self.is_differentiated_later and (inherited or record.inverse in CUTTING):
            handles: list[Any] = tensors_in(result)
            for handle in handles:
                is_new = record.inverse in CUTTING
                handle.cut = Cut(True, handle.place[1]) if is_new else inherited
        return result

    def read(self, argument: Any) -> Any:
        value = super().read(argument)
        is_cut = self._has_gradients and type(argument) is Handle and argument.cut
        if is_cut and argument.place[0].owner is self:
            return self.output_of(argument, value)
        return value

    def output_of(self, handle: Handle, value: Tensor) -> Tensor:
        """With the history that the handle has, whichever way its node is reached."""
        cut, (storage, node) = handle.cut, handle.place
        if cut is None or not is_inexact(node):
            return value
        if cut.history is not None:
            history, place = cut.in_history(node)
            own: Tensor = history.read(place)
            if cut.current_at == storage.generation:
                return own
            return with_gradient_of(own, value, self.copies)
        is_connected = storage in self._with_history and not links_that_cut(node)
        return self._cut_off(value) if is_connected else value

    def _cut_off(self, value: Tensor) -> Tensor:
        return values.without_history(value, self.copies)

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
        cut = getattr(target, "cut", None)
        if cut is not None:
            self._store_cut(target, cut, storage, node, value)
            return
        self._note(target)
        if storage in self._with_history and target.requires_grad and _is_in_no_grad():
            value = with_gradient_of(storage.read(node), value, self.copies)
        super().store(target, storage, node, value)

    def _store_cut(
        self, target: Tensor, cut: Cut, storage: Storage, node: Node, value: Tensor
    ) -> None:
        """The alias's own history is kept apart, and its base keeps the one that it has."""
        is_current = cut.current_at == storage.generation
        if cut.history is None and self._takes_history and is_inexact(node):
            cut.start_history(storage, self._cut_off)
            is_current = True
        if cut.history is not None and is_inexact(node):
            history, place = cut.in_history(node)
            own = value
            if _is_in_no_grad():
                own = with_gradient_of(history.read(place), value, self.copies)
            positions.write(history, place, own, self.write_is_uniform)
            value = self._cut_off(value)
        links, root = links_that_cut(node), node.path()[0]
        if storage not in self._with_history or not is_inexact(root):
            super().store(target, storage, node, value)
        elif links and has_inverses(node) and not node.retakes:
            self._cuts.update(links)
            super().store(target, storage, node, value)
        else:
            old = storage.read(root)
            super().store(target, storage, node, value)
            kept = with_gradient_of(old, storage.read(root), self.copies)
            positions.replace(storage, root, kept)
        if is_current:
            cut.current_at = storage.generation


def _aliases_among(inputs: list[Tensor]) -> list[Tensor]:
    owners = Counter(id(owner_of(tensor)) for tensor in inputs)
    return [tensor for tensor in inputs if owners[id(owner_of(tensor))] > 1]


def _is_in_no_grad() -> bool:
    return not (torch.is_grad_enabled() or is_inside_function_forward())
