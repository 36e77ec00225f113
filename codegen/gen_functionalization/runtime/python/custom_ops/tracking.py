"""Gradients of custom operators that write or alias, and have no Autograd kernel.

Eager records what a kernel does with PyTorch's operators. Under a mode, a compiler, a
transform or a lazy device, autograd runs above the kernel and would see none of that.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, ClassVar
from weakref import WeakSet

import torch
from torch import Tensor

from ..compat.autograd import below_autograd, versions_kept
from ..compat.bindings import KeySet, Overload
from ..compat.compilers import CompilerTensor
from ..compat.dispatch import has_python_key
from ..compat.functorch import is_functional_wrapper, layers_of
from ..compat.operators import composite_kernel
from ..compat.registrations import (
    LAZY_AUTOGRAD_KEYS,
    MODES_KEY,
    TRANSFORMS_KEY,
    has_authors_autograd,
    has_derivative,
    inside_transform,
    is_autograd_next,
    is_differentiating_transform,
    kernel_owner,
    process_wide,
)
from ..compat.tensors import is_view
from ..compat.wrapper import is_on_lazy_device, wrapper_in
from ..core.arguments import as_result, map_tensors, paired, tensors_in, with_tensors
from ..core.checks import check_write
from ..core.library import Kernel, Library, name_in
from ..wrapper.context import WrapperContext
from .declared import DeclaredOp, custom_operators
from .derivatives import needs_history
from .dry_run import detaches, recorded_writes
from .kernels import run_kernel
from .recording import (
    call_view,
    can_record,
    counting_writes,
    geometry_after,
    is_parameter,
)
from .slots import Undo, add_handler


class Tracker:
    """`track` acts as an Autograd kernel. NotImplemented leaves the call to PyTorch."""

    def __init__(self, op: DeclaredOp) -> None:
        self.op = op

    def install(self, is_on: Callable[[], object] = lambda: True) -> list[Undo]:
        op = self.op

        def under_mode(keys: KeySet, values: list[Any]) -> Any:
            is_next = is_autograd_next(keys) and not _has_lazy_wrapper(values)
            return self.track(values) if is_next else NotImplemented

        def under_transform(keys: KeySet, values: list[Any]) -> Any:
            is_next = is_differentiating_transform() and tensors_in(values)
            return _in_transform(self.track, values) if is_next else NotImplemented

        def on_lazy_device(keys: KeySet, values: list[Any]) -> Any:
            return self.track(values) if _has_lazy_wrapper(values) else NotImplemented

        def handle(step: Any, keys: KeySet, args: Any, kwargs: Any) -> Any:
            is_ours = is_on() and op.matches()
            return step(keys, op.values(args, kwargs)) if is_ours else NotImplemented

        if kernel_owner(op.name, "Autograd") == "author":
            return []
        steps = dict.fromkeys(LAZY_AUTOGRAD_KEYS, on_lazy_device)
        steps[TRANSFORMS_KEY] = under_transform
        # With a fake of a custom class, PyTorch refuses an operator that has this kernel.
        if "__torch__" not in op.kernel.schema:
            steps[MODES_KEY] = under_mode
        return [add_handler(op, key, partial(handle, f)) for key, f in steps.items()]

    def track(self, values: list[Any]) -> Any:
        raise NotImplementedError

    def has_own_autograd(self, inputs: list[Tensor]) -> bool:
        op = self.op.overload
        if not inputs or composite_kernel(op):
            return True
        return has_authors_autograd(op, inputs[0].device)

    def run(self, values: list[Any]) -> Any:
        with below_autograd():
            return self.op(*values)


class ViewTracker(Tracker):
    def track(self, values: list[Any]) -> Any:
        op, inputs = self.op, tensors_in(values)
        if self.has_own_autograd(inputs):
            return NotImplemented
        if detaches(op, values):
            return map_tensors(Tensor.detach, self.run(values))
        # Of the in-place views, the Python pass can follow only `as_strided_` from here.
        can_follow = not (op.declared_writes and any(map(_is_of_the_pass, inputs)))
        is_needed = _has_wrapper(inputs) or needs_history(inputs)
        if op.kernel.decomposition and can_follow and is_needed:
            return op.kernel.decomposition(*values)
        if _has_lazy_wrapper(inputs):
            return NotImplemented  # only the C++ can take this view, and it tracks it
        if not op.declared_writes:
            return call_view(op.name, lambda: self.run(values), inputs)
        at = op.declared_writes[0]
        if not (needs_history([values[at]]) or _may_be_replayed(values[at])):
            return NotImplemented
        geometry = geometry_after(
            op.name,
            lambda base: self.run([*values[:at], base, *values[at + 1 :]]),
            values[at],
        )
        values[at].as_strided_(geometry.size, geometry.stride, geometry.offset)
        return values[at] if op.schema.returns else None


class MutationTracker(Tracker):
    def track(self, values: list[Any]) -> Any:
        op, inputs = self.op, tensors_in(values)
        is_ours, is_differentiated = self._needs_us(values), needs_history(inputs)
        # Export takes no gradients. Its graph is differentiated when it runs.
        is_left_alone = not is_differentiated or torch.compiler.is_exporting()
        if (is_left_alone and not is_ours) or self.has_own_autograd(inputs):
            return NotImplemented
        if op.kernel.decomposition and (is_differentiated or _has_wrapper(inputs)):
            return op.kernel.decomposition(*values)
        targets, run = op.targets(values), partial(self.run, values)
        if not is_differentiated:
            return counting_writes(run, targets)
        layout = op.layout(WrapperContext(), values)
        if op.derived is None and not (layout or any(map(is_parameter, targets))):
            with suppress(_NoFormula):
                return run_kernel(op, _FormulaContext(), *values)
        written = recorded_writes(op, values)
        if written is None and not is_ours:
            return NotImplemented
        seen = [targets[index] for index in written or ()]
        if not is_ours:
            return self._recorded(run, values, layout, seen)
        # A change that autograd does not see would make these histories wrong. They raise.
        seen += [target for target in targets if needs_history([target])]
        if written is not None:
            run = partial(counting_writes, run, targets)
            return self._recorded(run, values, layout, seen)
        with versions_kept(tuple(t for t in targets if not t.is_inference())):
            return self._recorded(run, values, layout, seen)

    def _needs_us(self, values: list[Any]) -> bool:
        """Whether PyTorch alone cannot run this call. If it can, its gradient stays."""
        op, inputs = self.op, tensors_in(values)
        if _has_lazy_wrapper(inputs) or any(map(_holds_one_of_the_pass, inputs)):
            return True
        if not any(isinstance(tensor, CompilerTensor) for tensor in inputs):
            return False
        is_refused = op.schema.is_mutable and not op.is_auto_functionalized()
        return is_refused or op.kernel.hides_results or op.hides_writes(values)

    def _recorded(
        self,
        run: Callable[[], Any],
        values: list[Any],
        layout: list[int],
        targets: list[Tensor],
    ) -> Any:
        """Run in place, then write to each of `targets` again, now with its history."""
        functional = self.op.with_layout if layout else self.op.functional

        def results() -> list[Any]:
            returns = run()
            return functional.results_of(map_tensors(Tensor.detach, values), returns)

        arguments = [*values, layout] if layout else values
        recorded = functional.derivative.record(arguments, results)
        written = {id(t) for t in targets if can_record(t)}
        for at, item in zip(functional.places_in(values), recorded, strict=True):
            for target, new in paired(None if at is None else values[at], item):
                if id(target) in written:
                    target.copy_(new)
        pairs = zip(functional.returned_in(values), recorded, strict=False)
        return as_result([item if at is None else values[at] for at, item in pairs])


def trackers_of(library: Library) -> Iterator[Tracker]:
    for op in custom_operators(library):
        if op.is_mutation:
            yield MutationTracker(op)
        elif op.view is not None and op.view.inverse != "detach":
            yield ViewTracker(op)
    # The author's own variants are differentiated in place of the operator.
    for schema in library.partners:
        if name_in(schema) not in library.kernels:
            yield MutationTracker(DeclaredOp(Kernel("plain", schema, _has_no_formula)))


class tracked:
    """While this is entered, autograd knows that a library's operators write and alias.

    The kernels go on the dispatcher once: taking one off would crash a thread that is in it.
    """

    _entered: ClassVar[dict[Library, WeakSet[tracked]]] = {}

    def __init__(self, library: Library) -> None:
        with process_wide().lock:
            if library not in self._entered:
                entered: WeakSet[tracked] = WeakSet()
                for tracker in trackers_of(library):
                    tracker.install(entered.__len__)
                self._entered[library] = entered
        self._all = self._entered[library]

    def __enter__(self) -> None:
        self._all.add(self)

    def __exit__(self, *error: object) -> None:
        self._all.discard(self)


class _NoFormula(Exception):
    pass


def _has_no_formula(ctx: Any, *values: Any) -> Any:
    raise _NoFormula


class _FormulaContext(WrapperContext):
    """Lets autograd see the author's functional form, if that has a derivative."""

    def call(self, op: Overload, /, *args: Any, **kwargs: Any) -> Any:
        device = tensors_in((args, kwargs))[0].device
        if not (has_derivative(op, device) or composite_kernel(op)):
            raise _NoFormula
        return op(*args, **kwargs)

    def assign(
        self, targets: Any, results: Any, dtype: str, /, resizes: bool = False
    ) -> None:
        for target, result in paired(targets, results):
            check_write(target, result, dtype, resizes)
            if result.shape != target.shape:
                target.resize_(result.shape)
            target.copy_(result)


