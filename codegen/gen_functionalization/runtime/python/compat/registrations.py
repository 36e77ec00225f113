"""Putting kernels on the dispatcher, and telling whose a kernel is."""

from __future__ import annotations

import re
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch

from .bindings import _C, DispatchKey, KeySet, Overload, _functorch
from .dispatch import AUTOGRAD_KEYS, key_set, never_compile
from .operators import has_kernel, name_of

# Each kernel of ours has this in place of a file name, then `/python` or `/cpp`.
_MARK = "gen-functionalization/"
_PYTORCHS_OWN = re.compile(r"/RegisterFunctionalization_\d+\.cpp$")

# Eager calls on plain tensors reach none of these, and the first two come before autograd.
TRANSFORMS_KEY = "FuncTorchDynamicLayerFrontMode"
MODES_KEY = "PythonTLSSnapshot"
LAZY_AUTOGRAD_KEYS = ("AutogradLazy", "AutogradXLA")

_BELOW_MODES_KEY = _C._dispatch_keyset_full_after(DispatchKey.PythonTLSSnapshot).remove(
    DispatchKey.PythonDispatcher
)


def process_wide() -> Any:
    """Each output has its own copy of the runtime, and all of them share this."""
    name = "_gen_functionalization_1"
    return vars(torch.library).get(name) or vars(torch.library).setdefault(
        name, SimpleNamespace(lock=threading.RLock(), slots={}, local=threading.local())
    )


def kernel_owner(name: str, key: str) -> str | None:
    """One of "python", "cpp", "pytorch" and "author". The operator may be undefined."""
    line = rf"^{key}(?:\[alias\])?: (?:registered at (.*?):\d+ ::)?"
    found = re.search(line, _C._dispatch_dump(name), re.MULTILINE)
    if found is None:
        return None
    origin = (found[1] or "").replace("\\", "/")
    if origin.startswith(_MARK):
        return origin.removeprefix(_MARK)
    return "pytorch" if _PYTORCHS_OWN.search(origin) else "author"


def _marked_library(kind: str, name: str) -> Any:
    namespace = name.partition("::")[0]
    return _C._dispatch_library(kind, namespace, "", f"{_MARK}python", 0)


def register_kernel(
    name: str, key: str, kernel: Callable[..., Any]
) -> Callable[[], None]:
    """`kernel` takes the keys first. It stays for as long as the result, which removes it."""
    library = _marked_library("IMPL", name)
    never_compile(kernel)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered")
        library.impl(name, getattr(DispatchKey, key), kernel, True)
    return library.reset  # type: ignore[no-any-return]


def current_kernel(name: str, key: str) -> Callable[..., Any]:
    """What a call would run now, with the keys first."""
    return torch.library.get_kernel(name, key).call_boxed


def autograd_kernel(op: Overload) -> Callable[..., Any]:
    """The one for devices that have none of their own, which may be the fallback."""
    keys = "AutogradHPU", "AutogradMPS", "AutogradXPU"
    return current_kernel(name_of(op), min(keys, key=partial(has_kernel, op)))


def device_kernel(op: Overload, device: torch.device) -> Callable[..., Any]:
    """What does the work on that device."""
    key = _C._dispatch_key_for_device(device.type)
    return partial(current_kernel(name_of(op), key), key_set([key]))


@contextmanager
def defined_meanwhile(name: str, schema: str) -> Iterator[None]:
    """The dispatcher shows no fallback for an operator that is still to be defined."""
    library = _marked_library("FRAGMENT", name)
    if "\nschema: (none)" in (_C._dispatch_dump(name) or "\nschema: (none)"):
        library.define(schema)
    try:
        yield
    finally:
        library.reset()


def has_authors_autograd(op: Overload, device: torch.device) -> bool:
    keys = ("Autograd", f"Autograd{_C._dispatch_key_for_device(device.type)}")
    return any(kernel_owner(name_of(op), key) == "author" for key in keys)


def has_derivative(op: Overload, device: torch.device) -> bool:
    from torch._library.custom_ops import OPDEFS

    if definition := OPDEFS.get(name_of(op)):
        return definition._backward_fn is not None
    return has_authors_autograd(op, device)


def is_autograd_next(keys: KeySet) -> bool:
    """At `MODES_KEY`. A kernel for autocast comes first, and calls the operator again."""
    key = (keys & _BELOW_MODES_KEY).highestPriorityTypeId()
    return bool(AUTOGRAD_KEYS.has(_C._to_functionality_key(key)))


def is_differentiating_transform() -> bool:
    """At `TRANSFORMS_KEY`: whether the transform that comes next is grad or jvp."""
    kinds = _functorch.TransformType
    return _functorch.peek_interpreter_stack().key() in (kinds.Grad, kinds.Jvp)


def is_under_gradient_transform() -> bool:
    kinds, stack = _functorch.TransformType, _functorch.get_interpreter_stack() or ()
    return any(layer.key() in (kinds.Grad, kinds.Jvp) for layer in stack)


def inside_transform(
    function: Callable[[list[torch.Tensor]], list[torch.Tensor]],
    tensors: list[torch.Tensor],
) -> list[torch.Tensor]:
    """At `TRANSFORMS_KEY`: run `function` where an Autograd kernel would.

    Only the dispatcher can enter a transform, so this passes through an operator.
    """
    shared, name = process_wide(), "gen_functionalization::inside_transform"
    with shared.lock:
        if not hasattr(shared, "entry"):
            library = _marked_library("FRAGMENT", name)
            library.define(f"{name}(Tensor[] tensors) -> Tensor[]")
            # The outputs of earlier releases also enter `functionalize` through it.
            for key in DispatchKey.Functionalize, DispatchKey.Autograd:
                library.impl(name, key, lambda t: shared.local.function(t), False)
            shared.entry = library, torch.ops.gen_functionalization.inside_transform
    shared.local.function = function
    try:
        results = shared.entry[1].default.redispatch(key_set([TRANSFORMS_KEY]), tensors)
    finally:
        shared.local.function = None
    return results  # type: ignore[no-any-return]
