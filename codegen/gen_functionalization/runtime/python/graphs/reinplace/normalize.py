"""A copy of a graph in which each view and each scatter has one spelling."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from ...compat.fx_graphs import has_data_dependent_symbols, is_operator, proven
from ...compat.operators import name_of as name_of_op
from ...core.library import signature_of
from . import layouts
from .table import Table

aten = torch.ops.aten


def example(argument: Any) -> Any:
    """What tracing saw for a node, or the constant itself."""
    return torch.fx.node.map_arg(argument, lambda node: node.meta.get("val"))


def name_of(node: Node) -> str:
    return name_of_op(node.target) if is_operator(node.target) else ""


def values_of(node: Node) -> list[Any]:
    """One value for each argument of the node's operator."""
    return list(signature_of(node.target).flatten(node.args, node.kwargs))


def attribute(module: GraphModule, node: Node) -> Any:
    return operator.attrgetter(str(node.target))(module)


def copy_of(graph: Graph) -> Graph:
    result, copies = Graph(), dict[Node, Node]()
    for node in graph.nodes:
        copies[node] = result.node_copy(node, copies.__getitem__)
    return result


def normalize(module: GraphModule, graph: Graph, table: Table) -> None:
    """Edits `graph`, whose attributes are those of `module`."""
    attributes: dict[int, Node] = {}
    for node in list(graph.nodes):
        if node.op == "get_attr" and isinstance(attribute(module, node), torch.Tensor):
            first = attributes.setdefault(id(attribute(module, node)), node)
            if first is not node:
                # It stays, so that the new module has an attribute of each name.
                node.replace_all_uses_with(first)
        elif node.target is aten.where.self:
            if not _restore_copy(node):
                _restore_select_scatter(node)
        elif view := table.view_in(name_of(node)):
            _take_pieces_singly(node, view, table)
    _follow_copies(graph, table)
    for node in reversed(graph.nodes):
        if not node.users and _only_moves_data(node, table):
            graph.erase_node(node)


def _only_moves_data(node: Node, table: Table) -> bool:
    name = name_of(node)
    is_listed = name in table.views or name in table.copies or name in table.scatters
    is_listed = is_listed or node.target in (
        operator.getitem,
        aten.copy.default,
        aten.clone.default,
    )
    return is_listed and not node.meta.get("unbacked_bindings")


def _replace(node: Node, other: Node) -> None:
    node.replace_all_uses_with(other)
    node.graph.erase_node(node)


def _follow_copies(graph: Graph, table: Table) -> None:
    """After `new = copy_(old, ...)`, nodes name `new`. A copy that repeats the last one goes."""
    latest: dict[Node, Node] = {}
    recent: set[Node] = set()
    for node in list(graph.nodes):
        for operand in node.all_input_nodes:
            if operand in latest:
                node.replace_input_with(operand, latest[operand])
        target: Any = node.args[0] if node.target is aten.copy_.default else None
        if target is not None and target.op != "call_function":
            latest[target] = node
            recent.add(node)
        elif target in recent and _repeats(node, target, table):
            _replace(node, target)
        elif node.op == "call_module" or (node.op != "get_attr" and node.is_impure()):
            recent.clear()


def _repeats(second: Node, first: Node, table: Table) -> bool:
    """The pass copies the same value again, to give an input its history."""
    value: Any = first.args[1]
    cloned = _operands(second.args[1], aten.clone.default, aten.alias.default)
    if cloned is not None and cloned[0] is first:
        return True
    if cloned is None or cloned[0] is not value:
        return False
    while view := table.views.get(name_of(value)):
        value = value.args[view.base]
    return value.op == "call_function" and not value.is_impure()


def _insert(like: Node, target: Callable[..., Any], args: Any, value: Any) -> Node:
    with like.graph.inserting_before(like):
        node = like.graph.call_function(target, tuple(args))
    node.meta = {**like.meta, "val": value}
    node.meta.pop("unbacked_bindings", None)
    return node


