"""What each node of a functional graph does to memory, in six forms."""

from __future__ import annotations

import operator
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from ...compat.bindings import Overload, tree_leaves
from ...compat.fx_graphs import (
    auto_functionalized_version,
    is_inductor_pattern,
    is_operator,
    parts_of_bases,
)
from ...compat.operators import find_or_none, takes_numbers_as_tensors
from ...compat.operators import name_of as name_of_op
from ...core import library
from ...core.arguments import returned_arguments
from .layouts import geometry, has_geometry, same_elements
from .normalize import example, name_of, share_storage, values_of
from .table import Table

aten = torch.ops.aten

# The way from a node's value to one tensor in it.
Path = tuple[int, ...]


class ViewOp(NamedTuple):
    """A view of a base that is yet to be chosen. `piece` picks one of several outputs.

    It `needs` "any" strides, "contiguous" elements where it merges them, the traced
    "strides", or those and the traced "offset". It has the sizes of its `example`.
    """

    op: Overload
    others: tuple[Any, ...]
    needs: str = "any"
    position: int = 0
    piece: int | None = None
    detaches: bool = False
    may_overlap: bool = False
    example: Any = None


class ViewOf(NamedTuple):
    """A view, or with `copies` its copying form. Without a step, a clone."""

    base: Node
    step: ViewOp | None
    copies: bool


class Scatter(NamedTuple):
    """`base` with `source` in the place of a view. Without a step, in the place of it all."""

    base: Node
    source: Any
    step: ViewOp | None


class WriteBack(NamedTuple):
    """The `copy_` that gives an input its final value."""

    target: Node
    source: Any


@dataclass(eq=False)
class Written:
    """In the arguments of an Update: its target `number`, or a view of that."""

    number: int
    step: ViewOp | None = None

    def part_of(self, base: Any) -> Any:
        """From an example of the target."""
        return (
            base
            if self.step is None
            else self.step.op(base, *example(self.step.others))
        )


class Update(NamedTuple):
    """The functional form of the mutation `op(*args, **kwargs)`.

    `targets` are the old values, with the way to each new one. `returns` has the way to
    each return of `op` among the results, and `aliases` those that are written arguments.
    The operands in `positioned` are addressed by their place in the storage.
    """

    op: Any
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    targets: list[tuple[Node, Path]]
    returns: list[Path]
    aliases: Mapping[Path, Written] = {}
    positioned: Collection[Node] = ()

    @property
    def written(self) -> list[Written]:
        leaves = tree_leaves((self.args, dict(self.kwargs)))
        return [leaf for leaf in leaves if isinstance(leaf, Written)]


class Compute(NamedTuple):
    """Reads its operands and returns new memory. `why` is given if it stands for a write."""

    minds_strides: bool
    positioned: Collection[Node] = ()
    why: str | None = None


class Unknown(NamedTuple):
    """May write to the nodes in `touched`, keep them, or return views of them."""

    touched: Sequence[Node]
    may_write: bool = True


Form = ViewOf | Scatter | WriteBack | Update | Compute | Unknown


def form_of(node: Node, table: Table) -> Form:
    """For a call whose operands are plain tensors and constants."""
    target: Any = node.target
    if target is operator.getitem:
        return _piece(node, table) or Compute(False)
    if version := auto_functionalized_version(target):
        return _unwrapped(node, version)
    if is_inductor_pattern(target):
        return Compute(True)
    if not is_operator(target) or name_of(node) in table.unreliable:
        return Unknown(node.all_input_nodes)
    name, values = name_of(node), values_of(node)
    if target is aten.copy_.default and values[0].op != "call_function":
        return WriteBack(values[0], values[1])
    if written := written_by(target, values, table):
        changes_metadata = torch.Tag.inplace_view in target.tags
        is_all = changes_metadata or table.acts_on_storage(name)
        return Unknown(node.all_input_nodes if is_all else written)
    if form := _movement(target, values, table):
        return form
    if any(result.alias_info for result in target._schema.returns):
        return Unknown(node.all_input_nodes, may_write=False)
    if name.partition(".")[0].endswith("_with_layout"):
        why = "its arguments overlap. The rule `overlap: elementwise` allows that in place"
        return Compute(True, why=why)
    if name in table.mutations:
        why = f"{table.mutations[name]} does not take these arguments"
        return _update(node, table) or Compute(minds_strides(target), why=why)
    if target is aten._assert_tensor_metadata.default:
        return Compute(minds_strides=values[2] is not None)
    return Compute(minds_strides(target) or table.acts_on_storage(name))


