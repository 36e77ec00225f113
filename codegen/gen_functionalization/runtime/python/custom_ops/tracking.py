"""Gradients of custom operators that write or alias, and have no Autograd kernel.

Eager records what a kernel does with PyTorch's operators. Under a mode, a compiler, a
transform or a lazy device, autograd runs above the kernel and would see none of that.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any, ClassVar
from weakref import WeakSet

import torch
from torch import Tensor

from ..compat.autograd import versions_kept
from ..compat.bindings import KeySet, Overload
from ..compat.compilers import CompilerTensor
from ..compat.dispatch import has_python_key
from ..compat.functorch import layers_of
from ..compat.operators import composite_kernel
from ..compat.registrations import (
    MODES_KEY,
    TRANSFORMS_KEY,
    has_authors_autograd,
    has_derivative,
    is_autograd_next,
    is_differentiating_transform,
    kernel_owner,
    process_wide,
)
from ..compat.tensors import is_view
from ..compat.wrapper import wrapper_in
from ..core.arguments import as_result, map_tensors, paired, tensors_in
from ..core.checks import check_write
from ..core.library import Kernel, Library, Variant, name_in
from ..wrapper.context import WrapperContext
from .declared import DeclaredOp, custom_operators, has_lazy_wrapper, in_transform
from .derivatives import needs_history
from .dry_run import recorded_writes
from .histories import (
    call_view,
    can_record,
    counting_writes,
    geometry_after,
    is_parameter,
)
from .slots import Undo, add_handler
from .variants import Functional, implementation_of


class Tracker:
    """`track` acts as an Autograd kernel. NotImplemented leaves the call to PyTorch."""

    def __init__(self, op: DeclaredOp) -> None:
        self.op = op

    def install(self, is_on: Callable[[], object] = lambda: True) -> list[Undo]:
        op = self.op

        def under_mode(keys: KeySet, args: Any, kwargs: Any) -> Any:
            if not (is_on() and is_autograd_next(keys) and op.matches()):
                return NotImplemented
            values = op.values(args, kwargs)
            return NotImplemented if has_lazy_wrapper(values) else self.track(values)

        def under_transform(keys: KeySet, args: Any, kwargs: Any) -> Any:
            if not (is_on() and is_differentiating_transform() and op.matches()):
                return NotImplemented
            values = op.values(args, kwargs)
            return (
                in_transform(self.track, values)
                if tensors_in(values)
                else NotImplemented
            )

        if kernel_owner(op.name, "Autograd") == "author":
            return []
        handlers = {TRANSFORMS_KEY: under_transform}
        # With a fake of a custom class, PyTorch refuses an operator that has this kernel.
        if "__torch__" not in op.kernel.schema:
            handlers[MODES_KEY] = under_mode
        return [add_handler(op, key, handler) for key, handler in handlers.items()]

    def track(self, values: list[Any]) -> Any:
        raise NotImplementedError

    def has_own_autograd(self, inputs: list[Tensor]) -> bool:
        op = self.op.overload
        if not inputs or composite_kernel(op):
            return True
        # Below the author's kernel, a lazy tensor would meet PyTorch's refusal.
        if has_lazy_wrapper(inputs) and self.op.lacks_functionalize_kernel():
            return False
        return has_authors_autograd(op, inputs[0].device)


class ViewTracker(Tracker):
    def track(self, values: list[Any]) -> Any:
        op, inputs = self.op, tensors_in(values)
        if self.has_own_autograd(inputs):
            return NotImplemented
        # Of the in-place views, the Python pass can follow only `as_strided_` from here.
        can_follow = not (op.declared_writes and any(map(_is_of_the_pass, inputs)))
        is_needed = _has_wrapper(inputs) or needs_history(inputs)
        if op.kernel.decomposition and can_follow and is_needed:
            return op.kernel.decomposition(*values)
        if has_lazy_wrapper(inputs):
            return NotImplemented  # only the C++ can take this view, and it tracks it
        if not op.declared_writes:
            return call_view(op.name, lambda: op.below_autograd(values), inputs)
        at = op.declared_writes[0]
        if not (needs_history([values[at]]) or _may_be_replayed(values[at])):
            return NotImplemented
        geometry = geometry_after(
            op.name,
            lambda base: op.below_autograd([*values[:at], base, *values[at + 1 :]]),
            values[at],
        )
        values[at].as_strided_(*geometry)
        return values[at] if op.schema.returns else None


class MutationTracker(Tracker):
    """`variant` is the derived functional form, if the author has declared none."""

    def __init__(self, op: DeclaredOp, variant: Variant | None) -> None:
        super().__init__(op)
        self._variant = variant

    @cached_property
    def functional(self) -> Functional:
        op, variant = self.op, self._variant
        if variant is None:
            names = [op.schema.arguments[at].name for at in op.writes]
            schema = op.kernel.schema
            variant = Variant("functional", schema, schema, names, False)
        implementation = implementation_of(variant)
        assert isinstance(implementation, Functional)
        return implementation

    def track(self, values: list[Any]) -> Any:
        op, inputs = self.op, tensors_in(values)
        is_ours, is_differentiated = self._needs_us(values), needs_history(inputs)
        # Export takes no gradients. Its graph is differentiated when it runs.
        is_left_alone = not is_differentiated or torch.compiler.is_exporting()
        if (is_left_alone and not is_ours) or self.has_own_autograd(inputs):
            return NotImplemented
        if op.kernel.decomposition and (is_differentiated or _has_wrapper(inputs)):
            return op.kernel.decomposition(*values)
        targets, run = op.targets(values), partial(op.below_autograd, values)
        if not is_differentiated:
            return counting_writes(run, targets)
        if self._variant is None and not any(map(is_parameter, targets)):
            try:
                return op.run_kernel(_FormulaContext(), values)
            except _NoFormula:
                pass
        written = recorded_writes(op, values)
        seen = [targets[index] for index in written or ()]
        if not is_ours:
            return (
                NotImplemented if written is None else self._recorded(run, values, seen)
            )
        # A change that autograd does not see would make these histories wrong. They raise.
        seen += [target for target in targets if needs_history([target])]
        if written is not None:
            return self._recorded(partial(counting_writes, run, targets), values, seen)
        with versions_kept(tuple(t for t in targets if not t.is_inference())):
            return self._recorded(run, values, seen)

    def _needs_us(self, values: list[Any]) -> bool:
        """Whether PyTorch alone cannot run this call. If it can, its gradient stays."""
        op, inputs = self.op, tensors_in(values)
        if has_lazy_wrapper(inputs) or any(map(_holds_one_of_the_pass, inputs)):
            return True
        if not any(isinstance(tensor, CompilerTensor) for tensor in inputs):
            return False
        is_refused = op.schema.is_mutable and not op.is_auto_functionalized()
        return is_refused or op.hides_results or op.hides_writes(values)

    def _recorded(
        self, run: Callable[[], Any], values: list[Any], targets: list[Tensor]
    ) -> Any:
        """Run in place, then write to each of `targets` again, now with its history."""
        functional = self.functional

        def results() -> list[Any]:
            returns = run()
            return functional.results_of(map_tensors(Tensor.detach, values), returns)

        recorded = functional.derivative.record(values, results)
        written = {id(t) for t in targets if can_record(t)}
        for at, item in zip(functional.places_in(values), recorded, strict=True):
            for target, new in paired(None if at is None else values[at], item):
                if id(target) in written:
                    target.copy_(new)
        pairs = zip(functional.returned_in(values), recorded, strict=False)
        return as_result([item if at is None else values[at] for at, item in pairs])


def trackers_of(library: Library) -> Iterator[Tracker]:
    derived = {name_in(v.source): v for v in library.variants.values()}
    for op in custom_operators(library):
        if op.view is not None:
            if op.view.inverse != "detach":
                yield ViewTracker(op)
        elif op.kernel.kind in ("mutation", "decomposed"):
            yield MutationTracker(op, derived.get(op.name))
    # The author's own variants are differentiated in place of the operator.
    for schema in library.partners:
        if (name := name_in(schema)) not in library.kernels:
            kernel = Kernel("plain", schema, _has_no_formula, None, (), "")
            yield MutationTracker(DeclaredOp(name, kernel), None)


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
