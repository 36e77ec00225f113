"""The `library` of a generated module: the table of kernels, and variants to define."""

from __future__ import annotations

import re
from functools import cache, wraps
from typing import Any

from ..core.library import PROTOCOL, Function, Kernel, Library, Variant
from .declared import DeclaredOp
from .kernels import run_kernel
from .variants import LazyVariant


class ModuleLibrary(Library):
    def variant(self, *fields: Any, **named: Any) -> Variant:
        variant = LazyVariant(*fields, **named)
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
        own = re.split("[._]runtime", __name__)[0]
        raise RuntimeError(
            f"{own} cannot use a module from a later release of gen-functionalization."
            f" Upgrade to that release. Generate {own} again, if it is your own output."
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
    for op in [DeclaredOp(kernel, library) for kernel in library.kernels.values()]:
        if op.is_custom:
            library.kernels[op.name] = op.kernel._replace(function=_kernel_of(op))
    return library


def _kernel_of(op: DeclaredOp) -> Function:
    return wraps(op.kernel.function)(lambda ctx, *args: run_kernel(op, ctx, *args))