def _in_transform(function: Callable[[list[Any]], Any], values: list[Any]) -> Any:
    """`function(values)`, as the kernel of the transform that comes next."""
    results: Any = NotImplemented

    def run(tensors: list[Tensor]) -> list[Tensor]:
        nonlocal results
        results = function(with_tensors(values, tensors))
        return tensors_in(results)

    inside_transform(run, tensors_in(values))
    return results


def _has_lazy_wrapper(values: list[Any]) -> bool:
    tensors = tensors_in(values)
    return any(is_on_lazy_device(t) and is_functional_wrapper(t) for t in tensors)


def _has_wrapper(tensors: list[Tensor]) -> bool:
    return any(wrapper_in(tensor) is not None for tensor in tensors)


def _is_of_the_pass(tensor: Tensor) -> bool:
    """A library's module has no copy of the pass, and so not its class."""
    return has_python_key(tensor) and hasattr(tensor, "place")


def _holds_one_of_the_pass(tensor: Tensor) -> bool:
    return _is_of_the_pass(layers_of(tensor)[-1])


def _may_be_replayed(tensor: Tensor) -> bool:
    """A later write makes autograd take a view of the Python pass again, from its base."""
    return _is_of_the_pass(tensor) and torch.is_grad_enabled() and is_view(tensor)
