"""Run a plan: its forward graph, under autograd if it is trained, and then its epilogue."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..compat.tensors import is_view
from ..compat.whole_graphs import fake_mode_of, recompile_limit
from .capture import Plan, Training
from .compilers import CompiledGraph, Compiler
from .partition import without_tangents


class Call:
    def __init__(
        self, plan: Plan, compiler: Compiler, fake_mode: Any, inputs: Sequence[Any]
    ) -> None:
        """`inputs` are the real ones of some call, for a compiler that wants examples."""
        self.plan = plan = compiler.with_writes_handed_on(plan, fake_mode)
        self.forward = CompiledGraph(plan.graph, compiler, fake_mode)
        self.forward.compile([inputs[slot] for slot in plan.inputs])
        self._compiler, self._fake_mode = compiler, fake_mode
        self._backwards: dict[frozenset[int], CompiledGraph] = {}
        if plan.training is not None and plan.training.graph is not None:
            whole = CompiledGraph(plan.training.graph, compiler, fake_mode)
            self._backwards[frozenset()] = whole
            # A guard that a compiler adds on sizes only counts while Dynamo is waiting.
            if whole.is_symbolic and fake_mode is fake_mode_of(()):
                whole.compile([])

    def backward(self, missing: frozenset[int]) -> CompiledGraph:
        """The backward graph for a loss that the `missing` results have no part in."""
        if missing not in self._backwards:
            whole, training = self._backwards[frozenset()], self.plan.training
            if whole.is_symbolic or len(self._backwards) > recompile_limit():
                return whole
            assert training is not None and training.graph is not None
            graph = without_tangents(training.graph, missing, len(training.histories))
            self._backwards[missing] = CompiledGraph(
                graph, self._compiler, self._fake_mode
            )
        return self._backwards[missing]

    def __call__(self, inputs: Sequence[Any]) -> tuple[Any, ...]:
        plan, training = self.plan, self.plan.training
        known = [*inputs, *plan.known]
        if training is None:
            self.run_forward(known)
        else:
            anchors = [known[slot] for slot in training.anchors]
            with torch.enable_grad():
                *histories, _ = _Compiled.apply(self, known, *anchors)  # type: ignore[no-untyped-call, unused-ignore]
            for place, tensor in zip(training.histories, histories, strict=True):
                known[place] = tensor
        for step in plan.steps:
            step(known)
        if plan.grad_mode is not None:
            torch.set_grad_enabled(plan.grad_mode)
        return tuple([known[place] for place in plan.outputs])

    def run_forward(self, known: list[Any]) -> None:
        results = self.forward([known[slot] for slot in self.plan.inputs])
        for place, value in zip(self.plan.results, results, strict=True):
            # Autograd would refuse a write to a view that was taken without it.
            aliases = isinstance(value, Tensor) and is_view(value)
            known[place] = value.detach() if aliases else value


class _Compiled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, known: list[Any], *anchors: Tensor) -> Any:
        training = call.plan.training
        assert training is not None
        call.run_forward(known)
        saved = [known[place] for place in training.saved]
        histories = [known[place] for place in training.histories]
        # An empty result, through which a second derivative would reach every input.
        token = torch.empty(0)
        ctx.save_for_backward(
            token, *(s if isinstance(s, Tensor) else None for s in saved)
        )
        ctx.numbers = [None if isinstance(s, Tensor) else s for s in saved]
        ctx.blanks = [(t.shape, t.dtype, t.device) for t in histories]
        ctx.call = call
        ctx.set_materialize_grads(False)
        return (*histories, token)

    @staticmethod
    def backward(ctx: Any, *tangents: Any) -> Any:
        training: Training = ctx.call.plan.training
        given = {index for index, t in enumerate(tangents[:-1]) if t is not None}
        for index in given:
            if (error := training.errors.get(training.histories[index])) is not None:
                raise error
        gradients: list[Any] = [None] * len(training.anchors)
        if training.graph is None or not given:
            return (None, None, *gradients)
        token, *tensors = ctx.saved_tensors
        saved = [
            n if t is None else t for t, n in zip(tensors, ctx.numbers, strict=True)
        ]
        with torch.no_grad():
            laid_out = map(_as_traced, tangents, ctx.blanks, training.orders)
            missing = frozenset(range(len(training.histories))) - given
            results = ctx.call.backward(missing)([*saved, *laid_out])
        for index, needs in enumerate(training.needs):
            if not needs or needs & given:
                gradients[index] = results[index]
        if torch.is_grad_enabled():
            found = [t for t in tangents if t is not None]
            gradients = [_last_derivative(g, token, found) for g in gradients]
        return (None, None, *gradients)


def _as_traced(tangent: Tensor | None, blank: Any, order: list[int]) -> Tensor:
    if tangent is None:
        size, dtype, device = blank
        tangent = torch.zeros(size, dtype=dtype, device=device)
    tangent = tangent.resolve_conj().resolve_neg()
    if order == sorted(order):
        return tangent.contiguous()
    back = [order.index(dim) for dim in range(len(order))]
    return tangent.permute(order).contiguous().permute(back)


class _LastDerivative(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gradient: Tensor, *causes: Tensor) -> Tensor:
        return gradient.detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        raise NotImplementedError(
            "functionalize: a compiled graph has no second derivative. Take the first one"
            " inside the compiled function, with torch.func.grad, or do not compile it."
        )


def _last_derivative(gradient: Any, token: Tensor, tangents: list[Tensor]) -> Any:
    if gradient is None:
        return None
    return _LastDerivative.apply(gradient, token, *tangents)  # type: ignore[no-untyped-call, unused-ignore]
