"""The pass under a functorch transform, or over tensors of PyTorch's own pass.

A transform has to see the values, so gradients are taken below the pass. The transforms are
taken off their stack while the program runs, and put back for each kernel. What the program
keeps from autograd (no_grad, detach, a custom Function) has to be said again down there.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from ...compat.autograd import is_replay_after_detach
from ...compat.bindings import tree_flatten, tree_leaves, tree_unflatten
from ...compat.dispatch import never_compile, running_passes
from ...compat.functorch import (
    forward_ad_is_on,
    has_tangent,
    is_batched,
    is_exporting,
    is_functional_wrapper,
    is_in_dual_level,
    is_tracing,
    layers_of,
    lazy_size_tracing,
    tracks_gradient,
    transforms_cleared,
    transforms_depth,
    transforms_restored,
)
from ...compat.sizes import name_needed_release
from ...compat.threads import ThreadState
from ...compat.tracing import forget_skipped_code, is_dynamo_loaded
from ...compat.wrapper import is_transforms_wrapper
from ...core.arguments import tensors_in
from ...core.checks import Unsupported, may_have_wider_tangent
from ...core.library import View
from ..boundary.containers import Containers, holds_no_tensors
from ..boundary.epilogue import release
from ..boundary.running import RunningPass
from ..engine import values
from ..engine.aliases import Node, Storage
from ..engine.handle import Handle
from ..engine.opaque import is_opaque
from ..engine.state import Settings
from ..engine.steps import SELECT, Step, put_by_index
from ..engine.subclasses import unwraps_above
from . import custom_functions
from .cuts import Cut, keeping_history, only_cuts
from .differentiated import DifferentiatedPass
from .functorch_steps import (
    as_slice,
    may_be_batched,
    splits_or_joins_parts,
    with_other_parts,
    with_plain_bounds,
)
from .stand_ins import StandIns
from .traced import TracedPass

aten = torch.ops.aten


def run(settings: Settings, fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Call `fn` under the kind of pass that its surroundings need."""
    kind = _kind_for(args, kwargs)
    had_dynamo, thread, state = is_dynamo_loaded(), ThreadState(), None
    try:
        if kind is TransformedPass:
            thread.note_transforms()
        with lazy_size_tracing():
            state = kind(settings)
            return state.call_program(fn, args, kwargs, thread)
    except BaseException as error:
        thread.restore(error)
        name_needed_release(error)
        if state is not None:
            release(state)
        if is_replay_after_detach(error):
            raise NotImplementedError(
                "functionalize: a view is used after its base had detach_() and a write, and"
                " autograd cannot take it again. Use `base = base.detach()`, or take the view"
                " after detach_()."
            ) from error
        raise
    finally:
        # Loaded by the program, it has only met code under the pass, and given up on that.
        if not had_dynamo and is_dynamo_loaded():
            forget_skipped_code()


never_compile(run)


def _kind_for(args: Any, kwargs: Any) -> type[RunningPass]:
    is_flat = not kwargs and all(isinstance(argument, Tensor) for argument in args)
    inputs = args if is_flat else tree_leaves((args, kwargs))
    if (
        transforms_depth() > 0
        or any(isinstance(x, Tensor) and is_transforms_wrapper(x) for x in inputs)
        or _enclosing_pass() is not None
    ):
        return TransformedPass
    return TracedPass if is_tracing() or is_exporting() else RunningPass


def _enclosing_pass() -> TransformedPass | None:
    states = running_passes()[::-1]
    return next((s for s in states if isinstance(s, TransformedPass)), None)


