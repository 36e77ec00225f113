"""Make an ExportedProgram of a trace, with the names and the metadata that consumers expect."""

from __future__ import annotations

import copy
import dataclasses
import itertools
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.export.graph_signature import (
    ConstantArgument,
    ExportGraphSignature,
    InputKind,
    InputSpec,
    OutputSpec,
    TensorArgument,
)

from ...compat.exporting import reserve_names, updated_ranges
from ...compat.higher_order import HigherOrderOperator
from .gradients import clone_what_is_saved, detach_results
from .inputs import MUTATIONS, inputs_of, mutations_of
from .nodes import attribute_write_backs, graphs_in, remove_dead_nodes, results_of
from .tracing import Trace


def program_from(trace: Trace) -> ExportedProgram:
    source, module, graph = trace.source, trace.module, trace.module.graph
    attribute_write_backs(graph, trace.options.libraries)
    remove_dead_nodes(module, kept=set(trace.renamed.values()))

    placeholders = graph.find_nodes(op="placeholder")
    for node, each in zip(placeholders, trace.inputs, strict=True):
        value, node.meta = node.meta.get("val"), {**each.meta}
        if isinstance(value, Tensor):
            node.meta["val"] = value.requires_grad_(each.meta["val"].requires_grad)
    if torch.is_grad_enabled():
        written = (placeholders[i] for i in trace.written)
        clone_what_is_saved(graph, dict(zip(written, results_of(graph), strict=False)))
        detach_results(graph, trace.without_history, trace.options.remove)

    outputs = []
    for each in (trace.inputs[i] for i in trace.written):
        if each.spec.kind is InputKind.CONSTANT_TENSOR:
            # A signature has no way to say that a constant is written.
            each.spec.kind, each.spec.persistent = InputKind.BUFFER, False
        kind = MUTATIONS[each.spec.kind]
        outputs.append(OutputSpec(kind, TensorArgument(""), each.target))
    olds = source.graph_signature.output_specs
    outputs += [spec for spec in olds if spec.kind not in MUTATIONS.values()]

    state_dict, constants = _state_of(trace)
    specs = {n: each.spec for n, each in zip(placeholders, trace.inputs, strict=True)}
    _lift_constants(module, specs, constants)
    _arrange_placeholders(graph, specs)
    _settle_metadata(module, source)
    return ExportedProgram(
        root=module,
        graph=graph,
        graph_signature=ExportGraphSignature(
            [specs[node] for node in graph.nodes if node in specs],
            [_naming(*pair) for pair in zip(outputs, results_of(graph), strict=True)],
        ),
        state_dict=state_dict,
        range_constraints=updated_ranges(module, source.range_constraints),
        module_call_graph=_module_calls(source, trace.renamed),
        example_inputs=source.example_inputs,
        constants=constants,
    )


def tell_written_inputs_from_state(program: ExportedProgram) -> None:
    """`module()` would write to a buffer that is called like the user's argument."""
    signature = program.graph_signature
    nodes = {node.name: node for node in program.graph.nodes}
    state = {spec.target for spec in signature.input_specs}
    for name, position in mutations_of(program).items():
        if name in state and name in signature.user_inputs:
            new = next(
                n for i in itertools.count(1) if (n := f"{name}_{i}") not in nodes
            )
            signature.replace_all_uses(name, new)
            nodes[name].name = nodes[name].target = new
            signature.output_specs[position].target = new
            program.graph_module.recompile()


def _state_of(trace: Trace) -> tuple[dict[str, Any], dict[str, Any]]:
    """The source's state dict and constants, with each subclass replaced by its parts."""
    state_dict, constants = {**trace.source.state_dict}, {**trace.source.constants}
    wholes = {each.target for each in inputs_of(trace.source)}
    for each in (each for each in trace.inputs if each.target not in wholes):
        is_saved = each.spec.kind is InputKind.PARAMETER or each.spec.persistent
        (state_dict if is_saved else constants)[each.target] = each.real
    for target in wholes - {each.target for each in trace.inputs}:
        del (state_dict if target in state_dict else constants)[target]
    return state_dict, constants


def _lift_constants(
    module: fx.GraphModule, specs: dict[fx.Node, InputSpec], constants: dict[str, Any]
) -> None:
    """Those that a decomposition made. The module's own are inputs already."""
    graph, taken = module.graph, {spec.arg.name for spec in specs.values()}
    targets = (f"made_{number}" for number in itertools.count())
    for node in graph.find_nodes(op="get_attr"):
        if isinstance(value := getattr(module, node.target), Tensor):
            target = next(
                t for t in targets if not (t in constants or f"c_{t}" in taken)
            )
            constants[target] = value
            with graph.inserting_before(next(iter(graph.nodes))):
                lifted = graph.placeholder(target)
            lifted.meta["val"] = node.meta["val"]
            argument = TensorArgument(f"c_{target}")
            specs[lifted] = InputSpec(InputKind.CONSTANT_TENSOR, argument, target)
            node.replace_all_uses_with(lifted)
            graph.erase_node(node)


def _arrange_placeholders(graph: fx.Graph, specs: dict[fx.Node, InputSpec]) -> None:
    """Parameters, buffers, constants and user inputs, under the names in the signature."""
    ranks = {InputKind.PARAMETER: 0, InputKind.BUFFER: 1, InputKind.USER_INPUT: 3}
    first = next(node for node in graph.nodes if node.op != "placeholder")
    for node in sorted(specs, key=lambda node: ranks.get(specs[node].kind, 2)):
        first.prepend(node)
    # An input may be called like an operator.
    names = {spec.arg.name for spec in specs.values()}
    taken = names | {node.name for node in graph.nodes}
    for node in graph.nodes:
        if node in specs:
            node.name = node.target = specs[node].arg.name
        elif node.name in names:
            while node.name in taken:
                node.name += "_"
            taken.add(node.name)
    reserve_names(graph)


def _settle_metadata(module: fx.GraphModule, source: ExportedProgram) -> None:
    module.meta.update(source.graph_module.meta)
    for node in (node for each in graphs_in(module) for node in each.graph.nodes):
        if node.op in ("placeholder", "output"):
            node.meta.pop("nn_module_stack", None)
            node.meta.pop("stack_trace", None)
        elif node.op == "call_function":
            value = node.meta.setdefault("val", None)
            # The serializer takes only a tuple from a higher-order operator.
            if isinstance(node.target, HigherOrderOperator) and isinstance(value, list):
                node.meta["val"] = tuple(value)
    module.recompile()


def _naming(spec: OutputSpec, result: Any) -> OutputSpec:
    if isinstance(result, fx.Node):
        argument = dataclasses.replace(spec.arg, name=result.name)
    elif isinstance(spec.arg, ConstantArgument):
        argument = spec.arg
    else:
        argument = ConstantArgument("", result)
    return OutputSpec(spec.kind, argument, spec.target)


def _module_calls(source: ExportedProgram, renamed: dict[str, fx.Node]) -> Any:
    calls: list[Any] = [copy.copy(call) for call in source.module_call_graph]
    for call in (call for call in calls if call.signature):
        signature = call.signature = copy.copy(call.signature)
        signature.inputs = [*map(copy.copy, signature.inputs)]
        signature.outputs = [*map(copy.copy, signature.outputs)]
        for argument in (*signature.inputs, *signature.outputs):
            if argument.name in renamed:
                argument.name = renamed[argument.name].name
    return calls