def minds_strides(op: Any) -> bool:
    """Nothing says how a custom kernel treats strides, and random ones draw in memory order."""
    tags = torch.Tag.nondeterministic_seeded, torch.Tag.dynamic_output_shape
    return not is_aten(op) or any(tag in op.tags for tag in tags)


def is_aten(op: Any) -> bool:
    return is_operator(op) and op.namespace == "aten"


def nodes_in(value: Any) -> list[Node]:
    found: list[Node] = []
    torch.fx.node.map_arg(value, found.append)
    return found


def written_by(op: Overload, values: list[Any], table: Table) -> list[Node]:
    given = dict(zip((a.name for a in op._schema.arguments), values, strict=True))
    hidden, flag = table.hidden.get(name_of_op(op), ((), ""))
    names = [a.name for a in op._schema.arguments if a.is_write]
    names += hidden if given.get(flag) is not False else ()
    return nodes_in([given[name] for name in names])


def step_of(
    view: library.View, others: Sequence[Any], index: int | None = None
) -> ViewOp:
    needs = view.layout
    if view.inverse == "storage":
        needs = "strides" if others[-1] is None else "offset"
    detaches = view.inverse == "detach"
    op = view.op.overload
    return ViewOp(
        op, tuple(others), needs, view.base, index, detaches, view.may_overlap
    )


def _movement(op: Overload, values: list[Any], table: Table) -> Form | None:
    name = name_of_op(op)
    if op is aten.clone.default:
        return ViewOf(values[0], None, copies=True)
    if op is aten.copy.default:
        return Scatter(values[0], values[1], None)
    if view := table.scatters.get(name):
        base, source, *others = values
        index = None if view.outputs == "one" else others.pop()
        step = step_of(view, others, index)
        if has_geometry(value := example(source)) and not geometry(value).is_concrete:
            step = step._replace(example=value)
        return Scatter(base, source, step)
    view = table.view_in(name)
    if view is None or view.outputs != "one":
        return None
    base = values.pop(view.base)
    return ViewOf(base, step_of(view, values), name in table.copies)


def has_pieces(node: Node, table: Table) -> bool:
    """Whether it is a view with several outputs, each of which is a ViewOf by itself."""
    view = table.view_in(name_of(node))
    is_taken_apart = all(user.target is operator.getitem for user in node.users)
    return view is not None and view.outputs != "one" and is_taken_apart


def _piece(node: Node, table: Table) -> ViewOf | None:
    whole: Any = node.args[0]
    if not (isinstance(whole, Node) and has_pieces(whole, table)):
        return None
    name, values = name_of(whole), values_of(whole)
    view = table.views.get(name) or table.copies[name]
    base, index = values.pop(view.base), node.args[1]
    assert isinstance(index, int)
    return ViewOf(base, step_of(view, values, index), name in table.copies)


def _marked(value: Any, path: Path, targets: list[tuple[Node, Path]]) -> Any:
    """A written argument, with its tensors moved to `targets`."""
    if isinstance(value, list | tuple):
        return [_marked(item, (*path, i), targets) for i, item in enumerate(value)]
    if not isinstance(value, Node):
        return value
    targets.append((value, path))
    return Written(len(targets) - 1)


def _in_order(op: Overload, named: Mapping[str, Any]) -> tuple[list[Any], Any]:
    args, kwargs = [], dict(named)
    for argument in op._schema.arguments:
        if argument.kwarg_only or argument.name not in kwargs:
            break
        args.append(kwargs.pop(argument.name))
    return args, kwargs


