"""Hand a functional graph to the compiler that the user chose."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import has_free_symbols

from ..compat.whole_graphs import (
    NoAutocast,
    compiling_with,
    is_any_autocast_enabled,
    named_compiler,
    number_in,
    resolve_bits_for_inductor,
)
from . import inductor
from .capture import Plan
from .options import Options
from .tracing import SYMBOLS, fake_like

Function = Callable[..., Any]


class Compiler:
    """`settings` are the `mode` and `options` that torch.compile was given."""

    def __init__(
        self, compiler: str | Function, settings: dict[str, Any], options: Options
    ) -> None:
        self.options, self.takes_fakes = options, isinstance(compiler, str)
        self.is_inductor = compiler == "inductor"
        self.function: Function = (
            named_compiler(compiler, settings)
            if isinstance(compiler, str)
            else functools.partial(compiler, **settings)
        )

    def on_real_tensors(self) -> Compiler:
        """For inputs of a subclass, which the fake ones of the trace are not."""
        other = copy.copy(self)
        other.takes_fakes = other.is_inductor = False
        return other

    def with_writes_handed_on(self, plan: Plan, fake_mode: Any) -> Plan:
        if not self.is_inductor:
            return plan
        return inductor.with_writes_handed_on(plan, self.options, fake_mode)


class CompiledGraph:
    """Compiled on its first call, if not before. It runs without autograd and autocast."""

    def __init__(
        self, graph: fx.GraphModule, compiler: Compiler, fake_mode: Any
    ) -> None:
        self._graph, self._compiler, self._fake_mode = graph, compiler, fake_mode
        self._values = [n.meta["val"] for n in graph.graph.find_nodes(op="placeholder")]
        self.is_symbolic = any(map(_is_symbolic, self._values))
        self._function: Function | None = None

    def compile(self, inputs: Sequence[Any]) -> Function:
        """A user's function gets real tensors, as from Dynamo, unless sizes are symbolic."""
        fake_mode = None
        if self._compiler.takes_fakes or self.is_symbolic:
            fake_mode = self._fake_mode
            inputs = [fake_like(value, fake_mode) for value in self._values]
        else:
            inputs = [i.detach() if isinstance(i, Tensor) else i for i in inputs]
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            NoAutocast(),
            compiling_with(fake_mode),
        ):
            # A compiler may change the graph that it is given.
            module = _copy_of(self._graph)
            if self._compiler.is_inductor:
                resolve_bits_for_inductor(module)
            function = self._compiler.function(module, inputs)
        if not callable(function):
            raise TypeError(
                f"the compiler given to backend() returned {function!r}, not a function"
            )
        if self._compiler.is_inductor:
            function = inductor.WithResultsAsTraced(function, self._graph.graph)
        self._function = function
        return function  # type: ignore[no-any-return]

    def __call__(self, inputs: list[Any]) -> Sequence[Any]:
        function = self._function or torch.compiler.disable(self.compile)(inputs)
        if not (torch.is_grad_enabled() or is_any_autocast_enabled()):
            return function(*inputs)  # type: ignore[no-any-return]
        with torch.no_grad(), NoAutocast():
            return function(*inputs)  # type: ignore[no-any-return]


def _copy_of(module: fx.GraphModule) -> fx.GraphModule:
    graph = fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    return fx.GraphModule(module, graph)


def _is_symbolic(value: Any) -> bool:
    if isinstance(value, Tensor):
        has_number = isinstance(number_in(value), torch.SymFloat)
        return has_number or has_free_symbols(value)
    return isinstance(value, SYMBOLS)
