"""`register()`: put a module's variants and kernels on the dispatcher."""

from __future__ import annotations

import hashlib
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .. import compat
from ..core.arguments import tensors_in
from ..core.checks import Unsupported
from ..core.library import Kernel, Library, name_in
from ..wrapper.context import WrapperContext
from .compile_rules import Rule
from .definitions import lock, undefine
from .served import (
    Registrations,
    Served,
    custom_operators,
    is_from_our_cpp,
    is_from_our_python,
    overriding,
)
from .tracking import MutationTracker, tracked
from .variants import define_variant, implementation_of, require_schema

_PYTORCHS_KERNELS = re.compile(r"/RegisterFunctionalization_\d+\.cpp$")

_context = WrapperContext()
_active: dict[Library, Registration] = {}


class Registration:
    """What `register()` installed. Leaving it as a context manager undoes it."""

    def __init__(self, library: Library) -> None:
        self._library, self._undo = library, ExitStack()

    def undo(self) -> None:
        with lock:
            if _active.get(self._library) is self:
                del _active[self._library]
            self._undo.close()

    def __enter__(self) -> Registration:
        return self

    def __exit__(self, *error: object) -> None:
        self.undo()

    def _install(self) -> None:
        library, registrations = self._library, Registrations()
        custom = list(custom_operators(library))
        _warn_of_other_schemas(library, custom)
        aten = list(_aten_mutations(library))
        self._define_variants({served.name for served in custom})
        self._undo.callback(registrations.undo)
        with overriding():
            for served in (*filter(_needs_kernel, custom), *aten):
                origin = compat.kernel_origin(served.name, "Functionalize")
                if origin is None or _may_replace(served, origin):
                    registrations.add(served.name, "Functionalize", _kernel(served))
        for served in custom:
            self._add_compile_rule(served, registrations)
        for tracker in self._undo.enter_context(tracked(library)).trackers:
            if isinstance(tracker, MutationTracker):
                self._define_derivative(tracker)
        self._tag_compile_caches()

    # Cached code calls derived operators by name, so they are defined ahead of their use.

    def _define_variants(self, custom: set[str]) -> None:
        for variant in self._library.variants.values():
            source = name_in(variant.source)
            if source.startswith("aten::"):
                is_lacking = compat.find_or_none(variant.name) is None
                is_wanted = is_lacking and compat.is_defined_as(source, variant.source)
            else:
                is_wanted = source in custom and _is_known(variant.source)
            if is_wanted:
                self._define(variant.name, partial(define_variant, variant))
                derivative = implementation_of(variant).derivative
                self._define(derivative.op.name, derivative.ensure_defined)

    def _define_derivative(self, tracker: MutationTracker) -> None:
        if _is_known(tracker.served.kernel.schema):
            derivative = tracker.functional.derivative
            self._define(derivative.op.name, derivative.ensure_defined)

    def _define(self, name: str, define: Callable[[], bool]) -> None:
        """Only whoever defined an operator undoes it."""
        if define():
            self._undo.callback(undefine, name, define)

    def _add_compile_rule(self, served: Served, registrations: Registrations) -> None:
        name, kind, mode = served.name, served.kernel.kind, compat.CompilerMode
        origin = compat.kernel_origin(name, "Functionalize") or ""
        is_ours = is_from_our_python(origin) or is_from_our_cpp(origin)
        if kind not in ("mutation", "decomposed") or not is_ours:
            return
        # PyTorch's own wrapper for mutations goes by the schema.
        if served.kernel.hides_results or compat.has_dispatch_rule(name, mode):
            return
        rule, library = Rule(served), registrations.library_for(name)
        torch.library.register_torch_dispatch(name, mode, rule, lib=library)
        if kind == "mutation" and _is_known(served.kernel.schema):
            self._define(rule.twin.name, rule.twin.ensure_defined)

    def _tag_compile_caches(self) -> None:
        """Their keys leave out kernels, so a graph traced with others would be served."""
        tag = f"+functionalization.{_fingerprint(self._library)}"
        compat.edit_cache_tag(lambda tags: tags + tag)
        self._undo.callback(
            compat.edit_cache_tag, lambda tags: tags.replace(tag, "", 1)
        )


def register(library: Library) -> Registration:
    with lock:
        if library not in _active:
            registration = Registration(library)
            try:
                registration._install()
            except BaseException:
                registration.undo()
                raise
            _active[library] = registration
        return _active[library]


