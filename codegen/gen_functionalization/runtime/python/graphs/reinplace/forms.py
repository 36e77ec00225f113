"""What each node of a functional graph does to memory, in six forms."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from ...compat.bindings import Overload
from ...compat.fx_graphs import auto_functionalized_version, is_operator, parts_of_bases
from ...compat.operators import find_or_none, takes_numbers_as_tensors
from ...compat.operators import name_of as name_of_op
from ...core import library
from ...core.arguments import returned_arguments
from .normalize import example, name_of, values_of
from .table import Table

aten = torch.ops.aten

# The way from a node's value to one tensor in it.
Path = tuple[int, ...]


class Step(NamedTuple):
    """A view of a base that is yet to be chosen. `piece` picks one of several outputs.

    It `needs` "any" strides, "contiguous" elements where it merges them, the traced
    "strides", or those and the traced "offset".
    """

    op: Overload
    others: tuple[Any, ...]
    needs: str = "any"
    position: int = 0
    piece: int | None = None
    detaches: bool = False
    may_repeat: bool = False


class View(NamedTuple):
    """A view, or with `copies` its copying form. Without a step, a clone."""

    base: Node
    step: Step | None
    copies: bool


class Scatter(NamedTuple):
    """`base` with `source` in the place of a view. Without a step, in the place of it all."""

    base: Node
    source: Any
    step: Step | None


class WriteBack(NamedTuple):
    """The `copy_` that gives an input its final value."""

    target: Node
    source: Any


class Written(NamedTuple):
    """In the arguments of an Update: its target `number`, or a view of that."""

    number: int
    step: Step | None = None


class Update(NamedTuple):
    """The functional form of the mutation `op`, which takes `arguments` by name.

    `targets` are the old values, with the way to each new one. `returns` has the way to
    each return of `op` among the results.
    """

    op: Overload
    arguments: dict[str, Any]
    targets: list[tuple[Node, Path]]
    returns: list[Path]


class Compute(NamedTuple):
    """Reads its operands and returns new memory."""

    minds_strides: bool


class Unknown(NamedTuple):
    """May write to the nodes in `touched`, keep them, or return views of them."""

    touched: Sequence[Node]
    may_write: bool = True


Form = View | Scatter | WriteBack | Update | Compute | Unknown


def form_of(node: Node, table: Table) -> Form:
    """For a call whose operands are plain tensors and constants."""
    target: Any = node.target
    if target is operator.getitem:
        return _piece(node, table) or Compute(False)
    if version := auto_functionalized_version(target):
        return _unwrapped(node, version)
    if not is_operator(target) or name_of(node) in table.unreliable:
        return Unknown(node.all_input_nodes)
    name, values = name_of(node), values_of(node)
    if target is aten.copy_.default and values[0].op != "call_function":
        return WriteBack(values[0], values[1])
    if written := _written_by(target, values, table):
        changes_metadata = torch.Tag.inplace_view in target.tags
        is_all = changes_metadata or table.acts_on_storage(name)
        return Unknown(node.all_input_nodes if is_all else written)
    if form := _movement(target, values, table):
        return form
    if any(result.alias_info for result in target._schema.returns):
        return Unknown(node.all_input_nodes, may_write=False)
    if name in table.mutations and (update := _update(node, table.mutations[name])):
        return update
    if target is aten._assert_tensor_metadata.default:
        return Compute(minds_strides=values[2] is not None)
    return Compute(minds_strides(target) or table.acts_on_storage(name))


def minds_strides(op: Overload) -> bool:
    """Nothing says how a custom kernel treats strides, and random ones draw in memory order."""
    tags = torch.Tag.nondeterministic_seeded, torch.Tag.dynamic_output_shape
    return op.namespace != "aten" or any(tag in op.tags for tag in tags)


def nodes_in(value: Any) -> list[Node]:
    found: list[Node] = []
    torch.fx.node.map_arg(value, found.append)
    return found


def _written_by(op: Overload, values: list[Any], table: Table) -> list[Node]:
    given = dict(zip((a.name for a in op._schema.arguments), values, strict=True))
    hidden, flag = table.hidden.get(name_of_op(op), ((), ""))
    names = [a.name for a in op._schema.arguments if a.is_write]
    names += hidden if given.get(flag) is not False else ()
    return nodes_in([given[name] for name in names])


def step_of(
    view: library.View, others: Sequence[Any], index: int | None = None
) -> Step:
    needs = view.layout
    if view.inverse == "storage":
        needs = "strides" if others[-1] is None else "offset"
    detaches = view.inverse == "detach"
    op = view.op.overload
    return Step(op, tuple(others), needs, view.base, index, detaches, view.may_overlap)


def _movement(op: Overload, values: list[Any], table: Table) -> Form | None:
    name = name_of_op(op)
    if op is aten.clone.default:
        return View(values[0], None, copies=True)
    if op is aten.copy.default:
        return Scatter(values[0], values[1], None)
    if view := table.scatters.get(name):
        base, source, *others = values
        index = None if view.outputs == "one" else others.pop()
        return Scatter(base, source, step_of(view, others, index))
    view = table.view_in(name)
    if view is None or view.outputs != "one":
        return None
    base = values.pop(view.base)
    return View(base, step_of(view, values), name in table.copies)


def has_pieces(node: Node, table: Table) -> bool:
    """Whether it is a view with several outputs, each of which is a View by itself."""
    view = table.view_in(name_of(node))
    is_taken_apart = all(user.target is operator.getitem for user in node.users)
    return view is not None and view.outputs != "one" and is_taken_apart


def _piece(node: Node, table: Table) -> View | None:
    whole: Any = node.args[0]
    if not (isinstance(whole, Node) and has_pieces(whole, table)):
        return None
    name, values = name_of(whole), values_of(whole)
    view = table.views.get(name) or table.copies[name]
    base, index = values.pop(view.base), node.args[1]
    assert isinstance(index, int)
    return View(base, step_of(view, values, index), name in table.copies)


def _marked(value: Any, path: Path, targets: list[tuple[Node, Path]]) -> Any:
    """A written argument, with its tensors moved to `targets`."""
    if isinstance(value, list | tuple):
        return [_marked(item, (*path, i), targets) for i, item in enumerate(value)]
    if not isinstance(value, Node):
        return value
    targets.append((value, path))
    return Written(len(targets) - 1)


def _update(node: Node, mutation: str) -> Update | None:
    """The results of a functional form are the mutation's returns, then its other writes."""
    op, functional = find_or_none(mutation), node.target._schema  # type: ignore[union-attr]
    if op is None:
        return None
    wanted = {argument.name: argument for argument in op._schema.arguments}
    given = dict(zip((a.name for a in functional.arguments), node.args, strict=False))
    given |= node.kwargs
    arguments = {name: value for name, value in given.items() if name in wanted}
    if any(value is not None for name, value in given.items() if name not in wanted):
        return None
    for argument, value in zip(functional.arguments, values_of(node), strict=True):
        own = wanted.get(argument.name)
        if own is not None and not (
            own.has_default_value() and own.default_value == value
        ):
            arguments[argument.name] = value
        is_number = isinstance(example(value), int | float | complex | torch.SymInt)
        is_wrapped = is_number and str(argument.type) == "Tensor"
        if is_wrapped and not takes_numbers_as_tensors(op):
            return None
    names = list(wanted)
    places = returned_arguments(op._schema)
    places += [i for i, n in enumerate(names) if wanted[n].is_write and i not in places]
    if len(places) != len(functional.returns):
        return None
    update = Update(op, arguments, [], [])
    for number, place in enumerate(places):
        path = (number,) if len(places) > 1 else ()
        if number < len(op._schema.returns):
            update.returns.append(path)
        if place is not None and place in places[:number]:
            return None
        if place is not None:
            arguments[names[place]] = _marked(
                given.get(names[place]), path, update.targets
            )
    return update if update.targets else None


