"""PyTorch's FunctionalTensorWrapper."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensor

from .bindings import _C, DispatchKey, _functorch
from .dispatch import (
    AUTOCAST_KEYS,
    AUTOGRAD_KEYS,
    PYTHON_KEYS,
    VIEW_TRACKING_KEYS,
    DispatchMode,
    ForceKeys,
    NoTorchFunction,
    excluded_keys,
    included_keys,
    key_set,
    mode_pushed,
)
from .functorch import is_functional_wrapper, is_transformed, layers_of
from .lazy_devices import is_lazy_device
from .tensors import is_alias_of

FUNCTIONALIZE_KEYS = key_set(["Functionalize"])

BACKEND_KEYS = tuple(
    name
    for name in DispatchKey.__members__
    if f"Sparse{name}" in DispatchKey.__members__
)


def to_functional_wrapper(tensor: torch.Tensor) -> torch.Tensor:
    return torch._to_functional_tensor(tensor)


def from_functional_wrapper(wrapper: torch.Tensor) -> torch.Tensor:
    vars(torch)["_sync"](wrapper)
    return torch._from_functional_tensor(wrapper)


@contextmanager
def only_mode(mode: DispatchMode) -> Iterator[None]:
    """From inside a backend's kernel, let `mode` be the first to see each call."""
    above = FUNCTIONALIZE_KEYS | AUTOGRAD_KEYS | VIEW_TRACKING_KEYS | AUTOCAST_KEYS
    with (
        ForceKeys(included_keys(), (excluded_keys() | above) - PYTHON_KEYS),
        NoTorchFunction(),
        mode_pushed(mode),
    ):
        yield


@contextmanager
def functionalization_on() -> Iterator[None]:
    """Let wrappers reach PyTorch's pass, with views as copies, and nothing above it.

    Factories go straight to the backend, whose kernel may rely on the pass being on.
    """
    included = included_keys() - FUNCTIONALIZE_KEYS
    excluded = excluded_keys() | AUTOGRAD_KEYS | VIEW_TRACKING_KEYS | PYTHON_KEYS
    excluded = excluded - FUNCTIONALIZE_KEYS
    reapplied_views = _C._functionalization_reapply_views_tls()
    try:
        with ForceKeys(included, excluded):
            _set_reapply_views(False)
            yield
    finally:
        _set_reapply_views(reapplied_views)


def _set_reapply_views(reapply: bool) -> None:
    # The only setters also switch the key, and enabling refuses if it is on already.
    with ForceKeys(included_keys() - FUNCTIONALIZE_KEYS, excluded_keys()):
        if reapply:
            torch._enable_functionalization(reapply_views=True)
        else:
            torch._disable_functionalization()


def below_functionalization() -> Any:
    return _C._ExcludeDispatchKeyGuard(FUNCTIONALIZE_KEYS)


def under_func_functionalize() -> bool:
    top = _functorch.peek_interpreter_stack()
    return top is not None and top.key() == _functorch.TransformType.Functionalize


def wrapper_in(tensor: Tensor) -> Tensor | None:
    """The wrapper that a tensor is, or holds under a compiler or a transform."""
    if isinstance(tensor, FunctionalTensor):
        return tensor.elem
    return next(filter(is_functional_wrapper, layers_of(tensor)), None)


is_base_wrapper: Callable[[Tensor], bool] = torch._is_functional_tensor_base


def replace_value(wrapper: Tensor, value: Tensor) -> None:
    """The write reaches the base when `from_functional_wrapper` next reads an alias."""
    if value.device.type == "xla":
        torch._propagate_xla_data(torch._from_functional_tensor(wrapper), value)
    torch._functionalize_replace(wrapper, value)
    torch._functionalize_commit_update(wrapper)


