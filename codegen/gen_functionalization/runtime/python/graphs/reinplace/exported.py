"""An ExportedProgram's mutations, moved from its signature into its graph.

Such a program cannot fall back on the functional code, so `module()` refuses a call for which
the plan was not made. It is asked to check only what some write relies on.
"""

from __future__ import annotations

import copy
import math
import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ExportGraphSignature, InputKind, OutputKind
from torch.fx import Graph, GraphModule, Node

from ...compat.bindings import tree_leaves
from ...compat.fx_graphs import (
    is_higher_order,
    is_operator,
    may_autocast,
    mutating_program,
)
from ...compat.operators import composite_kernel
from ...core.arguments import is_differentiable, tensors_in
from ..export.input_checks import InputChecks, Use
from .assumptions import Analysis
from .forms import is_aten
from .normalize import copy_of_module, example

_MUTATIONS = (
    OutputKind.BUFFER_MUTATION,
    OutputKind.PARAMETER_MUTATION,
    OutputKind.USER_INPUT_MUTATION,
)

_WHOLE = "must hold integers, like the example of the export: a write keeps its dtype"
_NO_GRAD = (
    "this program writes where autograd cannot follow. Call it under torch.no_grad(), or"
    " call the program from before reinplace"
)


def with_write_backs(program: ExportedProgram) -> GraphModule:
    """Its graph with the final copies that `module()` adds."""
    module = copy_of_module(program.graph_module)
    graph = module.graph
    signature, output = program.graph_signature, graph.output_node()
    inputs = dict(
        zip(graph.find_nodes(op="placeholder"), signature.input_specs, strict=True)
    )
    state = {spec.target: node for node, spec in inputs.items() if spec.target}
    named = {spec.arg.name: node for node, spec in inputs.items()}
    results, copies = [], {}
    values: Any = output.args[0]
    for value, spec in zip(values, signature.output_specs, strict=True):
        if spec.kind not in _MUTATIONS:
            results.append(value)
            continue
        is_state = spec.kind is not OutputKind.USER_INPUT_MUTATION
        target = (state if is_state else named)[str(spec.target)]
        with graph.inserting_before(output):
            copies[value] = graph.call_function(
                torch.ops.aten.copy_.default, (target, value)
            )
        copies[value].meta = {**value.meta, "val": target.meta["val"]}
        copies[value].meta.pop("unbacked_bindings", None)
    output.args = (torch.fx.node.map_arg(tuple(results), lambda n: copies.get(n, n)),)
    return module


def real_inputs(
    program: ExportedProgram, graph: Graph
) -> tuple[dict[Node, Any], list[Node]]:
    """The state and the example inputs by placeholder, and the user's placeholders."""
    state = {**program.constants, **program.state_dict}
    specs = zip(
        graph.find_nodes(op="placeholder"),
        program.graph_signature.input_specs,
        strict=True,
    )
    real, users = {}, []
    for node, spec in specs:
        if spec.kind is InputKind.USER_INPUT:
            users.append(node)
        elif spec.target in state:
            real[node] = state[spec.target]
    examples = tree_leaves(program.example_inputs)
    if program.example_inputs is not None and len(examples) == len(users):
        real |= zip(users, examples, strict=True)
    return real, users


