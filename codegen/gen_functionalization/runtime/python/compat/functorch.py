"""The stack of transforms, and their wrappers."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from .bindings import _C, DispatchKey, _functorch
from .dispatch import (
    PYTHON_KEYS,
    VIEW_TRACKING_KEYS,
    ForceKeys,
    NoTorchFunction,
    key_set,
    mode_count,
)

transforms_depth: Callable[[], int] = _functorch.get_dynamic_layer_stack_depth
is_transformed: Callable[[torch.Tensor], bool] = _functorch.is_functorch_wrapped_tensor
tracks_gradient: Callable[[torch.Tensor], bool] = _functorch.is_gradtrackingtensor
is_batched: Callable[[torch.Tensor], bool] = _functorch.is_batchedtensor
transform_level: Callable[[torch.Tensor], int] = _functorch.maybe_get_level
unwrap_if_dead: Callable[[torch.Tensor], torch.Tensor] = _functorch.unwrap_if_dead
is_functional_wrapper: Callable[[torch.Tensor], bool] = torch._is_functional_tensor
forward_ad_is_on: Callable[[], bool] = _C._is_fwd_grad_enabled
function_apply: Any = vars(_C._FunctionBase)["apply"]
# The class through which a custom Function reaches that: 2.14 no longer goes through Python.
_FUNCTION = torch.autograd.Function
_APPLIES_DIRECTLY = vars(_FUNCTION)["apply"] is function_apply


def set_transforms(layers: list[Any]) -> list[Any]:
    """Give the stack these layers, the lowest first, and return those that it had."""
    found = [_functorch.pop_dynamic_layer_stack() for _ in range(transforms_depth())]
    for layer in layers:
        _functorch.push_dynamic_layer_stack(layer)
    return found[::-1]


@contextmanager
def _transforms_replaced(layers: list[Any]) -> Iterator[list[Any]]:
    found = set_transforms(layers)
    try:
        yield found
    finally:
        set_transforms(found)


def transforms_cleared() -> Any:
    return _transforms_replaced([])


def transforms_restored(layers: list[Any]) -> Any:
    return _transforms_replaced(layers) if layers else nullcontext()


def hook_function_apply(hook: Callable[..., Any] | None) -> None:
    """`hook(cls, *args)` runs in place of the built-in `apply`, until this gets None."""
    owner: Any = _FUNCTION if _APPLIES_DIRECTLY else _FUNCTION.__base__
    if hook is not None:
        owner.apply = classmethod(hook)
    elif _APPLIES_DIRECTLY:
        owner.apply = function_apply
    elif "apply" in vars(owner):
        del owner.apply


def layers_of(tensor: torch.Tensor) -> list[torch.Tensor]:
    """A tensor, and what each of functorch's wrappers around it holds."""
    layers = [tensor]
    while is_transformed(layers[-1]):
        layers.append(_functorch.get_unwrapped(layers[-1]))
    return layers


def could_be_active_wrapper(tensor: torch.Tensor) -> bool:
    """Whether a transform on the stack has the level and the kind of this wrapper."""
    stack, level = _functorch.get_interpreter_stack() or [], transform_level(tensor)
    if not 0 < level <= len(stack):
        return False
    kind, kinds = stack[level - 1].key(), _functorch.TransformType
    if tracks_gradient(tensor):
        return kind in (kinds.Grad, kinds.Jvp)
    return bool(kind == (kinds.Vmap if is_batched(tensor) else kinds.Functionalize))


def is_in_dual_level() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def has_tangent(tensor: torch.Tensor) -> bool:
    forward_ad = torch.autograd.forward_ad
    if forward_ad._current_level < 0 or is_transformed(tensor):
        return False
    # Unpacking takes a view, which needs autograd and which nothing else should see.
    with ForceKeys(VIEW_TRACKING_KEYS, PYTHON_KEYS), NoTorchFunction():
        return forward_ad.unpack_dual(tensor).tangent is not None


def is_tracing() -> bool:
    return _C._get_dispatch_mode(_C._TorchDispatchModeKey.PROXY) is not None


def is_exporting() -> bool:
    return bool(_C._dispatch_tls_is_dispatch_key_included(DispatchKey.PreDispatch))


def lazy_size_tracing() -> Any:
    """Under this guard a tracer records only the size arithmetic that an operator uses."""
    tracing = sys.modules.get("torch.fx.experimental.proxy_tensor")
    return (
        tracing.maybe_enable_thunkify() if tracing and mode_count() else nullcontext()
    )


vmap_level: Callable[[], int] = _functorch.current_level
unwrap_batched: Callable[[Tensor, int], tuple[Tensor, int | None]]
unwrap_batched = _functorch._unwrap_batched
add_batch_dim: Callable[[Tensor, int, int], Tensor] = _functorch._add_batch_dim


def below_vmap() -> Any:
    return _C._ExcludeDispatchKeyGuard(key_set(["FuncTorchBatched"]))
