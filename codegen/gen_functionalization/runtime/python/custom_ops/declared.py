"""A generated kernel, together with the operator that the process has under its name."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ..compat.autograd import below_autograd
from ..compat.bindings import Overload
from ..compat.compilers import is_auto_functionalized
from ..compat.functorch import is_functional_wrapper
from ..compat.operators import (
    composite_kernel,
    find_or_none,
    has_kernel,
    is_defined_as,
    parse_schema,
    takes_numbers_as_tensors,
)
from ..compat.registrations import inside_transform
from ..compat.wrapper import below_functionalization, is_on_lazy_device
from ..core.arguments import tensors_in, with_tensors
from ..core.checks import Unsupported
from ..core.library import Kernel, Library, Op, View
from ..wrapper.context import WrapperContext
from .variants import require_schema


class DeclaredOp(Op):
    """The operator need not be defined before it is called. `view` is its record, if any."""

    def __init__(self, name: str, kernel: Kernel, view: View | None = None) -> None:
        super().__init__(name)
        self.kernel, self.view = kernel, view
        self.hides_results = kernel.hides_results
        self._matching: Overload | None = None

    def matches(self) -> bool:
        """Whether the operator is defined, with the schema that the kernel was made for."""
        op = find_or_none(self.name)
        if op is not self._matching and is_defined_as(self.name, self.kernel.schema):
            self._matching = op
        return op is not None and op is self._matching

    @cached_property
    def schema(self) -> Any:
        return parse_schema(self.kernel.schema)

    @property
    def has_known_types(self) -> bool:
        """A custom class may be registered later."""
        try:
            return self.schema is not None
        except RuntimeError:
            return False

    @cached_property
    def _positions(self) -> dict[str, int]:
        return {a.name: position for position, a in enumerate(self.schema.arguments)}

    @cached_property
    def declared_writes(self) -> list[int]:
        return [
            position
            for position, argument in enumerate(self.schema.arguments)
            if argument.is_write and "Tensor" in str(argument.type)
        ]

    @cached_property
    def writes(self) -> list[int]:
        """The positions of all arguments that some call mutates."""
        hidden = [self._positions[name] for name in self.kernel.hidden]
        return sorted({*self.declared_writes, *hidden})

    def values(self, args: Any, kwargs: Any) -> list[Any]:
        return list(self.signature.flatten(tuple(args), kwargs))

    def targets(self, values: list[Any]) -> list[Tensor]:
        """The tensors that this call mutates."""
        when = self.kernel.when
        is_quiet = when and not values[self._positions[when]]
        positions = self.declared_writes if is_quiet else self.writes
        return tensors_in([values[position] for position in positions])

    def hides_writes(self, values: list[Any]) -> bool:
        """Whether this call mutates a tensor that the schema does not mark."""
        declared = tensors_in([values[at] for at in self.declared_writes])
        return len(self.targets(values)) > len(declared)

    def is_auto_functionalized(self) -> bool:
        """Whether compile and export can do without us, which a Functionalize kernel ends."""
        is_mutation = self.view is None and not self.hides_results
        return is_mutation and is_auto_functionalized(self.overload)

    def lacks_functionalize_kernel(self) -> bool:
        """Without one, PyTorch refuses a mutation on its wrappers."""
        op = self.overload
        return op._schema.is_mutable and not has_kernel(op, "Functionalize")

    def functionalize(self, values: list[Any]) -> Any:
        """Run the kernel on PyTorch's wrappers, as a Functionalize kernel does."""
        op, tensors, context = self.overload, tensors_in(values), WrapperContext()
        wrappers = [t for t in tensors if is_functional_wrapper(t)]
        if not self.matches():
            require_schema(op, self.kernel.schema)
        values = self._numbers_as_tensors(values, tensors)
        if tensors and not wrappers:
            with below_functionalization():
                return self(*values)
        if _writes_to_host(self.targets(values), wrappers):
            args, kwargs = self.signature.split(values)
            return context.compute(op, *args, **kwargs)
        if self.kernel.kind == "view" and composite_kernel(op):
            return context.decompose(op, *values)
        return self.run_kernel(context, values)

    def run_kernel(self, context: WrapperContext, values: list[Any]) -> Any:
        try:
            return self.kernel.function(context, *values)
        except Unsupported as why:
            raise why.naming(self.name) from None

    def below_autograd(self, values: list[Any]) -> Any:
        """A lazy tensor would meet PyTorch's refusal next, so it gets the kernel here."""
        with below_autograd():
            if has_lazy_wrapper(values) and self.lacks_functionalize_kernel():
                return self.functionalize(values)
            return self(*values)

    def _numbers_as_tensors(
        self, values: list[Any], tensors: list[Tensor]
    ) -> list[Any]:
        """A number that C++ wrapped reaches Python bare, and few operators take it back."""
        if not tensors or takes_numbers_as_tensors(self.overload):
            return values

        def restored(value: Any, argument: Any) -> Any:
            is_number = isinstance(value, int | float | complex)
            if not is_number or str(argument.type) != "Tensor":
                return value
            with below_functionalization():
                dtype = torch.result_type(tensors[0], value)
                return torch.scalar_tensor(value, dtype=dtype)

        return list(map(restored, values, self.schema.arguments))


def custom_operators(library: Library) -> Iterator[DeclaredOp]:
    """Those that are not defined yet, and those that are as the module says."""
    for name, kernel in library.kernels.items():
        if not name.startswith("aten::"):
            op = DeclaredOp(name, kernel, library.views.get(name))
            if op.matches() or find_or_none(name) is None:
                yield op


def has_lazy_wrapper(values: list[Any]) -> bool:
    return any(
        is_on_lazy_device(tensor) and is_functional_wrapper(tensor)
        for tensor in tensors_in(values)
    )


def in_transform(function: Callable[[list[Any]], Any], values: list[Any]) -> Any:
    """`function(values)`, as the kernel of the transform that comes next."""
    results: Any = NotImplemented

    def run(tensors: list[Tensor]) -> list[Tensor]:
        nonlocal results
        results = function(with_tensors(values, tensors))
        return tensors_in(results)

    inside_transform(run, tensors_in(values))
    return results


def _writes_to_host(targets: list[Tensor], wrappers: list[Tensor]) -> bool:
    """Copying out of a lazy device is how its values reach ordinary tensors."""
    if not targets or any(map(is_functional_wrapper, targets)):
        return False
    return all(map(is_on_lazy_device, wrappers))
