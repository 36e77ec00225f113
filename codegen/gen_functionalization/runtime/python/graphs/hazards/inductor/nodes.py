"""Questions about the nodes of Inductor's graph, and a copy that it keeps."""

from __future__ import annotations

import operator
import re
from typing import Any

import torch
from torch import Tensor, fx

from ....compat.backends import trying_on
from ....compat.fx_graphs import (
    is_higher_order,
)
from ....compat.sizes import statically_known_true
from ....core.geometry import Geometry, geometry_of, same_sizes

aten = torch.ops.aten


_REDUCTIONS = re.compile(r"^(aten|prims)\.(sum|mean|amax|amin|prod|any|var)\.")
# Kernels of their own, into which nothing is fused.
_EXTERNAL = ("mm.", "convolution", "attention", "detach_copy")


def value_of(node: Any) -> Any:
    return node.meta.get("val")


def is_tensor(node: Any) -> bool:
    value = value_of(node) if isinstance(node, fx.Node) else None
    return isinstance(value, Tensor) and value.layout is torch.strided


def geometry(node: fx.Node) -> Geometry:
    return geometry_of(value_of(node), guards=False)


def same_shape(first: fx.Node, second: fx.Node) -> bool:
    if not (is_tensor(first) and is_tensor(second)):
        return False
    return same_sizes(
        value_of(first).shape, value_of(second).shape, statically_known_true
    )


def has_own_kernel(node: fx.Node) -> bool:
    name = str(node.target)
    if _REDUCTIONS.search(name) and is_tensor(node):
        # A short one is unrolled into its readers.
        count = value_of(node.args[0]).numel()
        return statically_known_true(count >= 8 * value_of(node).numel())
    return is_higher_order(node.target) or any(word in name for word in _EXTERNAL)


def viewed(node: fx.Node) -> Any:
    if node.target is operator.getitem:
        call = node.all_input_nodes[0]
        return call if viewed(call) else None
    is_reshape = node.target in (aten.reshape.default, aten._unsafe_view.default)
    return (
        node.args[0] if is_reshape or getattr(node.target, "is_view", False) else None
    )


def lineage(node: fx.Node) -> list[fx.Node]:
    views = [node]
    while (base := viewed(views[-1])) is not None:
        views.append(base)
    return views


def root_of(node: fx.Node) -> fx.Node:
    return lineage(node)[-1]


def kept_copy(node: fx.Node) -> fx.Node:
    """With the same order of strides. Inductor has no lowering for `detach_copy`."""
    order = geometry(node).order
    steps: list[tuple[Any, ...]] = [(aten.detach_copy.default,)]
    if order != sorted(order):
        back = [order.index(dim) for dim in range(len(order))]
        steps = [(aten.permute.default, order), *steps, (aten.permute.default, back)]
    return computed(node, steps)


def computed(node: fx.Node, steps: list[tuple[Any, ...]]) -> fx.Node:
    graph = node.graph
    last = max(node, *graph.find_nodes(op="placeholder")[-1:], node)
    for op, *arguments in steps:
        with graph.inserting_after(last), trying_on(value_of(node)):
            last = graph.call_function(op, (node, *arguments))
            last.meta["val"] = op(value_of(node), *arguments)
        last.meta["stack_trace"] = node.meta.get("stack_trace")
        node = last
    return node
