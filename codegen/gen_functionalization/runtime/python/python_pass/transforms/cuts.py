"""Aliases that autograd does not connect, where it runs on what the pass emits."""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from ...core.library import View
from ..engine import positions, values
from ..engine.aliases import Place, Storage
from ..engine.nodes import Node

aten = torch.ops.aten

# The inverses of `detach` and `view(dtype)`.
CUTTING = ("detach", "reinterpret")


class Cut:
    """Shared by a cutting view and its views, or else by views taken under no_grad.

    A detached alias that takes values with a history has that history apart from its base.
    """

    def __init__(self, is_detached: bool, node: Node) -> None:
        self.is_detached, self._node = is_detached, node
        self.history: Storage | None = None
        # The generation of the alias's storage at which the history has its values too.
        self.current_at = -1

    def start_history(
        self, storage: Storage, cut_off: Callable[[Tensor], Tensor]
    ) -> None:
        root = Node(self._node.geometry, cut_off(storage.read(self._node)))
        self.history = Storage(storage.owner, storage.device, [root])
        self.history.nbytes = storage.nbytes

    def in_history(self, node: Node) -> Place:
        assert self.history is not None
        root = self.history.roots[0]
        if root.geometry.same_as(node.geometry):
            return self.history, root
        return self.history, positions.node_at(self.history, node.geometry)


def cut_of(record: View, base: Tensor, node: Node) -> Cut | None:
    """For a view of `base` that is being taken."""
    inherited: Cut | None = getattr(base, "cut", None)
    if record.inverse in CUTTING:
        return Cut(True, node)
    if torch.is_grad_enabled() or (inherited and inherited.history is None):
        return inherited
    return Cut(False, node)


def links_that_cut(node: Node) -> list[Node]:
    """The views above it through which a tensor with a gradient is seen without."""
    return [
        link
        for parent, link in pairwise(node.path())
        if link.step.view.inverse in CUTTING and is_inexact(parent)
    ]


def is_inexact(node: Node) -> bool:
    dtype: torch.dtype = node.geometry.dtype
    return dtype.is_floating_point or dtype.is_complex


def has_inverses(node: Node) -> bool:
    """Whether a write to it goes up its chain of views, and not by position."""
    views = node.path()[1:]
    return all(v.step.invertible and not v.geometry.overlaps_itself for v in views)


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
