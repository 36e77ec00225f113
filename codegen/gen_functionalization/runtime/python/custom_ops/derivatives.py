"""Derivatives of variants, found by running the author's operator again under autograd.

That happens inside an operator of its own, on real tensors. So it holds under every
tracer and transform, and an operator without a derivative raises only when it is needed.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ..compat.autograd import (
    SingleLevelFunction,
    apply_at_this_level,
    autograd_on,
    below_autograd,
    forward_ad_enabled,
    has_tangent_at_this_level,
    is_forward_ad_enabled,
)
from ..compat.dispatch import NoTorchFunction, no_dispatch
from ..compat.operators import numbered_arguments, parse_schema
from ..compat.registrations import process_wide
from ..compat.wrapper import below_functionalization
from ..core.arguments import is_differentiable, map_tensors, tensors_in, with_tensors
from ..core.library import Op
from .definitions import add_kernels, define, derived_name, is_defined, lock

Compute = Callable[[list[Any]], Any]


def no_derivative(name: str, why: str = "") -> NotImplementedError:
    return NotImplementedError(
        f"the derivative for '{name}' is not implemented{why}. Register an Autograd"
        " kernel for it, or call it under torch.no_grad()."
    )


def needs_history(tensors: Sequence[Tensor]) -> bool:
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        return True
    return any(map(has_tangent_at_this_level, tensors))


def holds_state(values: list[Any]) -> bool:
    """Whether running the operator once more would change one of these arguments."""
    return any(isinstance(v, torch.Generator | torch.ScriptObject) for v in values)


class Derivative:
    """The operator `(gradients, needed, *arguments) -> gradients` for the one of `schema`.

    It takes a gradient for each tensor that the operator returns, and gives one for each
    tensor argument whose number is in `needed`. `compute` is the operator under autograd.
    """

    def __init__(self, name: str, schema: str, source: str, compute: Compute) -> None:
        self.op = Op(derived_name(name, "backward"))
        self._of, self._source, self._compute = schema, source, compute

    @cached_property
    def _schema(self) -> str:
        arguments = numbered_arguments(parse_schema(self._of))
        listed = ", ".join(["Tensor?[] gradients", "int[] needed", *arguments])
        return f"{self.op.name}({listed}) -> Tensor[]"

    @cached_property
    def derivative(self) -> Derivative:
        return Derivative(self.op.name, self._schema, self._source, self._gradients)

    def ensure_defined(self) -> bool:
        """Whether this call defined it."""
        with lock:
            if is_defined(self._schema):
                return False
            add_kernels(
                define(self._schema, [torch.Tag.pt2_compliant_tag]),
                self.op,
                compute=self._on_device,
                fake=lambda values: [_like(t) for t in _needed(values)],
                autograd=lambda values: self.derivative.call(self.op, values),
            )
            return True

    def call(self, op: Op, values: list[Any]) -> Any:
        """The Autograd kernel of the functional operator `op`."""
        if needs_history(tensors_in(values)):
            return self.record(values, lambda: op(*values))
        with below_autograd():
            return op(*values)

    def record(self, values: list[Any], run: Callable[[], Any]) -> Any:
        """The results of `run()`, with the history of the operator's for `values`."""
        inputs = tensors_in(values)
        # Whatever is written to later, the backward pass needs as it is now.
        kept = [t if t.is_leaf and t.requires_grad else t.clone() for t in inputs]
        call = _Call(self, values, run)
        outputs = apply_at_this_level(_Recorded, call, *inputs, *kept)
        return with_tensors(call.results, outputs)

    def apply(
        self, gradients: Sequence[Any], needed: list[int], values: list[Any]
    ) -> list[Tensor]:
        self.ensure_defined()
        found, inputs = self.op(list(gradients), needed, *values), tensors_in(values)
        # The CPU fallback of a lazy backend leaves a list of results on the CPU.
        return [g.to(inputs[i].device) for i, g in zip(needed, found, strict=True)]

    def _on_device(self, values: list[Any]) -> list[Tensor]:
        with autograd_on():
            found = self._gradients(map_tensors(_without_history, values))
            return [gradient.detach() for gradient in found]

    def _gradients(self, values: list[Any]) -> list[Tensor]:
        gradients, needed, *arguments = values
        is_differentiated = any(tensor.requires_grad for tensor in tensors_in(values))
        inputs = tensors_in(arguments)
        for index in needed:
            inputs[index] = _for_differentiation(inputs[index])
        outputs = tensors_in(self._repeat(with_tensors(arguments, inputs)))
        pairs = [
            (output, gradient)
            for output, gradient in zip(outputs, gradients, strict=True)
            if gradient is not None and output.requires_grad
        ]
        wanted = [inputs[index] for index in needed]
        found: Sequence[Tensor | None] = [None] * len(wanted)
        if pairs:
            roots, seeds = zip(*pairs, strict=True)
            found = torch.autograd.grad(
                roots, wanted, seeds, create_graph=is_differentiated, allow_unused=True
            )
        return [
            _like(tensor).zero_() if gradient is None else _like(tensor).copy_(gradient)
            for tensor, gradient in zip(wanted, found, strict=True)
        ]

    def _repeat(self, arguments: list[Any]) -> Any:
        if holds_state(arguments):
            raise no_derivative(self._source, " here, as an argument holds state")
        devices = {tensor.device for tensor in tensors_in(arguments)}
        before = _random_states(devices)
        with ExitStack() as stack:
            for kind, dtype in getattr(process_wide().local, "autocast", ()):
                stack.enter_context(torch.autocast(kind, dtype))
            results = self._compute(arguments)
        if not all(map(torch.equal, before, _random_states(devices))):
            raise no_derivative(self._source, " here, as it draws random numbers")
        return results