def _update(node: Node, table: Table) -> Form | None:
    """The results of a functional form are the mutation's returns, then its other writes."""
    mutation = table.mutations[name_of(node)]
    op, functional = find_or_none(mutation), node.target._schema  # type: ignore[union-attr]
    if op is None:
        return None
    wanted = {argument.name: argument for argument in op._schema.arguments}
    given = dict(zip((a.name for a in functional.arguments), node.args, strict=False))
    given |= node.kwargs
    named = {name: value for name, value in given.items() if name in wanted}
    if any(value is not None for name, value in given.items() if name not in wanted):
        return None
    for argument, value in zip(functional.arguments, values_of(node), strict=True):
        own = wanted.get(argument.name)
        if own and not (own.has_default_value() and own.default_value == value):
            named[argument.name] = value
        is_number = isinstance(example(value), int | float | complex | torch.SymInt)
        is_wrapped = is_number and str(argument.type) == "Tensor"
        if is_wrapped and not takes_numbers_as_tensors(op):
            return None
    names = list(wanted)
    places = [names.index(n) if n else None for n in table.returns.get(mutation, ())]
    places = places or returned_arguments(op._schema)
    places += [i for i, n in enumerate(names) if wanted[n].is_write and i not in places]
    taken = [names[place] for place in places if place is not None]
    is_written = all(wanted[name].is_write for name in taken)
    if len(places) != len(functional.returns) or not is_written:
        return None
    targets: list[tuple[Node, Path]] = []
    paths: list[Path] = [
        (number,) if len(places) > 1 else () for number in range(len(places))
    ]
    for place, path in zip(places, paths, strict=True):
        if place is not None:
            named[names[place]] = _marked(given.get(names[place]), path, targets)
    if len(set(taken)) < len(taken) or (is_aten(op) and not targets):
        return None
    returns = paths[: len(op._schema.returns)]
    return _with_aliases(node, Update(op, *_in_order(op, named), targets, returns))


def with_written_bases(node: Node, schema: Any, first: int) -> tuple[Any, Any, Any]:
    """The named arguments, targets and positioned bases of an `auto_functionalized_v2`."""
    bases, positioned = nodes_in(node.kwargs["_all_bases"]), set[Node]()

    def part(number: int, view: Overload | None, others: tuple[Any, ...]) -> Written:
        if view is not aten.as_strided.default:
            return Written(number, view and ViewOp(view, others))
        positioned.add(bases[number])
        return Written(number, ViewOp(view, others, "offset"))

    targets = [(base, (number,)) for number, base in enumerate(bases, first)]
    return parts_of_bases(schema, node.kwargs, part), targets, positioned


def _unwrapped(node: Node, version: int) -> Form:
    """`auto_functionalized` returns the operator's returns, or one None, then the writes."""
    op: Any = node.args[0]
    if not is_operator(op) or any(n.startswith("_only_clone") for n in node.kwargs):
        return Unknown(node.all_input_nodes)
    schema, first = op._schema, max(len(op._schema.returns), 1)
    if version == 2:
        named, targets, positioned = with_written_bases(node, schema, first)
    else:
        named, targets, positioned = dict(node.kwargs), [], ()
        written = [a.name for a in schema.arguments if a.is_write]
        for number, name in enumerate(written, first):
            named[name] = _marked(named.get(name), (number,), targets)
    returns: list[Path] = [(i,) for i in range(len(schema.returns))]
    places = zip(returns, returned_arguments(schema), strict=True)
    aliases = {
        path: named[schema.arguments[i].name] for path, i in places if i is not None
    }
    aliases = {
        path: written for path, written in aliases.items() if written is not None
    }
    if not all(isinstance(written, Written) for written in aliases.values()):
        return Unknown(node.all_input_nodes, may_write=False)
    update = Update(op, *_in_order(op, named), targets, returns, aliases, positioned)
    return _with_aliases(node, update)


def _with_aliases(node: Node, update: Update) -> Form:
    """A custom kernel may return its `out` although the schema does not say so."""
    aliases, paths = dict(update.aliases), [path for _, path in update.targets]
    for path in () if is_aten(update.op) else update.returns:
        result = item_at(example(node), path)
        bases = (
            (each, item_at(example(node), paths[each.number]))
            for each in update.written
        )
        parts = {
            each: each.part_of(new) for each, new in bases if share_storage(result, new)
        }
        if parts and path not in paths and path not in aliases:
            same = [each for each, part in parts.items() if same_elements(part, result)]
            if not same:
                return Unknown(node.all_input_nodes, may_write=False)
            aliases[path] = same[0]
    return update._replace(aliases=aliases)


def item_at(value: Any, path: Path) -> Any:
    for index in path:
        value = value[index] if value is not None and index < len(value) else None
    return value
