"""Choose the way for one of Dynamo's graphs, and for each of its calls.

A graph without a hazard goes to PyTorch as it is. Dynamo does not guard on how inputs share
memory, nor on their offsets. So where those matter, each call is checked. The usual call has
inputs that lie apart, and one compiled graph serves all its sizes. Any other call gets a mended
graph for its own sizes, in which the inputs of one storage are views of one flat tensor.
"""

from __future__ import annotations

import operator
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from ...compat.backends import (
    as_traced,
    cached_as,
    compiling_with,
    count_graph,
    data_address,
    dry_run,
    fake_mode_of,
    holds_float,
    inner_tensors,
    is_symbolic,
    new_fake_mode,
    recompile_limit,
)
from ...core.arguments import clone_with_strides
from ...core.geometry import is_strided
from ...core.overlap import storage_groups
from ..hazards import Findings, look
from ..hazards.inputs import Inputs
from ..hazards.screening import needs_watching
from .compilers import Compiler, apart, report
from .epilogue import with_history
from .rewrite import Rewrite
from .selection import Selection
from .selective import Interface, Session, begin, mend
from .sharing import Link, link_group, reaches_another, shared_groups

Function = Callable[..., Any]


def route(
    graph: fx.GraphModule, examples: Sequence[Any], compiler: Compiler
) -> Function:
    program = Program(graph, examples, compiler)
    return program if program.usual is None or program.is_checked else program.usual


