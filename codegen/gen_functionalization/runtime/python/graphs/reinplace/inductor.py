"""What a graph needs if Inductor is to compile it next.

Inductor lowers only a few mutations, and its last passes take the graph for functional.
Its scheduler also fuses a write into the loop of an earlier reader of the same buffer, and
checks that the two meet at the same element only for a buffer's first write, and only if
nothing is permuted. It never fuses a write whose index is loaded from memory, so that is how
such a write is spelled.
"""

from __future__ import annotations

import operator
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from ...compat.bindings import tree_leaves
from ...compat.fx_graphs import (
    INDUCTOR_WRITES_IN_BODIES,
    auto_functionalized_version,
    is_higher_order,
    is_operator,
    lower_scans,
    trying_on_fakes,
)
from ...core.geometry import Geometry
from .aliases import is_external, is_size
from .forms import Scatter, Update, is_aten, nodes_in, written_by
from .layouts import geometry, has_geometry
from .normalize import (
    REASON,
    attribute,
    example,
    insert,
    insert_traced,
    name_of,
    share_storage,
    storage_of,
    values_of,
)
from .safety import Unsafe
from .table import Table

aten = torch.ops.aten

# Inductor has no lowering for it, so it can neither drop nor fuse it.
OPAQUE_COPY = aten.detach_copy.default
_LOOPS = torch.ops.higher_order.while_loop, torch.ops.higher_order.scan
_WRAPPER = torch.ops.higher_order.auto_functionalized_v2
_BY_INDEX = (aten.index_put_, aten.scatter_, aten.scatter_add_, aten.scatter_reduce_)


def may_gain(graph: Graph, table: Table) -> bool:
    return concerns_control_flow(graph) or any(
        node.target is aten.copy_.default
        or auto_functionalized_version(node.target)
        or (name_of(node) in table.mutations and not is_aten(node.target))
        for node in graph.nodes
    )


def concerns_control_flow(graph: Graph) -> bool:
    """Whether it has a loop or a branch that writes, or may be the body of such a loop.

    Inductor may put an earlier read after that write. And it drops a body's clone of its
    carry, and then goes by stale examples and writes to the carry.
    """
    calls = graph.find_nodes(op="call_function", target=_WRAPPER)
    if any(is_higher_order(call.args[0]) for call in calls):
        return True
    if any(graph.find_nodes(op="call_function", target=loop) for loop in _LOOPS):
        return True
    inputs = graph.find_nodes(op="placeholder")
    views = (u for n in inputs for u in n.users if getattr(u.target, "is_view", False))
    return any(
        not share_storage(*example((view, view.args[0])))
        for view in views
        if has_geometry(example(view))
    )


def check(node: Node, form: Scatter | Update, places: Mapping[Node, Any]) -> None:
    """Inductor fuses what stays functional, and does as well with the tensors that it makes."""
    op = None if isinstance(form, Scatter) else form.op
    bases = [form.base] if isinstance(form, Scatter) else [n for n, _ in form.targets]
    targets = [places[base] for base in bases]
    is_custom = is_operator(op) and not is_aten(op)
    if not (is_custom or all(target.buffer.external for target in targets)):
        raise Unsafe("it writes to no input, so it is left to Inductor")
    if is_higher_order(op):
        # Inductor clones a view or an alias among the operands of a loop.
        users = Counter(
            getattr(places[n], "buffer", None) for n in node.all_input_nodes
        )
        is_lowered = all(t is t.root and users[t.buffer] == 1 for t in targets)
    elif isinstance(form, Update) and is_aten(op):
        dtypes = {getattr(i, "dtype", None) for i in example(nodes_in(form.args[1:2]))}
        has_mask = bool(dtypes & {torch.bool, torch.uint8})
        is_lowered = form.op.overloadpacket in _BY_INDEX and not has_mask
    else:
        is_lowered = op is None or not node.meta.get("unbacked_bindings")
    if not is_lowered:
        raise Unsafe("Inductor cannot do it in place")


def finish(graph: Graph, table: Table) -> None:
    """Edits a graph that has been put in place."""
    _protect_writes(graph, table)
    if INDUCTOR_WRITES_IN_BODIES and any(node.target in _LOOPS for node in graph.nodes):
        lower_scans(graph.owning_module)
        for node in graph.find_nodes(op="call_function", target=_LOOPS[0]):
            _carry_what_is_written(node, table)


def _carry_what_is_written(loop: Node, table: Table) -> None:
    """Inductor sees a write only to a carry, and takes the writes to come in their order."""
    module: Any = loop.graph.owning_module
    test, body = (attribute(module, each) for each in loop.args[:2])
    carried, shared = (list(each) for each in loop.args[2:])  # type: ignore[arg-type]
    inputs, count = body.graph.find_nodes(op="placeholder"), len(carried)
    written = _written_inputs(body.graph, table)
    moved = [number for number in written if number >= count]
    for each in (test, body) if moved else ():
        own = each.graph.find_nodes(op="placeholder")
        for number in reversed(moved):
            own[count - 1].append(own[number])
    start = next(node for node in body.graph.nodes if node.op != "placeholder")
    for node in (inputs[number] for number in written):
        insert(
            start, aten.copy_.default, (node, node), example(node)
        )  # lowered to nothing
    output, states = body.graph.output_node(), [shared[i - count] for i in moved]
    output.args = ((*output.args[0], *(inputs[number] for number in moved)),)
    rest = [each for i, each in enumerate(shared, count) if i not in moved]
    loop.args, loop.kwargs = (*loop.args[:2], (*carried, *states), tuple(rest)), {}
    loop.meta["val"] = (*example(loop), *example(states))
    test.recompile()
    body.recompile()


