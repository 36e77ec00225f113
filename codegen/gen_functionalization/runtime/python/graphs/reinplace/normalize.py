"""Give each view, scatter and mutation of a graph one spelling."""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from ...compat.fx_graphs import (
    codegen_of,
    fresh_outs,
    has_data_dependent_symbols,
    is_operator,
)
from ...compat.operators import name_of as name_of_op
from ...compat.sizes import statically_known_true
from ...compat.tensors import storage_key
from ...core.library import signature_of
from .layouts import geometry, has_geometry, same_layout, same_sizes, same_type
from .table import Table

aten = torch.ops.aten

# The key of `node.meta` that says why a node copies.
REASON = "reinplace"
# The keys that hold only for the operator that it was traced with.
OF_ONE_CALL = ("eager_input_vals", "original_aten", "tensor_meta", "unbacked_bindings")


def example(argument: Any) -> Any:
    """What tracing saw for a node, or the constant itself."""
    return torch.fx.node.map_arg(argument, lambda node: node.meta.get("val"))


def name_of(node: Node) -> str:
    return name_of_op(node.target) if is_operator(node.target) else ""


def values_of(node: Node) -> list[Any]:
    """One value for each argument of the node's operator."""
    return list(signature_of(node.target).flatten(node.args, node.kwargs))


def storage_of(tensor: torch.Tensor) -> int:
    return storage_key(tensor.untyped_storage())


def share_storage(a: Any, b: Any) -> bool:
    return has_geometry(a) and has_geometry(b) and storage_of(a) == storage_of(b)


def attribute(module: GraphModule | None, node: Any) -> Any:
    """For a graph that has no module, its example."""
    if module is None:
        return example(node)
    return operator.attrgetter(str(node.target))(module)


def copy_of(graph: Graph) -> Graph:
    result, copies = Graph(), dict[Node, Node]()
    for node in graph.nodes:
        copies[node] = result.node_copy(node, copies.__getitem__)
    return result


def copy_of_module(module: GraphModule) -> GraphModule:
    """With a graph of its own, and the same attributes and way of taking containers."""
    graph = copy_of(module.graph)
    graph.set_codegen(copy.copy(codegen_of(module.graph)))
    result = GraphModule(module, graph)
    result.meta.update(module.meta)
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
        elif node.target is aten.reshape.default and share_storage(
            *example((node, node.args[0]))
        ):
            node.target = aten.view.default  # Inductor spells each `view` so.
    for node in [node for node in graph.nodes if fresh_outs(node)]:
        _restore_outs(node, table)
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


def insert(
    like: Node, target: Callable[..., Any], args: Any, value: Any, **kwargs: Any
) -> Node:
    """A call just before `like`, from the same line of the user's."""
    with like.graph.inserting_before(like):
        node = like.graph.call_function(target, tuple(args), kwargs)
    node.meta = {k: v for k, v in like.meta.items() if k not in (REASON, *OF_ONE_CALL)}
    node.meta["val"] = value
    return node


def insert_traced(like: Node, op: Any, *args: Any, **kwargs: Any) -> Node:
    """With an example from the fake mode that is active."""
    return insert(like, op, args, op(*example(args), **kwargs), **kwargs)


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
            end = insert(node, operator.add, (bounds[-1], length), end)
        bounds.append(end)
    # Slicing by bounds that depend on data would give the pieces new symbols for sizes.
    if has_data_dependent_symbols(example(bounds[-1])):
        return
    for user in list(node.users):
        index = example(user.args[1]) % len(node.meta["val"])
        where = (index,) if is_select else (bounds[index], bounds[index + 1], 1)
        value = node.meta["val"][index]
        _replace(user, insert(node, op, (base, dim, *where), value))