def _needs_kernel(served: Served) -> bool:
    """A composite without aliases runs on current values, and export may keep it."""
    if served.kernel.kind != "composite" or not _is_known(served.kernel.schema):
        return True
    return any(argument.alias_info for argument in served.schema.arguments)


def _may_replace(served: Served, origin: str) -> bool:
    """Modules for the same operators stack, so that each can be undone on its own."""
    if is_from_our_python(origin):
        return served.kernel.kind not in ("view", "refusal")
    return bool(_PYTORCHS_KERNELS.search(origin))


def _is_known(schema: str) -> bool:
    """A custom class may be registered later. What needs it is defined on first use."""
    try:
        compat.parse_schema(schema)
    except RuntimeError:
        return False
    return True


def _warn_of_other_schemas(library: Library, matching: list[Served]) -> None:
    names = {name for name in library.kernels if not name.startswith("aten::")}
    if others := sorted(names - {served.name for served in matching}):
        warnings.warn(
            f"{len(others)} operators are left out, because they are defined with another"
            f" schema: {', '.join(others[:5])}{', ...' if len(others) > 5 else ''}."
            " Correct the YAML and generate again.",
            stacklevel=6,
        )


def _aten_mutations(library: Library) -> Iterator[Served]:
    """Views and storage stay PyTorch's, and so do the composites that export may keep."""
    kernels = {n: k for n, k in library.kernels.items() if n.startswith("aten::")}
    if kernels:
        kernels = _mutating_composites() | kernels
    for name, kernel in kernels.items():
        if name in library.foreign or kernel.kind in ("view", "storage", "plain"):
            continue
        served = Served(name, kernel)
        if served.writes and torch.Tag.inplace_view not in served.overload.tags:
            yield served


def _mutating_composites() -> dict[str, Kernel]:
    """A module has no kernels for these, which PyTorch's pass refuses."""

    def kernel_for(name: str, schema: Any) -> Kernel:
        def decompose(ctx: WrapperContext, *values: Any) -> Any:
            return ctx.decompose(compat.find(name), *values)

        return Kernel("composite", str(schema), decompose, None, (), "")

    return {
        name: kernel_for(name, schema)
        for name, schema in compat.composite_schemas("aten").items()
        if schema.is_mutable
    }


def _kernel(served: Served) -> Callable[..., Any]:
    def functionalize(*args: Any, **kwargs: Any) -> Any:
        op = served.overload
        tensors = tensors_in((args, kwargs))
        wrappers = [t for t in tensors if compat.is_functional_wrapper(t)]
        if not served.matches():
            require_schema(op, served.kernel.schema)
        values = list(served.signature.flatten(args, kwargs))
        values = _numbers_as_tensors(served, values, tensors)
        if tensors and not wrappers:
            with compat.below_functionalization():
                return served(*values)
        if _writes_to_host(served.targets(values), wrappers):
            return _context.compute(op, *args, **kwargs)
        try:
            if served.kernel.kind == "view" and compat.composite_kernel(op):
                return _context.decompose(op, *values)
            return served.kernel.function(_context, *values)
        except Unsupported as why:
            raise why.naming(served.name) from None

    return functionalize


def _writes_to_host(targets: list[Tensor], wrappers: list[Tensor]) -> bool:
    """Copying out of a lazy device is how its values reach ordinary tensors."""
    if not targets or any(map(compat.is_functional_wrapper, targets)):
        return False
    return all(map(compat.is_on_lazy_device, wrappers))


def _numbers_as_tensors(
    served: Served, values: list[Any], tensors: list[Tensor]
) -> list[Any]:
    """A number that C++ wrapped reaches Python bare, and few operators take it back."""
    if not tensors or compat.takes_numbers_as_tensors(served.overload):
        return values

    def restored(value: Any, argument: Any) -> Any:
        if str(argument.type) != "Tensor" or not isinstance(
            value, int | float | complex
        ):
            return value
        with compat.below_functionalization():
            dtype = torch.result_type(tensors[0], value)
            return torch.scalar_tensor(value, dtype=dtype)

    return list(map(restored, values, served.schema.arguments))


def _fingerprint(library: Library) -> str:
    """Of the generated module and its support package."""
    digest = hashlib.sha256()
    files = {
        kernel.function.__code__.co_filename for kernel in library.kernels.values()
    }
    paths = [*map(Path, files), *Path(__file__).parents[1].rglob("*.py")]
    for path in sorted(filter(Path.is_file, paths), key=lambda path: path.name):
        digest.update(path.read_bytes())
    for kernel in library.kernels.values():
        digest.update(kernel.schema.encode())
    return digest.hexdigest()[:16]
