"""The `library` of a generated module: the table of kernels, and variants to define."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

from ..compat.bindings import Overload
from ..compat.operators import find_or_none, is_permanent
from ..core.library import PROTOCOL, Kernel, Library, Variant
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


def checked_libraries(library: Library, modules: Any) -> list[ModuleLibrary]:
    """A module's own library, and then those of its `libraries=` argument."""
    listed = [modules] if hasattr(modules, "library") else list(modules)
    for module in listed:
        if not hasattr(getattr(module, "library", None), "kernels"):
            raise TypeError(
                "libraries= takes imported modules that gen-functionalization wrote,"
                f" not {module!r}"
            )
    return [for_the_pass(each) for each in (library, *(m.library for m in listed))]


@cache
def for_the_pass(other: Any) -> ModuleLibrary:
    """The library of any output, with the fields that this release knows."""
    if getattr(other, "protocol", 1) > PROTOCOL:
        own = __name__.partition("_runtime")[0]
        raise RuntimeError(
            f"{own} cannot use a module from a later release of gen-functionalization."
            f" Generate {own} again with that release."
        )
    if type(other) is ModuleLibrary and not other.has_custom_operators:
        return other
    # Protocol 1 may lack these. Its kernels hold their records, so they cannot be copied.
    for view in other.views.values():
        vars(view).setdefault("is_undeclared", False)
    for variant in other.variants.values():
        vars(variant).setdefault("returns", ())
    library = ModuleLibrary(getattr(other, "has_standard_kernels", False))
    library.views, library.variants = other.views, other.variants
    library.partners = other.partners
    library.kernels = {name: Kernel(*each) for name, each in other.kernels.items()}
    return library
