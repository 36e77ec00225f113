"""Autograd kernels for custom operators that write or alias, and have none of their own.

Under a compiler, the Python pass and lazy devices, autograd runs above the pass and sees
nothing of the variants. Without these kernels its gradients would be silently wrong.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from .. import compat
from ..compat import KeySet, Overload
from ..core.arguments import as_result, map_tensors, tensors_in
from ..core.checks import Unsupported
from ..core.library import Kernel, Library, Variant, name_in
from ..wrapper.context import InlineContext
from .definitions import lock
from .derivatives import needs_history
from .histories import (
    call_mutation,
    call_view,
    can_record,
    counting_writes,
    geometry_after,
    is_parameter,
)
from .served import (
    Registrations,
    Served,
    custom_operators,
    is_from_our_cpp,
    is_from_our_python,
    overriding,
)
from .variants import Functional, implementation_of

# Calls the operator below autograd, on a list of its arguments and keys to skip.
Redispatch = Callable[..., Any]


class Tracking:
    def __init__(self, library: Library) -> None:
        self.users = 0
        self.registrations = Registrations()
        self.trackers = list(_trackers(library))

    def install(self) -> None:
        with overriding():
            for tracker in self.trackers:
                name = tracker.served.name
                origin = compat.kernel_origin(name, "Autograd")
                is_composite = compat.kernel_origin(name, "CompositeImplicitAutograd")
                if is_composite is None and (origin is None or tracker.outdoes(origin)):
                    self.registrations.add(name, "Autograd", tracker.kernel(), True)


_trackings: dict[Library, Tracking] = {}


@contextmanager
def tracked(library: Library) -> Iterator[Tracking]:
    """The kernels stay until the last user has left."""
    with lock:
        if library not in _trackings:
            _trackings[library] = Tracking(library)
        tracking = _trackings[library]
        if not tracking.users:
            tracking.install()
        tracking.users += 1
    try:
        yield tracking
    finally:
        with lock:
            tracking.users -= 1
            if not tracking.users:
                tracking.registrations.undo()


def _trackers(library: Library) -> Iterator[Tracker]:
    derived = {
        name_in(variant.source): variant for variant in library.variants.values()
    }
    for served in custom_operators(library):
        kind, variant = served.kernel.kind, derived.get(served.name)
        view = library.views.get(served.name)
        if view is not None and view.inverse == "detach":
            continue
        if kind == "view" or (kind == "decomposed" and view is not None):
            yield ViewTracker(served)
        elif kind in ("mutation", "decomposed"):
            yield MutationTracker(served, variant)
    # The author's own variants are differentiated in place of the operator.
    for schema in library.partners:
        if name_in(schema) not in library.kernels:
            kernel = Kernel("plain", schema, _has_no_formula, None, (), "")
            yield MutationTracker(Served(name_in(schema), kernel), None)


class Tracker:
    def __init__(self, served: Served) -> None:
        self.served = served

    def outdoes(self, origin: str) -> bool:
        """Whether to replace the kernel that was registered there."""
        has_rule = self.served.kernel.decomposition is not None
        return has_rule and is_from_our_python(origin)

    def kernel(self) -> Callable[..., Any]:
        served = self.served

        def autograd(keys: KeySet, /, *args: Any, **kwargs: Any) -> Any:
            op, below = served.overload, compat.after_autograd(keys)
            if not served.matches():
                return op.redispatch(below, *args, **kwargs)

            def redispatch(values: list[Any], skipped: KeySet | None = None) -> Any:
                args, kwargs = served.signature.split(values)
                keys = below if skipped is None else below - skipped
                return op.redispatch(keys, *args, **kwargs)

            values = list(served.signature.flatten(args, kwargs))
            inputs, decomposition = tensors_in(values), served.kernel.decomposition
            if decomposition is not None and self._must_decompose(inputs):
                return decomposition(*values)
            return self._call(redispatch, values, inputs)

        return autograd

    def _must_decompose(self, inputs: list[Tensor]) -> bool:
        """Eager keeps the author's kernel."""
        if any(compat.wrapper_in(tensor) is not None for tensor in inputs):
            return True
        return needs_history(inputs) and _is_intercepted(inputs)

    def _call(
        self, redispatch: Redispatch, values: list[Any], inputs: list[Tensor]
    ) -> Any:
        raise NotImplementedError


