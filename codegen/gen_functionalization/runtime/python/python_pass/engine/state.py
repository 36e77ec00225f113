"""The tensors of the program, and the values behind them."""

from __future__ import annotations

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from ... import compat
from ...core.geometry import Geometry, geometry_of
from . import positions, values
from .aliases import Node, Place, Storage
from .externals import Externals, check_supported, is_opaque
from .handle import (
    Handle,
    make_alias_handle,
    make_handle,
    make_own_handle,
    make_zero_handle,
)
from .steps import Step

aten = torch.ops.aten


_ON_PLAIN_STORAGE = (Handle, Tensor, torch.nn.Parameter)


class State(ABC):
    is_active: bool
    # Whether a dispatch mode or a tensor subclass lies below the pass.
    is_observed: bool
    # Whether operators are simply run: not recorded in a graph, nor transformed.
    runs_on_memory: bool
    serial: int
    has_autograd_above = True

    def __init__(
        self, copies: bool, decompositions: Mapping[Any, Callable[..., Any]]
    ) -> None:
        self.copies, self.decompositions = copies, decompositions
        self.externals = Externals(self)
        self.handles: list[weakref.ref[Handle]] = []
        self._prune_at = 1024

    def locate(self, tensor: Tensor) -> Place:
        if type(tensor) is Handle and tensor.place[0].owner is self:
            return tensor.place
        known = self.externals.by_id.get(id(tensor))
        return (known or self.externals.add(tensor)).place

    def read(self, argument: Any) -> Any:
        """The current value of a tensor, or of each in a container. Others pass through."""
        if type(argument) is Handle:
            storage, node = argument.place
            if storage.owner is self:
                return (
                    node.value
                    if node.seen == storage.generation
                    else storage.read(node)
                )
        if isinstance(argument, Tensor):
            if is_opaque(argument):
                return argument
            storage, node = self.locate(argument)
            return storage.read(node)
        return map_items(self.read, argument)

    def fresh(self, value: Tensor, geometry: Geometry | None = None) -> Tensor:
        """A tensor for the program, on a storage of its own."""
        if value.layout is not torch.strided or value.is_nested or value.is_quantized:
            if is_opaque(value):
                return value
            check_supported(value)
        if geometry is None:
            node = Node(geometry_of(value), value)
        else:
            node = Node(geometry, values.conformed(value, geometry))
        node.seen = 0
        storage = Storage(self, value.device, [node])
        if compat.is_zero_tensor(value):
            node.value = aten.zeros.default(
                value.shape, dtype=value.dtype, device=value.device
            )
            return self._tracked(make_zero_handle(storage, node))
        if value.dtype is torch.int64:
            return self._tracked(make_own_handle(storage, node))
        return self._tracked(make_handle(storage, node))

    def _tracked(self, handle: Handle) -> Handle:
        self.handles.append(weakref.ref(handle))
        if len(self.handles) > self._prune_at:
            self.handles = [ref for ref in self.handles if ref() is not None]
            self._prune_at = 1024 + 2 * len(self.handles)
        return handle

    def handle_like(self, base: Tensor, place: Place, shares: bool = True) -> Handle:
        """An inference tensor exactly if `base` is, and on its storage if it `shares`."""
        if base.is_inference() != torch.is_inference_mode_enabled():
            with compat.InferenceMode(base.is_inference()):
                return self.handle_like(base, place, shares)
        if shares and type(base) in _ON_PLAIN_STORAGE:
            return self._tracked(make_alias_handle(base, *place))
        return self._tracked(make_own_handle(*place))

    def move(self, tensor: Tensor, place: Place, step: Step | None = None) -> None:
        """Point an existing tensor at other elements; `step` is the view that led there."""
        storage, node = place
        if type(tensor) is Handle and tensor.place[0].owner is self:
            external = tensor.external
            shares = storage is tensor.place[0]
            compat.set_data(tensor, self.handle_like(tensor, place, shares))
            tensor.place = place
        else:
            external = self.externals.by_id[id(tensor)]
            external.disguise(node.geometry)
        if external is not None:
            external.place = place
            if step is None:
                external.replay = None
            elif external.replay is not None:
                external.replay.append(step)

    # What a session provides, or changes under a transform.

    @abstractmethod
    def inline(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run `function` above the pass, on tensors of the program."""

    @abstractmethod
    def decomposed(self, op: compat.Overload, args: Any, kwargs: Any) -> Any: ...

    @abstractmethod
    def run_unknown(self, op: compat.Overload, args: Any, kwargs: Any) -> Any: ...

    @abstractmethod
    def dispatch_outside(self, op: compat.Overload, args: Any, kwargs: Any) -> Any: ...

    @abstractmethod
    def on_host(
        self, tensor: Tensor, method: Any, /, *args: Any, **kwargs: Any
    ) -> Any: ...

    @abstractmethod
    def assign_data(self, tensor: Tensor, source: Tensor) -> None: ...

    @abstractmethod
    def real_of(self, handle: Handle) -> Tensor: ...

    def initial_value(self, real: Tensor) -> Tensor:
        return real

    def take(self, step: Step, base: Tensor) -> Tensor:
        return step.forward(base, self.copies)

    def take_all(self, whole: Step, steps: list[Step], base: Tensor) -> list[Tensor]:
        outputs = whole.outputs(base, self.copies)
        return [
            values.conformed(v, s.geometry) for v, s in zip(outputs, steps, strict=True)
        ]

    def put_back(self, step: Step, base: Tensor, view: Tensor) -> Tensor:
        return step.inverse(base, view, self.copies)

    def store(
        self, target: Tensor, storage: Storage, node: Node, value: Tensor
    ) -> None:
        positions.write(storage, node, value)

    def may_differentiate(self, *tensors: Tensor) -> bool:
        """A graph traced from tensors that require grad is likely to be trained."""
        return not self.runs_on_memory and any(t.requires_grad for t in tensors)

    def is_differentiated_below(self, value: Tensor) -> bool:
        return False


def map_items(function: Callable[[Any], Any], container: Any) -> Any:
    kind = type(container)
    if kind is list or kind is tuple:
        return kind([function(item) for item in container])
    if kind is dict:
        return {key: function(item) for key, item in container.items()}
    return container
