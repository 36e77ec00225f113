"""`register()`: put a module's variants and kernels where PyTorch would otherwise fail."""

from __future__ import annotations

import hashlib
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch

from .. import release
from ..compat.bindings import KeySet
from ..compat.compilers import edit_cache_tag
from ..compat.operators import (
    composite_kernel,
    composite_schemas,
    find,
    find_or_none,
    is_defined_as,
)
from ..compat.registrations import LAZY_AUTOGRAD_KEYS, TRANSFORMS_KEY, kernel_owner
from ..compat.wrapper import under_func_functionalize
from ..core.context import Context
from ..core.library import Kernel, Library, name_in
from .compile_rules import CompileRule
from .declared import DeclaredOp, custom_operators, has_lazy_wrapper, in_transform
from .definitions import lock, undefine
from .slots import COMPILER_MODE, Handler, add_handler
from .tracking import MutationTracker, Tracker, trackers_of
from .variants import define_variant, implementation_of

_active: dict[Library, Registration] = {}


class Registration:
    """What `register()` installed. Leaving it as a context manager undoes it."""

    def __init__(self, library: Library) -> None:
        self._library, self._undo = library, ExitStack()
        self._rules: list[CompileRule] = []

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
        library = self._library
        custom = {op.name: op for op in custom_operators(library)}
        _warn_of_other_schemas(library, custom)
        self._define_variants(custom)
        trackers = {tracker.op.name: tracker for tracker in trackers_of(library)}
        for tracker in trackers.values():
            for undo in tracker.install():
                self._undo.callback(undo)
            if isinstance(tracker, MutationTracker) and tracker.op.has_known_types:
                derivative = tracker.functional.derivative
                self._define(derivative.op.name, derivative.ensure_defined)
        for op in custom.values():
            self._add_custom(op, trackers.pop(op.name, None))
        for partner in trackers.values():
            self._add_lazy(partner.op, partner)
        for op in _aten_mutations(library):
            self._add(op, "Functionalize", partial(_on_functionalize_key, op))
        self._tag_compile_caches()

    def _add(self, op: DeclaredOp, key: str, handler: Handler) -> None:
        # A module that can only refuse an operator gives way to one that can do more.
        is_refusal = op.kernel.kind in ("view", "refusal")
        self._undo.callback(add_handler(op, key, handler, last=is_refusal))

    def _add_custom(self, op: DeclaredOp, tracker: Tracker | None) -> None:
        kind = op.kernel.kind
        owners = {kernel_owner(op.name, k) for k in ("Functionalize", "Autograd")}
        if owners == {"author"}:
            return
        if _wants_functionalize_key(op):
            self._add(op, "Functionalize", partial(_on_functionalize_key, op))
        elif kind != "composite":
            self._add(op, TRANSFORMS_KEY, partial(_under_transform, op))
        if kind != "composite":
            self._add_lazy(op, tracker)
        # `auto_functionalized` and the form that stands in for it go by the schema.
        if kind in ("mutation", "decomposed") and not op.hides_results:
            rule = CompileRule(op, export_variants=True)
            self._rules.append(rule)
            self._add(op, COMPILER_MODE, rule)
            if kind == "mutation" and op.has_known_types:
                self._define(rule.in_place_form.name, rule.in_place_form.ensure_defined)

    def _add_lazy(self, op: DeclaredOp, tracker: Tracker | None) -> None:
        for key in LAZY_AUTOGRAD_KEYS:
            self._add(op, key, partial(_on_lazy_device, op, tracker))

    # Cached code calls derived operators by name, so they are defined ahead of their use.

    def _define_variants(self, custom: dict[str, DeclaredOp]) -> None:
        for variant in self._library.variants.values():
            source = name_in(variant.source)
            if source.startswith("aten::"):
                is_lacking = find_or_none(variant.name) is None
                is_wanted = is_lacking and is_defined_as(source, variant.source)
            else:
                is_wanted = source in custom and custom[source].has_known_types
            if is_wanted:
                self._define(variant.name, partial(define_variant, variant))
                derivative = implementation_of(variant).derivative
                self._define(derivative.op.name, derivative.ensure_defined)

    def _define(self, name: str, define: Callable[[], bool]) -> None:
        """Only whoever defined an operator undoes it."""
        if define():
            self._undo.callback(undefine, name, define)

    def _tag_compile_caches(self) -> None:
        """Their keys leave out kernels, so they would hold graphs traced with others."""
        tag = f"+functionalization.{_fingerprint(self._library)}"
        edit_cache_tag(lambda tags: tags + tag)
        self._undo.callback(edit_cache_tag, lambda tags: tags.replace(tag, "", 1))


