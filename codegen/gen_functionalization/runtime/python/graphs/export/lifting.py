"""`lift_state`: the writes that a signature names become arguments and results."""

from __future__ import annotations

import dataclasses
from typing import Any

from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import (
    ExportGraphSignature,
    InputKind,
    InputSpec,
    OutputKind,
    OutputSpec,
)

from ...compat.bindings import tree_flatten, tree_unflatten
from ...compat.exporting import copy_of_module, guards_of
from .assumptions import check_state
from .input_checks import with_state_as_arguments
from .inputs import copy_of, inputs_of, mutations_of
from .nodes import results_of


def lifted(program: ExportedProgram) -> ExportedProgram:
    inputs, mutations = inputs_of(program), mutations_of(program)
    written = [each for each in inputs if each.name in mutations]
    written.sort(key=lambda each: each.is_state)
    state = [each for each in written if each.is_state]
    targets = [each.target for each in state]

    # Flattened, a call has its positional arguments and then those by keyword.
    root, *calls = program.module_call_graph
    old: Any = root.signature
    args, kwargs = tree_unflatten([0] * old.in_spec.num_leaves, old.in_spec)
    count = len(tree_flatten(args)[0])
    given = [each for each in inputs if not each.is_state]
    given[count:count] = state
    specs = [e.spec for e in inputs if e.is_state and e.target not in targets]
    specs += [InputSpec(InputKind.USER_INPUT, each.spec.arg, None) for each in given]
    names = old.forward_arg_names or [*(f"arg_{i}" for i in range(len(args))), *kwargs]
    result = tree_unflatten([0] * old.out_spec.num_leaves, old.out_spec)
    signature = dataclasses.replace(
        old,
        in_spec=tree_flatten(((*args, *targets), kwargs))[1],
        out_spec=tree_flatten((result, *[0] * len(written)))[1],
        forward_arg_names=[
            *names[: len(args)],
            *(each.name for each in state),
            *names[len(args) :],
        ],
    )

    module = copy_of_module(program)
    nodes = dict(zip((e.name for e in inputs), module.graph.nodes, strict=False))
    first: fx.Node = next(n for n in module.graph.nodes if n.op != "placeholder")
    for each in given:
        first.prepend(nodes[each.name])
    outputs = [*map(copy_of, program.graph_signature.output_specs)]
    order = [i for i in range(len(outputs)) if i not in mutations.values()]
    for position in (mutations[each.name] for each in written):
        order.append(position)
        outputs[position] = OutputSpec(
            OutputKind.USER_OUTPUT, outputs[position].arg, None
        )
    results = results_of(module.graph)
    module.graph.output_node().args = (tuple(results[i] for i in order),)
    module.recompile()

    examples = program.example_inputs
    made = ExportedProgram(
        module,
        module.graph,
        ExportGraphSignature(specs, [outputs[i] for i in order]),
        {k: v for k, v in program.state_dict.items() if k not in targets},
        dict(program.range_constraints),
        [type(root)(root.fqn, signature), *(type(root)(c.fqn, None) for c in calls)],
        examples and ((*examples[0], *(e.real.detach() for e in state)), examples[1]),
        {k: v for k, v in program.constants.items() if k not in targets},
        verifiers=program.verifiers,
    )
    guards_of(made)[:] = with_state_as_arguments(guards_of(program), targets, count)
    check_state(made, [each.name for each in state])
    return made
