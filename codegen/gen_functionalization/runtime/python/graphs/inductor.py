"""What Inductor needs of a graph, to be fast and to be right."""

from __future__ import annotations

import torch

from .capture import Plan
from .epilogue import Write

aten = torch.ops.aten


def with_writes_handed_on(plan: Plan) -> Plan:
    """End the graph with a `copy_` into each written input, which Inductor does in place."""
    graph = plan.graph.graph
    output = graph.output_node()
    inputs = dict(zip(plan.inputs, graph.find_nodes(op="placeholder"), strict=True))
    results = dict(zip(plan.results, output.args[0], strict=True))  # type: ignore[arg-type]
    steps = []
    for step in plan.steps:
        if type(step) is Write and step.is_counted:
            with graph.inserting_before(output):
                operands = inputs[step.target], results.pop(step.value)
                write = graph.call_function(aten.copy_.default, operands)
            write.meta["val"] = inputs[step.target].meta["val"]
        else:
            steps.append(step)
    output.args = (tuple(results.values()),)
    plan.graph.recompile()
    return plan._replace(results=list(results), steps=steps)
