"""Histories, tangents and version counters."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from .bindings import _C, DispatchKey, KeySet, Overload, _functorch
from .dispatch import (
    AUTOGRAD_KEYS,
    VALUE_KEYS,
    VIEW_TRACKING_KEYS,
    ForceKeys,
    excluded_keys,
    included_keys,
    key_set,
    no_dispatch,
)
from .functorch import has_tangent, tracks_gradient
from .wrapper import FUNCTIONALIZE_KEYS

SingleLevelFunction: Any = torch.autograd.function._SingleLevelFunction
below_autograd = _C._AutoDispatchBelowAutograd
versions_kept = torch.autograd.grad_mode._unsafe_preserve_version_counter
forward_ad_enabled = torch.autograd.forward_ad._set_fwd_grad_enabled
is_forward_ad_enabled: Callable[[], bool] = _C._is_fwd_grad_enabled


def is_inside_function_forward() -> bool:
    """An autograd Function turns both modes off there, and no_grad only one."""
    is_off = not (torch.is_grad_enabled() or is_forward_ad_enabled())
    return is_off and not torch.is_inference_mode_enabled()


def device_keys_in(keys: KeySet) -> KeySet:
    return keys & _C._dispatch_keyset_full_after(DispatchKey.BackendSelect)


def backend_keys(device: torch.device) -> KeySet:
    return key_set([_C._dispatch_key_for_device(device.type)])


def owner_of(tensor: Tensor) -> Tensor:
    """The tensor that holds the history of a view."""
    return tensor if tensor._base is None else tensor._base


def has_tangent_at_this_level(tensor: Tensor) -> bool:
    """From an Autograd kernel, where a transform's wrapper is of the current level."""
    if not tracks_gradient(tensor):
        return has_tangent(tensor)
    top = _functorch.peek_interpreter_stack()
    if top is None or top.key() != _functorch.TransformType.Jvp:
        return False
    return torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None


def share_version(first: Tensor, second: Tensor) -> bool:
    """Whether they count their writes together, as a tensor and its `detach()` do."""
    before = first._version, second._version
    torch.autograd.graph.increment_version(second)
    is_shared = first._version != before[0]
    _C._autograd._unsafe_set_version_counter((second,), before[1:])
    return is_shared


def apply_at_this_level(function: Any, *args: Any) -> Any:
    """Apply a `SingleLevelFunction` from an Autograd kernel, also under torch.func."""
    was_allowed = _functorch.get_single_level_autograd_function_allowed()
    _functorch.set_single_level_autograd_function_allowed(True)
    try:
        return function.apply(*args)
    finally:
        _functorch.set_single_level_autograd_function_allowed(was_allowed)


@contextmanager
def autograd_on() -> Iterator[None]:
    """From inside a device's kernel, where callers may have switched it off."""
    needed = AUTOGRAD_KEYS | VIEW_TRACKING_KEYS | VALUE_KEYS
    with torch.inference_mode(False), torch.enable_grad():
        excluded = (excluded_keys() - needed) | FUNCTIONALIZE_KEYS
        with ForceKeys(included_keys(), excluded):
            yield


def meets_autograd_fallback(op: Overload) -> bool:
    """From a mode: whether autograd was on for this call, and had no kernel for it."""
    if not _C._dispatch_has_kernel(op.name()):
        return False
    keys = ("Autograd", "AutogradCPU", "AutogradCUDA", "CompositeImplicitAutograd")
    if any(_C._dispatch_has_kernel_for_dispatch_key(op.name(), key) for key in keys):
        return False
    with torch.overrides.enable_reentrant_dispatch():
        return not excluded_keys().has(DispatchKey.AutogradFunctionality)


class _Saves(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        ctx.save_for_backward(tensor)
        return torch.empty(0, dtype=torch.float32, device="cpu")


def with_grad_fn_of(tensor: Tensor, data: Tensor) -> Tensor:
    """A tensor on the memory of `data` that is the same output of the same autograd node.

    Only unpacking a saved tensor makes one, and a hook says what its data is.
    """
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: data)
    with no_dispatch(), torch.enable_grad(), hooks:
        holder = _Saves.apply(tensor)  # type: ignore[no-untyped-call, unused-ignore]
        return holder.grad_fn.saved_tensors[0]  # type: ignore[no-any-return]


def is_replay_after_detach(error: BaseException) -> bool:
    """Autograd asserts when it replays a subclass's view on a base that has no history."""
    return type(error) is RuntimeError and "new_fn INTERNAL ASSERT" in str(error)