def _needed(values: list[Any]) -> list[Tensor]:
    inputs = tensors_in(values[2:])
    return [inputs[index] for index in values[1]]


def _like(tensor: Tensor) -> Tensor:
    return tensor.new_empty(tensor.shape)


def _without_history(tensor: Tensor) -> Tensor:
    return tensor.clone() if tensor.is_inference() else tensor.detach()


def _for_differentiation(tensor: Tensor) -> Tensor:
    if tensor.requires_grad:
        return tensor.view_as(tensor)
    return tensor.detach().requires_grad_()


def _random_states(devices: set[torch.device]) -> list[Tensor]:
    modules = [(torch.get_device_module(d), d) for d in devices if d.type != "cpu"]
    others = [m.get_rng_state(d) for m, d in modules if hasattr(m, "get_rng_state")]
    return [torch.get_rng_state(), *others]


# Stands where a tensor was, so that a history holds tensors only as saved ones.
with no_dispatch(), NoTorchFunction(), below_functionalization():
    _SLOT = torch.empty(0, device="meta")


class _Call:
    def __init__(
        self, derivative: Derivative, values: list[Any], run: Callable[[], Any]
    ) -> None:
        self.derivative, self.values = derivative, map_tensors(lambda _: _SLOT, values)
        devices = {tensor.device.type for tensor in tensors_in(values)}
        self.results: Any = None
        self._run = [run]
        self.autocast = [
            (kind, torch.get_autocast_dtype(kind))
            for kind in devices
            if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
        ]
        self._modes = torch.is_grad_enabled(), is_forward_ad_enabled()

    def run(self) -> list[Tensor]:
        """A Function switches autograd off, which outer transforms still need."""
        with (
            torch.set_grad_enabled(self._modes[0]),
            forward_ad_enabled(self._modes[1]),
            below_autograd(),
        ):
            results = self._run.pop()()
        self.results = map_tensors(lambda _: _SLOT, results)
        return tensors_in(results)


class _Recorded(SingleLevelFunction):  # type: ignore[misc]
    """Takes a call, its tensors, and then the copies of them to keep."""

    @staticmethod
    def forward(ctx: Any, call: _Call, *tensors: Tensor) -> tuple[Tensor, ...]:
        outputs, kept = call.run(), tensors[len(tensors) // 2 :]
        ctx.call = call
        ctx.outputs = [(t.shape, t.dtype, t.device) for t in outputs]
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*kept)
        ctx.save_for_forward(*kept)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        kept = ctx.saved_tensors
        needed = [i for i in range(len(kept)) if ctx.needs_input_grad[1 + i]]
        found: dict[int, Tensor] = {}
        if any(gradient is not None for gradient in gradients):
            values = with_tensors(ctx.call.values, kept)
            # The dispatcher's own state of autocast does not reach the derivative's kernel.
            process_wide().local.autocast = ctx.call.autocast
            try:
                results = ctx.call.derivative.apply(gradients, needed, values)
            finally:
                process_wide().local.autocast = ()
            found = dict(zip(needed, results, strict=True))
        return None, *(found.get(index) for index in range(2 * len(kept)))

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        """The gradients are linear in those of the outputs: their derivative is this."""
        kept, derivative = ctx.saved_tensors, ctx.call.derivative
        needed = [i for i in range(len(kept)) if tangents[i] is not None]
        zeros = [torch.zeros(s, dtype=t, device=d) for s, t, d in ctx.outputs]
        seeds = [zero if is_differentiable(zero) else None for zero in zeros]
        found = derivative.derivative.apply(
            [tangents[index] for index in needed],
            list(range(len(tensors_in(seeds)))),
            [seeds, needed, *with_tensors(ctx.call.values, kept)],
        )
        return tuple(with_tensors(seeds, found))


def mark_underivable(name: str, tensor: Tensor, inputs: Sequence[Tensor]) -> None:
    """Give `tensor`, which `name` made from `inputs`, a history that raises."""
    others = [other for other in inputs if other is not tensor]
    apply_at_this_level(_Underivable, tensor, name, *others)


class _Underivable(SingleLevelFunction):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, name: str, *inputs: Tensor) -> Tensor:
        ctx.operator = name
        ctx.mark_dirty(tensor)
        ctx.set_materialize_grads(False)
        return tensor

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[None, ...]:
        if gradient is not None:
            raise no_derivative(ctx.operator)
        return (None,) * len(ctx.needs_input_grad)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> None:
        raise no_derivative(ctx.operator)
