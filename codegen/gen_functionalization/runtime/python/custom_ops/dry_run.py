"""What eager's autograd would see of a kernel, found by running it on fake tensors.

A Python kernel that asks for a tensor's memory gets that of a tensor of zeros, and runs on:
it may do the rest of its work with PyTorch's operators.
"""

from __future__ import annotations

import re
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..compat.compilers import fake_tensors, hints
from ..compat.dispatch import without_modes
from ..compat.functorch import layers_of, transforms_cleared
from ..compat.registrations import device_kernel, is_under_gradient_transform
from ..compat.wrapper import is_on_lazy_device
from ..core.arguments import is_differentiable, tensors_in, with_tensors
from ..core.geometry import is_strided
from .declared import DeclaredOp
from .derivatives import holds_state, needs_history

_NEEDS_MEMORY = re.compile("storage|data pointer|UnsupportedOperator", re.I)
_GIVE_MEMORY = Tensor.numpy, Tensor.__array__, Tensor.data_ptr, Tensor.untyped_storage


class Habits(NamedTuple):
    """`written` has the numbers of the targets that get a new history.

    It is None if neither they nor the results get any.
    """

    written: frozenset[int] | None
    asks_for_memory: bool = False
    detaches: bool = False


class _Blank(NamedTuple):
    size: list[int]
    stride: list[int]
    dtype: torch.dtype
    device: torch.device
    has_history: bool


_known: dict[tuple[Any, str], Habits] = {}


def recorded_writes(op: DeclaredOp, values: list[Any]) -> frozenset[int] | None:
    return _habits(op, values, [needs_history([t]) for t in tensors_in(values)]).written


def works_on_memory(op: DeclaredOp, values: list[Any]) -> bool:
    return _habits(op, values, [False for _ in tensors_in(values)]).asks_for_memory


def detaches(op: DeclaredOp, values: list[Any]) -> bool:
    """Whether a view's kernel cuts it off from its base, in a call where that matters."""
    tensors = tensors_in(values)
    layers = [layer for tensor in tensors for layer in layers_of(tensor)]
    if op.declared_writes or not (
        needs_history(layers) or is_under_gradient_transform()
    ):
        return False
    return _habits(op, values, [*map(is_differentiable, tensors)]).detaches


def _habits(op: DeclaredOp, values: list[Any], have_history: list[bool]) -> Habits:
    # A kernel may call its own operator, so the thread's name lists those that are running.
    running = threading.current_thread().name
    if holds_state(values) or f"<{op.name}>" in running:
        return Habits(None)
    tensors = tensors_in(values)
    unknown = Habits(frozenset(range(len(op.targets(values)))))
    if not all(map(is_strided, tensors)):
        return unknown
    blanks, plain = list(map(_blank_of, tensors, have_history)), hints(values)
    kinds = with_tensors(plain, [(len(blank.size), *blank[2:]) for blank in blanks])
    key = op.overload, repr([None if type(v) is float else v for v in kinds])
    if key not in _known:
        if len(_known) > 1024:
            _known.clear()
        # A new thread is outside every mode, transform and guard of this one.
        with ThreadPoolExecutor(1, f"{running}<{op.name}>") as thread:
            _known[key] = thread.submit(_run, op, plain, blanks).result() or unknown
    return _known[key]


def _blank_of(tensor: Tensor, has_history: bool) -> _Blank:
    size, stride = hints((tensor.shape, tensor.stride()))
    # A lazy backend falls back on the CPU's kernel.
    device = torch.device("cpu") if is_on_lazy_device(tensor) else tensor.device
    return _Blank(size, stride, tensor.dtype, device, has_history)


class _ZerosForMemory(TorchFunctionMode):
    def __init__(self) -> None:
        self.given: list[Tensor] = []

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func not in _GIVE_MEMORY:
            return func(*args, **(kwargs or {}))
        fake = args[0]
        layout, dtype, device = (fake.shape, fake.stride()), fake.dtype, fake.device
        self.given.append(fake)
        with without_modes(), transforms_cleared():
            self.given[-1] = torch.empty_strided(*layout, dtype=dtype, device=device)
            self.given[-1].untyped_storage()[:] = 0
            return func(self.given[-1], *args[1:], **(kwargs or {}))


def _run(op: DeclaredOp, values: list[Any], blanks: list[_Blank]) -> Habits | None:
    """A fake tensor gives C++ a null pointer. Inside a transform, asking for it raises."""
    found: list[Habits] = []
    memory, written = _ZerosForMemory(), set[int]()

    def made(blank: _Blank, seed: Tensor) -> Tensor:
        size, stride, dtype, device, has_history = blank
        tensor = torch.empty_strided(size, stride, dtype=dtype, device=device)
        return tensor + seed.to(device, dtype) if has_history else tensor

    def call(seed: Tensor) -> Tensor:
        arguments = with_tensors(values, [made(blank, seed) for blank in blanks])
        inputs, targets = tensors_in(arguments), op.targets(arguments)
        before = [target.grad_fn for target in targets]
        args, kwargs = op.signature.split(arguments)
        try:
            with memory:
                returned = device_kernel(op.overload, blanks[0].device)(*args, **kwargs)
        finally:
            written.update(
                i for i, t in enumerate(targets) if t.grad_fn is not before[i]
            )
        results, asked = tensors_in(returned), bool(memory.given)
        fresh = [t for t in results if not any(t is each for each in inputs)]
        recorded = frozenset(written) if written or needs_history(fresh) else None
        is_cut = any(map(is_differentiable, results)) and not needs_history(results)
        found.append(Habits(recorded, asked, is_cut and not asked))
        return seed

    try:
        with fake_tensors():
            torch.func.vjp(call, torch.zeros(()))
    except Exception as error:
        # Otherwise it has most likely asked for a value, and may do anything after that.
        is_opaque = memory.given or _NEEDS_MEMORY.search(repr(error))
        return Habits(frozenset(written) or None, True) if is_opaque else None
    return found[0]
