"""What a node says without being run, and which nodes have to be run to learn more.

Running one on fake tensors costs a tenth of what Dynamo spent on it, also when PyTorch's cache
then serves the graph. Most only compute, or view a storage that nothing writes or returns.
"""

from __future__ import annotations

import re
from types import FunctionType
from typing import Any

from torch import Tensor, fx

from ...compat.backends import inner_tensors
from ...compat.functorch import layers_of
from ...compat.fx_graphs import is_higher_order
from ...compat.operators import overloads_of
from ...compat.tensors import storage_key
from ...core.arguments import tensors_in
from ...core.geometry import is_strided

ASSIGNMENT = re.compile(
    r"^(?!(and|or|not|is)_$).*[a-z]_($|\.)|^setitem$|^i(add|sub|mul|\w+div|mod|pow|.shift|and|x?or)$"
)
# These write with no version counter showing it, alias unknown to a tracer, name positions,
# scatter, or draw numbers.
_TELLING = re.compile(
    "batch_norm|instance_norm|rrelu|fake_quant|dropout|unsafe|strided|_data_attr"
    "|scatter|put|index_[acfr]|rand|bernoulli|normal$|multinomial|poisson"
)
# After these, an example no longer shows what its node returned.
_MOVING = re.compile(
    r"^(t|transpose|swap\w+|(un)?squeeze|as_strided|resize\w*|set)_($|\.)"
)


def example_value(node: fx.Node) -> Any:
    return node.meta.get("example_value", node.meta.get("val"))


def name_of_target(node: fx.Node) -> str:
    return str(getattr(node.target, "__name__", node.target))


def is_subclass(example: Any) -> bool:
    return hasattr(example, "__tensor_flatten__")


def is_pytorchs(node: fx.Node) -> bool:
    module = getattr(node.target, "__module__", None) or "torch"
    return "flat_apply" not in name_of_target(node) and module.partition(".")[0] in (
        "torch",
        "_operator",
        "builtins",
    )


def storage_keys(example: Any) -> set[int]:
    """Of the storages that hold its data, through wrappers of any kind."""
    inner = [
        t for each in tensors_in(example) for t in inner_tensors(layers_of(each)[-1])
    ]
    return {storage_key(t.untyped_storage()) for t in inner if is_strided(t)}


def worth_running(graph: fx.Graph) -> set[fx.Node]:
    calls = [node for node in graph.nodes if node.op.startswith("call_")]
    if any(_MOVING.match(name_of_target(n)) or "out" in n.kwargs for n in calls):
        return set(calls)
    keys = {node: storage_keys(example_value(node)) for node in graph.nodes}
    written = {
        n for n in graph.nodes if any(map(_was_written, tensors_in(example_value(n))))
    }
    chosen = {
        node
        for node in calls
        if _may_tell(node)
        or (isinstance(node.target, FunctionType) and written & {*node.all_input_nodes})
    }
    results = set().union(*(keys[node] for node in graph.output_node().all_input_nodes))
    operands = {operand for node in chosen for operand in node.all_input_nodes}
    watched = results.union(*(keys[node] for node in written | operands))
    for node in calls:
        is_alias = any(keys[node] & keys[operand] for operand in node.all_input_nodes)
        if is_alias and keys[node] & watched:
            chosen.add(node)
    return chosen


def _may_tell(node: fx.Node) -> bool:
    name = name_of_target(node)
    if ASSIGNMENT.search(name) or _TELLING.search(name) or is_higher_order(node.target):
        return True
    is_custom = any(
        op.namespace not in ("aten", "prims") for op in overloads_of(node.target)
    )
    # A size that is read from a list of them has no example.
    return is_custom or not is_pytorchs(node) or example_value(node) is None


def _was_written(example: Tensor) -> bool:
    return example.is_inference() or example._version > 0
