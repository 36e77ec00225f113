"""Constant folding, on the joint graph, may make one tensor of two results."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import fx

from ..accesses import Hazard
from .messages import hazard
from .nodes import (
    is_tensor,
    kept_copy,
    root_of,
)


def note_results(graph: fx.Graph) -> None:
    noted = [
        (root_of(node).name, hazard(node, "folding")) if _is_forward(node) else None
        for node in _results(graph)
    ]
    # PyTorch 2.9 runs this pass again after the folding.
    graph.output_node().meta.setdefault("results_before_folding", noted)


def keep_results_apart(graph: fx.Graph) -> Iterator[Hazard]:
    """Each result that had memory of its own at `note_results` keeps that."""
    output, results = graph.output_node(), _results(graph)
    owners = {node: node.name for node in graph.find_nodes(op="placeholder")}
    copies: dict[tuple[fx.Node, str], fx.Node] = {}
    for position, noted in enumerate(output.meta.pop("results_before_folding", ())):
        if noted is None or not is_tensor(node := results[position]):
            continue
        memory, found = noted
        if owners.setdefault(root_of(node), memory) != memory:
            if (node, memory) not in copies:
                copies[node, memory] = kept_copy(node)
            results[position] = copies[node, memory]
            output.args = (tuple(results),)
            yield found


def _is_forward(node: Any) -> bool:
    return is_tensor(node) and node.meta.get("partitioner_tag") != "is_backward"


def _results(graph: fx.Graph) -> list[Any]:
    results: Any = graph.output_node().args[0]
    return list(results) if isinstance(results, list | tuple) else []
