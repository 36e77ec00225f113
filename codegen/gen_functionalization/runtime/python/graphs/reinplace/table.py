"""The generated tables, turned round: from what a functional graph calls to what it replaced."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

from ...core.library import Library, View, is_copy_only, name_in

# Its inverse is a kernel of the runtime, so its record names no operator.
_WINDOW, _WINDOW_SCATTER = "aten::as_strided", "aten::as_strided_scatter"


class Table:
    """Operators go by name, so that none is looked up or defined before a graph calls it."""

    def __init__(self, libraries: Sequence[Library]) -> None:
        self.views: dict[str, View] = {}
        self.copies: dict[str, View] = {}
        self.scatters: dict[str, View] = {}
        self.mutations: dict[str, str] = {}
        # For a mutation: the argument that a rule says each of its results is, or "".
        self.returns: dict[str, Sequence[str]] = {}
        # Operators that write to arguments although their schemas do not say so.
        self.hidden: dict[str, tuple[Sequence[str], str]] = {}
        # Operators whose schemas do not say which results are arguments or views.
        self.unreliable: set[str] = set()
        self._on_storage: set[str] = set()
        for library in libraries:
            self._add_views(library)
            self._add_kernels(library)
        if _WINDOW in self.views:
            self.scatters[_WINDOW_SCATTER] = self.views[_WINDOW]

    def _add_views(self, library: Library) -> None:
        for name, view in library.views.items():
            kernel = library.kernels.get(name)
            if is_copy_only(view) or view.inverse == "none" or name in library.foreign:
                continue
            if kernel is not None and kernel.kind == "storage":
                continue
            self.views[name] = self.copies[view.copy.name] = view
            if view.inverse == "scatter":
                self.scatters[view.inverse_op.name] = view

    def _add_kernels(self, library: Library) -> None:
        for name, kernel in library.kernels.items():
            partner = kernel.partner
            if kernel.hides_results:
                self.unreliable.add(name)
            elif kernel.kind == "storage":
                self._on_storage.add(_family(name))
            elif kernel.hidden:
                self.hidden[name] = kernel.hidden, kernel.when
            elif kernel.kind == "view" and partner in self.views:
                self.views[name] = self.views[partner]
            elif kernel.kind == "mutation" and partner and name not in library.foreign:
                self.mutations.setdefault(partner, name)
        for name, variant in library.variants.items():
            source = name_in(variant.source)
            # A graph would drop a call whose schema hides its write.
            if variant.role == "functional" and not library.kernels[source].hidden:
                self.mutations.setdefault(name, source)
                self.returns[source] = variant.returns

    def view_in(self, name: str) -> View | None:
        """The view that an operator is, or is the copying form of."""
        return self.views.get(name) or self.copies.get(name)

    def acts_on_storage(self, name: str) -> bool:
        """Also true of the out-of-place forms of such operators."""
        return _family(name) in self._on_storage


def _family(name: str) -> str:
    return name.partition(".")[0].removesuffix("_")


table_for = lru_cache(maxsize=16)(Table)
