"""What Inductor needs of a graph, to be fast and to be right."""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..compat.higher_order import HigherOrderOperator
from ..compat.tensors import storage_key
from .capture import Plan
from .direct_writes import with_direct_writes
from .epilogue import Write
from .options import Options
from .tidying import is_view, results_of

aten = torch.ops.aten


def with_writes_handed_on(plan: Plan, options: Options, fake_mode: Any) -> Plan:
    """End the graph with a `copy_` into each written input, which Inductor does in place."""
    module = plan.graph
    inputs, results = module.graph.find_nodes(op="placeholder"), results_of(
        module.graph
    )
    written, steps = {}, []
    for step in plan.steps:
        if type(step) is Write and step.is_counted:
            position, slot = plan.results.index(step.value), plan.inputs.index(
                step.target
            )
            # They differ where the program has grown the input's storage.
            if _same_count(inputs[slot], results[position]):
                written[position] = slot
                continue
        steps.append(step)
    if not written:
        return plan
    if plan.training is None:
        module = with_direct_writes(module, written, options, fake_mode)
    _end_with_copies(module.graph, written)
    module.recompile()
    places = [place for i, place in enumerate(plan.results) if i not in written]
    return plan._replace(graph=module, results=places, steps=steps)


def _end_with_copies(graph: fx.Graph, written: dict[int, int]) -> None:
    inputs, results = graph.find_nodes(op="placeholder"), results_of(graph)
    writes = {inputs[slot]: results[position] for position, slot in written.items()}
    holders, output = _possible_holders(graph, writes), graph.output_node()
    for target, value in writes.items():
        value = _copied(value) if holders.get(value, set()) - {target} else value
        with graph.inserting_before(output):
            write = graph.call_function(aten.copy_.default, (target, value))
        write.meta["val"] = target.meta["val"]
    others = [node for position, node in enumerate(results) if position not in written]
    output.args = (tuple(_copied(n) if n in holders else n for n in others),)


def _same_count(first: fx.Node, second: fx.Node) -> bool:
    a, b = first.meta.get("val"), second.meta.get("val")
    if not (isinstance(a, Tensor) and isinstance(b, Tensor)):
        return False
    return statically_known_true(a.numel() == b.numel())


def _possible_holders(
    graph: fx.Graph, written: Collection[fx.Node]
) -> dict[fx.Node, set[fx.Node]]:
    """The written inputs in whose memory Inductor might leave each value.

    It drops clones, and scatters into any input that is overwritten later. It does not
    notice when such a value is still needed after that.
    """
    holders = {node: {node} for node in written}
    for node in graph.nodes:
        is_alias = is_view(node) or _passes_tensors_on(node)
        for operand in node.all_input_nodes:
            if operand in holders and (is_alias or _same_count(operand, node)):
                holders.setdefault(node, set()).update(holders[operand])
    return holders


def _passes_tensors_on(node: fx.Node) -> bool:
    """Inductor runs the custom operator inside `auto_functionalized` in place, too."""
    is_higher_order = isinstance(node.target, HigherOrderOperator)
    return is_higher_order or node.target is operator.getitem


def _copied(node: fx.Node) -> fx.Node:
    """A copy that Inductor keeps, and fuses like a clone."""
    if not isinstance(node.meta["val"], Tensor):
        return node
    graph = node.graph
    after = max(node, graph.find_nodes(op="placeholder")[-1])
    with graph.inserting_after(after):
        copy = graph.call_function(aten.flip.default, (node, []))
    copy.meta["val"] = torch.empty_like(node.meta["val"])
    return copy


class WithResultsAsTraced:
    """Folding constants, Inductor may return two results in one buffer, or in a wider dtype.

    Its first call shows which.
    """

    def __init__(self, function: Callable[..., Any], graph: fx.Graph) -> None:
        self._function = function
        nodes = [*graph.find_nodes(op="placeholder"), *results_of(graph)]
        self._traced = [getattr(node, "meta", {}).get("val") for node in nodes]
        self._to_copy: dict[int, torch.dtype] | None = None

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        results: Sequence[Any] = self._function(*inputs)
        if self._to_copy is None:
            self._to_copy = self._unlike([*inputs, *results], len(inputs))
        if not self._to_copy:
            return results
        mended = list(results)
        for position, dtype in self._to_copy.items():
            mended[position] = mended[position].to(dtype, copy=True)
        return mended

    def _unlike(self, values: list[Any], start: int) -> dict[int, torch.dtype]:
        wanted, found = _first_aliases(self._traced), _first_aliases(values)
        return {
            place - start: traced.dtype
            for place, traced in enumerate(self._traced)
            if place >= start
            and isinstance(traced, Tensor)
            and isinstance(values[place], Tensor)
            if wanted[place] == place != found[place]
            or values[place].dtype != traced.dtype
        }


def _first_aliases(values: list[Any]) -> list[int]:
    """For each value, the position of the first one on its storage."""
    first: dict[int, int] = {}
    return [
        (
            first.setdefault(storage_key(value.untyped_storage()), place)
            if isinstance(value, Tensor) and value.layout is torch.strided
            else place
        )
        for place, value in enumerate(values)
    ]
