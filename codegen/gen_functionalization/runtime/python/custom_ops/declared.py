"""A generated kernel, together with the operator that the process has under its name."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from typing import Any

from torch import Tensor

from ..compat.bindings import Overload
from ..compat.compilers import is_auto_functionalized
from ..compat.functorch import lazy_size_tracing
from ..compat.operators import (
    find_or_none,
    is_defined_as,
    parse_schema,
)
from ..core.arguments import tensors_in
from ..core.context import Context
from ..core.library import Kernel, Library, Op, Variant, name_in
from .overlapping import overlap_layout
from .variants import Functional


class DeclaredOp(Op):
    """The operator need not be defined before it is called."""

    def __init__(self, kernel: Kernel, library: Library | None = None) -> None:
        super().__init__(name_in(kernel.schema))
        self.kernel, self._library = kernel, library
        self.view = library.views.get(self.name) if library else None
        self.is_custom = not self.name.startswith("aten::")
        self.is_mutation = not self.view and kernel.kind in ("mutation", "decomposed")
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

    def written_in(self, values: list[Any]) -> list[int]:
        """The positions of the arguments that this call mutates."""
        when = self.kernel.when
        is_quiet = when and not values[self._positions[when]]
        return self.declared_writes if is_quiet else self.writes

    def targets(self, values: list[Any]) -> list[Tensor]:
        return tensors_in([values[at] for at in self.written_in(values)])

    def are_written(self, values: list[Any]) -> list[bool]:
        """For each tensor of the call."""
        written = self.written_in(values)
        return [at in written for at, v in enumerate(values) for _ in tensors_in(v)]

    def hides_writes(self, values: list[Any]) -> bool:
        """Whether this call mutates a tensor that the schema does not mark."""
        declared = tensors_in([values[at] for at in self.declared_writes])
        return len(self.targets(values)) > len(declared)

    @property
    def is_as_its_schema_says(self) -> bool:
        """Whether it is a mutation whose results are what the schema marks."""
        is_marked = "!" in self.kernel.schema and self.kernel.kind != "composite"
        return is_marked and self.view is None and not self.kernel.hides_results

    def is_auto_functionalized(self) -> bool:
        """Whether compile and export can do without us."""
        return self.is_as_its_schema_says and is_auto_functionalized(self.overload)

    @cached_property
    def derived(self) -> Variant | None:
        """Its derived functional form, unless the author has declared one."""
        return self._library.derived_from.get(self.name) if self._library else None

    @cached_property
    def functional(self) -> Functional:
        names = [self.schema.arguments[at].name for at in self.writes]
        schema = self.kernel.schema
        return Functional(self.derived or Variant("functional", schema, schema, names))

    @cached_property
    def with_layout(self) -> Functional:
        return self.functional.with_layout()

    @property
    def may_overlap(self) -> bool:
        """Whether a call can have two tensors."""
        types = "".join(str(argument.type) for argument in self.schema.arguments)
        return types.count("Tensor") > 1 or "List[" in types

    def layout(self, ctx: Context, values: list[Any]) -> list[int]:
        """That of `overlap_layout`. An `overlap` rule says that no call needs one."""
        flags = self.are_written(values)
        if len(flags) < 2 or self.kernel.overlap != "unchecked":
            return []
        with lazy_size_tracing():
            return overlap_layout(ctx, tensors_in(values), flags)


def custom_operators(library: Library) -> Iterator[DeclaredOp]:
    """Those that are not defined yet, and those that are as the module says."""
    for name, kernel in library.kernels.items():
        if not name.startswith("aten::"):
            op = DeclaredOp(kernel, library)
            if op.matches() or find_or_none(name) is None:
                yield op
