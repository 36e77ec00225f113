"""`export`: the pass over the graph that torch.export captures."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.export.graph_signature import (
    ConstantArgument,
    ExportGraphSignature,
    InputKind,
    InputSpec,
    OutputKind,
    OutputSpec,
    TensorArgument,
)

from ...compat.fx_graphs import is_higher_order
from ...compat.whole_graphs import (
    for_any_device,
    keep_input_guards,
    reserve_names,
    updated_ranges,
    without_effect_tokens,
)
from .. import tidying
from ..export_capture import captured
from ..export_gradients import clone_what_is_saved, detach_results
from ..export_tracing import ExportTrace
from ..options import Options
from ..tracing import for_program

_MUTATIONS = {
    InputKind.USER_INPUT: OutputKind.USER_INPUT_MUTATION,
    InputKind.PARAMETER: OutputKind.PARAMETER_MUTATION,
    InputKind.BUFFER: OutputKind.BUFFER_MUTATION,
}


def export(
    program: Any, args: Any, kwargs: Any, dynamic_shapes: Any, options: Options
) -> ExportedProgram:
    source = without_effect_tokens(captured(program, args, kwargs, dynamic_shapes))
    with for_any_device():
        traced = ExportTrace(source, for_program(options, source.graph_module))
    module, graph = traced.module, traced.module.graph
    tidying.attribute_write_backs(graph, options.libraries)
    tidying.remove_dead_nodes(module, kept=set(traced.renamed.values()))

    inputs = [copy.deepcopy(spec) for spec in source.graph_signature.input_specs]
    placeholders = graph.find_nodes(op="placeholder")
    for slot in traced.written:
        if inputs[slot].kind is InputKind.CONSTANT_TENSOR:
            # A signature has no way to say that a constant is written.
            inputs[slot].kind, inputs[slot].persistent = InputKind.BUFFER, False
    specs = dict(zip(placeholders, inputs, strict=True))
    constants = {**source.constants}
    _restore_placeholders(placeholders, source)
    if torch.is_grad_enabled():
        written = [placeholders[slot] for slot in traced.written]
        updates = zip(written, tidying.results_of(graph), strict=False)
        clone_what_is_saved(graph, dict(updates))
        detach_results(graph, traced.without_history, options.remove)
    _lift_constants(module, specs, constants)
    _sort_placeholders(graph, specs)
    _name_nodes(graph, specs)
    _settle_metadata(module, source)

    mutations = [
        (_MUTATIONS[spec.kind], spec.target or spec.arg.name)
        for spec in (inputs[slot] for slot in traced.written)
    ]
    outputs = [OutputSpec(kind, TensorArgument(""), name) for kind, name in mutations]
    outputs += [
        spec
        for spec in source.graph_signature.output_specs
        if spec.kind not in _MUTATIONS.values()
    ]
    returned = tidying.results_of(graph)
    result = ExportedProgram(
        root=module,
        graph=module.graph,
        graph_signature=ExportGraphSignature(
            [specs[node] for node in module.graph.find_nodes(op="placeholder")],
            [_naming(*pair) for pair in zip(outputs, returned, strict=True)],
        ),
        state_dict={**source.state_dict},
        range_constraints=updated_ranges(module, source.range_constraints),
        module_call_graph=_module_calls(source, traced.renamed),
        example_inputs=source.example_inputs,
        constants=constants,
    )
    keep_input_guards(source, result)
    return result


def _restore_placeholders(nodes: Sequence[fx.Node], source: ExportedProgram) -> None:
    for node, old in zip(nodes, source.graph.find_nodes(op="placeholder"), strict=True):
        value = node.meta.get("val")
        node.meta = {**old.meta}
        if isinstance(value, Tensor):
            node.meta["val"] = value.requires_grad_(old.meta["val"].requires_grad)


def _lift_constants(
    module: fx.GraphModule, specs: dict[fx.Node, InputSpec], constants: dict[str, Any]
) -> None:
    """Those that a decomposition made. The module's own are inputs already."""
    graph = module.graph
    taken = {spec.arg.name for spec in specs.values()}
    for node in graph.find_nodes(op="get_attr"):
        if not isinstance(value := getattr(module, node.target), Tensor):
            continue
        number = 0
        while f"c_made_{number}" in taken or f"made_{number}" in constants:
            number += 1
        target = f"made_{number}"
        constants[target] = value
        with graph.inserting_before(next(iter(graph.nodes))):
            lifted = graph.placeholder(target)
        lifted.meta["val"] = node.meta["val"]
        argument = TensorArgument(f"c_{target}")
        specs[lifted] = InputSpec(InputKind.CONSTANT_TENSOR, argument, target)
        node.replace_all_uses_with(lifted)
        graph.erase_node(node)


def _sort_placeholders(graph: fx.Graph, specs: dict[fx.Node, InputSpec]) -> None:
    """Consumers count on parameters, buffers, constants and user inputs, in that order."""
    ranks = {InputKind.PARAMETER: 0, InputKind.BUFFER: 1, InputKind.USER_INPUT: 3}
    first = next(node for node in graph.nodes if node.op != "placeholder")
    for node in sorted(specs, key=lambda node: ranks.get(specs[node].kind, 2)):
        first.prepend(node)


def _name_nodes(graph: fx.Graph, specs: dict[fx.Node, InputSpec]) -> None:
    """Placeholders have the names in the signature, which may be those of operators too."""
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
    for each in tidying.graphs_in(module):
        for node in each.graph.nodes:
            if node.op in ("placeholder", "output"):
                node.meta.pop("nn_module_stack", None)
                node.meta.pop("stack_trace", None)
            elif node.op == "call_function":
                value = node.meta.setdefault("val", None)
                # The serializer takes only a tuple from a higher-order operator.
                if is_higher_order(node.target) and isinstance(value, list):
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
        signature.inputs = copy.deepcopy(signature.inputs)
        signature.outputs = copy.deepcopy(signature.outputs)
        for argument in (*signature.inputs, *signature.outputs):
            if argument.name in renamed:
                argument.name = renamed[argument.name].name
    return calls