def register(
    library: Library, *, export_variants: bool = False, hand_over: Any = None
) -> Registration:
    with lock:
        if library not in _active:
            registration = Registration(library)
            try:
                registration._install()
            except BaseException:
                registration.undo()
                raise
            _active[library] = registration
        for rule in _active[library]._rules:
            rule.export_variants = export_variants
        return _active[library]


def _wants_functionalize_key(op: DeclaredOp) -> bool:
    if op.kernel.kind == "composite":
        # One without aliases runs on current values, and export may keep it.
        return not op.has_known_types or any(a.alias_info for a in op.schema.arguments)
    if op.matches():
        return not op.is_auto_functionalized()
    # Until the operator is defined, its tags are not known.
    return op.view is not None or op.hides_results or "!" not in op.kernel.schema


def _on_functionalize_key(op: DeclaredOp, keys: KeySet, args: Any, kwargs: Any) -> Any:
    return op.functionalize(op.values(args, kwargs))


def _under_transform(op: DeclaredOp, keys: KeySet, args: Any, kwargs: Any) -> Any:
    if not (under_func_functionalize() and op.lacks_functionalize_kernel()):
        return NotImplemented
    return in_transform(op.functionalize, op.values(args, kwargs))


def _on_lazy_device(
    op: DeclaredOp, tracker: Tracker | None, keys: KeySet, args: Any, kwargs: Any
) -> Any:
    values = op.values(args, kwargs)
    if not has_lazy_wrapper(values) or composite_kernel(op.overload):
        return NotImplemented
    result = tracker.track(values) if tracker and op.matches() else NotImplemented
    if result is NotImplemented and op.lacks_functionalize_kernel():
        return op.below_autograd(values)
    return result


def _warn_of_other_schemas(library: Library, matching: dict[str, DeclaredOp]) -> None:
    names = {name for name in library.kernels if not name.startswith("aten::")}
    if others := sorted(names - set(matching)):
        warnings.warn(
            f"{len(others)} operators are left out, because they are defined with another"
            f" schema: {', '.join(others[:5])}{', ...' if len(others) > 5 else ''}."
            " Correct the YAML and generate again.",
            stacklevel=5,
        )


def _aten_mutations(library: Library) -> Iterator[DeclaredOp]:
    """Views and storage stay PyTorch's, and so do the composites that export may keep."""
    kernels = {n: k for n, k in library.kernels.items() if n.startswith("aten::")}
    if kernels:
        kernels = _mutating_composites() | kernels
    for name, kernel in kernels.items():
        if name in library.foreign or kernel.kind in ("view", "storage", "plain"):
            continue
        op = DeclaredOp(name, kernel)
        if op.writes and torch.Tag.inplace_view not in op.overload.tags:
            yield op


def _mutating_composites() -> dict[str, Kernel]:
    """A module has no kernels for these, which PyTorch's pass refuses."""

    def kernel_for(name: str, schema: Any) -> Kernel:
        def decompose(ctx: Context, *values: Any) -> Any:
            return ctx.decompose(find(name), *values)

        return Kernel("composite", str(schema), decompose, None, (), "")

    return {
        name: kernel_for(name, schema)
        for name, schema in composite_schemas("aten").items()
        if schema.is_mutable
    }


def _fingerprint(library: Library) -> str:
    """Of the generated module and its support package."""
    digest = hashlib.sha256()
    files = {
        kernel.function.__code__.co_filename for kernel in library.kernels.values()
    }
    package = Path(release.__file__).parent
    paths = [*map(Path, files), *package.rglob("*.py")]
    for path in sorted(filter(Path.is_file, paths)):
        digest.update(path.read_bytes())
    for kernel in library.kernels.values():
        digest.update(kernel.schema.encode())
    return digest.hexdigest()[:16]
