"""What the tests of `reinplace` ask of a graph."""

from __future__ import annotations

import copy
import io
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch

from .tensors import storage_id, tensors_in


def ramp(*shape: int) -> torch.Tensor:
    return torch.arange(1.0, math.prod(shape) + 1).view(shape).clone()


def decode(cache: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    for layer in range(2):
        cache[layer, 0, :, 3] = x
        cache[layer, 1, :, 3] = -x
        keys, values = cache[layer, 0, :, :4], cache[layer, 1, :, :4]
        x = ((x[:, None] @ keys.transpose(1, 2)).softmax(-1) @ values)[:, 0] * 2
    return x


def decode_inputs(length: int = 7) -> tuple[torch.Tensor, torch.Tensor]:
    return ramp(2, 2, 3, length, 5).sin(), ramp(3, 5).cos()


def nodes_of(graph: Any) -> list[torch.fx.Node]:
    modules = getattr(graph, "graph_module", graph).modules()
    graphs = (each.graph for each in modules if hasattr(each, "graph"))
    return [node for each in graphs for node in each.nodes]


def reloaded(program: Any) -> Any:
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    return torch.export.load(file)


def calls(graph: Any) -> Counter[str]:
    """By the operator's name, without namespace and overload. Those in bodies count too."""
    targets = (node.target for node in nodes_of(graph) if node.op == "call_function")
    return Counter(target.__name__.partition(".")[0] for target in targets)


def copies_in(graph: Any) -> list[str]:
    kinds = (
        "_scatter",
        "_copy",
        "_functional",
        "_functionalized",
        "_functionalized_v2",
        "clone",
        "where",
    )
    return [
        name
        for name in calls(graph).elements()
        if name.endswith(kinds) or name == "copy"
    ]


def reasons(graph: Any) -> dict[str, str]:
    return {
        n.name: n.meta["reinplace"] for n in nodes_of(graph) if "reinplace" in n.meta
    }


def copies_without_reason(graph: Any) -> list[str]:
    """But for those that the program asks for: a cast, a constant, a choice of elements."""
    asked = {"_to_copy", "lift_fresh_copy", "where", "index_copy"}
    names = set(copies_in(graph)) - asked
    return [
        node.name
        for node in nodes_of(graph)
        if node.op == "call_function"
        and node.target.__name__.partition(".")[0] in names
        and not node.meta.get("reinplace")
    ]


def layouts(tensors: Sequence[torch.Tensor]) -> list[Any]:
    """Each tensor's strides, and the first one that it shares a storage with."""
    tensors = [tensor for tensor in tensors if tensor.numel()]
    storages = [storage_id(tensor) for tensor in tensors]
    strides = [
        [s for n, s in zip(t.shape, t.stride(), strict=True) if n > 1] for t in tensors
    ]
    return [*strides, *map(storages.index, storages)]


def assert_same(got: Any, want: Any, inputs: Sequence[Any]) -> None:
    """Results and inputs have the same values, strides and aliases after a call of each."""

    def outcome(function: Any) -> list[torch.Tensor]:
        own = copy.deepcopy(inputs)
        torch.manual_seed(0)
        return tensors_in([own, function(*own)])

    ours, theirs = outcome(got), outcome(want)
    torch.testing.assert_close(ours, theirs)
    assert layouts(ours) == layouts(theirs)
