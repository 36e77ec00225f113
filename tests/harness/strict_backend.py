"""A PrivateUse1 backend with no aliasing, which raises on any view or mutation.

It computes on the CPU. It has a kernel only where PyTorch has no default one, or where
the default one cannot be re-functionalized. A process cannot uninstall it.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any
from unittest import SkipTest

import torch
import yaml
from torch._ops import OpOverload
from torch.utils import backend_registration
from torch.utils._pytree import tree_map, tree_map_only

from gen_functionalization.resources import resource_dir

from .aten_calls import operator
from .purity import is_view
from .recorded_calls import DEFAULT_KEYS, default_key

KEY, DEVICE = "PrivateUse1", "strict"
aten = torch.ops.aten


class Leak(RuntimeError):
    """A view or a mutation reached the backend."""


def listed_in(file_name: str) -> list[str]:
    rules = yaml.safe_load((resource_dir("yaml") / file_name).read_text("utf-8"))[
        "rules"
    ]
    return [f"aten::{rule['op']}" for rule in rules if operator(rule["op"])]


def to_device(tree: Any) -> Any:
    def move(tensor: torch.Tensor) -> torch.Tensor:
        result = torch._C._acc.create_empty_tensor(tensor.shape, tensor.dtype)
        # On the storage, because autograd makes new tensors around it.
        result.untyped_storage().values = tensor.detach().clone()
        return result

    return tree_map_only(torch.Tensor, move, tree)


def to_cpu(tree: Any) -> Any:
    def move(value: Any) -> Any:
        if isinstance(value, torch.device):
            return torch.device("cpu")
        if not isinstance(value, torch.Tensor):
            return value
        if torch._is_functional_tensor(value):
            torch._sync(value)
            return move(torch._from_functional_tensor(value))
        return value if value.is_cpu else value.untyped_storage().values

    return tree_map(move, tree)


@contextlib.contextmanager
def pass_enabled() -> Iterator[None]:
    """Keep PyTorch's pass on below autograd, as lazy backends do. Inputs need `wrap`."""
    torch._enable_functionalization(reapply_views=False)
    try:
        yield
    finally:
        torch._disable_functionalization()


def wrap(tree: Any) -> Any:
    return tree_map_only(torch.Tensor, torch._to_functional_tensor, tree)


def _refuse(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    raise Leak(f"{op} reached the backend")


def _compute(op: Any, *args: Any, **kwargs: Any) -> Any:
    leaves_device = kwargs.get("device") == torch.device("cpu")
    args, kwargs = to_cpu((args, kwargs))
    with torch._C._ExcludeDispatchKeyGuard(_FUNCTIONALIZE):
        result = op(*args, **kwargs)
        return result if leaves_device else to_device(result)


_FUNCTIONALIZE = torch._C.DispatchKeySet(torch._C.DispatchKey.Functionalize)


def _convolution_backward(grad: Any, x: Any, weight: Any, *rest: Any) -> Any:
    return aten.convolution_backward(grad, x, weight, [weight.shape[0]], *rest)


@functools.cache
def install() -> torch.library.Library:
    if torch.__version__ < "2.10":
        raise SkipTest("before 2.10, a backend cannot be written in Python")
    backend_registration._setup_privateuseone_for_python_backend(DEVICE)
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    leaks = set(listed_in("aten_leaks.yaml"))
    primitives = set(listed_in("primitive_leaks.yaml"))
    stand_ins = {
        aten.convolution_overrideable.default: aten.convolution,
        aten.convolution_backward_overrideable.default: _convolution_backward,
    }
    library = torch.library.Library("aten", "IMPL")
    for name in torch._C._dispatch_get_all_op_names():
        op = operator(name) if name.startswith("aten::") else None
        if op is None or name in leaks or has_kernel(name, "CompositeImplicitAutograd"):
            continue
        if op._schema.is_mutable or is_view(op):
            library.impl(name, functools.partial(_refuse, op), KEY)
        elif (
            op in stand_ins or name in primitives or default_key(op) != DEFAULT_KEYS[1]
        ):
            library.impl(name, functools.partial(_compute, stand_ins.get(op, op)), KEY)
    return library