def _restore_outs(node: Node, table: Table) -> None:
    """An operator tagged `out` gets new tensors to fill. Give it what they replace instead."""
    op: Any = node.args[0]
    outs, values = fresh_outs(node), example(node)
    if isinstance(values, torch.Tensor):
        values, items = (values,), [(node, 0)]
    elif all(user.target is operator.getitem for user in node.users):
        items = [(user, example(user.args[1])) for user in node.users]
    else:
        return
    named = {a.name: node.kwargs.get(a.name) for a in op._schema.arguments}
    for number, (name, (size, stride, dtype, device)) in enumerate(outs.items()):
        results = [item for item, index in items if index == number]
        old = _replaced_by(results[0], size, node, table) if results else None
        if old is None or not same_layout(example(old), values[number]):
            options = {"dtype": dtype, "device": device}
            blank = aten.empty_strided.default
            old = insert(node, blank, (size, stride), values[number], **options)
        named[name] = old
    wrapper = torch.ops.higher_order.auto_functionalized
    call = insert(node, wrapper, [op], (*values, *values))
    call.kwargs = named
    if "eager_input_vals" in node.meta:
        call.meta["eager_input_vals"] = example((call.args, named))
    for item, index in items:
        new = insert(node, operator.getitem, (call, len(values) + index), values[index])
        _replace(item, new)
    if items and items[0][0] is not node:
        node.graph.erase_node(node)


def _replaced_by(new: Node, size: Any, at: Node, table: Table) -> Node | None:
    """A view, just before `at`, of the elements that a scatter or a copy fills with `new`."""
    for user in list(new.users):
        view = table.scatters.get(name_of(user))
        if user.target is aten.view.default:
            whole = _replaced_by(user, user.args[1], at, table)
            if (
                whole
                and geometry(example(whole)).contiguous
                and _hoist(size, at, table)
            ):
                return insert_traced(at, aten.view.default, whole, size)
        elif user.target in (aten.copy.default, aten.copy_.default) or view:
            base, source, *others = values_of(user)
            if source is new and _hoist([base, others], at, table):
                if view is None:
                    return base  # type: ignore[no-any-return]
                if view.outputs == "one" and view.layout == "any":
                    return insert_traced(at, view.op.overload, base, *others)
    return None


def _hoist(argument: Any, at: Node, table: Table) -> bool:
    """Whether its nodes now come before `at`. Only views and sizes are moved there."""
    later: list[Node] = []
    torch.fx.node.map_arg(argument, later.append)
    for node in later:
        if node >= at:
            is_free = name_of(node) in table.views or isinstance(
                example(node), torch.SymInt
            )
            is_free = is_free and not node.meta.get("unbacked_bindings")
            if not (is_free and _hoist(node.args, at, table)):
                return False
            at.prepend(node)
    return True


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
    if not all(map(has_geometry, (result, old, row, numbers))) or not old.dim():
        return
    dim, index = lifted[1] % old.dim(), compared[1]
    along = [size if d == dim else 1 for d, size in enumerate(old.shape)]
    fits = (
        same_type(result, old)
        and (row.dtype, numbers.dtype) == (old.dtype, torch.int64)
        and same_sizes(row.shape, [*old.shape[:dim], *old.shape[dim + 1 :]])
        and same_sizes([1] * (old.dim() - numbers.dim()) + [*numbers.shape], along)
        and isinstance(example(index), int | torch.SymInt)
        and not isinstance(index, bool)
        and statically_known_true(example(index) >= 0)
        and statically_known_true(example(index) < old.shape[dim])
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
    if not (constant and constant[0] is True and all(map(has_geometry, values))):
        return False
    fits = same_type(values[0], values[1]) and values[2].dtype is values[1].dtype
    if fits and new is old:
        _restore(node, aten.clone.default, (old,), mask)
    elif fits:
        _restore(node, aten.copy.default, (old, new), mask)
    return fits


def _restore(node: Node, op: Any, arguments: Any, *helpers: Node) -> None:
    scatter = insert(node, op, arguments, example(node))
    # Unlike `where`, the operator would take its strides from the base.
    scatter.meta["restored"] = True
    _replace(node, scatter)
    for helper in helpers:
        if not helper.users:
            helper.graph.erase_node(helper)
