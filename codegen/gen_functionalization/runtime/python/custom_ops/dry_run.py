"""What eager's autograd would see of a kernel, found by running it on tensors without memory."""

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
from ..compat.functorch import transforms_cleared
from ..compat.registrations import device_kernel
from ..compat.wrapper import is_on_lazy_device
from ..core.arguments import tensors_in, with_tensors
from .declared import DeclaredOp
from .derivatives import holds_state, needs_history

_NEEDS_MEMORY = re.compile("storage|data pointer|UnsupportedOperator", re.I)

_known: dict[tuple[Any, str], frozenset[int] | None] = {}


class _Blank(NamedTuple):
    size: list[int]
    stride: list[int]
    dtype: torch.dtype
    device: torch.device
    has_history: bool


class _BlankArrays(TorchFunctionMode):
    """A kernel may do part of its work in NumPy, and the rest where autograd sees it."""

    was_asked = False

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func not in (Tensor.numpy, Tensor.__array__):
            return func(*args, **(kwargs or {}))
        self.was_asked = True
        with without_modes(), transforms_cleared():
            return torch.zeros(args[0].shape, dtype=args[0].dtype).numpy()


def recorded_writes(op: DeclaredOp, values: list[Any]) -> frozenset[int] | None:
    """Which of the call's targets get a new history, by number.

    None if neither they nor the results get any, as from a kernel that works on memory.
    """
    # A kernel may call its own operator, so the thread's name lists those that are running.
    running = threading.current_thread().name
    if holds_state(values) or f"<{op.name}>" in running:
        return None
    tensors, everything = tensors_in(values), frozenset(range(len(op.targets(values))))
    if any(
        tensor.layout is not torch.strided or tensor.is_nested for tensor in tensors
    ):
        return everything
    blanks = list(map(_blank_of, tensors))
    plain = hints(values)
    kinds = with_tensors(plain, [(len(blank.size), *blank[2:]) for blank in blanks])
    key = op.overload, repr([None if type(v) is float else v for v in kinds])
    if key not in _known:
        if len(_known) > 1024:
            _known.clear()
        # A new thread is outside every mode, transform and guard of this one.
        with ThreadPoolExecutor(1, f"{running}<{op.name}>") as thread:
            _known[key] = thread.submit(_run, op, plain, blanks, everything).result()
    return _known[key]


def _blank_of(tensor: Tensor) -> _Blank:
    size, stride = hints((tensor.shape, tensor.stride()))
    # A lazy backend falls back on the CPU's kernel.
    device = torch.device("cpu") if is_on_lazy_device(tensor) else tensor.device
    return _Blank(size, stride, tensor.dtype, device, needs_history([tensor]))


def _run(
    op: DeclaredOp, values: list[Any], blanks: list[_Blank], unknown: frozenset[int]
) -> frozenset[int] | None:
    """A fake tensor gives C++ a null pointer. Inside a transform, asking for it raises."""
    found: list[frozenset[int]] = []
    arrays = _BlankArrays()

    def made(blank: _Blank, seed: Tensor) -> Tensor:
        size, stride, dtype, device, has_history = blank
        tensor = torch.empty_strided(size, stride, dtype=dtype, device=device)
        return tensor + seed.to(device, dtype) if has_history else tensor

    def call(seed: Tensor) -> Tensor:
        arguments = with_tensors(values, [made(blank, seed) for blank in blanks])
        inputs, targets = tensors_in(arguments), op.targets(arguments)
        before = [target.grad_fn for target in targets]
        args, kwargs = op.signature.split(arguments)
        with arrays:
            results = device_kernel(op.overload, blanks[0].device)(*args, **kwargs)
        written = {i for i, t in enumerate(targets) if t.grad_fn is not before[i]}
        fresh = [t for t in tensors_in(results) if not any(t is i for i in inputs)]
        if written or needs_history(fresh):
            found.append(frozenset(written))
        return seed

    try:
        with fake_tensors():
            torch.func.vjp(call, torch.zeros(()))
    except Exception as error:
        # Otherwise it has most likely asked for a value, and may do anything after that.
        is_opaque = arrays.was_asked or _NEEDS_MEMORY.search(repr(error))
        return None if is_opaque else unknown
    return found[0] if found else None