class ViewTracker(Tracker):
    def _must_decompose(self, inputs: list[Tensor]) -> bool:
        """Of the in-place views, the Python pass can follow only `as_strided_` from here."""
        if self.served.declared_writes and any(map(_is_of_the_pass, inputs)):
            return False
        return super()._must_decompose(inputs)

    def _call(
        self, redispatch: Redispatch, values: list[Any], inputs: list[Tensor]
    ) -> Any:
        served = self.served
        if not served.declared_writes:
            return call_view(served.name, lambda: redispatch(values), inputs)
        at = served.declared_writes[0]
        if not (needs_history([values[at]]) or _may_be_replayed(values[at])):
            return redispatch(values)
        geometry = geometry_after(
            served.name,
            lambda base: redispatch([*values[:at], base, *values[at + 1 :]]),
            values[at],
        )
        values[at].as_strided_(*geometry)
        return values[at] if served.schema.returns else None


class MutationTracker(Tracker):
    """`variant` is the derived functional form, if the author has declared none."""

    def __init__(self, served: Served, variant: Variant | None) -> None:
        super().__init__(served)
        self._variant = variant

    def outdoes(self, origin: str) -> bool:
        """Under a compiler the C++ can only raise, where this finds the gradient."""
        return is_from_our_cpp(origin) or is_from_our_python(origin)

    @cached_property
    def functional(self) -> Functional:
        served, variant = self.served, self._variant
        if variant is None:
            names = [served.schema.arguments[at].name for at in served.writes]
            schema = served.kernel.schema
            variant = Variant("functional", schema, schema, names, False)
        implementation = implementation_of(variant)
        assert isinstance(implementation, Functional)
        return implementation

    def _call(
        self, redispatch: Redispatch, values: list[Any], inputs: list[Tensor]
    ) -> Any:
        name, targets = self.served.name, self.served.targets(values)

        def run() -> Any:
            return counting_writes(lambda: redispatch(values), targets)

        if not needs_history(inputs):
            return run()
        has_formula = self._variant is None and any(
            map(compat.has_tangent_at_this_level, inputs)
        )
        if not (_is_intercepted(inputs) or has_formula):
            # Where the kernel counts a write itself, autograd has seen that write.
            counter = compat.kernel_origin(name, "ADInplaceOrView")
            is_ours = counter is not None and is_from_our_cpp(counter)
            skipped = compat.VIEW_TRACKING_KEYS if is_ours else None
            is_counted = counter is not None and not is_ours
            call = partial(redispatch, values, skipped)
            return call_mutation(name, call, inputs, targets, is_counted)
        if self._variant is None and not any(map(is_parameter, targets)):
            try:
                return self.served.kernel.function(_WithFormula(), *values)
            except _NoFormula:
                pass
            except Unsupported as why:
                raise why.naming(name) from None
        return self._recorded(run, values, targets)

    def _recorded(
        self, run: Callable[[], Any], values: list[Any], targets: list[Tensor]
    ) -> Any:
        """Run in place, then write each result again, now with its history."""
        functional = self.functional

        def results() -> list[Any]:
            returns = run()
            return functional.results_of(map_tensors(Tensor.detach, values), returns)

        recorded = functional.derivative.record(values, results)
        written = {id(t) for t in targets if can_record(t)}
        for at, item in zip(functional.places_in(values), recorded, strict=True):
            if at is None:
                continue
            for target, new in zip(
                tensors_in(values[at]), tensors_in(item), strict=True
            ):
                if id(target) in written:
                    target.copy_(new)
        pairs = zip(functional.returned_in(values), recorded, strict=False)
        return as_result([item if at is None else values[at] for at, item in pairs])


class _NoFormula(Exception):
    pass


def _has_no_formula(ctx: Any, *values: Any) -> Any:
    raise _NoFormula


class _WithFormula(InlineContext):
    """Uses the derivative of the author's functional form, if that has one."""

    def call(self, op: Overload, /, *args: Any, **kwargs: Any) -> Any:
        device = tensors_in((args, kwargs))[0].device
        if not (compat.has_derivative(op, device) or compat.composite_kernel(op)):
            raise _NoFormula
        return op(*args, **kwargs)


def _is_of_the_pass(tensor: Tensor) -> bool:
    """A library's module has no copy of the pass, and so not its class."""
    return compat.has_python_key(tensor) and hasattr(tensor, "place")


def _may_be_replayed(tensor: Tensor) -> bool:
    """A later write makes autograd take a view of the Python pass again, from its base."""
    return (
        _is_of_the_pass(tensor) and torch.is_grad_enabled() and compat.is_view(tensor)
    )


def _is_intercepted(inputs: list[Tensor]) -> bool:
    """Whether something takes the call first, so that the kernel can record no history."""
    return compat.mode_count() > 0 or any(
        compat.has_python_key(tensor)
        or compat.is_transformed(tensor)
        or compat.is_functional_wrapper(tensor)
        for tensor in inputs
    )
