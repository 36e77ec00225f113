"""The `library` of a generated module: the table of kernels, and variants to define."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

from ..compat.bindings import Overload
from ..compat.operators import find_or_none, is_permanent
from ..core.library import Library, Variant
from .tracking import tracked
from .variants import ensure_defined


class LazyVariant(Variant):
    """Defined on first use, if the process lacks it."""

    _checked: Overload | None = None

    @property
    def overload(self) -> Overload:
        op = find_or_none(self.name)
        if op is None or op is not self._checked:
            if op is None or not is_permanent(op):
                op = ensure_defined(self)
            self._checked = op
        return op


class ModuleLibrary(Library):
    def variant(
        self,
        role: str,
        schema: str,
        source: str,
        mutated: Sequence[str] = (),
        reshapes: bool = False,
        returns: Sequence[str] = (),
    ) -> Variant:
        variant = LazyVariant(role, schema, source, mutated, reshapes, returns)
        self.variants[variant.name] = variant
        return variant

    def tracked(self) -> AbstractContextManager[Any]:
        """While it is entered, autograd knows that the custom operators write and alias."""
        return tracked(self)
