"""One of Dynamo's graphs, for one way that its inputs lie, as graphs that a compiler can take.

Forward and backward are traced together, with autograd above the pass as in eager. So
no_grad, detach and custom Functions keep their meaning, and both graphs are functional.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from ..compat.whole_graphs import NoAutocast, node_of
from ..core.geometry import geometry_of
from . import tidying
from .edges import Edges
from .epilogue import Step
from .options import Options
from .partition import Backward, extract, split_backward
from .sharing import Link
from .tracing import SYMBOLS, Input, Recording, Replay, trace
from .windows import view_at


class Example(NamedTuple):
    """An input as a fake tensor without history, or a symbol, or a constant."""

    value: Any
    requires_grad: bool = False
    is_leaf: bool = True


class Training(NamedTuple):
    """How the backward graph is called. All numbers are places in a call's `known`."""

    graph: fx.GraphModule | None
    saved: list[int]
    # The inputs that get a gradient, and the tangents that each is made from.
    anchors: list[int]
    needs: list[frozenset[int]]
    # The results that have a history, and their dimensions in the order of memory.
    histories: list[int]
    orders: list[list[int]]
    # Eager would raise this in the backward pass, for a gradient of that result.
    errors: dict[int, Exception]


class Plan(NamedTuple):
    """The graph takes `inputs` from `known` and puts `results` there. Then come the steps."""

    graph: fx.GraphModule
    inputs: list[int]
    results: list[int]
    training: Training | None
    known: list[Any]
    steps: list[Step]
    outputs: list[int]
    # The grad mode that the program leaves behind, if it changes that.
    grad_mode: bool | None


