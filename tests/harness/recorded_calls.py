"""The aten calls that OpInfo's samples make, forward and backward."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch._C import DispatchKey
from torch._ops import OpOverload
from torch.utils._pytree import tree_map_only

from .opinfo_forms import has_random_output, operators, samples_of
from .purity import QuietMode
from .tensors import faithful_copy, is_dense, tensors_in

# Arguments by their names in the schema.
Call = dict[str, Any]

DEFAULT_KEYS = (
    DispatchKey.CompositeExplicitAutogradNonFunctional,
    DispatchKey.CompositeExplicitAutograd,
)
SAMPLES = 8
CALLS_PER_OPERATOR = 12
LARGEST = 20_000


def default_key(op: OpOverload) -> DispatchKey | None:
    """The key of the kernel that serves a backend with none of its own."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    return next((key for key in DEFAULT_KEYS if has_kernel(op.name(), key)), None)


def by_name(op: OpOverload, args: Sequence[Any], kwargs: Call) -> Call:
    names = (argument.name for argument in op._schema.arguments)
    return dict(zip(names, args, strict=False)) | kwargs


class _Recorder(QuietMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: dict[OpOverload, dict[str, Call]] = defaultdict(dict)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if len(self.calls[op]) < CALLS_PER_OPERATOR:
            self._record(op, by_name(op, args, kwargs))
        return op(*args, **kwargs)

    def _record(self, op: OpOverload, call: Call) -> None:
        tensors = tensors_in(call)
        if not all(is_dense(t) and 0 < t.numel() <= LARGEST for t in tensors):
            return
        if any(t.is_meta or t.is_mkldnn or t._is_zerotensor() for t in tensors):
            return
        outline = repr(tree_map_only(torch.Tensor, lambda t: (t.dim(), t.dtype), call))
        if outline in self.calls[op]:
            return
        self.calls[op][outline] = faithful_copy(call)
        if key := default_key(op):  # some operators are only ever called from these
            inner = faithful_copy(call)
            with contextlib.suppress(Exception), self:
                op._op_dk(key, **inner)


@functools.cache
def recorded_calls() -> dict[OpOverload, list[Call]]:
    """Takes some seconds, once. The tensors are shared: run calls on copies."""
    recorder = _Recorder()
    with warnings.catch_warnings(), torch.random.fork_rng(devices=[]):
        warnings.simplefilter("ignore")
        for op in operators().values():
            for sample in samples_of(op, None, SAMPLES, seed=0):
                # Uninitialised memory must not become the argument of a later call.
                differentiable = op.supports_autograd and not has_random_output(op)
                with contextlib.suppress(Exception):
                    _run(op.op, sample, differentiable, recorder)
    return {op: list(calls.values()) for op, calls in recorder.calls.items() if calls}


def _run(fn: Any, sample: Any, differentiable: bool, recorder: _Recorder) -> None:
    args, kwargs = faithful_copy(tuple(sample))
    with recorder:
        fn(*args, **kwargs)
    if not differentiable:
        return
    args, kwargs = faithful_copy(tuple(sample))
    wanted = [t for t in tensors_in(args) if t.is_floating_point()]
    for leaves in (wanted, wanted[:1]):  # some arguments, such as weights, refuse
        for tensor in wanted:
            tensor.requires_grad_(any(tensor is leaf for leaf in leaves))
        with contextlib.suppress(RuntimeError):
            results = [t for t in tensors_in(fn(*args, **kwargs)) if t.requires_grad]
            gradients = [torch.randn_like(result) for result in results]
            with recorder:
                torch.autograd.grad(results, leaves, gradients, allow_unused=True)
            return