def count_recorded_write(tensor: Tensor) -> None:
    """Tell the compiler that autograd has seen a write to the tensor."""
    if (wrapper := wrapper_in(tensor)) is not None:
        with NoTorchFunction(), torch.enable_grad():
            torch._functionalize_replace(
                wrapper, torch._from_functional_tensor(wrapper)
            )


def innermost_value(tensor: Tensor) -> Tensor:
    """The current value, below the wrapper and the transforms."""
    wrapper = wrapper_in(tensor)
    value = tensor if wrapper is None else from_functional_wrapper(wrapper)
    return layers_of(value)[-1]


class ViewStep(NamedTuple):
    """One of the views from a wrapper's base to it.

    `cut` is a dimension, a start, a stop and a step. Without a stop it runs to the end.
    """

    key: tuple[Any, ...]
    cut: tuple[int, int, int | None, int] | None
    may_repeat: bool


# PyTorch has a class for each view's step, and only its name tells what the fields mean.
_CUTS: dict[str, Callable[..., Any]] = {
    "slice_Tensor": lambda dim, start, stop, step: (dim, start or 0, stop, step),
    "select_int": lambda dim, i: (dim, i, i + 1 or None, 1),
    "unbind_int": lambda i, dim: (dim, i, i + 1, 1),
    "split_Tensor": lambda i, size, dim: (dim, i * size, (i + 1) * size, 1),
    "split_with_sizes": lambda i, n, dim: (dim, sum(n[:i]), sum(n[: i + 1]), 1),
}
_REPEATING = ("expand", "unfold")
_ON_STORAGE = (
    "as_strided",
    "as_strided_",
    "_reshape_alias",
    "resize_",
    "slice_inverse",
)


def view_steps(wrapper: Tensor) -> list[ViewStep] | None:
    """None if some view is not one of PyTorch's own, or may reach outside its parent."""
    steps, flags = [], bool | _C._functionalization.InverseReturnMode
    for view in _C._functionalization.get_view_meta_sequence(wrapper):
        name = type(view).__name__.removesuffix("_ViewMeta")
        if not hasattr(view, "as_tuple") or name in _ON_STORAGE:
            return None
        fields = [field for field in view.as_tuple() if not isinstance(field, flags)]
        cut = _CUTS[name](*fields) if name in _CUTS else None
        steps.append(ViewStep((name, *fields), cut, name in _REPEATING))
    return steps


def is_strided_view(wrapper: Tensor) -> bool:
    """Whether `as_strided` is among the views from its base to it."""
    views = _C._functionalization.get_view_meta_sequence(wrapper)
    return any(type(view).__name__.startswith("as_strided") for view in views)


def is_on_lazy_device(tensor: Tensor) -> bool:
    return is_lazy_device(tensor.device)


def share_memory(first: Tensor, second: Tensor) -> bool:
    """Looks through functorch's wrappers. Lazy tensors have no memory to share."""
    first, second = layers_of(first)[-1], layers_of(second)[-1]
    return all(
        not is_on_lazy_device(t) and t.layout is torch.strided for t in (first, second)
    ) and is_alias_of(first, second)


def is_transforms_wrapper(tensor: Tensor) -> bool:
    """As opposed to a lazy tensor, which is a wrapper for all its life."""
    is_lazy = is_on_lazy_device(tensor)
    return is_transformed(tensor) or (is_functional_wrapper(tensor) and not is_lazy)


def is_only_lazy_alias(tensor: Tensor) -> bool:
    """Whether it is all of a lazy storage that no other tensor refers to."""
    if not is_on_lazy_device(tensor) or is_transformed(tensor):
        return False
    # The storage's Python object holds it too.
    users = _C._storage_Use_Count(tensor.untyped_storage()._cdata)
    return is_base_wrapper(tensor) and bool(users <= 2)


def is_wrapped_below(tensor: torch.Tensor) -> bool:
    """Whether functorch or PyTorch's own pass hides its storage, and needs its own keys."""
    return is_transformed(tensor) or is_functional_wrapper(tensor)
