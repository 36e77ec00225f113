"""An ExportedProgram's mutations, moved from its signature into its graph."""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ExportGraphSignature, InputKind, OutputKind
from torch.fx import Graph, GraphModule, Node

from ...compat.bindings import tree_leaves
from ...compat.fx_graphs import input_sources, mutating_program
from . import layouts
from .assumptions import Input
from .normalize import copy_of, example

_MUTATIONS = (
    OutputKind.BUFFER_MUTATION,
    OutputKind.PARAMETER_MUTATION,
    OutputKind.USER_INPUT_MUTATION,
)

# `module()` evaluates this on each call, and quotes it if it fails. Tracers have no addresses.
_GUARD = (
    "'reinplace: inputs that are written must not overlap others'"
    " and (torch.compiler.is_compiling() or (lambda spans: not any("
    "i != j and a < d and c < b"
    " for i, a, b in spans if i < {count} for j, c, d in spans))(["
    "(i, t.data_ptr(), t.data_ptr() + t.element_size()"
    " * (1 + sum((n - 1) * s for n, s in zip(t.shape, t.stride()))))"
    " for i, t in enumerate([{tensors}]) if type(t) is torch.Tensor and t.numel() and not t.is_meta]))"
)


def with_write_backs(program: ExportedProgram) -> Graph:
    """Its graph with the final copies that `module()` adds."""
    graph = copy_of(program.graph)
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
    return graph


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


def guards_for(
    program: ExportedProgram,
    users: list[Node],
    inputs: Mapping[Node, Input],
    known_apart: set[Node],
) -> list[str]:
    """The conditions that matter for the result. An exported graph has no other way out."""
    sources = dict(zip(users, input_sources(program), strict=True))
    given = {
        sources[n]: inputs[n] for n in users if n in inputs and n not in known_apart
    }
    guards = [
        f"{sources[node]}.storage_offset() == {each.offset}"
        + (
            f" and {sources[node]}.is_contiguous()"
            if layouts.is_contiguous(example(node))
            else ""
        )
        for node, each in inputs.items()
        if node in sources
        and each.offset is not None
        and (each.is_reused or each.is_lent)
    ]
    written = {s: each for s, each in given.items() if each.first_write < math.inf}
    pairs = [
        (source, other)
        for source, each in written.items()
        for other in given
        if other != source and each.disturbs(given[other])
    ]
    if pairs:
        writers = dict.fromkeys(source for source, _ in pairs)
        tensors = writers | dict.fromkeys(other for _, other in pairs)
        guards.append(_GUARD.format(count=len(writers), tensors=", ".join(tensors)))
    return guards


def program_with(
    program: ExportedProgram, owner: ExportedProgram, graph: Graph, guards: list[str]
) -> ExportedProgram:
    """`program` with `graph`, and the parameters and buffers of `owner`."""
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
    module = GraphModule(program.graph_module, graph)
    module.meta.update(program.graph_module.meta)
    signature = ExportGraphSignature(copy.deepcopy(signature.input_specs), kept)
    made: ExportedProgram = mutating_program(owner, module, signature, guards)
    return made
