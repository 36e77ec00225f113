"""One call under the pass: its start, its end, and the `ctx` of its kernels."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor

from ...compat.bindings import Overload, tree_flatten, tree_unflatten
from ...compat.dispatch import (
    BELOW_PASS_KEYS,
    PRE_AUTOGRAD,
    ExcludeKeys,
    IncludeKey,
    NoTorchFunction,
    below_mode,
    without_modes,
)
from ...compat.functorch import has_tangent
from ...compat.tensors import is_solitary, set_data
from ...compat.threads import ThreadState
from ...compat.tracing import eager_stance, lacks_data
from ...core.checks import Unsupported
from ..engine import calls, mutations, storage_kernels, views
from ..engine.aliases import External, Place
from ..engine.handle import Handle
from ..engine.opaque import is_opaque
from ..engine.state import PassState
from . import autograd_fallback, copies, escaped, host, in_place_views
from .containers import holds_no_tensors
from .epilogue import leave


class RunningPass(PassState):
    """The state as a kernel's `ctx`. Kernels run in the caller's dispatch state."""

    call, compute, copy = calls.call, calls.compute, calls.copy
    decompose, decomposed = calls.decompose, calls.decomposed
    run, run_aten, run_unknown = (
        autograd_fallback.run,
        calls.run_aten,
        calls.run_unknown,
    )
    run_sized_by_data, run_transfer = calls.run_sized_by_data, calls.run_transfer
    run_scatter = calls.run_scatter
    check_overlap, items_overlap = mutations.check_overlap, mutations.items_overlap
    regions_of = mutations.regions_of
    write, assign = mutations.write, mutations.assign
    view, view_in_place = views.view, views.view_in_place
    builtin = storage_kernels.builtin

    def refuse(self, message: str) -> Any:
        raise NotImplementedError(message)

    # The start and the end of the call.

    @contextmanager
    def running(self) -> Iterator[None]:
        has_composites = bool(self.settings.composites)
        with (
            IncludeKey(PRE_AUTOGRAD) if has_composites else nullcontext(),
            ExcludeKeys(BELOW_PASS_KEYS),
            eager_stance,
            self.function_modes(),
            self.mode,
        ):
            yield

    def function_modes(self) -> AbstractContextManager[Any]:
        return host.HostMode(self)

    def call_program(
        self, fn: Callable[..., Any], args: Any, kwargs: Any, thread: ThreadState
    ) -> Any:
        args, kwargs = self.enter(args, kwargs)
        try:
            with self.running():
                result = fn(*args, **kwargs)
        except BaseException as error:
            thread.restore(error)
            # Eager's writes up to the error have happened, so these do too. An interrupt
            # may have left them half made, and must not be taken for that failure.
            with nullcontext() if isinstance(error, Exception) else suppress(Exception):
                self.leave([])
            raise
        if isinstance(result, Tensor):
            return self.leave([result])[0]
        outputs, spec = tree_flatten(result, holds_no_tensors)
        plain = self.leave(outputs)
        if all(a is b for a, b in zip(plain, outputs, strict=True)):
            return result
        return tree_unflatten(plain, spec)

    def enter(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The program's arguments. Containers stay the caller's own."""
        with self.in_kernel("functionalize"):
            return (
                [self.stand_in(argument) for argument in args],
                {name: self.stand_in(argument) for name, argument in kwargs.items()},
            )

    def leave(self, outputs: list[Any]) -> list[Any]:
        return leave(self, outputs)

    def stand_in(self, argument: Any) -> Any:
        """A handle in place of an input, which also holds in other threads.

        A tensor that is more than its data, to autograd or to Python, stays itself and is
        treated like a captured one.
        """
        is_bare = type(argument) is Tensor and not vars(argument)
        if not is_bare or is_opaque(argument) or not is_solitary(argument):
            return argument
        if argument.requires_grad or argument.grad is not None or has_tangent(argument):
            return argument
        return self.handle_of(argument)

    def handle_of(self, tensor: Tensor) -> Handle:
        external: External = self.externals.by_id.get(id(tensor)) or self.externals.add(
            tensor
        )
        if external.handle is None:
            external.handle = self.handle_like(tensor, external.place, shares=False)
            external.handle.external = external
            self.externals.stand_ins[id(tensor)] = external.handle
        return self.externals.stand_ins[id(tensor)]

    # Calls that do not come through the mode.

    def dispatch_outside(self, op: Overload, args: Any, kwargs: Any) -> Any:
        if not self.is_active:
            return escaped.dispatch(op, args, kwargs)
        with below_mode(self.mode):
            return self.mode.__torch_dispatch__(op, (), args, kwargs)

    def on_host(self, tensor: Tensor, method: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not self.is_active:
            return escaped.on_host(tensor, method, args, kwargs)
        with self.in_kernel(method.__name__):
            if method is not Tensor.tolist or not lacks_data(self.read(tensor)):
                return host.read(self, tensor, method, args, kwargs)
        return host.symbols_in(tensor)

    def assign_data(self, tensor: Tensor, source: Tensor) -> None:
        if not self.is_active:
            escaped.assign_data(tensor, source)
            return
        with self.in_kernel("Tensor.data"):
            if torch.nn.parameter.is_lazy(tensor):
                # A lazy module gives its parameters their shapes, and fills them afterwards.
                with without_modes():
                    blank = torch.empty(
                        source.shape, dtype=source.dtype, device=source.device
                    )
                set_data(tensor, blank)
                return
            self.locate(tensor)
            if source.device != tensor.device:
                raise Unsupported(
                    "it moves a tensor to another device. Move the module before the call"
                )
            self.move(tensor, self.locate(source))

    def change_view(self, method: Any, args: Any, kwargs: Any) -> Any:
        return in_place_views.apply(method, args, kwargs)

    def deep_copy(self, tensor: Tensor, memo: dict[Any, Any]) -> Tensor:
        if self.is_active:
            return copies.deep_copy(self, tensor, memo)
        return escaped.deep_copy(tensor, memo)

    def real_of(self, place: Place) -> Tensor:
        with escaped.value_keys(), NoTorchFunction():
            return escaped.real_at(place, self.has_real_views(place[0]))
