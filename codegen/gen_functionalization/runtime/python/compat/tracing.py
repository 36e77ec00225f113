"""Tracers and fake tensors, as the pass meets them. Heavy modules are imported on use."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, is_fake
from torch._subclasses.functional_tensor import FunctionalTensor

from ..release import RUNNING
from .bindings import _C, Overload
from .dispatch import (
    EXPORT_KEYS,
    ExcludeKeys,
    mode_stack,
    no_dispatch,
    patch,
    running_passes,
    without_modes,
)

_MODE_KEYS = _C._TorchDispatchModeKey


def lacks_data(tensor: Tensor) -> bool:
    return bool(tensor.is_meta or is_fake(tensor))


def is_users_wrapper(tensor: Any) -> bool:
    """A subclass that dispatches by itself, and is none of the compiler's own."""
    own = getattr(type(tensor), "__torch_dispatch__", _C._disabled_torch_dispatch_impl)
    is_compilers = isinstance(tensor, (FakeTensor, FunctionalTensor))
    return own is not _C._disabled_torch_dispatch_impl and not is_compilers


def is_in_compiler() -> bool:
    """Whether a tracer, a fake mode or AOTAutograd's own pass is active."""
    return any(mode.is_infra_mode() for mode in mode_stack())


@contextmanager
def dry_run(tensors: Sequence[Tensor] = ()) -> Iterator[None]:
    """Factories give fake tensors, and nothing is recorded. `tensors` may have fake sizes."""
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    modes = [getattr(tensor, "fake_mode", None) for tensor in tensors]
    mode = next(filter(None, [_C._get_dispatch_mode(_MODE_KEYS.FAKE), *modes]), None)
    mode = mode or FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv())
    env = mode.shape_env
    with (
        without_modes(),
        ExcludeKeys(EXPORT_KEYS),
        env.ignore_fresh_unbacked_symbols() if env else nullcontext(),
        mode,
    ):
        yield


def trace_apart(function: Callable[..., Any], values: Sequence[Any]) -> Any:
    """The graph of `function` on copies of `values`, unseen by a tracer that is running."""
    from torch._higher_order_ops.utils import _maybe_reenter_make_fx
    from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing

    with disable_proxy_modes_tracing():
        with torch.no_grad():
            copies = [v.clone() if isinstance(v, Tensor) else v for v in values]
        graph = _maybe_reenter_make_fx(function)(*copies)
    graph.graph.eliminate_dead_code()
    graph.recompile()
    return graph


@contextmanager
def composites_recorded() -> Iterator[None]:
    """make_fx takes a composite apart, unless it believes that it stands above autograd."""
    mode = _C._get_dispatch_mode(_MODE_KEYS.PROXY)
    if mode is None or mode.pre_dispatch:
        yield
        return
    try:
        mode.pre_dispatch = True
        yield
    finally:
        mode.pre_dispatch = False


def tracer_decomposes_all() -> bool:
    """In 2.9, make_fx also takes apart a composite that has a kernel for the device."""
    mode = _C._get_dispatch_mode(_MODE_KEYS.PROXY) if RUNNING < (2, 10) else None
    return mode is not None and not mode.pre_dispatch


def tracer_drops_detach() -> bool:
    """From 2.14, make_fx records it as an alias unless it is given a table of its own."""
    table = getattr(_C._get_dispatch_mode(_MODE_KEYS.PROXY), "decomposition_table", ())
    return torch.ops.aten.detach.default in table


def may_alias_or_mutate(op: Overload) -> bool:
    return torch.Tag.maybe_aliasing_or_mutating in op.tags


def is_dynamo_loaded() -> bool:
    return hasattr(sys.modules.get("torch._dynamo.eval_frame"), "_stance")


class _EagerUnderThePass:
    """Stands in for `DynamoStance.stance`."""

    def __init__(self, default: Any) -> None:
        self.default = default

    def __get__(self, stance: Any, kind: Any) -> Any:
        own = "default" if stance is None else vars(stance)["stance"]
        return "force_eager" if running_passes() else own

    def __set__(self, stance: Any, name: str) -> None:
        vars(stance)["stance"] = name


def _turn_stance(is_on: bool) -> None:
    if is_dynamo_loaded():
        kind = sys.modules["torch._dynamo.eval_frame"].DynamoStance
        found = vars(kind)["stance"]
        if is_on != isinstance(found, _EagerUnderThePass):
            kind.stance = _EagerUnderThePass(found) if is_on else found.default


# Compiled functions run as written under the pass. Under any dispatch mode Dynamo gives up on
# their code for good, and its own switch would hold for all threads.
eager_stance = patch("stance", _turn_stance)


def forget_skipped_code() -> None:
    sys.modules["torch._dynamo"].reset_code_caches()


class SharedFakeMode:
    """During `call`, make_fx describes real tensors in one fake mode.

    It would make a mode for each node, and send an `empty_strided` through all of its
    dispatch. The two take half of its time.
    """

    def __init__(self) -> None:
        mode = FakeTensorMode(allow_fallback_kernels=True)
        self._context = torch._guards.TracingContext(mode)
        vars(mode)["dispatch"] = self._dispatch

    def _dispatch(self, op: Overload, types: Any, args: Any, kwargs: Any) -> Any:
        mode: Any = self._context.fake_mode
        if op is not torch.ops.aten.empty_strided.default or "device" not in kwargs:
            return FakeTensorMode.dispatch(mode, op, types, args, kwargs)
        with no_dispatch():
            meta = torch.empty_strided(*args, dtype=kwargs.get("dtype"), device="meta")
        return FakeTensor(mode, meta, kwargs["device"])

    def close(self) -> None:
        """The graph's values keep the mode, which is an ordinary one from now on."""
        vars(self._context.fake_mode).pop("dispatch", None)

    @staticmethod
    def is_useful() -> bool:
        tracer = _C._get_dispatch_mode(_MODE_KEYS.PROXY)
        is_real = tracer is not None and tracer.tracing_mode == "real"
        return (
            is_real
            and torch._guards.detect_fake_mode() is None
            and torch._guards.TracingContext.try_get() is None
        )

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        local = torch._guards._TLS
        outer = getattr(local, "tracing_context", None)
        try:
            local.tracing_context = outer or self._context
            return function(*args)
        finally:
            local.tracing_context = outer
