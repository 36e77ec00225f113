"""A re-inplaced GraphModule that is right for any call."""

from __future__ import annotations

import copy
import functools
import inspect
import operator
from typing import Any, NamedTuple

from torch.fx import GraphModule

from .assumptions import Input, hold


class Check(NamedTuple):
    """`inputs` describes the placeholders at `positions`, then the `attributes`."""

    positions: list[int]
    attributes: list[str]
    inputs: list[Input]
    functional: GraphModule

    def passes(self, module: GraphModule, args: tuple[Any, ...]) -> bool:
        flat = module.graph.process_inputs(*args)
        tensors = [flat[position] for position in self.positions]
        tensors += [operator.attrgetter(name)(module) for name in self.attributes]
        return hold(self.inputs, tensors)


class CheckedModule(GraphModule):
    """Runs the functional code for inputs that the new graph was not made for."""

    check: Check | None = None

    def recompile(self) -> Any:
        code = super().recompile()
        in_place = type(self).forward
        signature = inspect.signature(in_place)

        @functools.wraps(in_place)
        def forward(self: CheckedModule, *args: Any, **kwargs: Any) -> Any:
            if kwargs or len(args) + 1 < len(signature.parameters):
                bound = signature.bind(self, *args, **kwargs)
                bound.apply_defaults()
                args = bound.args[1:]
            if self.check is None or self.check.passes(self, args):
                return in_place(self, *args)
            # The code only: parameters and buffers are this module's own.
            return type(self.check.functional).forward(self, *args)

        type(self).forward = forward  # type: ignore[method-assign]
        return code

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


def checked(root: GraphModule, graph: Any, check: Check | None) -> GraphModule:
    module = CheckedModule(root, graph, type(root).__name__)
    module.check = check
    module.meta.update(root.meta)
    return module


def _loaded(plain: GraphModule, check: Check | None) -> GraphModule:
    return checked(plain, plain.graph, check)