def _take_pieces_singly(node: Node, view: Any, table: Table) -> None:
    """Each output of `unbind` or `split` becomes the `select` or `slice` that it is."""
    if view.inverse not in ("select_piece", "slice_piece"):
        return
    is_select = view.inverse == "select_piece"
    single = table.views.get("aten::select.int" if is_select else "aten::slice.Tensor")
    if single is None or any(u.target is not operator.getitem for u in node.users):
        return
    if "val" not in node.meta or node.meta.get("unbacked_bindings"):
        return
    op = (single.copy if name_of(node) in table.copies else single.op).overload
    base, *lengths, dim = values_of(node)
    bounds: list[Any] = [0]
    for index in range(0 if is_select else len(node.meta["val"])):
        length = lengths[0][index] if isinstance(lengths[0], list) else lengths[0]
        end = example(bounds[-1]) + example(length)
        if isinstance(length, Node) or isinstance(bounds[-1], Node):
            end = _insert(node, operator.add, (bounds[-1], length), end)
        bounds.append(end)
    # Slicing by bounds that depend on data would give the pieces new symbols for sizes.
    if has_data_dependent_symbols(example(bounds[-1])):
        return
    for user in list(node.users):
        index = example(user.args[1]) % len(node.meta["val"])
        where = (index,) if is_select else (bounds[index], bounds[index + 1], 1)
        value = node.meta["val"][index]
        _replace(user, _insert(node, op, (base, dim, *where), value))


def _operands(node: Any, *ops: Any) -> list[Any] | None:
    return values_of(node) if isinstance(node, Node) and node.target in ops else None


def _restore_select_scatter(node: Node) -> None:
    """Core ATen spells it `where(arange(n).view(...) == index, expand(unsqueeze(row)), base)`."""
    mask, rows, base = values_of(node)
    compared = _operands(mask, aten.eq.Scalar)
    expanded = _operands(rows, aten.expand.default, aten.expand_copy.default)
    if compared is None or expanded is None:
        return
    shaped = _operands(compared[0], aten.view.default, aten.view_copy.default)
    lifted = _operands(expanded[0], aten.unsqueeze.default, aten.unsqueeze_copy.default)
    counted = shaped and _operands(shaped[0], aten.arange.start_step)
    if not (shaped and lifted and counted and counted[0] == 0 and counted[2] == 1):
        return
    result, old, row, numbers = example((node, base, lifted[0], compared[0]))
    if not all(map(layouts.is_plain, (result, old, row, numbers))) or not old.dim():
        return
    dim, index = lifted[1] % old.dim(), compared[1]
    along = [size if d == dim else 1 for d, size in enumerate(old.shape)]
    fits = (
        layouts.same_type(result, old)
        and (row.dtype, numbers.dtype) == (old.dtype, torch.int64)
        and layouts.equal(row.shape, [*old.shape[:dim], *old.shape[dim + 1 :]])
        and layouts.equal([1] * (old.dim() - numbers.dim()) + [*numbers.shape], along)
        and isinstance(example(index), int | torch.SymInt)
        and not isinstance(index, bool)
        and proven(example(index) >= 0)
        and proven(example(index) < old.shape[dim])
    )
    if fits:
        arguments = base, lifted[0], dim, index
        _restore(
            node, aten.select_scatter.default, arguments, mask, compared[0], shaped[0]
        )


def _restore_copy(node: Node) -> bool:
    """Where it needs a derivative, the pass spells `copy` as `where(True, new, old)`."""
    mask, new, old = values_of(node)
    constant = _operands(mask, aten.scalar_tensor.default)
    values = example((node, old, new))
    if not (constant and constant[0] is True and all(map(layouts.is_plain, values))):
        return False
    fits = (
        layouts.same_type(values[0], values[1]) and values[2].dtype is values[1].dtype
    )
    if fits:
        _restore(node, aten.copy.default, (old, new), mask)
    return fits


def _restore(node: Node, op: Any, arguments: Any, *helpers: Node) -> None:
    scatter = _insert(node, op, arguments, example(node))
    # Unlike `where`, the operator would take its strides from the base.
    scatter.meta["restored"] = True
    _replace(node, scatter)
    for helper in helpers:
        if not helper.users:
            helper.graph.erase_node(helper)
