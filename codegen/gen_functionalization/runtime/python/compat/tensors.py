"""Making tensors, and what their public interface hides."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch

from ..release import RUNNING
from .bindings import _C, DispatchKey
from .dispatch import EXPORT_KEYS, PYTHON_KEYS, ExcludeKeys, key_set, no_dispatch

make_wrapper: Callable[..., Any] = torch.Tensor._make_wrapper_subclass
set_conj: Callable[[torch.Tensor, bool], None] = _C._set_conj
set_neg: Callable[[torch.Tensor, bool], None] = _C._set_neg
is_alias_of: Callable[[torch.Tensor, torch.Tensor], bool] = _C._is_alias_of
is_zero_tensor: Callable[[torch.Tensor], bool] = torch.Tensor._is_zerotensor
ZERO_KEYS = key_set(["ZeroTensor"])
forbid_raw_access: Callable[[torch.Tensor], None] = _C._set_throw_on_mutable_data_ptr
make_subclass: Callable[..., Any] = torch.Tensor._make_subclass
get_data: Callable[[torch.Tensor], torch.Tensor] = vars(_C.TensorBase)["data"].__get__
data_setter: Callable[..., None] = vars(_C.TensorBase)["data"].__set__
# The last call that unpickling makes on a tensor.
end_of_loading: Any = vars(_C.TensorBase)["_backward_hooks"].__set__
# The setter's type check is an operator. No tracer and no other pass is to see it, and a conj
# or neg bit would have its arguments copied first.
_UNSEEN_KEYS = EXPORT_KEYS | PYTHON_KEYS | key_set(["Conjugate", "Negative"])


def set_data(tensor: torch.Tensor, data: torch.Tensor) -> None:
    with ExcludeKeys(_UNSEEN_KEYS):
        data_setter(tensor, data)


def put_on_storage(tensor: torch.Tensor, storage: Any) -> None:
    """Through the Meta kernel, which takes any device and symbolic sizes, and touches no data."""
    geometry = tensor.storage_offset(), tensor.shape, tensor.stride()
    with no_dispatch():
        set_storage = torch.ops.aten.set_.source_Storage_storage_offset
        # That kernel refuses memory that cannot grow, such as NumPy's.
        key = DispatchKey.Meta if storage.resizable() else DispatchKey.CPU
        set_storage._op_dk(key, tensor, storage, *geometry)


def storage_key(storage: Any) -> int:
    return int(storage._cdata)


def base_of(view: torch.Tensor) -> Any:
    return view._base


def is_default_view(tensor: torch.Tensor) -> bool:
    """Not taken under no_grad, in a custom Function, or as one of several outputs."""
    kinds = _C._autograd.CreationMeta
    return (
        tensor._is_view() and _C._autograd._get_creation_meta(tensor) == kinds.DEFAULT
    )


def is_view_without_grad(tensor: torch.Tensor) -> bool:
    """Taken under no_grad from a base that requires grad, which makes it look like a leaf."""
    if not (tensor._is_view() and base_of(tensor).requires_grad):
        return False
    kinds = _C._autograd.CreationMeta
    return bool(_C._autograd._get_creation_meta(tensor) == kinds.NO_GRAD_MODE)


def take_again(view: torch.Tensor, base: torch.Tensor) -> torch.Tensor:
    """The same view of another base."""
    return view._view_func_unsafe(base)  # type: ignore[no-any-return]


def stored_grad(tensor: torch.Tensor) -> torch.Tensor | None:
    """`.grad` without the warning about tensors that are no leaves."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return tensor.grad


class _OwningRef(weakref.ref[Any]):
    def __call__(self) -> Any:
        tensor: Any = super().__call__()
        if tensor is not None:
            tensor._fix_weakref()
        return tensor


# In 2.9, C++ owns the Python object of a tensor or a storage that only it holds. A reference
# that does not take it back leads to a second free.
tensor_ref: Callable[[Any], weakref.ref[Any]]
tensor_ref = _OwningRef if RUNNING < (2, 10) else weakref.ref


def is_solitary(tensor: torch.Tensor) -> bool:
    """Whether autograd knows of no other tensor or node that refers to it."""
    return not is_view(tensor) and is_only_held_by_python(tensor)


def python_key_is_off() -> bool:
    return bool(_C._dispatch_tls_is_dispatch_key_excluded(DispatchKey.Python))


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._is_view()


def is_only_held_by_python(tensor: torch.Tensor) -> bool:
    return bool(_C.TensorBase._use_count(tensor) == 1)


def swap_contents(a: torch.Tensor, b: torch.Tensor) -> None:
    a.__class__, b.__class__ = b.__class__, a.__class__
    _C._swap_tensor_impl(a, b)
