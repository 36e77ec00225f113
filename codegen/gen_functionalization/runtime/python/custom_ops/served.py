"""A generated kernel, together with the operator that the process has under its name."""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from .. import compat
from ..core.arguments import tensors_in
from ..core.library import Kernel, Library, Op

# The C++ of the same output is <name>.cpp or <name>_<shard>.cpp, with <name>_cpp/ beside it.
_NAME = re.escape(__name__.rpartition("_runtime.")[0].rpartition(".")[2])
_OUR_CPP = re.compile(rf"(^|/){_NAME}((_\d+)?\.cpp|_cpp/\w+\.h)$")


def is_from_our_cpp(origin: str) -> bool:
    return bool(_OUR_CPP.search(origin))


class Served(Op):
    """The operator need not be defined before it is called."""

    def __init__(self, name: str, kernel: Kernel) -> None:
        super().__init__(name)
        self.kernel = kernel
        self._matching: compat.Overload | None = None

    def matches(self) -> bool:
        """Whether the operator is defined, with the schema that the kernel was made for."""
        op = compat.find_or_none(self.name)
        if op is not self._matching and compat.is_defined_as(
            self.name, self.kernel.schema
        ):
            self._matching = op
        return op is not None and op is self._matching

    @cached_property
    def schema(self) -> Any:
        return compat.parse_schema(self.kernel.schema)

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

    def targets(self, values: list[Any]) -> list[Tensor]:
        """The tensors that this call mutates."""
        when = self.kernel.when
        is_quiet = when and not values[self._positions[when]]
        positions = self.declared_writes if is_quiet else self.writes
        return tensors_in([values[position] for position in positions])


def custom_operators(library: Library) -> Iterator[Served]:
    """Those that are not defined yet, and those that are as the module says."""
    for name, kernel in library.kernels.items():
        if not name.startswith("aten::"):
            served = Served(name, kernel)
            if served.matches() or compat.find_or_none(name) is None:
                yield served


class Registrations:
    """Kernels for operators of any namespace, to be taken back together."""

    def __init__(self) -> None:
        self._libraries: dict[str, torch.library.Library] = {}

    def library_for(self, name: str) -> torch.library.Library:
        namespace = name.partition("::")[0]
        if namespace not in self._libraries:
            self._libraries[namespace] = torch.library.Library(namespace, "IMPL")
        return self._libraries[namespace]

    def add(
        self, name: str, key: str, kernel: Callable[..., Any], with_keys: bool = False
    ) -> None:
        compat.never_compile(kernel)
        self.library_for(name).impl(name, kernel, key, with_keyset=with_keys)

    def undo(self) -> None:
        while self._libraries:
            compat.destroy(self._libraries.popitem()[1])


def is_from_our_python(origin: str) -> bool:
    """Of this output or another. `Registrations` above makes the libraries."""
    return bool(
        re.search(r"_runtime/(served|custom_ops|custom_ops/served)\.py$", origin)
    )


@contextmanager
def overriding() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered")
        yield
