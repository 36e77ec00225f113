"""`backend`: the pass between Dynamo and a compiler."""

from __future__ import annotations

import functools
import operator
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import has_free_symbols

from ..compat.tracing import is_users_wrapper
from ..compat.whole_graphs import (
    fake_mode_of,
    inner_tensors,
    named_compiler,
    new_fake_mode,
    number_in,
    put_number_in,
    recompile_limit,
    storage_address,
    symbolic_context_of,
)
from ..core.geometry import geometry_of
from .calling import Call
from .capture import Capture, Example
from .compilers import Compiler
from .options import Options
from .sharing import Link, link_group, shared_groups
from .tracing import SYMBOLS, fake_at, for_program

Function = Callable[..., Any]


def backend(compiler: str | Function, options: Options) -> Function:
    if isinstance(compiler, str):
        named_compiler(compiler, {})
    elif not callable(compiler):
        raise TypeError(
            "backend() takes the name of a torch.compile backend, or a function of"
            f" (GraphModule, example_inputs), not {compiler!r}"
        )

    def functionalized(
        graph: fx.GraphModule, example_inputs: Sequence[Any], **settings: Any
    ) -> Function:
        return Program(graph, example_inputs, Compiler(compiler, settings, options))

    return functionalized


class Program:
    """One of Dynamo's graphs.

    The usual call has inputs that lie apart, and one compiled graph serves all sizes that
    Dynamo lets through. Any other call gets a graph for its own sizes and offsets.
    """

    def __init__(
        self, graph: fx.GraphModule, examples: Sequence[Any], compiler: Compiler
    ) -> None:
        self._compiler, self._options = compiler, for_program(compiler.options, graph)
        self._graph, self._attributes = _with_attributes_as_inputs(graph)
        inputs = [*examples, *self._attributes]
        self._tensors = [s for s, x in enumerate(inputs) if isinstance(x, Tensor)]
        for slot in self._tensors:
            _check_supported(inputs[slot])
        self._wrappers = [s for s in self._tensors if is_users_wrapper(inputs[s])]
        if self._wrappers:
            self._compiler = compiler.on_real_tensors()
        self._special: dict[Any, Call] = {}
        self._usual: Call | None = None

        fake_mode = fake_mode_of(examples)
        fakes = [
            (
                fake_mode.from_tensor(x, **_as_dynamo_saw(x))
                if isinstance(x, Tensor) and fake_mode
                else x
            )
            for x in inputs
        ]
        self._floats = [s for s in self._tensors if _holds_symbol(fakes[s])]
        self._varying = [
            slot
            for slot, fake in enumerate(fakes)
            if isinstance(fake, (Tensor, *SYMBOLS)) and has_free_symbols(fake)
        ]
        if not (self._varying or self._floats):
            fake_mode, fakes = new_fake_mode(), inputs
        self._trace_usual_call(inputs, fakes, fake_mode)

    def _trace_usual_call(
        self, inputs: list[Any], fakes: list[Any], fake_mode: Any
    ) -> None:
        examples = [
            _example(*pair, fake_mode) for pair in zip(inputs, fakes, strict=True)
        ]
        capture = Capture(self._graph, examples, (), self._options, fake_mode)
        try:
            plan = capture.plan()
        except RuntimeError:
            # The position that the program named may lie in the rest of the real storage.
            if not any(each.storage.is_addressed for each in capture.passed.values()):
                raise
            plan = None
        passed = capture.passed
        self._addressed = {s for s, each in passed.items() if each.storage.is_addressed}
        self._written = {s for s, e in passed.items() if e.storage.written or not plan}
        self._is_differentiated = plan is None or plan.training is not None
        self._offsets = {
            slot: offset
            for slot in self._addressed
            if type(offset := passed[slot].root.geometry.offset) is int
        }
        # Inputs that the graph cannot take as they are.
        self._flattened = {
            slot
            for slot, each in passed.items()
            if each.reaches_outside
            or (plan is None and slot in self._addressed)
            or (slot in self._written and each.root.geometry.overlaps_itself)
            or inputs[slot].is_conj()
            or inputs[slot].is_neg()
        }
        # The compiler has to see a subclass itself, so its sizes cannot be symbolic.
        self._is_always_special = bool(
            self._wrappers and (self._varying or self._floats)
        )
        if plan is not None and not (self._flattened or self._is_always_special):
            self._make_usual = functools.partial(Call, plan, self._compiler, fake_mode)
            # A guard that a compiler adds on sizes only counts while Dynamo is waiting.
            if self._varying or self._floats or not self._groups(inputs):
                self._usual = self._make_usual(inputs)

    def __call__(self, *arguments: Any) -> tuple[Any, ...]:
        inputs = [*arguments, *self._attributes]
        groups = self._groups(inputs)
        if self._wrappers:
            self._check_wrappers(inputs, groups)
        if groups or self._is_always_special:
            return self._call_special(inputs, groups)
        if self._usual is None:
            self._usual = self._make_usual(inputs)
        return self._usual(inputs)

    def _groups(self, inputs: list[Any]) -> list[list[int]]:
        """The inputs that have to reach the graph as one flat tensor for each storage."""
        groups = []
        if self._written:
            is_tied = self._is_differentiated or bool(self._addressed)
            groups = shared_groups(inputs, self._tensors, self._written, is_tied)
        if self._flattened or self._offsets:
            moved = [
                s for s, o in self._offsets.items() if inputs[s].storage_offset() != o
            ]
            alone = self._flattened.union(moved).difference(*groups)
            groups += [[slot] for slot in sorted(alone)]
        return groups

    def _check_wrappers(self, inputs: list[Any], groups: list[list[int]]) -> None:
        """Where the data of a subclass lies is its own business."""
        users: dict[int, set[int]] = {}
        for slot in self._tensors if self._written else ():
            for tensor in inner_tensors(inputs[slot]):
                users.setdefault(storage_address(tensor), set()).add(slot)
        shared = [g for g in users.values() if len(g) > 1 and g & self._written]
        for slot in set(self._wrappers) & set().union(*shared, *groups):
            raise NotImplementedError(
                f"functionalize: an input is a {type(inputs[slot]).__name__}, and the compiled"
                " graph reaches its memory through another input or by position. Pass a"
                " clone(), or take the views inside."
            )

    def _call_special(
        self, arguments: list[Any], groups: list[list[int]]
    ) -> tuple[Any, ...]:
        inputs = list(arguments)
        links: list[Link] = []
        for group in groups:
            is_whole = not self._addressed.isdisjoint(group)
            links += link_group(inputs, group, is_whole, self._is_differentiated)
        described = [*self._varying, *range(len(arguments), len(inputs))]
        key = (
            *links,
            *(_description(inputs[slot]) for slot in described),
            *(inputs[slot].item() for slot in self._floats),
        )
        if key not in self._special:
            if len(self._special) >= _special_limit():
                _warn_of_limit()
                return tuple(self._graph(*arguments))
            self._special[key] = self._trace_special_call(inputs, links)
        return self._special[key](inputs)

    def _trace_special_call(self, inputs: list[Any], links: list[Link]) -> Call:
        fake_mode = new_fake_mode()
        examples = [_example(x, x, fake_mode) for x in inputs]
        for slot in self._floats:
            put_number_in(examples[slot].value, inputs[slot].item())
        for flat in {link.source for link in links if not link.is_view}:
            geometry = geometry_of(inputs[flat])
            packed = geometry.reshaped(geometry.size, geometry.stride, 0)
            examples[flat] = Example(fake_at(packed, inputs[flat].device, fake_mode))
        plan = Capture(self._graph, examples, links, self._options, fake_mode).plan()
        return Call(plan, self._compiler, fake_mode, inputs)


