"""Watch from below for the views and mutations that a pass lets through."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from .implementations import Functionalize
from .tensors import storage_id, tensors_in

UNDECLARED_VIEWS = {
    "aten::_unsafe_view",
    "aten::unsafe_split",
    "aten::unsafe_split_with_sizes",
}
# Under any mode, factories and autograd call detach; lift_fresh announces a constant.
BOOKKEEPING = {torch.ops.aten.detach.default, torch.ops.aten.lift_fresh.default}


def is_view(op: OpOverload) -> bool:
    return op.is_view or op._schema.name in UNDECLARED_VIEWS


def mutates(op: OpOverload, args: Sequence[Any]) -> bool:
    if op is torch.ops.aten.native_batch_norm.default:
        running_mean, training = args[3], args[5]
        return training and running_mean is not None
    return op._schema.is_mutable


class QuietMode(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the guard against Dynamo costs seconds to import


class Watcher(QuietMode):
    """Collects in `leaks` what `mode` promises to remove."""

    def __init__(self, mode: str) -> None:
        super().__init__()
        self.allows_views = mode == "mutations"
        self.leaks: list[str] = []
        self.writable: set[int] = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if self._leaks(op, args):
            self.leaks.append(str(op))
        return op(*args, **(kwargs or {}))

    def _leaks(self, op: OpOverload, args: Sequence[Any]) -> bool:
        if op in BOOKKEEPING:
            return False
        if not mutates(op, args) and (self.allows_views or not is_view(op)):
            return False
        first = tensors_in(args[:1])
        return not (first and storage_id(first[0]) in self.writable)


def watched(
    functionalize: Functionalize,
    fn: Callable[..., Any],
    mode: str,
    inputs: Sequence[Any],
    captured: Any = (),
) -> tuple[Any, list[str]]:
    """Run `fn` under the pass; return its result and the operators that leaked.

    Once `fn` has returned, the pass may write to, and view, `inputs` and `captured`.
    """
    watcher = Watcher(mode)
    storages = {storage_id(tensor) for tensor in tensors_in((inputs, captured))}

    def program(*args: Any) -> Any:
        result = fn(*args)
        watcher.writable = storages
        return result

    with watcher:
        result = functionalize(program, remove=mode)(*inputs)
    return result, watcher.leaks