def _written_inputs(graph: Graph, table: Table) -> list[int]:
    targets = example([each for node in graph.nodes for each in _targets(node, table)])
    inputs = enumerate(example(graph.find_nodes(op="placeholder")))
    return [i for i, value in inputs if any(share_storage(value, t) for t in targets)]


def _targets(node: Node, table: Table) -> list[Node]:
    """The operands that it writes. Those of a body are the last of its operator's."""
    if is_operator(node.target):
        return written_by(node.target, values_of(node), table)
    if not is_higher_order(node.target) or auto_functionalized_version(node.target):
        return []
    module, operands, targets = node.graph.owning_module, tree_leaves(node.args), []
    for each in node.all_input_nodes:
        if each.op == "get_attr" and isinstance(
            body := attribute(module, each), GraphModule
        ):
            count = len(body.graph.find_nodes(op="placeholder"))
            targets += [operands[i - count] for i in _written_inputs(body.graph, table)]
    return targets


def _protect_writes(graph: Graph, table: Table) -> None:
    written: set[int] = set()
    read: dict[int, list[Geometry]] = defaultdict(
        list
    )  # by storage, since its last write
    scatters, permuted = [], set[Node]()
    for node in list(graph.nodes):
        is_view = name_of(node) in table.views or node.target is operator.getitem
        if node.target is aten.permute.default or (
            node.target is not OPAQUE_COPY
            and permuted.intersection(node.all_input_nodes)
        ):
            permuted.add(node)
        if node.op != "call_function" or is_view or is_size(node):
            continue
        if name_of(node) in table.scatters:
            scatters.append(node)
        operands = [n for n in node.all_input_nodes if has_geometry(example(n))]
        targets = _targets(node, table)
        for value in (example(n) for n in operands if n not in targets):
            read[storage_of(value)].append(geometry(value))
        for target in (n for n in targets if has_geometry(example(n))):
            storage = storage_of(example(target))
            with trying_on_fakes(example(target).fake_mode):
                _protect(
                    node, target, read[storage], storage in written or node in permuted
                )
            written.add(storage)
            if is_aten(node.target):
                read[storage].clear()
    for node in scatters:
        # Inductor merges two scatters into the views of one base, across any write between.
        values = example([node, node.args[0]])
        if all(map(has_geometry, values)) and written & {*map(storage_of, values)}:
            with trying_on_fakes(values[0].fake_mode):
                _hide_first_operand(node)


def _protect(
    node: Node, target: Node, read: list[Geometry], is_unchecked: bool
) -> None:
    is_copy = node.target is aten.copy_.default
    if is_copy and is_external(target) and REASON not in node.meta:
        _hide_first_operand(node)  # Inductor would take it for the input's final value.
    is_read = any(map(geometry(example(target)).shares_elements, read))
    is_custom = is_operator(node.target) and not is_aten(node.target)
    if (is_higher_order(node.target) and read) or (is_custom and is_read):
        # Inductor puts off a read until the next write, but learns of these too late.
        lifted = insert_traced(node, aten.unsqueeze.default, target, 0)
        nothing = insert_traced(node, aten.slice.Tensor, lifted, 0, 0, 0)
        blank = insert_traced(node, aten.clone.default, nothing)
        insert(node, aten.copy_.default, (nothing, blank), example(nothing))
    is_by_index = getattr(node.target, "overloadpacket", None) in _BY_INDEX
    may_be_fused = is_by_index or (is_copy and is_unchecked)
    if may_be_fused and is_read:
        _write_by_loaded_index(node)


def _hide_first_operand(node: Node) -> None:
    node.update_arg(0, insert_traced(node, aten.alias.default, node.args[0]))


def _write_by_loaded_index(node: Node) -> None:
    def stored(operand: Node) -> Node:
        if not has_geometry(example(operand)):
            return operand
        return insert_traced(node, OPAQUE_COPY, operand)

    target, *others = node.args
    if node.target is aten.copy_.default:
        dtype, device = example(target).dtype, example(target).device
        cast = torch.ops.prims.convert_element_type.default
        source = insert_traced(node, cast, others[0], dtype)
        zero = insert_traced(
            node, aten.full.default, [1], 0, dtype=torch.long, device=device
        )
        target, others = insert_traced(node, aten.unsqueeze.default, target, 0), [
            [zero],
            source,
        ]
        node.target, node.meta["val"] = aten.index_put_.default, example(target)
    node.args = target, *torch.fx.node.map_arg(others, stored)