class Conditions:
    """Worked out from the functional graph, before that is edited."""

    def __init__(self, analysis: Analysis, users: list[Node]) -> None:
        self._analysis, self._users = analysis, users
        floating = [node for node in analysis.typed if _is_floating(node)]
        self._floating = _ancestors(floating, lambda _: True)
        self._integers = _ancestors(
            set(analysis.typed) - set(floating), lambda n: not _is_floating(n)
        )
        self._without_grad = _ancestors(analysis.without_grad, lambda _: True)
        calls = [node for node in self._floating if node.op == "call_function"]
        self._minds_autocast = any(map(_may_autocast, calls))
        dtypes = {t.dtype for n in self._floating for t in _floats(n)}
        self._takes_any_dtype = len(dtypes) == 1 and not any(map(_sets_dtype, calls))
        loops = (n for n in analysis.without_grad if is_higher_order(n.target))
        self._forbids_grad = not _ancestors(loops, _is_floating).isdisjoint(
            analysis.tracked
        )

    def add_to(self, program: ExportedProgram) -> None:
        checks, inputs = InputChecks(program), self._analysis.inputs
        positioned = [
            node.name
            for node, each in inputs.items()
            if each.offset is not None and (each.is_reused or each.is_lent)
        ]
        checks.strides(positioned)
        checks.offsets(positioned)
        floating = [n.name for n in inputs if n in self._floating and _is_floating(n)]
        (checks.one_dtype if self._takes_any_dtype else checks.dtypes)(floating)
        checks.dtypes(node.name for node in inputs if node in self._integers)
        if self._minds_autocast:
            checks.no_autocast()
        for position, node in enumerate(self._users):
            given = f"args[{position}]"
            if node in inputs and node in self._floating and not _is_floating(node):
                checks.require(
                    f"not {given}.is_floating_point()", f"{node.name} {_WHOLE}"
                )
            if (
                node in self._without_grad
                and _is_floating(node)
                and node not in self._analysis.tracked
            ):
                condition = f"not (torch.is_grad_enabled() and {given}.requires_grad)"
                checks.require(condition, f"{node.name} requires grad, but {_NO_GRAD}")
        if self._forbids_grad:
            checks.require("not torch.is_grad_enabled()", _NO_GRAD)
        # A new write disturbs any reader, and an old one those that lost their copy.
        named = {n.name: each for n, each in inputs.items() if n.op == "placeholder"}
        for is_new in True, False:
            uses = {
                name: Use(
                    each.first_write if each.is_reused == is_new else math.inf,
                    each.last_use + 0.5 if is_new or each.is_lent else -1,
                )
                for name, each in named.items()
            }
            if is_new or any(each.is_lent for each in named.values()):
                checks.apart(uses)


def _ancestors(nodes: Iterable[Node], follows: Callable[[Node], bool]) -> set[Node]:
    found, pending = set(), list(nodes)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += (
                n for n in node.all_input_nodes if tensors_in(example(n)) and follows(n)
            )
    return found


def _floats(node: Node) -> list[torch.Tensor]:
    return [*filter(is_differentiable, tensors_in(example(node)))]


def _is_floating(node: Node) -> bool:
    return bool(_floats(node))


def _may_autocast(node: Node) -> bool:
    op: Any = node.target
    if not is_operator(op):
        return is_higher_order(op)
    return not is_aten(op) or may_autocast(op) or bool(composite_kernel(op))


def _sets_dtype(node: Node) -> bool:
    """Whether it may return floats of one dtype whatever its operands are."""
    leaves = tree_leaves((node.args, dict(node.kwargs)))
    is_told = any(isinstance(leaf, torch.dtype) for leaf in leaves)
    is_made = not any(map(_is_floating, node.all_input_nodes))
    is_opaque = not is_aten(node.target) and node.target is not operator.getitem
    return _is_floating(node) and (is_told or is_made or is_opaque)


def program_with(
    program: ExportedProgram, owner: ExportedProgram, edited: GraphModule
) -> ExportedProgram:
    """`program` with the graph of `edited`, and the parameters and buffers of `owner`."""
    graph = edited.graph
    signature = program.graph_signature
    kept = [
        copy.deepcopy(s) for s in signature.output_specs if s.kind not in _MUTATIONS
    ]
    # A new graph avoids names such as `input`, which export keeps.
    for node, spec in zip(
        graph.find_nodes(op="placeholder"), signature.input_specs, strict=True
    ):
        node.name = spec.arg.name or node.name
    results: Any = graph.output_node().args[0]
    for spec, result in zip(kept, results, strict=True):
        if isinstance(result, Node):
            spec.arg.name = result.name
    module = GraphModule(edited, graph)
    module.meta.update(program.graph_module.meta)
    signature = ExportGraphSignature(copy.deepcopy(signature.input_specs), kept)
    made: ExportedProgram = mutating_program(owner, module, signature)
    return made