def _special_limit() -> int:
    return 4 * recompile_limit()


def _warn_of_limit() -> None:
    warnings.warn(
        f"functionalize: a compiled graph has met {_special_limit()} different ways for its"
        " inputs to share memory, so further ones run in eager. Pass their base and take"
        " the views inside, or raise torch._dynamo.config.recompile_limit.",
        stacklevel=2,
    )


def _description(item: Any) -> Any:
    if not isinstance(item, Tensor):
        return item
    return item.shape, item.stride(), item.dtype, item.requires_grad, item.is_leaf


def _as_dynamo_saw(tensor: Tensor) -> dict[str, Any]:
    context = symbolic_context_of(tensor)
    if context is None:
        return {"static_shapes": True}
    return {"symbolic_context": context, "source": context.tensor_source}


def _holds_symbol(fake: Tensor) -> bool:
    return isinstance(number_in(fake), torch.SymFloat)


def _example(real: Any, like: Any, fake_mode: Any) -> Example:
    """`like` has the sizes to trace with."""
    if not isinstance(real, Tensor):
        return Example(like)
    fake = fake_at(geometry_of(like), real.device, fake_mode)
    if _holds_symbol(like):
        put_number_in(fake, number_in(like))
    return Example(fake, real.requires_grad, real.is_leaf)


def _check_supported(tensor: Tensor) -> None:
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise NotImplementedError(
            "functionalize: backend() takes dense tensors, and an input is sparse or nested."
            " Keep that code out of the graph, with torch.compiler.disable."
        )


def _with_attributes_as_inputs(
    module: fx.GraphModule,
) -> tuple[fx.GraphModule, list[Tensor]]:
    """Dynamo leaves a tensor on the module where it knows that it never changes."""
    found = {
        node.target: value
        for node in module.graph.find_nodes(op="get_attr")
        if isinstance(value := operator.attrgetter(node.target)(module), Tensor)
    }
    if not found:
        return module, []
    graph, copies = fx.Graph(), {}
    for node in module.graph.find_nodes(op="placeholder"):
        copies[node] = graph.node_copy(node)
    lifted = {name: graph.placeholder(f"attribute_{i}") for i, name in enumerate(found)}
    for node in module.graph.find_nodes(op="get_attr"):
        if node.target in lifted:
            copies[node] = lifted[node.target]
    graph.output(graph.graph_copy(module.graph, copies))
    return fx.GraphModule(module, graph), list(found.values())
