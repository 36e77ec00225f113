"""Gradients through a custom operator that has no Autograd kernel.

In eager, autograd then records the operators that its kernel calls. That kernel runs below
the pass, so here it runs on leaves of their own, and one node above stands for that graph.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import make_dual

from ...compat.autograd import meets_autograd_fallback
from ...compat.bindings import Overload
from ...compat.dispatch import with_callers_autocast
from ...compat.functorch import has_tangent, is_in_dual_level
from ...compat.higher_order import with_autograd
from ...compat.operators import name_of
from ...core.arguments import map_tensors, tensors_in, with_tensors
from ...core.checks import Unsupported
from ..engine import calls
from ..engine.state import PassState
from . import escaped
from .recomputed import gradients_of


def run(state: PassState, op: Overload, args: Any, kwargs: Any) -> Any:
    tensors = tensors_in([args, kwargs])
    is_recorded = torch.is_grad_enabled() and any(t.requires_grad for t in tensors)
    is_differentiated = state.is_eager and (is_recorded or is_in_dual_level())
    if not (is_differentiated and meets_autograd_fallback(op)):
        return calls.run(state, op, args, kwargs)
    values = state.read_restrided(tensors)
    with with_autograd(), with_callers_autocast(op):
        leaves = [*map(_leaf, tensors, values)]
        args, kwargs = with_tensors((args, kwargs or {}), leaves)
        result = op(*args, **kwargs)
    outputs = tensors_in(result)
    if any(map(has_tangent, outputs)):
        raise Unsupported(
            "it has no Autograd kernel, so forward AD would have to look into its kernel."
            " Wrap it in an autograd.Function with a jvp"
        )
    handles = [state.fresh(_without_history(output)) for output in outputs]
    if any(output.requires_grad for output in outputs):
        graph = state, name_of(op), leaves, outputs
        with state.in_program(), with_autograd():
            handles = _InnerGraph.apply(graph, handles, *tensors)  # type: ignore[no-untyped-call, unused-ignore]
    return with_tensors(result, handles)


def _leaf(tensor: Tensor, value: Tensor) -> Tensor:
    leaf = value.detach().requires_grad_(tensor.requires_grad)
    return make_dual(leaf, torch.zeros_like(leaf)) if has_tangent(tensor) else leaf


def _without_history(output: Tensor) -> Tensor:
    return output.detach() if output.requires_grad else output


class _InnerGraph(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, graph: Any, handles: list[Tensor], *tensors: Tensor) -> Any:
        ctx.graph, outputs = graph, zip(handles, graph[-1], strict=True)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*[h for h, out in outputs if not out.requires_grad])
        return tuple(handles)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *gradients: Any) -> Any:
        state, name, leaves, outputs = ctx.graph
        if not state.is_active:
            given = [*map(escaped.settled, gradients)]
            return None, None, *gradients_of(outputs, leaves, given, retain_graph=True)
        with state.in_kernel(name):
            given = state.read(gradients)
            found = gradients_of(outputs, leaves, given, retain_graph=True)
            # A derivative may hand its argument on, and a value belongs to one storage.
            return None, None, *map_tensors(lambda g: state.fresh(g.clone()), found)
