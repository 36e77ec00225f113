"""The pass under a functorch transform, or over tensors of PyTorch's own pass.

Gradients are then taken below, on the values. What the program keeps from autograd
(no_grad, detach, a custom Function) has to be said again down there.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ... import compat
from ...core.arguments import tensors_in
from ...core.checks import Unsupported
from ...core.library import View
from ..boundary.containers import Containers, holds_no_tensors
from ..boundary.running import RunningPass
from ..engine import mutations, views
from ..engine.aliases import Node, Storage
from ..engine.externals import is_opaque
from ..engine.handle import Handle
from ..engine.state import Mode, Settings
from ..engine.steps import SLICE, Step, put_by_index
from . import custom_functions

aten = torch.ops.aten

_NO_GRAD, _DETACHED = 1, 2


def run(settings: Settings, fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Call `fn` under the kind of pass that its surroundings need."""
    is_transformed = _is_needed(compat.tree_leaves((args, kwargs)))
    had_dynamo = compat.is_dynamo_loaded()
    try:
        with compat.lazy_size_tracing():
            state = (TransformedPass if is_transformed else RunningPass)(settings)
            return state.call_program(fn, args, kwargs)
    finally:
        # Loaded by the program, it has only met code under the pass, and given up on that.
        if not had_dynamo and compat.is_dynamo_loaded():
            compat.forget_skipped_code()


compat.never_compile(run)


def _is_needed(inputs: list[Any]) -> bool:
    enclosing = [mode for mode in compat.mode_stack() if isinstance(mode, Mode)]
    return (
        compat.transforms_depth() > 0
        or any(isinstance(x, Tensor) and compat.is_wrapped_below(x) for x in inputs)
        or any(isinstance(mode.state, TransformedPass) for mode in enclosing)
    )


class _KeepHistory(torch.autograd.Function):
    """The values of `new`, with the gradient of `old`: a write that autograd did not see."""

    generate_vmap_rule = True

    @staticmethod
    def forward(old: Tensor, new: Tensor, keeps_tangent: bool) -> Tensor:
        return new.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.keeps_tangent = inputs[2]

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        return gradients[0], None, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        return tangents[0 if ctx.keeps_tangent else 1].clone()


def _keeping_history(old: Tensor, new: Tensor, keeps_tangent: bool) -> Tensor:
    result: Tensor = _KeepHistory.apply(old, new, keeps_tangent)  # type: ignore[no-untyped-call, unused-ignore]
    return result