def _unwrapped(node: Node, version: int) -> Form:
    """`auto_functionalized` returns the operator's returns, or one None, then the writes."""
    op: Any = node.args[0]
    is_plain = is_operator(op) and not any(r.alias_info for r in op._schema.returns)
    if not is_plain or any(name.startswith("_only_clone") for name in node.kwargs):
        return Unknown(node.all_input_nodes)
    count = len(op._schema.returns)
    update = Update(op, dict(node.kwargs), [], [(i,) for i in range(count)])
    first = max(count, 1)
    if version == 1:
        written = [a.name for a in op._schema.arguments if a.is_write]
        for number, name in enumerate(written, first):
            update.arguments[name] = _marked(
                node.kwargs[name], (number,), update.targets
            )
        return update

    def part(number: int, view: Overload | None, others: tuple[Any, ...]) -> Written:
        needs = "offset" if view is aten.as_strided.default else "any"
        return Written(number, view and Step(view, others, needs))

    for number, base in enumerate(nodes_in(node.kwargs.get("_all_bases")), first):
        update.targets.append((base, (number,)))
    if not update.targets:
        return Compute(True)
    return update._replace(arguments=parts_of_bases(op, node.kwargs, part))


def written_in(update: Update) -> list[Written]:
    items = (v if isinstance(v, list) else [v] for v in update.arguments.values())
    return [item for each in items for item in each if isinstance(item, Written)]