class Capture:
    def __init__(
        self,
        program: fx.GraphModule,
        examples: Sequence[Example],
        links: Sequence[Link],
        options: Options,
        fake_mode: Any,
    ) -> None:
        self._program, self._examples, self._links = program, examples, links
        self._options, self._fake_mode = options, fake_mode
        linked = {link.slot for link in links}
        self._slots = [
            slot
            for slot, example in enumerate(examples)
            if slot not in linked and not isinstance(example.value, (int, float))
        ]
        # These say how the program used its inputs, even if it raises.
        self.passed: dict[int, Input] = {}
        self._leaves: dict[int, Tensor] = {}
        self._errors: dict[int, Exception] = {}
        self._tangents: dict[int, fx.Node] = {}
        self._anchors: list[int] = []

    def plan(self) -> Plan:
        values = [self._examples[slot].value for slot in self._slots]
        joint = trace(self._run, values, self._options, self._fake_mode)
        graph, edges, libraries = joint.graph, self._edges, self._options.libraries
        tidying.remove_aliases(graph, libraries)
        tidying.attribute_write_backs(graph, libraries)
        placeholders = graph.find_nodes(op="placeholder")
        slots = dict(zip(placeholders, self._slots, strict=True))
        returned = tidying.results_of(graph)
        results = dict(zip(edges.values, returned, strict=False))

        training = None
        if edges.histories:
            training = self._training(joint, slots, results, returned[len(results) :])
        effects = [
            node
            for node in graph.nodes
            if node.op == "call_function" and node not in self._later
            if tidying.has_effect(node)
        ]
        nodes = tidying.ancestors([*results.values(), *effects])
        used = [
            node
            for node in placeholders
            if node in nodes
            or slots[node] in edges.written
            or isinstance(node.meta.get("val"), SYMBOLS)
        ]
        return Plan(
            extract(joint, used, list(results.values()), nodes),
            [slots[node] for node in used],
            list(results),
            training,
            edges.known[len(self._examples) :],
            edges.steps,
            edges.outputs,
            self._grad_mode,
        )

    # While the pass runs.

    def _run(self, recording: Recording, values: Sequence[Any]) -> list[Any]:
        recording.holds_its_backward()
        inputs = self._inputs(recording, values)
        edges = self._edges = Edges(recording, inputs, self.passed)
        had_grad = torch.is_grad_enabled()
        count = len(self._program.graph.find_nodes(op="placeholder"))
        outputs = Replay(self._program, recording).run(*inputs[:count])
        has_grad = torch.is_grad_enabled()
        self._grad_mode = None if has_grad == had_grad else has_grad
        edges.finish(outputs)
        mark = recording.last_node()
        gradients = self._differentiate(recording) if edges.histories else []
        self._later = set(recording.nodes_after(mark))
        self._checkpointed = recording.checkpointed
        return [*edges.values.values(), *gradients]

    def _inputs(self, recording: Recording, values: Sequence[Any]) -> list[Any]:
        inputs = [example.value for example in self._examples]
        for slot, value in zip(self._slots, values, strict=True):
            inputs[slot] = value
            if isinstance(value, Tensor):
                self.passed[slot] = recording.input_for(value)
                inputs[slot] = self._as_the_callers(
                    recording, slot, self.passed[slot].tensor
                )
        for slot, source, window, is_view in self._links:
            if window is None:
                inputs[slot] = inputs[source]
            elif is_view:
                with torch.enable_grad():
                    inputs[slot] = view_at(inputs[source], window)
            else:
                own = view_at(inputs[source], window).data
                inputs[slot] = self._as_the_callers(recording, slot, own)
        return inputs

    def _as_the_callers(
        self, recording: Recording, slot: int, tensor: Tensor
    ) -> Tensor:
        example = self._examples[slot]
        if not example.requires_grad:
            return tensor
        self._leaves[slot] = tensor.requires_grad_()
        return tensor if example.is_leaf else recording.without_being_a_leaf(tensor)

    def _differentiate(self, recording: Recording) -> list[Tensor]:
        histories = self._edges.histories
        tangents = {}
        for place, tensor in histories.items():
            tangents[place] = torch.empty_like(tensor.detach())
            self._tangents[place] = node_of(recording.value_of(tangents[place]))

        def gradients_of(places: Sequence[int]) -> Sequence[Tensor | None]:
            if not (places and self._leaves):
                return [None] * len(self._leaves)
            writes = [each.storage.generation for each in self.passed.values()]
            gradients = torch.autograd.grad(
                [histories[place] for place in places],
                list(self._leaves.values()),
                [tangents[place] for place in places],
                retain_graph=True,
                allow_unused=True,
            )
            if writes != [each.storage.generation for each in self.passed.values()]:
                raise NotImplementedError(
                    "functionalize: the backward pass of a compiled graph writes to one of its"
                    " inputs. Keep that Function out of it, with torch.compiler.disable."
                )
            return gradients

        with NoAutocast(), recording.attributing_backward([*histories.values()]):
            try:
                gradients = gradients_of(list(histories))
            except Exception:
                # Eager only raises when such a gradient is asked for, which may be never.
                for place in histories:
                    try:
                        gradients_of([place])
                    except Exception as error:
                        self._errors[place] = error.with_traceback(None)
                gradients = gradients_of(
                    [p for p in histories if p not in self._errors]
                )
            found = dict(zip(self._leaves, gradients, strict=True))
            self._anchors = [slot for slot in found if found[slot] is not None]
            return [recording.value_of(found[slot]) for slot in self._anchors]

    # Afterwards.

    def _training(
        self,
        joint: fx.GraphModule,
        slots: dict[fx.Node, int],
        results: dict[int, fx.Node],
        gradients: list[fx.Node],
    ) -> Training:
        """Adds to `results` what the backward graph needs of the forward one."""
        edges, tangents = self._edges, list(self._tangents.values())
        written = [node for node, slot in slots.items() if slot in edges.written]
        backward = Backward(None, [], [])  # type: ignore[arg-type]
        if gradients:
            backward = split_backward(
                joint, self._later, tangents, gradients, self._checkpointed, written
            )
        places = {node: place for place, node in results.items()}
        places |= {node: slot for node, slot in slots.items() if node not in written}
        saved = []
        for node in backward.saved:
            if node not in places:
                edges.known.append(None)
                places[node] = len(edges.known) - 1
                results[places[node]] = _clone_of(node) if node in written else node
            saved.append(places[node])
        # A result has a history as long as some input is tied to it.
        others = [slot for slot in self._leaves if slot not in self._anchors]
        return Training(
            backward.graph,
            saved,
            self._anchors + (others if self._errors or not gradients else []),
            backward.needs,
            list(edges.histories),
            [geometry_of(tangent.meta["val"]).order for tangent in tangents],
            self._errors,
        )


def _clone_of(placeholder: fx.Node) -> fx.Node:
    graph = placeholder.graph
    with graph.inserting_before(graph.output_node()):
        clone = graph.call_function(torch.ops.aten.clone.default, (placeholder,))
    clone.meta["val"] = placeholder.meta["val"].clone()
    return clone
