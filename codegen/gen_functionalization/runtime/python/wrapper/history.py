"""Let autograd record one call while the backend computes another."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ..compat.bindings import Overload
from ..compat.dispatch import DispatchMode, NoTorchFunction, mode_count, mode_pushed


class _Substitute(DispatchMode):
    def __init__(self, op: Overload, function: Callable[..., Any]) -> None:
        super().__init__()
        self._pending = {op: function}

    def __torch_dispatch__(
        self, func: Overload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return self._pending.pop(func, func)(*args, **(kwargs or {}))


@contextmanager
def substituted(op: Overload, function: Callable[..., Any]) -> Iterator[None]:
    """Below autograd and every transform, the first call of `op` runs `function`."""
    with NoTorchFunction(), mode_pushed(_Substitute(op, function)):
        yield


def with_history_of(old: Tensor, new: Tensor) -> Tensor:
    """The elements of `new`, with their gradient going to `old`. It needs grad mode."""
    # With no mode to see a mutation, this is exact. A mode pushed here would not be asked.
    if not mode_count():
        result = old.clone()
        with torch.no_grad():
            return result.copy_(new)
    constant = old.detach()
    # Infinities leave NaN. Seen by autograd, removing that would remove their gradient too.
    with substituted(torch.ops.aten.sub.Tensor, lambda a, b: (a - b).nan_to_num()):
        zeros = constant - old
    return new.detach() - zeros
