"""Choose the way for one of Dynamo's graphs, and for each of its calls.

A graph without a hazard goes to PyTorch as it is. Dynamo does not guard on how inputs share
memory, nor on their offsets. So where those matter, each call is checked. Where the inputs lie
apart, one compiled graph serves all sizes. Any other call gets a mended
graph for its own sizes, in which the inputs of one storage are views of one flat tensor.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, fx

from ...compat.backends import (
    compiling_with,
    count_graph,
    holds_float,
    is_symbolic,
    new_fake_mode,
    recompile_limit,
)
from ..hazards import Findings, look
from ..hazards.inputs import Inputs
from ..hazards.nodes import example_value
from ..hazards.screening import needs_watching
from .compilers import Compiler, report
from .mended import Mended
from .sharing import Sharing

Function = Callable[..., Any]


def route(
    graph: fx.GraphModule, examples: Sequence[Any], compiler: Compiler
) -> Function:
    program = Program(graph, examples, compiler)
    general, attributes = program.general, tuple(program.attributes)
    if general is None:
        return program.call
    if not program.sharing.needs_checking:
        return general
    are_apart = program.sharing.quick_test()

    def call(*arguments: Any) -> Any:
        if are_apart(arguments + attributes):
            return general(*arguments)
        return program.call(*arguments)

    return call


class Program:
    def __init__(
        self, graph: fx.GraphModule, examples: Sequence[Any], compiler: Compiler
    ) -> None:
        self._graph, self._compiler = graph, compiler
        findings = self._look(examples)
        nodes = findings.replay.inputs
        self.attributes = findings.replay.attributes
        inputs = [*examples, *self.attributes]
        self._floats = [s for s, n in enumerate(nodes) if holds_float(example_value(n))]
        self._varying = [
            s for s, n in enumerate(nodes) if is_symbolic(example_value(n))
        ]
        relied_on = Inputs(findings, inputs, ignores_offsets=compiler.is_inductor)
        self.sharing = Sharing(findings, relied_on, inputs, not self._varying)
        self._specialized: dict[Any, Mended] = {}

        hazards = [*findings.hazards, *relied_on.hazards]
        is_mended = bool(hazards) or compiler.options.changes_operators
        count_graph("mended" if is_mended else "untouched")
        self.general: Function | None = None
        if not is_mended:
            self.general = compiler(graph, examples, needs_watching(findings.replay))
        # A guard that a compiler adds on sizes only counts while Dynamo is waiting.
        elif self.sharing.takes_inputs_as_they_are and (
            self._varying or self.sharing.groups(inputs) == []
        ):
            report(hazards)
            mended = Mended(findings, compiler, inputs, relied_on.rebased)
            self.general = mended.for_dynamo(self.attributes)

    def _look(self, examples: Sequence[Any], groups: Any = None) -> Findings:
        compiler = self._compiler
        libraries = compiler.options.libraries
        return look(self._graph, examples, libraries, groups, not compiler.is_pytorchs)

    def call(self, *arguments: Any) -> Any:
        general, inputs = self.general, [*arguments, *self.attributes]
        groups = self.sharing.groups(inputs)
        if general and groups == []:
            return general(*arguments)
        if groups is None:
            return self._graph(*arguments)

        count = len(inputs)
        links = self.sharing.link(inputs, groups)
        key = (
            *links,
            *(
                _description(inputs[s])
                for s in (*self._varying, *range(count, len(inputs)))
            ),
            *(inputs[slot].item() for slot in self._floats),
        )
        if key not in self._specialized:
            if len(self._specialized) >= 4 * recompile_limit():
                _warn_of_limit()
                return self._graph(*arguments)
            findings = self._look(arguments, groups)
            report(findings.hazards)
            numbers: dict[int, Any] = {
                s: x for s, x in enumerate(arguments) if isinstance(x, int)
            }
            numbers |= {slot: inputs[slot].item() for slot in self._floats}
            with compiling_with(new_fake_mode()):
                self._specialized[key] = Mended(
                    findings, self._compiler, inputs, range(len(inputs)), links, numbers
                )
        return self._specialized[key](inputs)


def _warn_of_limit() -> None:
    warnings.warn(
        f"functionalize: a compiled graph has met {4 * recompile_limit()} different ways for"
        " its inputs to share memory, so further ones run in eager. Pass their base and take"
        " the views inside, or raise torch._dynamo.config.recompile_limit.",
        stacklevel=2,
    )


def _description(item: Any) -> Any:
    if not isinstance(item, Tensor):
        return item
    return item.shape, item.stride(), item.dtype, item.requires_grad, item.is_leaf
