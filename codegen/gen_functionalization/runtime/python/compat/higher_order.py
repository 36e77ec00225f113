"""Higher-order operators, and kernels that run ahead of autograd."""

from __future__ import annotations

import inspect
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from .bindings import _C, DispatchKey, KeySet, Overload
from .dispatch import (
    AUTOCAST_KEYS,
    AUTOGRAD_KEYS,
    PRE_AUTOGRAD,
    PRE_AUTOGRAD_KEYS,
    PRE_AUTOGRAD_NAME,
    VIEW_TRACKING_KEYS,
    ForceKeys,
    excluded_keys,
    included_keys,
)
from .operators import has_kernel

HigherOrderOperator = torch._ops.HigherOrderOperator
higher_order_operators: dict[str, Any] = torch._ops._higher_order_ops
WithTorchFunction = _C._EnableTorchFunction

_lock = threading.Lock()
# A library that is collected takes its kernels with it.
_libraries: list[torch.library.Library] = []


def eager_kernel(operator: Any) -> Callable[..., Any]:
    return operator.py_kernels[DispatchKey.CompositeExplicitAutograd]  # type: ignore[no-any-return]


def only_calls_its_body(operator: Any) -> bool:
    """Whether it is of the family that takes a function, and then that function's arguments."""
    return isinstance(operator, torch._higher_order_ops.BaseHOP)


def without_write_hints(kwargs: dict[str, Any]) -> dict[str, Any]:
    """Later releases tell control flow which operands a body writes. The pass sees that."""
    return {k: v for k, v in kwargs.items() if k != "mutated_arg_indices"}


def carry_structure(body: Callable[..., Any]) -> Any:
    """How `torch.while_loop` flattened the carry for `body`; None if it did not."""
    if not inspect.isfunction(body):
        return None
    spec = inspect.getclosurevars(body).nonlocals.get("in_spec")
    return spec and torch.utils._pytree.tree_structure(
        spec.unflatten([0] * spec.num_leaves)[0]
    )


def indexing_by_scalars() -> Any:
    """Within flex_attention's functions, `table[index]` does not read `index` on the host."""
    from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex

    return TransformGetItemToIndex()


def register_pre_autograd(op: Overload, kernel: Callable[..., Any]) -> None:
    """Call `kernel(keys, ...)` for `op`, in threads that include `PRE_AUTOGRAD_KEYS`.

    No other thread meets it, so it stays: removing a kernel crashes those who are in it.
    """
    with _lock:
        if not _C._dispatch_has_backend_fallback(PRE_AUTOGRAD):
            _libraries.append(torch.library.Library("_", "IMPL"))
            _libraries[-1].fallback(torch.library.fallthrough_kernel, PRE_AUTOGRAD_NAME)
        if not has_kernel(op, PRE_AUTOGRAD_NAME):
            _libraries.append(torch.library.Library(op.namespace, "IMPL"))
            # Another module's runtime may have won the race. Its kernel serves all.
            with suppress(RuntimeError):
                _libraries[-1].impl(op, kernel, PRE_AUTOGRAD_NAME, with_keyset=True)


def redispatch(op: Overload, keys: KeySet, args: Any, kwargs: Any) -> Any:
    """From a kernel ahead of autograd, as if there were none."""
    return op.redispatch(keys - PRE_AUTOGRAD_KEYS, *args, **kwargs)


def is_cast_next(op: Overload, keys: KeySet) -> bool:
    """Whether autocast has yet to cast the arguments, and will then call `op` again."""
    return bool(op.has_kernel_for_any_dispatch_key(keys & AUTOCAST_KEYS))


def with_autograd() -> Any:
    """A guard under which autograd records, from a kernel of the pass."""
    excluded = excluded_keys() - AUTOGRAD_KEYS - VIEW_TRACKING_KEYS
    return ForceKeys(included_keys(), excluded)


def written_by_triton(arguments: dict[str, Any], launch: dict[str, Any]) -> list[str]:
    """The names of the tensors that a Triton kernel stores to, from its IR."""
    from torch._higher_order_ops.triton_kernel_wrap import get_mutated_tensors

    kernel = launch["kernel_idx"], launch["constant_args_idx"]
    return get_mutated_tensors(*kernel, arguments, launch["tma_descriptor_metadata"])
