"""PyTorch's FunctionalTensorWrapper."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensor

from .bindings import _C, DispatchKey, _functorch, tree_map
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
from .tensors import is_alias_of, storage_key

FUNCTIONALIZE_KEYS = key_set(["Functionalize"])

BACKEND_KEYS = tuple(
    name
    for name in DispatchKey.__members__
    if f"Sparse{name}" in DispatchKey.__members__
)


def to_functional_wrapper(tensor: torch.Tensor) -> torch.Tensor:
    return torch._to_functional_tensor(tensor)


# What a wrapper holds, which a write to one of its aliases may have outdated.
last_value: Callable[[Tensor], Tensor] = torch._from_functional_tensor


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


def base_key(wrapper: Tensor) -> int:
    """Equal for the wrappers of one base."""
    return storage_key(wrapper.untyped_storage())


write_count: Callable[[Tensor], int] = vars(torch)["_functionalize_mutation_counter"]


def base_value(wrapper: Tensor) -> Tensor:
    """A wrapper with no views, put on its storage, reads the base if it is out of date."""
    value = from_functional_wrapper(wrapper)
    for is_written in False, True:
        probe = to_functional_wrapper(value)
        if is_written:
            torch._functionalize_commit_update(probe)
            from_functional_wrapper(probe)
        vars(torch)["_functionalize_unsafe_set"](probe, wrapper)
        if (base := from_functional_wrapper(probe)) is not value:
            break
    return base


def replace_base(wrapper: Tensor, value: Tensor) -> None:
    probe = to_functional_wrapper(value)
    vars(torch)["_functionalize_unsafe_set"](probe, wrapper)
    replace_value(probe, value)


def replay_views(wrapper: Tensor, base: Tensor) -> Tensor:
    """The views that lead from the wrapper's base to it, taken of `base`."""
    views = _C._functionalization.get_view_meta_sequence(wrapper)
    return _C._functionalization.apply_view_meta_sequence(base, views)  # type: ignore[no-any-return]


def call_on_wrappers(
    function: Callable[..., Any], tensors: list[Tensor]
) -> tuple[Any, list[tuple[Tensor, Tensor]]]:
    """Its results under PyTorch's pass, and each tensor that it wrote to with the new value."""
    pairs = [(to_functional_wrapper(tensor), tensor) for tensor in tensors]

    def unwrapped(result: Any) -> Any:
        if not (isinstance(result, Tensor) and is_functional_wrapper(result)):
            return result
        own = (tensor for wrapper, tensor in pairs if wrapper is result)
        return next(own, from_functional_wrapper(result))

    with ForceKeys(included_keys(), excluded_keys() - FUNCTIONALIZE_KEYS):
        results = tree_map(unwrapped, function(*(wrapper for wrapper, _ in pairs)))
    return results, [
        (t, from_functional_wrapper(w)) for w, t in pairs if write_count(w)
    ]


def view_names(wrapper: Tensor) -> set[str]:
    """Of PyTorch's views from its base to it, such as "unfold" and "view_dtype"."""
    views = _C._functionalization.get_view_meta_sequence(wrapper)
    return {type(view).__name__.removesuffix("_ViewMeta") for view in views}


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
