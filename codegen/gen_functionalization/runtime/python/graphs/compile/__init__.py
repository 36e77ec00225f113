"""`backend`: mend a graph where PyTorch would miscompile it, and leave the rest to PyTorch.

`route` looks for hazards and checks each call. `selection` and `rewrite` put the nodes at risk
under the pass, which `selective` runs inside AOTAutograd's tracing. `edges` and `epilogue` see
to their aliases at the graph's edge. `compilers` hands the graph on.
"""

from __future__ import annotations

import importlib
import operator
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from ...compat.backends import named_backend
from ...custom_ops.module_library import checked_libraries
from ..options import Options
from .compilers import Compiler
from .route import route

Function = Callable[..., Any]


@dataclass
class Backend:
    compiler: str | Function
    options: Options
    keep_input_mutations: bool
    # One for each `mode` and `options` of torch.compile.
    _compilers: list[Compiler] = field(default_factory=list, compare=False, repr=False)

    __name__ = "gen_functionalization"

    def __post_init__(self) -> None:
        if isinstance(self.compiler, str):
            named_backend(self.compiler)
        elif not callable(self.compiler):
            raise TypeError(
                "backend() takes the name of a torch.compile backend, or a function of"
                f" (GraphModule, example_inputs), not {self.compiler!r}"
            )

    def __call__(
        self, graph: fx.GraphModule, example_inputs: Sequence[Any], **settings: Any
    ) -> Function:
        compiler = Compiler(
            self.compiler, settings, self.options, self.keep_input_mutations
        )
        if compiler not in self._compilers:
            self._compilers.append(compiler)
        return route(graph, example_inputs, compiler)

    def reset(self) -> None:
        default = Compiler(self.compiler, {}, self.options, self.keep_input_mutations)
        for compiler in self._compilers or [default]:
            compiler.reset()

    def __hash__(self) -> int:
        return hash((self.options.remove, self.keep_input_mutations))

    def __deepcopy__(self, memo: Any) -> Backend:
        return self

    def __reduce__(self) -> Any:
        """Generated modules and operators go by their names."""
        libraries, remove, decompositions, preserve = self.options
        table = {str(op): function for op, function in (decompositions or {}).items()}
        options = (
            [*map(_module_of, libraries)],
            remove,
            table,
            [*map(str, preserve or ())],
        )
        return _unpickled, (self.compiler, *options, self.keep_input_mutations)


def _module_of(library: Any) -> str:
    kernel = next(iter(library.kernels.values()))
    name: str = kernel.function.__module__
    if name not in sys.modules:
        raise TypeError(
            f"A backend can be pickled only if `import {name}` finds its module"
        )
    return name


def _unpickled(
    compiler: Any, names: list[str], remove: str, table: Any, kept: Any, keeps: bool
) -> Backend:
    def op(name: str) -> Any:
        return operator.attrgetter(name)(torch.ops)

    aten, *others = map(importlib.import_module, names)
    decompositions = {op(name): function for name, function in table.items()}
    libraries = checked_libraries(aten.library, others)
    options = Options(libraries, remove, decompositions or None, tuple(map(op, kept)))
    return Backend(compiler, options, keeps)