class TransformedPass(DifferentiatedPass):
    has_autograd_above = False

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._had_forward_ad = forward_ad_is_on()
        self._stack: list[Any] = []
        self._differentiated: set[Storage] = set()
        # Bases after `detach_()`. Their earlier views lose their history at the next write.
        self._detached: dict[Storage, Handle] = {}
        self._detached_inputs: list[Tensor] = []
        self._enclosing = _enclosing_pass()

    @contextmanager
    def kernel_keys(self) -> Iterator[None]:
        with super().kernel_keys(), transforms_restored(self._stack):
            yield

    @contextmanager
    def in_kernel(self, what: str) -> Iterator[None]:
        with ExitStack() as stack:
            if self._stack:
                stack.enter_context(transforms_cleared())
            stack.enter_context(super().in_kernel(what))
            yield

    @contextmanager
    def in_program(self, tracks_views: bool = False) -> Iterator[None]:
        with transforms_cleared(), super().in_program(tracks_views):
            yield

    @contextmanager
    def running(self) -> Iterator[None]:
        with transforms_cleared() as self._stack:
            try:
                with custom_functions.intercepted, super().running():
                    yield
            finally:
                self._stack = []

    @contextmanager
    def function_modes(self) -> Iterator[None]:
        with super().function_modes(), StandIns(self):
            yield

    def enter(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """An inner transform would wrap a tensor unseen, so those in containers go too."""
        inputs, spec = tree_flatten((args, kwargs), holds_no_tensors)
        with self.in_kernel("functionalize"):
            held = tree_unflatten([*map(self.stand_in, inputs)], spec)
        self._containers = Containers((args, kwargs), held)
        return held

    def leave(self, outputs: list[Any]) -> list[Any]:
        handles = [e.handle for e in self.externals.by_id.values()]
        with self.in_kernel("functionalize"):
            detached = [
                (h.external.real, self._own_history(h))
                for h in handles
                if h is not None and h.cut
            ]
        for tensor in self._detached_inputs:
            tensor.detach_()
        plain = super().leave([*outputs, *self._containers.leaves()])
        for tensor, history in detached:
            tensor.detach_()
            if history is not None:
                tensor.copy_(history)
        self._containers.restore(plain[len(outputs) :])
        del self._containers
        return plain[: len(outputs)]

    def _own_history(self, handle: Handle) -> Tensor | None:
        return self.read(handle) if handle.cut.history else None

    def stand_in(self, argument: Any) -> Any:
        if (
            not isinstance(argument, Tensor)
            or is_opaque(argument)
            or unwraps_above(argument, self)
        ):
            return argument
        if self._enclosing is not None and type(argument) is not Handle:
            # It is that pass that holds the transforms, and so can use their tensors.
            with self._enclosing.in_kernel("functionalize"):
                argument = self._enclosing.stand_in(argument)
        return self.handle_of(argument)

    def has_real_views(self, storage: Storage) -> bool:
        return False

    def outputs_alias(self, storage: Storage) -> bool:
        return False

    def writing_back(self, storage: Storage) -> Any:
        return torch.set_grad_enabled(storage in self._differentiated)

    def assign_data(self, tensor: Tensor, source: Tensor) -> None:
        if self.is_active:
            with self.in_kernel("Tensor.data"):
                if any(map(tracks_gradient, layers_of(self.read(tensor)))):
                    raise Unsupported(
                        "a gradient transform does not allow assigning to it. Use copy_"
                    )
        super().assign_data(tensor, source)

    def _nested(self, fn: Any, args: Any, kwargs: Any) -> Any:
        return run(self.settings, fn, args, kwargs)

    def lower_function(self, function: Any, args: tuple[Any, ...], kwargs: Any) -> Any:
        return custom_functions.lower(self, function, args, kwargs, self._nested)

    # Views are differentiable throughout. What is cut off is so only when it is read.

    def cut_of(self, record: View, base: Tensor, node: Node) -> Cut | None:
        cut = super().cut_of(record, base, node)
        is_cut_already = cut is not None and cut.history is None
        return cut if torch.is_grad_enabled() or is_cut_already else Cut(False, node)

    def detach_in_place(self, handle: Handle) -> None:
        storage, node = handle.place
        if handle.cut is None:
            self._detached[storage] = handle
        handle.cut = Cut(True, node)

    def _forget_history(self, storage: Storage) -> None:
        """From here on, the history of a detached base is that of all its views."""
        base = self._detached.pop(storage)
        cut = base.cut
        for handle in self.handles.alive():
            if handle.cut is cut:
                handle.cut = None
        for root in storage.roots:
            storage.write([root], self.without_history(storage.read(root), True))
        self._differentiated.add(storage)
        if base.external is not None:
            self._detached_inputs.append(base.external.real)

    def read(self, argument: Any) -> Any:
        value = super().read(argument)
        is_own = type(argument) is Handle and argument.place[0].owner is self
        if (
            is_own
            and self._is_in_unseen_function()
            and self.is_differentiated_below(value)
        ):
            raise Unsupported(
                "it runs in a custom autograd Function that the transform around the call"
                " would not see. Call it as `TheFunction.apply(...)` from Python, or put"
                " the transform inside the function"
            )
        return value

    def _is_in_unseen_function(self) -> bool:
        """Only a Function's forward, or inference mode, turns off both kinds of autograd."""
        if not self._had_forward_ad or forward_ad_is_on():
            return False
        return not (torch.is_grad_enabled() or torch.is_inference_mode_enabled())

    def has_history(self, storage: Storage, value: Tensor) -> bool:
        return self.is_differentiated_below(value)

    def is_recorded(self, target: Tensor) -> bool:
        return torch.is_grad_enabled()

    def with_gradient_of(self, old: Tensor, new: Tensor, is_detached: bool) -> Tensor:
        return keeping_history(old, new.detach() if is_detached else new, is_detached)

    def without_history(self, value: Tensor, is_detached: bool) -> Tensor:
        """A view that was taken under no_grad still has its tangent."""
        if not self.is_differentiated_below(value):
            return value
        if is_detached:
            return value.detach()
        with torch.no_grad():
            return value.clone()

    def take(self, step: Step, base: Tensor) -> Tensor:
        if only_cuts(step):
            return base
        with torch.enable_grad():
            if splits_or_joins_parts(step):
                return with_other_parts(base)
            if self._needs_complex_derivative(step, base) or self._is_batched_unseen(
                base
            ):
                return step.forward(base, False)
            return super().take(step, base)

    def _is_batched_unseen(self, value: Tensor) -> bool:
        """vmap loops over the batch for most copying forms, and warns."""
        layers = layers_of(value)
        is_seen = self.is_observed or any(map(is_functional_wrapper, layers))
        return not is_seen and any(map(is_batched, layers))

    def _needs_complex_derivative(self, step: Step, base: Tensor) -> bool:
        """The copying and scatter forms have none."""
        is_complex = step.base.dtype.is_complex or step.geometry.dtype.is_complex
        return is_complex and self.is_differentiated_below(base)

    def take_all(self, whole: Step, steps: list[Step], base: Tensor) -> list[Tensor]:
        # vmap has no rule for the copying forms that return lists.
        return [self.take(step, base) for step in steps]

    def put_back(self, step: Step, base: Tensor, view: Tensor) -> Tensor:
        with torch.enable_grad():
            if only_cuts(step):
                return values.conformed(view, step.base)
            if splits_or_joins_parts(step):
                return with_other_parts(view)
            is_retyped = step.view.inverse == "reinterpret"
            if not is_retyped and any(
                self._needs_complex_derivative(step, value) for value in (base, view)
            ):
                if step.view.inverse == "scatter" and step.view.name.startswith(
                    "aten::"
                ):
                    return put_by_index(step, base, view)
                return step.inverse(base, view, False)
            copies = self.copies and not self._is_batched_unseen(view)
            if step.view.name == SELECT.name and may_be_batched(base, view):
                step, view = as_slice(step, view, copies)
            result = with_plain_bounds(step).inverse(base, view, copies)
            if is_retyped and self.is_differentiated_below(base):
                return keeping_history(base, result, keeps_tangent=True)
            return result

    # Mutations.

    def may_save(self, policy: str, targets: list[Any], inputs: list[Any]) -> bool:
        return True

    def check_overlap(self, policy: str, targets: list[Any], inputs: list[Any]) -> None:
        super().check_overlap(policy, targets, inputs)
        for target in tensors_in(targets) if self._detached else ():
            base = self._detached.get(self.locate(target)[0])
            if base is not None and type(target) is Handle and target.cut is None:
                target.cut = base.cut

    def store(
        self, target: Tensor, storage: Storage, node: Node, value: Tensor
    ) -> None:
        with torch.enable_grad():
            if may_have_wider_tangent(value):
                value = aten._to_copy.default(value, dtype=value.dtype)
            if storage in self._detached:
                self._forget_history(storage)
        cut = getattr(target, "cut", None)
        is_recorded = torch.is_grad_enabled()
        if is_recorded and cut is None:
            self._differentiated.add(storage)
        is_kept_out = is_recorded and cut is not None and not cut.is_detached
        if is_kept_out and any(layer.requires_grad for layer in layers_of(value)):
            raise Unsupported(
                "a view that was taken under no_grad cannot take values that require grad."
                " Write to a clone()"
            )
        super().store(target, storage, node, value)

    def takes_history(self, value: Tensor) -> bool:
        layers = layers_of(value)
        if type(layers[-1]) is Handle or is_in_dual_level():
            return self.is_differentiated_below(value)
        return any(layer.requires_grad for layer in layers)

    def may_differentiate(self, *tensors: Tensor) -> bool:
        values = [self.read(tensor) for tensor in tensors]
        has_batch = any(is_batched(t) for v in values for t in layers_of(v))
        return has_batch or any(map(self.is_differentiated_below, values))

    def is_differentiated_below(self, value: Tensor) -> bool:
        layers = layers_of(value)
        return (
            any(t.requires_grad or tracks_gradient(t) for t in layers)
            or type(layers[-1]) is Handle
            or (len(layers) == 1 and has_tangent(value))
        )
