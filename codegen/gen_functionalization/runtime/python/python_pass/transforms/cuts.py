"""Aliases that autograd does not connect, where it runs on what the pass emits."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..engine import positions, values
from ..engine.aliases import Place, Storage
from ..engine.nodes import Node
from ..engine.steps import Step

aten = torch.ops.aten

# The inverses of `detach` and `view(dtype)`.
CUTTING = ("detach", "reinterpret")


class Cut:
    """Shared by a cutting view and its views, or else by views taken under no_grad.

    A detached alias that takes values with a history has that history apart from its base.
    """

    def __init__(self, is_detached: bool, node: Node) -> None:
        self.is_detached, self.node = is_detached, node
        self.history: Storage | None = None

    def start_history(self, storage: Storage, value: Tensor) -> None:
        root = Node(self.node.geometry, value)
        self.history = Storage(storage.owner, storage.device, [root])
        self.history.nbytes = storage.nbytes

    def in_history(self, node: Node) -> Place:
        assert self.history is not None
        root = self.history.roots[0]
        if root.geometry.same_as(node.geometry):
            return self.history, root
        return self.history, positions.node_at(self.history, node.geometry)


def is_inexact(node: Node) -> bool:
    dtype: torch.dtype = node.geometry.dtype
    return dtype.is_floating_point or dtype.is_complex


def only_cuts(step: Step) -> bool:
    """`detach`, or `view` as the dtype that it has."""
    is_alike = step.base.element_type == step.geometry.element_type
    return step.view.inverse in CUTTING and is_alike


class _KeepHistory(torch.autograd.Function):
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


def keeping_history(old: Tensor, new: Tensor, keeps_tangent: bool) -> Tensor:
    """The values of `new`, with the gradient of `old`: a write that autograd did not see."""
    result: Tensor = _KeepHistory.apply(old, new, keeps_tangent)  # type: ignore[no-untyped-call, unused-ignore]
    return result


def with_gradient_of(old: Tensor, new: Tensor, copies: bool) -> Tensor:
    """`keeping_history` in aten operators: `new` less a zero that was computed from `old`."""
    zero = aten.sub.Tensor(values.without_history(old, copies), old)
    # That is NaN where `old` is not finite. Of several values that go to one place, scatter
    # keeps one and gives the gradient to all. It stands among zeros, so that it loses.
    choices = aten.constant_pad_nd.default(aten.stack.default([zero], -1), [1, 2])
    first = aten.zeros_like.default(choices, dtype=torch.int64)
    zero = aten.scatter.src(aten.zeros_like.default(choices), -1, first, choices)
    zero = aten.sum.dim_IntList(zero, [-1])
    zero = aten.masked_fill.Scalar(zero, aten.ne.Scalar(zero, 0), 0)
    result: Tensor = aten.sub.Tensor(values.without_history(new, copies), zero)
    return result
