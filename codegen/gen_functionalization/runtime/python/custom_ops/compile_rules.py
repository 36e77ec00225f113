"""Keep custom mutations in place under torch.compile.

Inductor undoes the copies of an operator that `auto_functionalized` wraps, but PyTorch
wraps none that has a Functionalize kernel. So a twin without one stands in for it.
"""

from __future__ import annotations

import keyword
from functools import cached_property
from typing import Any

import torch

from .. import compat
from ..compat import Overload, surely
from ..core.arguments import as_list, as_result, map_tensors, returned_arguments
from ..core.checks import Unsupported
from ..core.library import Op
from ..wrapper.context import WrapperContext
from .definitions import (
    define,
    derived_name,
    inherited_tags,
    is_defined,
    lock,
    taking_values,
)
from .served import Served, is_from_our_cpp, is_from_our_python
from .variants import check_returned, needs_fake_call


class Twin(Op):
    """Declares every write, and returns only the fresh results."""

    def __init__(self, served: Served) -> None:
        super().__init__(derived_name(served.name, "twin"))
        self._served = served

    @cached_property
    def returned(self) -> list[int | None]:
        return returned_arguments(self._served.schema)

    @cached_property
    def _fresh(self) -> list[int]:
        returns = self._served.schema.returns
        return [
            index
            for index, at in enumerate(self.returned)
            if at is None and str(returns[index].type) != "NoneType"
        ]

    @cached_property
    def is_possible(self) -> bool:
        """`auto_functionalized` takes no other results than single tensors."""
        returns = self._served.schema.returns
        return all(str(returns[i].type) == "Tensor" for i in self._fresh)

    @cached_property
    def _schema(self) -> str:
        served = self._served
        arguments = compat.numbered_arguments(served.schema, served.writes)
        returns = ", ".join("Tensor" for _ in self._fresh)
        return f"{self.name}({', '.join(arguments)}) -> ({returns})"

    def ensure_defined(self) -> bool:
        """Whether this call defined it."""
        served = self._served
        with lock:
            if not self.is_possible or is_defined(self._schema):
                return False
            tags = inherited_tags(served.name)
            library = define(self._schema, tags)
            compute = taking_values(self, self._compute)
            if not self._inductor_can_call_operator():
                library.impl(self.name, compute, "CompositeExplicitAutograd")
                fake = taking_values(self, self._fake)
                torch.library.register_fake(self.name, fake, lib=library)
            else:
                # Inductor's code then calls the operator itself, with no Python between.
                library.impl(self.name, compute, "CompositeImplicitAutograd")
            return True

    def _inductor_can_call_operator(self) -> bool:
        served = self._served
        arguments = served.schema.arguments
        annotated = [i for i, argument in enumerate(arguments) if argument.alias_info]
        return (
            annotated == served.declared_writes == served.writes
            and all(at is None for at in self.returned)
            and not any(keyword.iskeyword(argument.name) for argument in arguments)
        )

    def _compute(self, values: list[Any]) -> Any:
        served = self._served
        targets = served.targets(values)
        shapes = [target.shape for target in targets]
        returns = as_list(served.overload, served(*values))
        check_returned(served.name, returns, self.returned, values)
        if any(t.shape != shape for t, shape in zip(targets, shapes, strict=True)):
            raise RuntimeError(
                f"{served.name} resizes a tensor that has elements, which torch.compile"
                " cannot follow. Pass one of the right shape, or an empty one."
            )
        return as_result([returns[index] for index in self._fresh])

    def _fake(self, values: list[Any]) -> Any:
        if needs_fake_call(self._served.overload, self.returned, is_empty=False):
            return self._compute(values)
        return None

    def call(self, mode: Any, values: list[Any]) -> Any:
        """The operator's own returns."""
        self.ensure_defined()
        results = compat.auto_functionalize(mode, self.overload, values)
        fresh = dict(zip(self._fresh, as_list(self.overload, results), strict=True))
        return as_result(
            [
                fresh.get(index) if at is None else values[at]
                for index, at in enumerate(self.returned)
            ]
        )


class _ModeContext(WrapperContext):
    """Runs a kernel on the compiler's tensors, each of which holds a wrapper."""

    def __init__(self, mode: Any) -> None:
        self._mode = mode

    def call(self, op: Overload, /, *args: Any, **kwargs: Any) -> Any:
        with self._mode:
            return op(*args, **kwargs)

    def assign(
        self, targets: Any, results: Any, dtype: str, resizes: bool = False
    ) -> None:
        targets, results = map_tensors(_inner, (targets, results))
        super().assign(targets, results, dtype, resizes)


def _inner(tensor: torch.Tensor) -> torch.Tensor:
    wrapper = compat.wrapper_in(tensor)
    return tensor if wrapper is None else wrapper


class Rule:
    """What the compiler's FunctionalTensorMode does with one operator."""

    def __init__(self, served: Served) -> None:
        self.served, self.twin = served, Twin(served)

    def __call__(
        self, mode: Any, op: Overload, types: Any, args: Any, kwargs: Any
    ) -> Any:
        is_compiled = all(kind is compat.CompilerTensor for kind in types)
        if not (is_compiled and self._applies(op)):
            return mode.__torch_dispatch__(op, types, args, kwargs)
        served = self.served
        values = list(served.signature.flatten(tuple(args), kwargs))
        try:
            result = self._call(mode, values)
        except Unsupported as why:
            raise why.naming(served.name) from None
        if result is NotImplemented:
            result = mode.__torch_dispatch__(op, types, args, kwargs)
        # The compiler would take the write for one under no_grad, and drop its gradient.
        if compat.is_inside_function_forward():
            for target in served.targets(values):
                compat.count_recorded_write(target)
        return result

    def _applies(self, op: Overload) -> bool:
        """The author may have registered kernels since."""
        origin = compat.kernel_origin(self.served.name, "Functionalize") or ""
        is_ours = is_from_our_python(origin) or is_from_our_cpp(origin)
        return is_ours and self.served.matches() and not compat.composite_kernel(op)

    def _call(self, mode: Any, values: list[Any]) -> Any:
        """NotImplemented leaves the call to the mode, which runs the kernel."""
        kernel = self.served.kernel
        if kernel.decomposition is not None:
            with mode:
                return kernel.decomposition(*values)
        if self._stays_in_place(values):
            return self.twin.call(mode, values)
        # The mode refuses an operator that returns both fresh and aliased tensors.
        # It would also return None for an absent argument, in place of the fresh tensor.
        given = [values[at] for at in self.twin.returned if at is not None]
        is_mixed = 0 < len(given) < len(self.twin.returned)
        if not is_mixed and all(value is not None for value in given):
            return NotImplemented
        return kernel.function(_ModeContext(mode), *values)

    def _stays_in_place(self, values: list[Any]) -> bool:
        """An exported graph holds the variant, and an empty target may be resized."""
        targets = self.served.targets(values)
        lists = [values[at] for at in self.served.writes if type(values[at]) is list]
        if any(item is None for items in lists for item in items):
            return False  # auto_functionalized fails on it
        if any(at is not None and values[at] is None for at in self.twin.returned):
            return False  # it returns a fresh tensor in place of that argument
        if not targets or not self.twin.is_possible or torch.compiler.is_exporting():
            return False
        return all(
            isinstance(target, compat.CompilerTensor)
            and not compat.has_symbolic_start(target)
            and not (self._may_resize and surely(target.numel() == 0))
            for target in targets
        )

    @property
    def _may_resize(self) -> bool:
        return needs_fake_call(self.served.overload, self.twin.returned, is_empty=True)
