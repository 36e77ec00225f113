"""What a graph that is fit to hand on must not hold, and a compiler that insists on it."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import fx

from .purity import is_view, mutates


def calls_in(module: fx.GraphModule) -> Iterator[fx.Node]:
    """Also those in the bodies of higher-order operators."""
    for each in module.modules():
        if isinstance(each, fx.GraphModule):
            yield from (n for n in each.graph.nodes if n.op.startswith("call_"))


def targets_in(module: fx.GraphModule) -> list[str]:
    return [str(node.target) for node in calls_in(module)]


def flaws_in(module: fx.GraphModule, remove: str) -> list[str]:
    flaws = []
    for node in calls_in(module):
        op, schema = node.target, getattr(node.target, "_schema", None)
        if node.op != "call_function":
            flaws.append(f"{op} is no operator")
        elif schema and mutates(op, node.args):
            flaws.append(f"{op} mutates")
        elif schema and is_view(op) and remove == "mutations_and_views":
            flaws.append(f"{op} is a view")
        elif not node.users and not (schema and _has_effect(op)):
            flaws.append(f"{op} is dead")
    return flaws


def _has_effect(op) -> bool:
    return not op._schema.returns or torch.Tag.nondeterministic_seeded in op.tags


class StrictCompiler:
    """Refuses a graph with a flaw, and runs the others as a device without views would."""

    def __init__(self, remove: str = "mutations_and_views") -> None:
        self.remove = remove
        self.graphs: list[fx.GraphModule] = []

    def __call__(self, graph: fx.GraphModule, example_inputs):
        if flaws := flaws_in(graph, self.remove):
            raise AssertionError(f"the compiler refuses: {flaws[0]}")
        assert len(example_inputs) == len(graph.graph.find_nodes(op="placeholder"))
        self.graphs.append(graph)
        return graph.forward
