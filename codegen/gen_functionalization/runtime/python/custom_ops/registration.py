"""`register()`: put a module's variants and kernels where PyTorch would otherwise fail."""

from __future__ import annotations

import hashlib
import inspect
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from .. import release
from ..compat.bindings import KeySet
from ..compat.compilers import edit_cache_tag
from ..compat.operators import (
    composite_schemas,
    find,
    find_or_none,
    functionalized_names,
    is_defined_as,
)
from ..compat.registrations import kernel_owner
from ..core.context import Context
from ..core.library import Function, Kernel, Library, Variant, name_in
from .compile_rules import CompileRule
from .declared import DeclaredOp, custom_operators
from .definitions import lock, undefine
from .kernels import run_on_wrappers
from .process import Member, join
from .slots import COMPILER_MODE, add_handler
from .tracking import MutationTracker, trackers_of
from .variants import Implementation, define_variant, implementation_of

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

    def _install(self, hand_over: Function | None) -> None:
        library = self._library
        custom = {op.name: op for op in custom_operators(library)}
        _warn_of_other_schemas(library, custom)
        hidden = frozenset(n for n, op in custom.items() if op.is_as_its_schema_says)
        hand_over = hand_over if _holds_all_of_aten(library) else None
        self._undo.callback(join(Member(library, hidden, hand_over)))
        self._define_variants(custom)
        for tracker in trackers_of(library):
            for undo in tracker.install():
                self._undo.callback(undo)
            if isinstance(tracker, MutationTracker) and tracker.op.has_known_types:
                self._define_derivative(tracker.op.functional)
        for op in custom.values():
            self._add_custom(op)
        for op in _aten_mutations(library):
            self._add_kernel(op)
        self._tag_compile_caches()

    def _add_kernel(self, op: DeclaredOp) -> None:
        def kernel(keys: KeySet, args: Any, kwargs: Any) -> Any:
            return run_on_wrappers(op, op.values(args, kwargs))

        # A module that can only refuse an operator gives way to one that can do more.
        is_refusal = op.kernel.kind in ("view", "refusal")
        self._undo.callback(add_handler(op, "Functionalize", kernel, last=is_refusal))

    def _add_custom(self, op: DeclaredOp) -> None:
        kind = op.kernel.kind
        owners = {kernel_owner(op.name, key) for key in ("Functionalize", "Autograd")}
        # A composite without aliases runs on current values, and export may keep it.
        is_pure = kind == "composite" and op.has_known_types
        is_pure = is_pure and not any(a.alias_info for a in op.schema.arguments)
        if is_pure or owners == {"author"}:
            return
        self._add_kernel(op)
        # A rule may say that a marked result is new, which the compiler's mode would undo.
        is_marked = "!" in op.kernel.schema.rpartition(") -> ")[2]
        if kind in ("mutation", "decomposed") and (
            is_marked or not op.kernel.hides_results
        ):
            self._rules.append(rule := CompileRule(op))
            self._undo.callback(add_handler(op, COMPILER_MODE, rule))
            if kind == "mutation" and op.has_known_types:
                self._define(rule.in_place_form.name, rule.in_place_form.ensure_defined)
        if kind == "mutation" and op.has_known_types and op.may_overlap:
            self._define_variant(op.with_layout.variant)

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
                self._define_variant(variant)

    def _define_variant(self, variant: Variant) -> None:
        self._define(variant.name, partial(define_variant, variant))
        self._define_derivative(implementation_of(variant))

    def _define_derivative(self, of: Implementation) -> None:
        self._define(of.derivative.op.name, of.derivative.ensure_defined)

    def _define(self, name: str, define: Callable[[], bool]) -> None:
        """Only whoever defined an operator undoes it."""
        if define():
            self._undo.callback(undefine, name, define)

    def _tag_compile_caches(self) -> None:
        """Their keys leave out kernels, so they would hold graphs traced with others."""
        tag = f"+functionalization.{fingerprint(self._library)}"
        edit_cache_tag(lambda tags: tags + tag)
        self._undo.callback(edit_cache_tag, lambda tags: tags.replace(tag, "", 1))


def register(
    library: Library,
    *,
    export_variants: bool = False,
    hand_over: Function | None = None,
) -> Registration:
    with lock:
        if library not in _active:
            registration = Registration(library)
            try:
                registration._install(hand_over)
            except BaseException:
                registration.undo()
                raise
            _active[library] = registration
        for rule in _active[library]._rules:
            rule.export_variants = export_variants
        return _active[library]


def _holds_all_of_aten(library: Library) -> bool:
    """The Python pass cannot do with a selection. A release adds only a few operators."""
    names = functionalized_names("aten")
    return len(names.difference(library.kernels)) < len(names) / 4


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
        op = DeclaredOp(kernel)
        if op.writes and torch.Tag.inplace_view not in op.overload.tags:
            yield op


def _mutating_composites() -> dict[str, Kernel]:
    """A module has no kernels for these, which PyTorch's pass refuses."""

    def kernel_for(name: str, schema: Any) -> Kernel:
        def decompose(ctx: Context, *values: Any) -> Any:
            return ctx.decompose(find(name), *values)

        return Kernel("composite", str(schema), decompose)

    return {
        name: kernel_for(name, schema)
        for name, schema in composite_schemas("aten").items()
        if schema.is_mutable
    }


@cache
def fingerprint(library: Library) -> str:
    """Of the generated module and its support package."""
    digest = hashlib.sha256()
    functions = (inspect.unwrap(kernel.function) for kernel in library.kernels.values())
    files = {function.__code__.co_filename for function in functions}
    package = Path(release.__file__).parent
    paths = [*map(Path, files), *package.rglob("*.py")]
    for path in sorted(filter(Path.is_file, paths)):
        digest.update(path.read_bytes())
    for kernel in library.kernels.values():
        digest.update(kernel.schema.encode())
    return digest.hexdigest()[:16]
