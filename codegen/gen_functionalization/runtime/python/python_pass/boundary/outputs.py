"""Give the plain outputs of a call their handles' places in the autograd graph.

An output becomes the same node as its handle. One that aliases an input or another output
is taken again as a view of that, so that a later write to either is tracked as in eager.
"""

from __future__ import annotations

import weakref
from collections import Counter
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...compat.autograd import with_grad_fn_of
from ...compat.dispatch import InferenceMode, no_dispatch
from ...compat.functorch import has_tangent
from ...compat.tensors import (
    base_of,
    is_default_view,
    is_view,
    is_view_without_grad,
    stored_grad,
    take_again,
    tensor_ref,
)
from ...compat.wrapper import is_wrapped_below
from ...core.geometry import geometry_of
from ..engine import values
from ..engine.aliases import External
from ..engine.handle import Handle, attributes_of
from ..engine.state import PassState
from . import escaped

aten = torch.ops.aten


class TakeHistory(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, history: Tensor, boxed: list[Tensor]) -> Tensor:
        ctx.set_materialize_grads(False)
        return boxed[0]

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        return gradients[0], None

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        return escaped.settled(tangents[0])


def has_history(handle: Handle) -> bool:
    return handle.grad_fn is not None or has_tangent(handle)


class Outputs:
    """`reals` pairs each handle that leaves the pass with its data."""

    def __init__(self, state: PassState, reals: list[tuple[Handle, Tensor]]) -> None:
        self._state = state
        self._reals = {id(handle): real for handle, real in reals}
        self._uses = Counter(handle.place[0] for handle, _ in reals)
        self._done: dict[int, Tensor] = {}

    def replaces(self, handle: Handle) -> bool:
        return self._done.get(id(handle), handle) is not handle

    def of(self, handle: Handle) -> Tensor:
        if id(handle) not in self._done:
            self._done[id(handle)] = self._with_history(handle)
        return self._done[id(handle)]

    def hand_back(self, external: External) -> None:
        """An input that had a stand-in gets what the program left on that."""
        tensor, handle = external.tensor, external.handle
        assert handle is not None
        if has_history(handle):
            with torch.enable_grad():
                tensor.copy_(self._through_function(handle))
            # That write changed no value, so what was saved for backward still holds.
            handle.place[0].version = tensor._version
        elif handle.requires_grad:
            tensor.requires_grad_()
            onwards = partial(torch.autograd.backward, tensor)
            handle.register_hook(onwards)
        vars(tensor).update(attributes_of(handle))
        self._done[id(handle)] = tensor

    def _with_history(self, handle: Handle) -> Tensor:
        if not has_history(handle) and not handle.requires_grad:
            return self._data(handle)
        if self._state.has_real_views(handle.place[0]):
            if is_view_without_grad(handle):
                return self._taken_again(handle, with_grad=False)
            if handle.is_leaf and not has_tangent(handle):
                # Other outputs send their gradients here, so it has to stay itself.
                return handle
            if self._is_alias(handle) and self._can_take_again(handle):
                return self._taken_again(handle, with_grad=True)
        return self._through_function(handle)

    def _taken_again(self, view: Handle, with_grad: bool) -> Tensor:
        base = base_of(view)
        if type(base) is Handle and base.place[0].owner is self._state:
            base = self.of(base)
        with torch.set_grad_enabled(with_grad):
            return take_again(view, base)

    def _data(self, handle: Handle) -> Tensor:
        real = self._reals.get(id(handle))
        real = escaped.settled(handle) if real is None else real
        if real.is_inference() and not handle.is_inference():
            with InferenceMode(False):
                return real.clone()
        return real

    def _is_alias(self, handle: Handle) -> bool:
        storage = handle.place[0]
        is_outside = storage.external is not None and handle.external is None
        return is_outside or self._uses[storage] > 1

    def _can_take_again(self, handle: Handle) -> bool:
        """Whether nothing but views lies between it and its base, in the backward pass."""
        is_direct = is_default_view(handle) and not self._state.has_hooks
        return is_direct and _replays_to_itself(handle)

    def _is_untied_view(self, handle: Handle) -> bool:
        """Forward AD would want the tangent of such a result to be a view too."""
        is_alias = self._is_alias(handle) and is_view(handle)
        return is_alias and not has_tangent(handle)

    def _through_function(self, handle: Handle) -> Tensor:
        state, real = self._state, self._data(handle)
        has_real_views = state.has_real_views(handle.place[0])
        is_untied = has_real_views and self._is_untied_view(handle)
        # A new object, because the old one is reachable from the history that this one gets.
        with escaped.value_keys(tracks_views=has_real_views):
            if not has_real_views:
                plain = values.repacked(real) if state.copies else aten.alias(real)
            elif is_untied:
                # Its history is not tied to its base's. Autograd refuses writes to such a view.
                plain = aten.alias(real)
            else:
                plain = escaped.detached(real)
        is_real = (
            state.is_eager and type(plain) is Tensor and not is_wrapped_below(plain)
        )
        if is_real and not (handle.is_leaf or is_untied or has_tangent(handle)):
            result = with_grad_fn_of(handle, plain)
        else:
            with torch.enable_grad():
                result = TakeHistory.apply(handle, [plain])  # type: ignore[no-untyped-call, unused-ignore]
        if handle.retains_grad:
            retain = partial(_retain, tensor_ref(result))
            handle.register_hook(retain)  # type: ignore[no-untyped-call]
        return result


def _replays_to_itself(view: Handle) -> bool:
    """Autograd replays views of complex tensors, and leaves out the in-place ones between."""
    geometry, whole = geometry_of(view), geometry_of(base_of(view))
    if not (geometry.dtype.is_complex or whole.dtype.is_complex):
        return True
    with no_dispatch(), suppress(RuntimeError, IndexError):
        return geometry_of(take_again(view, whole.scratch())).same_as(geometry)
    return False


def _retain(output: weakref.ref[Tensor], gradient: Tensor) -> None:
    tensor = output()
    if tensor is not None:
        before = stored_grad(tensor)
        tensor.grad = gradient.clone() if before is None else before + gradient
