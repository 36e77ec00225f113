"""The bodies of `cond`, `while_loop`, `scan` and `map`.

A body is a graph like any other, whose inputs are only read. But a functional loop passes its
state on as a result, and so copies it in each round. Such a state becomes an operand that the
body writes, if the body can compute the new value in the old one. To the graph around it the
loop is then a mutation. A scalar stands in for the state, so that no other result moves.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.graph import CodeGen

from ...compat.fx_graphs import (
    INDUCTOR_WRITES_IN_BODIES,
    auto_functionalized_version,
    codegen_of,
    is_higher_order,
    schema_in,
    write_hints,
)
from ...core.arguments import is_differentiable, tensors_in
from .aliases import Aliases, is_external, pure_body
from .assumptions import Analysis
from .forms import (
    Compute,
    Form,
    Path,
    Scatter,
    Update,
    ViewOf,
    Written,
    is_aten,
    nodes_in,
    with_written_bases,
)
from .layouts import has_geometry, same_layout, same_offset
from .normalize import attribute, copy_of_module, example, insert, insert_traced
from .options import Options
from .rewrite import rewrite

aten = torch.ops.aten


class Arguments(NamedTuple):
    """Where an operator takes its bodies, and the lists of their inputs, in the bodies' order.

    A body sees one item of each tensor in `sliced`. The `test` of a loop returns no state.
    """

    bodies: tuple[int, ...]
    shared: int
    carried: int | None = None
    sliced: int | None = None
    test: int | None = None


_OPERATORS = {
    "cond": Arguments((1, 2), shared=3),
    "while_loop": Arguments((0, 1), carried=2, shared=3, test=0),
    "scan": Arguments((0,), carried=1, sliced=2, shared=3),
    "map_impl": Arguments((0,), sliced=1, shared=2),
}

_RECORDED = (
    "an operand requires grad. For inference, call reinplace under torch.no_grad()"
)


class ControlFlow:
    """Gives `module` new bodies. `typed` and `without_grad` are as in an Analysis."""

    def __init__(
        self, module: Any, options: Options, analyse: Callable[..., Analysis]
    ) -> None:
        self.module, self.options, self.analyse = module, options, analyse
        self.typed: list[Node] = []
        self.without_grad: list[Node] = []

    def forms_of(self, graph: Graph, inputs: Collection[Node]) -> dict[Node, Form]:
        """`inputs` are those that require grad."""
        tracked, forms = set(inputs), {}
        for node in list(graph.nodes):
            is_tracked = not tracked.isdisjoint(node.all_input_nodes)
            if is_tracked and any(map(is_differentiable, tensors_in(example(node)))):
                tracked.add(node)
            is_wrapped = auto_functionalized_version(node.target) == 2
            op: Any = node.args[0] if is_wrapped else node.target
            is_known = is_higher_order(op) and op.name() in _OPERATORS
            if is_known and (form := _Operation(self, node, op, is_tracked).form()):
                forms[node] = form
        return forms


class _Operation:
    """One call. In `args`, the operands that the bodies write already are Written."""

    def __init__(
        self, flow: ControlFlow, node: Node, op: Any, is_tracked: bool
    ) -> None:
        self._flow, self._node, self._op, self._is_tracked = flow, node, op, is_tracked
        self._at = at = _OPERATORS[op.name()]
        self._args: list[Any] = list(node.args)
        self._targets: list[tuple[Node, Path]] = []
        self._positioned: set[Node] = set()
        if node.target is not op:
            schema = schema_in(attribute(flow.module, node.kwargs["_op_schema"]))
            first = len(schema.returns)
            named, self._targets, self._positioned = with_written_bases(
                node, schema, first
            )
            given = [named[argument.name] for argument in schema.arguments]
            self._args = list(schema.tree_spec.unflatten(given)[0])
        self._bodies = {i: attribute(flow.module, self._args[i]) for i in at.bodies}
        groups = [i for i in (at.carried, at.sliced, at.shared) if i is not None]
        self._operands = [(i, each) for i in groups for each in self._args[i]]

    def form(self) -> Form | None:
        node, options = self._node, self._flow.options
        value, bodies = example(node), self._bodies.values()
        operands = [self._example(i) for i in range(len(self._operands))]
        if not all(map(has_geometry, tensors_in([value, operands]))):
            return None
        if any(
            len(b.graph.find_nodes(op="placeholder")) != len(operands) for b in bodies
        ):
            return None
        if options.for_inductor and not INDUCTOR_WRITES_IN_BODIES:
            return None
        if not self._targets and not all(
            pure_body(b, options.table, value) for b in bodies
        ):
            return None
        is_recorded = self._is_tracked and (
            options.keeps_backward or options.is_grad_enabled
        )
        if is_recorded and self._targets:
            return Compute(True, nodes_in((node.args, node.kwargs)), _RECORDED)
        plain = self._planned({}, self._is_tracked)
        states = self._states(plain)
        why = _RECORDED if states and is_recorded else None
        while (states or self._targets) and not is_recorded:
            planned = self._planned(states, False)
            if not (failed := self._still_copied(planned, states)):
                return self._mutation(planned, states)
            why = "its body does not compute the new state in the old one"
            states = {i: result for i, result in states.items() if i not in failed}
        if not options.for_inductor:
            node.args = tuple(self._with_bodies(plain))
        by_position = any(
            analysis.aliases.by_position for _, analysis in plain.values()
        )
        return Compute(True, node.all_input_nodes if by_position else (), why)

    def _example(self, number: int) -> Any:
        group, operand = self._operands[number]
        if isinstance(operand, Written):
            return operand.part_of(example(self._targets[operand.number][0]))
        value = example(operand)
        if group != self._at.sliced or not has_geometry(value):
            return value
        return torch.empty_strided(
            value.shape[1:], value.stride()[1:], dtype=value.dtype, device=value.device
        )

    def _planned(
        self, states: dict[int, int], is_tracked: bool
    ) -> dict[int, tuple[GraphModule, Analysis]]:
        """Copies of the bodies, in which the inputs in `states` get those results."""
        options, planned = self._flow.options, {}
        options = options._replace(may_record=is_tracked, keeps_backward=is_tracked)
        for position, old in self._bodies.items():
            body = copy_of_module(old)
            inputs = body.graph.find_nodes(op="placeholder")
            by_position = Aliases(body, body.graph, options.table, {}).by_position
            moved = [
                node
                for number, node in enumerate(inputs)
                if not self._lies_as_traced(number, example(node), by_position, states)
            ]
            for number, result in states.items():
                self._write_state(body.graph, inputs[number], result, position)
            tracked = [
                n for n in inputs if any(map(is_differentiable, tensors_in(example(n))))
            ]
            analysis = self._flow.analyse(
                body, body.graph, options, {}, (), tracked, moved
            )
            planned[position] = body, analysis
        return planned

    def _lies_as_traced(
        self, number: int, traced: Any, by_position: bool, states: Collection[int]
    ) -> bool:
        """Whether an input of the bodies has the layout of its example, in every round."""
        group, values = self._operands[number][0], [self._example(number)]
        if not has_geometry(traced):
            return True
        if group == self._at.carried and number not in states:
            values += [_results(self._bodies[self._at.bodies[-1]].graph)[number]]
        if by_position and group == self._at.sliced:
            return False
        return all(
            has_geometry(value)
            and same_layout(value, traced)
            and (not by_position or same_offset(value, traced))
            for value in map(example, values)
        )

    def _states(
        self, planned: dict[int, tuple[GraphModule, Analysis]]
    ) -> dict[int, int]:
        """The inputs of which a result is the next value, in each body, and those results."""
        bodies = [each for i, each in planned.items() if i != self._at.test]
        value, states = example(self._node), dict[int, int]()
        is_flat = all(
            type(codegen_of(body.graph)) is CodeGen for body, _ in planned.values()
        )
        count = (
            len(value) - len(self._targets) if isinstance(value, list | tuple) else 0
        )
        for result in range(count if is_flat else 0):
            sources = {
                self._source(_results(b.graph)[result], a.aliases) for b, a in bodies
            }
            if (number := sources.pop()) is None or sources:
                continue
            group, operand = self._operands[number]
            is_own = group == self._at.carried and number == result
            is_own = is_own or (self._at.carried is None and self._at.sliced is None)
            is_own = (
                is_own and isinstance(operand, Node) and has_geometry(value[result])
            )
            if (
                is_own
                and value[result].dim()
                and same_layout(value[result], example(operand))
            ):
                states.setdefault(number, result)
        return states

    def _source(self, node: Any, aliases: Aliases) -> int | None:
        """The position of the input that a chain of writes has turned into `node`.

        A write rules out a backward pass. To save no more than an allocation is not worth that.
        """
        takes_all = not self._flow.options.is_grad_enabled
        while isinstance(node, Node) and not is_external(node):
            whole: Any = node
            path: Path = ()
            while whole.target is operator.getitem:
                whole, path = whole.args[0], (whole.args[1], *path)
            form, update = aliases.forms[node], aliases.forms[whole]
            if isinstance(form, ViewOf) or (
                isinstance(form, Scatter) and (form.step or takes_all)
            ):
                node = form.base
            elif isinstance(update, Update) and (
                takes_all
                or not (is_aten(update.op) and torch.Tag.pointwise in update.op.tags)
            ):
                node = {way: target for target, way in update.targets}.get(path)
            else:
                return None
        inputs = aliases.graph.find_nodes(op="placeholder")
        return inputs.index(node) if node in inputs else None

    def _write_state(
        self, graph: Graph, state: Node, result: int, position: int
    ) -> None:
        output, value = graph.output_node(), example(state)
        if self._at.carried is not None:
            with graph.inserting_before(state):
                scalar = graph.placeholder(f"{state.name}_stand_in")
            scalar.meta["val"] = torch.empty((), dtype=value.dtype, device=value.device)
            graph.find_nodes(op="placeholder")[-1].next.prepend(state)
        if position != self._at.test:
            results = _results(graph)
            insert(output, aten.copy_.default, (state, results[result]), value)
            results[result] = _stand_in(output, value)
            output.args = (tuple(results),)
            output.meta.pop("val", None)

    def _still_copied(
        self, planned: dict[int, tuple[GraphModule, Analysis]], states: dict[int, int]
    ) -> set[int]:
        failed = set()
        for position, (body, analysis) in planned.items():
            inputs = body.graph.find_nodes(op="placeholder")
            for rank, number in enumerate(states, len(self._operands)):
                state = inputs[number if self._at.carried is None else rank]
                if position != self._at.test and analysis.inputs[state].is_copied_to:
                    failed.add(number)
        return failed

    def _with_bodies(
        self, planned: dict[int, tuple[GraphModule, Analysis]]
    ) -> list[Any]:
        args, node, flow = list(self._args), self._node, self._flow
        for position, (body, analysis) in planned.items():
            flow.typed += [node] if analysis.typed else []
            flow.without_grad += [node] if analysis.without_grad else []
            rewrite(body.graph, analysis.calls, flow.options)
            body.delete_all_unused_submodules()
            body.recompile()
            name = f"{args[position].target}_in_place"
            while hasattr(flow.module, name):
                name += "_"
            flow.module.add_module(name, body)
            with node.graph.inserting_before(node):
                args[position] = node.graph.get_attr(name)
            args[position].meta = dict(self._args[position].meta)
        return args

    def _mutation(
        self, planned: dict[int, tuple[GraphModule, Analysis]], states: dict[int, int]
    ) -> Update:
        args, at, targets = self._with_bodies(planned), self._at, list(self._targets)
        shared = list(args[at.shared])
        for number, result in states.items():
            state, written = self._operands[number][1], Written(len(targets))
            targets.append((state, (result,)))
            if at.carried is None:
                shared[number] = written
            else:
                carried = list(args[at.carried])
                carried[number] = _stand_in(self._node, example(state))
                args[at.carried] = type(args[at.carried])(carried)
                shared.append(written)
        args[at.shared] = tuple(shared)
        operands = [
            each for i in (at.carried, at.shared) if i is not None for each in args[i]
        ]
        hints = write_hints(
            self._op, (i for i, x in enumerate(operands) if isinstance(x, Written))
        )
        positioned = self._positioned
        if any(analysis.aliases.by_position for _, analysis in planned.values()):
            positioned = set(self._node.all_input_nodes)
        returns: list[Path] = [
            (i,) for i in range(len(example(self._node)) - len(self._targets))
        ]
        return Update(self._op, args, hints, targets, returns, {}, positioned)


def _results(graph: Graph) -> list[Any]:
    results: Any = graph.output_node().args[0]
    return list(results) if isinstance(results, list | tuple) else [results]


def _stand_in(at: Node, state: torch.Tensor) -> Node:
    node = insert_traced(
        at, aten.scalar_tensor.default, 0, dtype=state.dtype, device=state.device
    )
    node.meta["stand_in"] = True
    return node
