"""A call that autograd sees as one node, whose backward pass computes it again."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

# Takes the tensors, and the gradients of the results. Gives the tensors' gradients.
Backward = Callable[[Sequence[Any], Sequence[Any]], Sequence[Any]]


def needs_gradient(tensors: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and any(map(_requires_grad, tensors))


def _requires_grad(item: Any) -> bool:
    return isinstance(item, Tensor) and item.requires_grad


def apply(
    forward: Callable[..., Sequence[Any]], backward: Backward, tensors: Sequence[Tensor]
) -> Sequence[Any]:
    return _Recomputed.apply((forward, backward), *tensors)  # type: ignore[no-untyped-call, no-any-return, unused-ignore]


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, functions: Any, *tensors: Tensor) -> Any:
        forward, ctx.compute_gradients = functions
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors)
        return tuple(forward(*tensors))

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        return None, *ctx.compute_gradients(ctx.saved_tensors, gradients)


def gradients_of(
    results: Sequence[Any],
    tensors: Sequence[Any],
    gradients: Sequence[Any],
    **options: bool,
) -> list[Tensor | None]:
    """One for each of `tensors`: None where it needs none, or has no part in `results`."""
    pairs = [
        (result, gradient)
        for result, gradient in zip(results, gradients, strict=True)
        if _requires_grad(result) and gradient is not None
    ]
    if not pairs:
        return [None] * len(tensors)
    outputs, weights = zip(*pairs, strict=True)
    inputs = [tensor for tensor in tensors if _requires_grad(tensor)]
    found = iter(
        torch.autograd.grad(outputs, inputs, weights, allow_unused=True, **options)
    )
    return [next(found) if _requires_grad(tensor) else None for tensor in tensors]
