"""Sparse, nested, quantized and mkldnn tensors, which have no strides for the pass to track.

They pass along as they are, and are never written. Neither is a dense tensor that shares
memory with one.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ...compat.bindings import Overload
from ...compat.tracing import is_users_wrapper
from ...core.arguments import map_tensors, tensors_in
from ...core.checks import Unsupported
from ...core.geometry import is_strided
from ...core.library import View


def is_opaque(tensor: Tensor) -> bool:
    """A subclass, such as a jagged tensor, is known by its inner tensors instead."""
    return tensor.is_quantized or not (is_strided(tensor) or is_users_wrapper(tensor))


def refusal(what: str) -> Unsupported:
    return Unsupported(
        f"it {what} a sparse, nested, quantized or mkldnn tensor. Use a dense tensor, or an"
        " out-of-place operator"
    )


def view(state: Any, record: View, args: Any) -> Any:
    if state.copies and record.inverse != "detach":
        raise refusal("takes a view of")
    result = map_tensors(state.fresh, record.op(*state.read(args)))
    _forbid_writes(state, result)
    return result


def construct(op: Overload, state: Any, args: Any, kwargs: Any) -> Any:
    """A sparse tensor on the memory of its indices and values."""
    _forbid_writes(state, args)
    return state.run_aten(op, args, kwargs)


def _forbid_writes(state: Any, tensors: Any) -> None:
    for tensor in tensors_in(tensors):
        if not is_opaque(tensor):
            storage = state.locate(tensor)[0]
            if not storage.writes_through and _refuse_write not in storage.watchers:
                storage.watchers += (_refuse_write,)


def _refuse_write() -> None:
    raise refusal("writes to the memory of")