class Program:
    def __init__(
        self, graph: fx.GraphModule, examples: Sequence[Any], compiler: Compiler
    ) -> None:
        self._graph, self._compiler = graph, compiler
        findings = self._look(examples)
        self._attributes = [
            operator.attrgetter(str(node.target))(graph)
            for node in findings.replay.inputs
            if node.op == "get_attr"
        ]
        inputs = [*examples, *self._attributes]
        # Compiled autograd passes a list, which the callee empties to free its tensors.
        self._is_boxed = any(isinstance(example, list) for example in examples)
        self._facts = facts = Inputs(findings, inputs, compiler.is_inductor)
        self._written, self._rewritten = findings.written, findings.rewritten
        self._is_tied = findings.around.is_differentiated or bool(facts.addressed)
        tensors = [s for s, x in enumerate(inputs) if isinstance(x, Tensor)]
        self._wrappers = [
            s for s in tensors if hasattr(inputs[s], "__tensor_flatten__")
        ]
        self._plain = [
            s for s in tensors if s not in self._wrappers and is_strided(inputs[s])
        ]
        can_share = bool(self._written) and len(tensors) > 1
        self.is_checked = bool(can_share or facts.pinned) and not self._is_boxed
        # Storages that differ can still lie on one array. Only the examples are searched so.
        self._is_slow = bool(self._attributes or self._wrappers or facts.pinned) or (
            can_share and bool(storage_groups(inputs))
        )
        self._last: tuple[Any, list[list[int]] | None] = None, None
        self._special: dict[Any, Function] = {}

        self.usual: Function | None = None
        hazards = [*findings.hazards, *facts.hazards]
        is_untouched = not (
            hazards or compiler.options.preserve or compiler.options.decompositions
        )
        count_graph("untouched" if is_untouched else "mended")
        values = [*map(_example_value, findings.replay.inputs)]
        self._floats = [slot for slot, value in enumerate(values) if holds_float(value)]
        self._varying = [
            slot for slot, value in enumerate(values) if is_symbolic(value)
        ]
        if is_untouched:
            self.usual = compiler(graph, examples, needs_watching(findings.replay))
        # A guard that a compiler adds on sizes only counts while Dynamo is waiting.
        elif self._is_boxed or self._varying or self._groups(inputs) == []:
            report(hazards)
            if self._is_boxed or not facts.flattened:
                self.usual = self._mended(findings, inputs, facts.rebased)

    def _look(self, examples: Sequence[Any], groups: Any = ()) -> Findings:
        libraries, is_strict = (
            self._compiler.options.libraries,
            not self._compiler.is_pytorchs,
        )
        return look(self._graph, examples, libraries, groups, is_strict)

    def __call__(self, *arguments: Any) -> Any:
        if not self._is_slow and self.usual is not None:
            addresses = {data_address(arguments[slot]) for slot in self._plain}
            if len(addresses) == len(self._plain):
                return self.usual(*arguments)
        inputs = [*arguments, *self._attributes]
        groups = self._groups(inputs)
        if groups == [] and self.usual is not None:
            return self.usual(*arguments)
        if groups is None:
            return self._graph(*arguments)
        return self._call_special(inputs, groups)

    def _groups(self, inputs: list[Any]) -> list[list[int]] | None:
        """The inputs that have to reach the graph as one flat tensor for each storage.

        None if a write reaches another input that no flat tensor can hold with it.
        """
        slots = [
            *self._plain,
            *(s for s in self._wrappers for _ in inner_tensors(inputs[s])),
        ]
        tensors = [inputs[slot] for slot in self._plain]
        tensors += [t for slot in self._wrappers for t in inner_tensors(inputs[slot])]
        # With fixed sizes, the places decide. An optimizer's stay the same in every step.
        key = [(data_address(t), t.storage_offset()) for t in tensors if is_strided(t)]
        if key == self._last[0] and not self._varying and not self._last[1]:
            return self._last[1]
        groups: Any = shared_groups(inputs, self._plain, self._written, self._is_tied)
        grouped = {slot: group[0] for group in groups for slot in group}
        written = {grouped.get(slot, slot) for slot in self._written}
        if written and reaches_another(
            tensors, [grouped.get(s, s) for s in slots], written
        ):
            groups = None
        else:
            moved = [s for s in self._facts.pinned if inputs[s].storage_offset()]
            alone = self._facts.flattened.union(moved).difference(grouped)
            groups += [[slot] for slot in sorted(alone)]
        self._last = key, groups
        return groups  # type: ignore[no-any-return]

    def _call_special(self, arguments: list[Any], groups: list[list[int]]) -> Any:
        inputs, links = list(arguments), []
        for group in groups:
            is_whole = not self._facts.addressed.isdisjoint(group)
            has_history = not self._rewritten.isdisjoint(group)
            links += link_group(inputs, group, is_whole, has_history)
        described = [*self._varying, *range(len(arguments), len(inputs))]
        key = (
            *links,
            *(_description(inputs[slot]) for slot in described),
            *(inputs[slot].item() for slot in self._floats),
        )
        count = len(arguments) - len(self._attributes)
        if key not in self._special:
            if len(self._special) >= 4 * recompile_limit():
                _warn_of_limit()
                return self._graph(*arguments[:count])
            findings = self._look(arguments[:count], groups)
            report(findings.hazards)
            with compiling_with(new_fake_mode()):
                self._special[key] = self._mended(findings, inputs, None, links)
        return self._special[key](*inputs[:count], extra=inputs[len(arguments) :])

    def _mended(
        self,
        findings: Findings,
        inputs: list[Any],
        rebased: set[int] | None,
        links: Sequence[Link] = (),
    ) -> Function:
        """Without `rebased` it is for one call's sizes, and no input is Dynamo's example."""
        replay, compiler = findings.replay, self._compiler
        session = Session(compiler.options, is_static=rebased is None)
        linked = [link.slot for link in links if link.slot < len(replay.inputs)]
        findings.at_risk |= {replay.aliases[replay.inputs[s]].storage for s in linked}
        storages = Selection(findings, session.selects_all).storages
        selected = {slot for storage in storages for slot in storage.slots}
        count = len(self._graph.graph.find_nodes(op="placeholder"))
        interface, passed = None, list(range(count))
        if (storages and not self._is_boxed) or session.is_static:
            passed += [
                s
                for s in range(count, len(inputs))
                if s in selected or s >= len(replay.inputs)
            ]
            recomputed = {
                s for storage in findings.around.recomputed for s in storage.slots
            }
            sources = {link.source for link in links}.difference(
                link.slot for link in links
            )
            is_differentiated = findings.around.is_differentiated
            copied = (recomputed & selected).difference(linked) | (
                sources if is_differentiated else set()
            )
            numbers = {}
            if session.is_static:
                numbers = {s: x for s, x in enumerate(inputs) if isinstance(x, int)}
                numbers |= {slot: inputs[slot].item() for slot in self._floats}
            interface = Interface(
                len(inputs), passed, links, frozenset(copied), numbers
            )
        rewrite = Rewrite(findings, session, interface)

        mode = fake_mode_of(inputs) or new_fake_mode()
        examples = [inputs[slot] for slot in passed]
        for position, slot in enumerate(passed):
            is_plain = slot in self._plain or slot >= len(replay.inputs)
            is_own = rebased is None or slot in rebased or slot in selected
            if (
                is_plain
                and is_own
                and not self._is_boxed
                and not (rebased is not None and slot in self._floats)
            ):
                is_at_start = (
                    slot not in selected
                    or slot >= len(replay.inputs)
                    or (interface and slot in interface.copied)
                )
                examples[position] = _like(inputs[slot], mode, bool(is_at_start))
        with session.tracing():
            if interface is not None and storages:
                dry_run(rewrite.module(), [as_traced(x, mode) for x in examples], mode)
            results = len(session.epilogue.results) if session.epilogue else None
            with cached_as(compiler.cache_key(), [begin, mend]):
                compiled = compiler(rewrite.module(results), examples, True)
        epilogue, attributes = session.epilogue, self._attributes
        if interface is None:
            return compiled
        copied = interface.copied

        def call(*arguments: Any, extra: Sequence[Any] = ()) -> Any:
            known = [*arguments, *attributes, *extra]
            values = compiled(
                *[_copy(known[s]) if s in copied else known[s] for s in passed]
            )
            return epilogue(known, values) if epilogue else values

        return call


def _copy(tensor: Tensor) -> Tensor:
    with torch.enable_grad():
        return clone_with_strides(tensor)


def _like(real: Tensor, mode: Any, is_at_start: bool) -> Tensor:
    fake = apart(as_traced(real, mode), is_at_start).requires_grad_(real.requires_grad)
    if real.is_leaf:
        return fake
    with mode, torch.inference_mode(False), torch.enable_grad():
        return with_history(fake.detach(), fake)


def _example_value(node: fx.Node) -> Any:
    return node.meta.get("example_value")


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
