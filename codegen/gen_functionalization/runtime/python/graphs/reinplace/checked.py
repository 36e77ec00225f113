"""A re-inplaced GraphModule that is right for any call."""

from __future__ import annotations

import copy
import functools
import inspect
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, GraphModule, Node

from ...compat.fx_graphs import guards_hold, size_guards
from .assumptions import Input, hold
from .normalize import copy_of_module, example


class Check(NamedTuple):
    """`inputs` describes the placeholders at `positions`, then the `attributes`.

    `sizes` are the conditions on symbolic sizes and on numbers, as Python text.
    """

    positions: list[int]
    attributes: list[str]
    inputs: list[Input]
    sizes: str
    functional: GraphModule

    def passes(self, module: GraphModule, args: Sequence[Any]) -> bool:
        flat = module.graph.process_inputs(*args)
        tensors = [flat[position] for position in self.positions]
        tensors += [operator.attrgetter(name)(module) for name in self.attributes]
        return hold(self.inputs, tensors) and guards_hold(self.sizes, flat)


def check_for(module: GraphModule, graph: Graph, inputs: dict[Node, Input]) -> Check:
    """The keys of `inputs` are nodes of `graph`, which is a copy of the module's."""
    placeholders = graph.find_nodes(op="placeholder")
    positions = [i for i, node in enumerate(placeholders) if node in inputs]
    attributes = [node for node in inputs if node.op == "get_attr"]
    nodes = [*(placeholders[i] for i in positions), *attributes]
    numbers = [
        f"L['t{i}'] == {example(node)}"
        for i, node in enumerate(placeholders)
        if node.users and type(example(node)) is int
    ]
    guards = [*numbers, *size_guards(example(placeholders))]
    return Check(
        positions,
        [str(node.target) for node in attributes],
        [inputs[node] for node in nodes],
        " and ".join(guards),
        copy_of_module(module),
    )


class CheckedModule(GraphModule):
    """Runs the functional code for inputs that the new graph was not made for."""

    check: Check | None = None

    def recompile(self) -> Any:
        code = super().recompile()
        in_place = type(self).forward
        signature = inspect.signature(in_place)

        @functools.wraps(in_place)
        def forward(self: CheckedModule, *args: Any, **kwargs: Any) -> Any:
            if self.check is None:
                return in_place(self, *args, **kwargs)
            # The code only: parameters and buffers are this module's own.
            functional = type(self.check.functional).forward
            if torch.compiler.is_dynamo_compiling():
                return functional(self, *args, **kwargs)
            if kwargs or len(args) + 1 != len(signature.parameters):
                bound = signature.bind(self, *args, **kwargs)
                bound.apply_defaults()
                args = bound.args[1:]
            return (in_place if self.check.passes(self, args) else functional)(
                self, *args
            )

        type(self).forward = forward
        return code

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            # The bodies of control flow that only the functional code calls.
            if self.check is None or name.startswith("__"):
                raise
            return getattr(self.check.functional, name)

    def __copy__(self) -> GraphModule:
        return checked(self, self.graph, self.check)

    def __deepcopy__(self, memo: dict[int, Any]) -> GraphModule:
        if self.check is not None:
            memo[id(self.check)] = self.check
        result = super().__deepcopy__(memo)
        result.check = self.check  # type: ignore[assignment]
        return result

    def __reduce__(self) -> Any:
        plain = GraphModule(self, copy.copy(self.graph))
        return _loaded, (plain, self.check)


def checked(
    root: GraphModule, graph: Graph, check: Check | None, name: str = ""
) -> GraphModule:
    module = CheckedModule(root, graph, name or type(root).__name__)
    module.check = check
    module.meta.update(root.meta)
    return module


def _loaded(plain: GraphModule, check: Check | None) -> GraphModule:
    return checked(plain, plain.graph, check)
