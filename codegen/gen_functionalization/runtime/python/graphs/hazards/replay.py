"""Find out what each node of a graph does to which storage.

Dynamo's nodes are Python calls, so only running one shows the operators inside it. Each
node is run once on blank fake tensors of the example's sizes, under a mode that notes
views and writes. A node that cannot be run like that (a higher-order operator, a size that
depends on data, a call that takes some object) is judged by its schema or its bodies, and
its result by the example that the tracer left on it. No guard is added, and no state changes.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, fx

from ...compat.backends import (
    TRANSFORM_CALLS,
    blank_fakes,
    fake_on,
    grad_mode_after,
    inner_tensors,
    is_symbolic,
    operands_written_by,
)
from ...compat.bindings import tree_leaves, tree_map
from ...compat.compilers import fake_tensors, hints
from ...compat.dispatch import DispatchMode, no_dispatch
from ...compat.fx_graphs import is_fake_tensor, is_higher_order
from ...compat.operators import name_of, overloads_of
from ...core.arguments import tensors_in
from ...core.geometry import (
    Geometry,
    contiguous_strides,
    geometry_of,
    is_strided,
    make_geometry,
)
from ...core.library import Kernel, Library, signature_of
from .accesses import DATA, NO_GRAD, STRIDED_VIEW, UNKNOWN_VIEW, Access, Alias, Storage
from .nodes import (
    ASSIGNMENT,
    example_value,
    is_pytorchs,
    is_subclass,
    name_of_target,
    storage_keys,
    worth_running,
)

_UNKNOWN = object()
_LITERALS = (bool, int, float, complex, str, slice, type(None), type(...))
_CONSTANTS = (*_LITERALS, torch.dtype, torch.device, torch.layout, torch.memory_format)
_NUMBERS = (int, float, torch.SymInt, torch.SymFloat, torch.SymBool, torch.Size)


class Replay:
    """`inputs` stand for the placeholders, and lie apart.

    With `groups` they are those of a later call, whose sizes may not be the examples', and
    the slots in each group share a storage.
    """

    def __init__(
        self,
        module: fx.GraphModule,
        inputs: Sequence[Any],
        libraries: Sequence[Library],
        has_grad: bool,
        groups: Sequence[Sequence[int]] | None = None,
    ) -> None:
        self.module, self.libraries, self.has_grad = module, libraries, has_grad
        self.storages: list[Storage] = []
        # By slot: placeholders, then tensor attributes and the items of a list of inputs.
        self.inputs: list[fx.Node] = []
        self.attributes: list[Tensor] = []
        self.aliases: dict[fx.Node, Alias] = {}
        self.calls: dict[fx.Node, list[Any]] = {}
        self.bodies: dict[fx.Node, dict[fx.Node, Replay]] = {}
        # Nodes that return an operand itself, where a tracer may make another tensor.
        self.identities: dict[fx.Node, fx.Node] = {}
        self.has_transforms = False
        self._values: dict[fx.Node, Any] = {}
        # With each tensor, so that its id stays its own.
        self._tensors: dict[int, tuple[Alias, Tensor]] = {}
        self._fakes, self._are_examples = fake_tensors(), groups is None
        self._grad_modes: list[bool] = []
        self._to_run = (
            worth_running(module.graph) if groups is None else {*module.graph.nodes}
        )
        with blank_fakes(self._fakes):
            self._take_inputs(inputs, groups or ())
            for node in module.graph.nodes:
                self._visit(node)

    def kernel_of(self, op: Any) -> Kernel | None:
        name = name_of(op)
        return next(
            (s.kernels[name] for s in self.libraries if name in s.kernels), None
        )

    def operators(self) -> set[Any]:
        """Those of its bodies too."""
        bodies = (body for each in self.bodies.values() for body in each.values())
        own = {op for ops in self.calls.values() for op in ops}
        return own.union(*(body.operators() for body in bodies))

    def operands_of(self, node: fx.Node) -> list[Alias]:
        return [self.aliases[n] for n in node.all_input_nodes if n in self.aliases]

    def _take_inputs(self, inputs: Sequence[Any], groups: Any) -> None:
        placeholders = self.module.graph.find_nodes(op="placeholder")
        given = dict(zip(placeholders, inputs, strict=False))
        for node in self.module.graph.find_nodes(op="get_attr"):
            value = operator.attrgetter(str(node.target))(self.module)
            self._values[node] = value
            if isinstance(value, Tensor):
                given[node] = value
                self.attributes.append(value)
        for node in placeholders:
            if isinstance(items := given[node], list | tuple):
                given |= {user: items[user.args[1]] for user in node.users}
        first_of = {slot: group[0] for group in groups for slot in group[1:]}
        for slot, (node, example) in enumerate(given.items()):
            self.inputs.append(node)
            value = self._values[node] = self._blank(example, node)
            if not isinstance(value, Tensor):
                continue
            if slot in first_of:
                self.storages.pop()
                first = self.aliases[self.inputs[first_of[slot]]]
                self._add(value, first.storage, (), node)
            self._name(node, example)
            self.aliases[node].storage.slots.append(slot)

    def _visit(self, node: fx.Node) -> None:
        self.node = node
        if node.op == "output":
            for result in filter(self.aliases.__contains__, node.all_input_nodes):
                alias = self._alias(self._values[result])
                if all(each.node is not alias.node for each in alias.storage.results):
                    alias.storage.results.append(alias)
        elif node not in self._values:
            for alias in self.operands_of(node):
                alias.storage.users.append(node)
            self.has_grad = grad_mode_after(node, self.has_grad, self._grad_modes)
            self._values[node] = self._call(node)
            self._name(node, example_value(node))

    def _name(self, node: fx.Node, example: Any) -> None:
        if isinstance(value := self._values[node], Tensor):
            alias = self._alias(value)
            if self._are_examples and is_fake_tensor(example) and is_symbolic(example):
                alias = alias._replace(symbolic=example)
            self.aliases[node], self._tensors[id(value)] = alias, (alias, value)
            alias.storage.requires_grad |= getattr(example, "requires_grad", False)

    def _call(self, node: fx.Node) -> Any:
        example, name = example_value(node), name_of_target(node)
        self.has_transforms |= name in TRANSFORM_CALLS
        given: Any = fx.map_arg((node.args, node.kwargs), self._values.__getitem__)
        args, kwargs = given
        if node.target is operator.getitem and isinstance(args[0], list | tuple):
            return args[0][args[1]]
        if node not in self._to_run:
            if name not in TRANSFORM_CALLS:
                self.calls[node] = []
            return self._like_example(node)
        leaves = tree_leaves((args, kwargs), _is_size)
        is_known = all(isinstance(x, (Tensor, torch.Size, *_CONSTANTS)) for x in leaves)
        is_opaque = name in TRANSFORM_CALLS or is_higher_order(node.target)
        # That is `nonstrict_trace`, which only calls a function, and takes trees of objects.
        if "flat_apply" not in name and (
            is_opaque or not is_known or node.op == "call_module"
        ):
            self._note_opaque_writes(node, args, kwargs)
        elif isinstance(example, _NUMBERS):
            if node.op == "call_method" or _is_arithmetic(node):
                with suppress(Exception):
                    return _bound(node, args)(**kwargs)
        elif tensors_in([leaves, example]):
            if not _changes_class(node):
                with suppress(Exception):
                    return self._run(node, args, kwargs)
            self._note_opaque_writes(node, args, kwargs)
        return self._like_example(node)

    def _like_example(self, node: fx.Node) -> Any:
        if isinstance(example := example_value(node), Tensor):
            return self._like(example, node)
        return tree_map(lambda item: self._like(item, node), example, is_leaf=_is_size)

    def _run(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        born = len(self.storages)
        calls: list[Any] = []
        try:
            with _Recorder(self, calls):
                result = _bound(node, args)(**kwargs)
        except _Enough:
            result = None
        finally:
            if is_pytorchs(node):
                del self.storages[born:]
        results = tensors_in(result)
        examples = tensors_in(example_value(node))
        self.calls[node] = calls
        # Autocast is not replayed.
        if [t.dtype for t in results] != [t.dtype for t in examples] and examples:
            return self._like_example(node)
        self._keep_results(results, examples, born)
        if "dropout" in name_of_target(node) or any(map(_is_custom_write, calls)):
            for operand in node.all_input_nodes:
                if _is_same(self._values[operand], result):
                    self.identities[node] = operand
                    return self._values[operand]
        return result

    def _keep_results(self, results: list[Tensor], examples: Any, born: int) -> None:
        """How an operator of PyTorch's makes its result is its own business."""
        fresh: dict[Storage, Storage] = {}
        for tensor in results:
            storage = self._alias(tensor).storage
            if storage.origin is self.node and storage not in self.storages[born:]:
                if storage not in fresh:
                    fresh[storage] = self._new_storage(tensor, self.node)
                    fresh[storage].is_subclass = any(map(is_subclass, examples))
                self._add(tensor, fresh[storage], (), self.node)

    # Tensors.

    def _alias(self, tensor: Tensor) -> Alias:
        if id(tensor) not in self._tensors:
            self._add(tensor, self._new_storage(tensor, self.node), (), self.node)
        return self._tensors[id(tensor)][0]

    def _add(self, tensor: Tensor, storage: Storage, path: Any, node: fx.Node) -> Alias:
        alias = Alias(storage, geometry_of(tensor), path, node)
        self._tensors[id(tensor)] = alias, tensor
        return alias

    def _new_storage(self, tensor: Tensor, node: fx.Node) -> Storage:
        self.storages.append(Storage(node, geometry_of(tensor)))
        return self.storages[-1]

    def _blank(self, example: Any, node: fx.Node) -> Any:
        if not isinstance(example, Tensor):
            known = isinstance(example, (*_NUMBERS, *_CONSTANTS))
            return hints(example) if known and example is not None else _UNKNOWN
        # A jagged tensor goes by its values.
        data = inner_tensors(example)[0] if example.layout is torch.jagged else example
        if not is_strided(data):
            return _UNKNOWN
        with no_dispatch():
            meta = _example_geometry(data).scratch()
        blank = fake_on(example.device, meta, self._fakes)
        self._add(blank, self._new_storage(blank, node), (), node)
        self.storages[-1].is_subclass = is_subclass(example)
        return blank

    def _like(self, example: Any, node: fx.Node) -> Any:
        """A result that was not computed here. It aliases what its example aliases."""
        blank = self._blank(example, node)
        if not isinstance(blank, Tensor):
            return blank
        for operand in filter(self.aliases.__contains__, node.all_input_nodes):
            other, source = example_value(operand), self._alias(self._values[operand])
            if not isinstance(other, Tensor) or storage_keys(other).isdisjoint(
                storage_keys(example)
            ):
                continue
            if is_subclass(other) != is_subclass(example):
                source.storage.twins.append(self.storages[-1])
                self.storages[-1].twins.append(source.storage)
                break
            self.storages.pop()
            if other is example:
                return self._values[operand]
            path = (*source.path, UNKNOWN_VIEW)
            alias = self._add(blank, source.storage, path, node)
            source.storage.views.append(Access(node, None, alias, self.has_grad))
            break
        return blank

    # Operators.

    def note_writes(self, op: Any, args: Any, kwargs: Any) -> list[Tensor]:
        kernel = self.kernel_of(op)
        if not (op._schema.is_mutable or (kernel and kernel.hidden)):
            return []
        arguments = op._schema.arguments
        values = signature_of(op).flatten(tuple(args), kwargs)
        given = {a.name: v for a, v in zip(arguments, values, strict=True)}
        names = [argument.name for argument in arguments if argument.is_write]
        if kernel is not None and given.get(kernel.when, True):
            names += kernel.hidden
        operands = [
            (name, index, self._alias(tensor))
            for name, value in given.items()
            for index, tensor in enumerate(tensors_in(value))
        ]
        on_storage: dict[Storage, list[Any]] = {}
        for operand in operands:
            on_storage.setdefault(operand[2].storage, []).append(operand)
        for name, index, target in (each for each in operands if each[0] in names):
            others = tuple(
                (other, alias, position == index)
                for other, position, alias in on_storage[target.storage]
                if (other, position) != (name, index)
            )
            access = Access(self.node, op, target, self.has_grad, others, name)
            if torch.Tag.inplace_view not in op.tags:
                target.storage.writes.append(access)
        return tensors_in([given[name] for name in names])

    def note_results(self, op: Any, args: Any, written: Any, result: Any) -> None:
        for tensor in written:
            before = self._alias(tensor)
            is_moved = not geometry_of(tensor).same_as(before.geometry)
            if is_moved or torch.Tag.inplace_view in op.tags:
                # `set_` takes it to the storage of another operand.
                is_set = name_of(op).startswith("aten::set_")
                source = self._alias((tensors_in(args) if is_set else [tensor])[-1])
                after = self._add(tensor, source.storage, source.path, before.node)
                for storage in {before.storage, after.storage}:
                    storage.moves.append(Access(self.node, op, after, self.has_grad))
        base = self._base_of(op, args)
        for tensor in tensors_in(result):
            if base is not None and tensor is not base:
                source = self._alias(base)
                path = (*source.path, *self._steps(op, source))
                alias = self._add(tensor, source.storage, path, self.node)
                alias.storage.views.append(Access(self.node, op, alias, self.has_grad))
            self._alias(tensor)

    def _base_of(self, op: Any, args: Any) -> Tensor | None:
        kernel = self.kernel_of(op)
        is_hidden = kernel is not None and kernel.hides_results
        if op.is_view or is_hidden or name_of(op).startswith("aten::unsafe_split"):
            return next(iter(tensors_in(args)), None)
        return None

    def _steps(self, op: Any, source: Alias) -> list[str]:
        if name_of_target(self.node) == "_get_data_attr":
            return [DATA]
        steps = [name_of(op)]
        if steps == ["aten::view"] and not source.geometry.row_major:
            steps = [STRIDED_VIEW]
        is_cut = source.storage.requires_grad and not self.has_grad
        return [*steps, NO_GRAD] if is_cut else steps

    def _note_opaque_writes(self, node: fx.Node, args: Any, kwargs: Any) -> None:
        name = name_of_target(node)
        for op in overloads_of(node.target):
            with suppress(KeyError, ValueError):
                self.note_writes(op, args, kwargs)
                self.calls[node] = [op]
                return
        written = operands_written_by(node, args, kwargs)
        if is_higher_order(node.target):
            written += self._replay_bodies(node)
        elif ASSIGNMENT.search(name):
            written += args[:1]
        for alias in map(self._alias, tensors_in([*written, kwargs.get("out")])):
            alias.storage.writes.append(Access(node, None, alias, self.has_grad))

    def _replay_bodies(self, node: fx.Node) -> list[Any]:
        """The operands that they write. A body's last inputs are the call's last operands."""
        is_function = name_of_target(node) == "autograd_function_apply"
        bodies = self.bodies[node] = {}
        for attribute in node.all_input_nodes:
            if isinstance(body := self._values[attribute], fx.GraphModule):
                inputs = [*map(example_value, body.graph.find_nodes(op="placeholder"))]
                has_grad = self.has_grad and not is_function
                bodies[attribute] = Replay(body, inputs, self.libraries, has_grad)
        replays, written = list(bodies.values()), []
        if is_function and replays:
            self._note_backward_writes(node, *replays)
            del replays[1]
        for replay in replays:
            for operand, storage in replay.paired_with(tree_leaves(node.args)):
                if storage.writes or storage.moves:
                    written.append(self._values[operand])
        return written

    def paired_with(self, operands: Sequence[Any]) -> list[tuple[fx.Node, Storage]]:
        placeholders = self.module.graph.find_nodes(op="placeholder")
        pairs = zip(reversed(operands), reversed(placeholders), strict=False)
        return [
            (operand, self.aliases[placeholder].storage)
            for operand, placeholder in pairs
            if placeholder in self.aliases and isinstance(operand, fx.Node)
        ]

    def _note_backward_writes(
        self, node: fx.Node, forward: Replay, backward: Replay
    ) -> None:
        saved = tree_leaves(forward.module.graph.output_node().args)
        written = {
            forward.aliases[operand].storage
            for operand, storage in backward.paired_with(saved)
            if storage.writes and operand in forward.aliases
        }
        for operand, storage in forward.paired_with(tree_leaves(node.args)):
            if storage in written and operand in self.aliases:
                self.aliases[operand].storage.is_written_in_backward = True