class TransformedPass(RunningPass):
    has_autograd_above = False
    _off_below = compat.key_set([])

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.runs_on_memory = False
        self._had_forward_ad = compat.forward_ad_is_on()
        self._stack: list[Any] = []
        self._differentiated: set[Storage] = set()

    @contextmanager
    def kernel_keys(self) -> Iterator[None]:
        with super().kernel_keys(), compat.transforms_restored(self._stack):
            yield

    @contextmanager
    def in_kernel(self, what: str) -> Iterator[None]:
        with ExitStack() as stack:
            if self._stack:
                stack.enter_context(compat.transforms_cleared())
            stack.enter_context(super().in_kernel(what))
            yield

    @contextmanager
    def in_program(self, tracks_views: bool = False) -> Iterator[None]:
        with compat.transforms_cleared(), super().in_program(tracks_views):
            yield

    @contextmanager
    def running(self) -> Iterator[None]:
        with compat.transforms_cleared() as self._stack:
            try:
                with custom_functions.intercepted(), super().running():
                    yield
            finally:
                self._stack = []

    @contextmanager
    def function_modes(self) -> Iterator[None]:
        with super().function_modes(), _StandIns(self):
            yield

    def enter(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """An inner transform would wrap a tensor unseen, so those in containers go too."""
        inputs, spec = compat.tree_flatten((args, kwargs), holds_no_tensors)
        with self.in_kernel("functionalize"):
            held = compat.tree_unflatten([*map(self.stand_in, inputs)], spec)
        self._containers = Containers((args, kwargs), held)
        return held

    def leave(self, outputs: list[Any]) -> list[Any]:
        plain = super().leave([*outputs, *self._containers.leaves()])
        self._containers.restore(plain[len(outputs) :])
        del self._containers
        return plain[: len(outputs)]

    def stand_in(self, argument: Any) -> Any:
        is_tracked = isinstance(argument, Tensor) and not is_opaque(argument)
        return self.handle_of(argument) if is_tracked else argument

    def is_private(self, storage: Storage) -> bool:
        return False

    def outputs_alias(self, storage: Storage) -> bool:
        return False

    def output_of(self, handle: Handle, value: Tensor) -> Tensor:
        return self._cut_off(value, handle.cut)

    def writing_back(self, storage: Storage) -> Any:
        return torch.set_grad_enabled(storage in self._differentiated)

    def _nested(self, fn: Any, args: Any, kwargs: Any) -> Any:
        return run(self.settings, fn, args, kwargs)

    def lower_function(self, function: Any, args: tuple[Any, ...], kwargs: Any) -> Any:
        return custom_functions.lower(self, function, args, kwargs, self._nested)

    # Views are differentiable throughout. What is cut off is so only when it is read.

    def view(self, record: View, *args: Any) -> Any:
        result = views.view(self, record, *args)
        for handle in tensors_in(result):
            handle.cut = _cut(record, args[record.base])  # type: ignore[attr-defined]
        return result

    def read(self, argument: Any) -> Any:
        value = super().read(argument)
        if type(argument) is Handle and argument.place[0].owner is self:
            value = self._cut_off(value, argument.cut)
            if self._is_in_unseen_function() and self.is_differentiated_below(value):
                raise Unsupported(
                    "it runs in a custom autograd Function that the transform around the call"
                    " would not see. Call it as `TheFunction.apply(...)` from Python, or put"
                    " the transform inside the function"
                )
        return value

    def _is_in_unseen_function(self) -> bool:
        """Only a Function's forward, or inference mode, turns off both kinds of autograd."""
        if not self._had_forward_ad or compat.forward_ad_is_on():
            return False
        return not (torch.is_grad_enabled() or torch.is_inference_mode_enabled())

    def _cut_off(self, value: Tensor, cut: int) -> Tensor:
        if not cut or not self.is_differentiated_below(value):
            return value
        if cut == _DETACHED:
            return value.detach()
        with torch.no_grad():
            return value.clone()

    def take(self, step: Step, base: Tensor) -> Tensor:
        if step.view.inverse == "detach":
            return base
        with torch.enable_grad():
            if self._needs_complex_derivative(step, base):
                return step.forward(base, False)
            return super().take(step, base)

    def _needs_complex_derivative(self, step: Step, base: Tensor) -> bool:
        """The copying and scatter forms have none."""
        is_complex = step.base.dtype.is_complex or step.geometry.dtype.is_complex
        return is_complex and self.is_differentiated_below(base)

    def take_all(self, whole: Step, steps: list[Step], base: Tensor) -> list[Tensor]:
        # vmap has no rule for the copying forms that return lists.
        return [self.take(step, base) for step in steps]

    def put_back(self, step: Step, base: Tensor, view: Tensor) -> Tensor:
        with torch.enable_grad():
            if any(
                self._needs_complex_derivative(step, value) for value in (base, view)
            ):
                if step.view.inverse == "scatter" and step.view.name.startswith(
                    "aten::"
                ):
                    return put_by_index(step, base, view)
                return step.inverse(base, view, False)
            result = super().put_back(_with_plain_bounds(step), base, view)
            is_retyped = (
                step.view.inverse == "reinterpret" and base.dtype is not view.dtype
            )
            if is_retyped and self.is_differentiated_below(base):
                return _keeping_history(base, result, keeps_tangent=True)
            return result

    # Mutations.

    def check_overlap(self, policy: str, targets: list[Any], inputs: list[Any]) -> None:
        mutations.check_overlap(self, policy, targets, inputs)
        for target in tensors_in(targets):
            self._shield(self.locate(target)[0])

    def _shield(self, storage: Storage) -> None:
        """Autograd may save an operand, and the write-back would then spoil it."""
        if storage.external is None or storage.written or not torch.is_grad_enabled():
            return
        for root in storage.roots:
            root.value = aten.clone.default(root.value)
            root.stamp += 1
        storage.generation += 1

    def store(
        self, target: Tensor, storage: Storage, node: Node, value: Tensor
    ) -> None:
        cut = getattr(target, "cut", 0)
        is_recorded = torch.is_grad_enabled()
        if (
            cut
            and is_recorded
            and any(t.requires_grad for t in compat.layers_of(value))
        ):
            raise Unsupported(
                "under a transform, a detached alias cannot take values that require grad."
                " Write to a clone()"
            )
        with torch.enable_grad():
            if is_recorded and not cut:
                self._differentiated.add(storage)
            elif self.is_differentiated_below(old := storage.read(node)):
                value = _keeping_history(old, value, cut == _DETACHED)
            super().store(target, storage, node, value)

    def may_differentiate(self, *tensors: Tensor) -> bool:
        values = [self.read(tensor) for tensor in tensors]
        is_batched = any(
            compat.is_batched(t) for v in values for t in compat.layers_of(v)
        )
        return is_batched or any(map(self.is_differentiated_below, values))

    def is_differentiated_below(self, value: Tensor) -> bool:
        layers = compat.layers_of(value)
        return (
            any(t.requires_grad or compat.tracks_gradient(t) for t in layers)
            or type(layers[-1]) is Handle
            or (len(layers) == 1 and compat.has_tangent(value))
        )


def _with_plain_bounds(step: Step) -> Step:
    """vmap's slice_scatter neither wraps nor clamps its bounds."""
    if step.view.name != SLICE.name or not step.base.is_concrete:
        return step
    dim, *bounds = step.others
    start, end, stride = slice(*bounds).indices(step.base.size[dim])
    return Step(SLICE, (dim, start, max(start, end), stride), step.base, step.geometry)


def _cut(record: View, base: Tensor) -> int:
    own = (
        _DETACHED
        if record.inverse == "detach"
        else 0 if torch.is_grad_enabled() else _NO_GRAD
    )
    return max(own, getattr(base, "cut", 0))


_REQUIRES_GRAD = vars(Tensor.__base__)["requires_grad"].__get__
_DETACH_IN_PLACE = {Tensor.detach_, torch.detach_, aten.detach_, aten.detach_.default}
_OF_THE_REAL_TENSOR = {
    vars(Tensor.__base__)[name].__get__ for name in ("grad", "grad_fn", "is_leaf")
}


class _StandIns(TorchFunctionMode):
    """Swaps captured tensors for handles: functorch's wrappers cannot reach the dispatcher."""

    def __init__(self, state: TransformedPass) -> None:
        self._state = state

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in _OF_THE_REAL_TENSOR:
            return func(*args)
        args, kwargs = compat.tree_map(
            self._stand_in, (args, kwargs or {}), is_leaf=holds_no_tensors
        )
        if func in _DETACH_IN_PLACE and type(args[0]) is Handle:
            args[0].cut = _DETACHED
        if func == _REQUIRES_GRAD and type(args[0]) is Handle and not func(*args):
            with self._state.in_kernel("requires_grad"):
                return self._state.read(args[0]).requires_grad
        return func(*args, **kwargs)

    def _stand_in(self, argument: Any) -> Any:
        state = self._state
        if isinstance(argument, slice):
            return slice(
                *map(self._stand_in, (argument.start, argument.stop, argument.step))
            )
        if not isinstance(argument, Tensor):
            return argument
        innermost = compat.layers_of(argument)[-1]
        if type(innermost) is Handle and innermost.place[0].owner is state:
            return argument
        known = state.externals.by_id.get(id(argument))
        if known is not None and known.handle is not None:
            return known.handle
        if compat.could_be_active_wrapper(argument):
            raise NotImplementedError(
                "functionalize: between two functorch transforms, a captured tensor cannot be"
                " told from one of the inner transform. Pass it as an argument."
            )
        with state.in_kernel("functionalize"):
            return state.stand_in(argument)