class _Enough(Exception):
    """Ends a call that has shown all that matters, and is slow to finish."""


class _Recorder(DispatchMode):
    def __init__(self, replay: Replay, calls: list[Any]) -> None:
        super().__init__()
        self._replay, self._calls = replay, calls

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func.namespace == "prim":
            return func(*args, **(kwargs or {}))
        self._calls.append(func)
        written = self._replay.note_writes(func, args, kwargs)
        if written and "batch_norm" in name_of_target(self._replay.node):
            raise _Enough
        if _only_changes_values(func):
            return args[0]
        result = func(*args, **(kwargs or {}))
        self._replay.note_results(func, args, written, result)
        return result


@cache
def _only_changes_values(op: Any) -> bool:
    """Whether it is one of aten's that return their first argument, as it lay."""
    returns = op._schema.returns
    is_in_place = op.namespace == "aten" and op._schema.name.endswith("_")
    return is_in_place and len(returns) == 1 and torch.Tag.inplace_view not in op.tags


def _example_geometry(tensor: Tensor) -> Geometry:
    geometry = geometry_of(tensor, guards=False)
    if geometry.is_concrete:
        return geometry_of(tensor)
    size, stride, offset, *rest = geometry.key
    size = torch.Size(hints([*size]))
    if geometry.depends_on_data:
        return make_geometry((size, contiguous_strides(size), 0, *rest))
    return make_geometry((size, tuple(hints([*stride])), hints(offset), *rest))


def _is_size(value: Any) -> bool:
    return isinstance(value, torch.Size)


def _is_same(operand: Any, result: Any) -> bool:
    if not (isinstance(operand, Tensor) and isinstance(result, Tensor)):
        return False
    is_alias = storage_keys(operand) == storage_keys(result)
    return is_alias and geometry_of(operand).same_as(geometry_of(result))


def _is_custom_write(op: Any) -> bool:
    return bool(op.namespace != "aten" and op._schema.is_mutable)


def _changes_class(node: fx.Node) -> bool:
    """Whether it wraps or unwraps a tensor subclass, which a plain tensor cannot show."""
    results = tensors_in(example_value(node))
    operands = tensors_in([example_value(n) for n in node.all_input_nodes])
    is_wrapped = any(map(is_subclass, operands))
    return bool(results) and is_wrapped != any(map(is_subclass, results))


def _bound(node: fx.Node, args: Any) -> Any:
    target: Any = node.target
    if node.op == "call_method":
        return partial(getattr(args[0], target), *args[1:])
    return partial(target, *args)


def _is_arithmetic(node: fx.Node) -> bool:
    module = getattr(node.target, "__module__", None)
    return module in ("_operator", "math") or name_of_target(node).startswith("sym_")
