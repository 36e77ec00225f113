"""Run the `*_copy` operators of a functionalized program as views again."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..compat.bindings import Overload, WeakTensorDict, tree_map
from ..compat.dispatch import DispatchMode, mode_count
from ..compat.operators import name_of
from ..compat.tensors import set_data, storage_key, tensor_ref
from ..core.arguments import tensors_in
from ..core.geometry import is_strided
from ..core.library import Library, View, is_copy_only, signature_of
from ..python_pass.boundary.escaped import value_keys
from ..python_pass.engine.kernel_table import has_aliases

aten = torch.ops.aten

_ADDRESS_STORAGE = ("aten::as_strided", "aten::_reshape_alias", "aten::slice_inverse")


def add_back_views(
    fn: Callable[..., Any], libraries: Sequence[Library]
) -> Callable[..., Any]:
    views = {
        view.copy.name: view
        for library in libraries
        for name, view in library.views.items()
        if name in library.kernels
        and library.kernels[name].kind != "storage"
        and not is_copy_only(view)
        and view.inverse != "none"
    }

    @functools.wraps(fn, updated=())
    def with_views(*args: Any, **kwargs: Any) -> Any:
        mode = _Borrowing(views)
        with mode:
            result = fn(*args, **kwargs)
        return tree_map(mode.as_output, result)

    return with_views


class _Borrowing(DispatchMode):
    """A view borrows its base's memory. It gets its own before anyone could tell."""

    # A pass above must not rely on where a value lies in its storage.
    moves_values = True

    def __init__(self, views: dict[str, View]) -> None:
        super().__init__()
        self._views = views
        self._borrowers: dict[int, list[weakref.ref[Tensor]]] = {}
        self._borrowed = WeakTensorDict()
        # A tracer knows the tensor as a view, so later calls name the clone instead.
        self._clones = WeakTensorDict()

    def __torch_dispatch__(
        self, func: Overload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = name_of(func)
        with value_keys():
            values = list(signature_of(func).flatten(args, kwargs))
            view = self._views.get(name)
            self._protect(func, name, view, values)
            args, kwargs = tree_map(self._current, (args, kwargs or {}))
            if view is not None and is_strided(values[view.base]):
                result = self._as_view(view, tree_map(self._current, values))
                if result is not None:
                    return result
            result = func(*args, **kwargs)
            self._inherit(func, tensors_in((args, kwargs)), result)
            return result

    def _inherit(self, op: Any, operands: list[Tensor], result: Any) -> None:
        """A result that has its strides from a view would have been contiguous."""
        strided = [t for t in operands if is_strided(t) and not t.is_contiguous()]
        if (
            strided
            and all(t in self._borrowed for t in strided)
            and not has_aliases(op)
        ):
            for tensor in tensors_in(result):
                if is_strided(tensor) and not tensor.is_contiguous():
                    self._borrowed[tensor] = True

    def _protect(
        self, op: Any, name: str, view: View | None, values: list[Any]
    ) -> None:
        for argument, value in zip(op._schema.arguments, values, strict=False):
            for tensor in tensors_in(value) if argument.is_write else ():
                if tensor in self._borrowed:
                    self._separate(tensor)
                for borrower in self._borrowers.pop(_memory(self._current(tensor)), ()):
                    self._separate(borrower())
        addresses_storage = name.startswith(_ADDRESS_STORAGE)
        # Nothing says how a custom kernel treats strides, and random ones draw in memory order.
        is_sensitive = op.namespace not in ("aten", "prim")
        is_sensitive = is_sensitive or torch.Tag.nondeterministic_seeded in op.tags
        needs_geometry = (
            addresses_storage or is_sensitive or (view and view.layout != "any")
        )
        for tensor in tensors_in(values):
            if tensor not in self._borrowed:
                continue
            # A real view of a copy has to see later writes to that copy.
            is_viewed = has_aliases(op) and not op._schema.is_mutable
            is_packed = tensor.is_contiguous() and not (
                tensor.is_conj() or tensor.is_neg()
            )
            is_whole = is_packed and not (addresses_storage and tensor.storage_offset())
            if (
                is_viewed
                or (needs_geometry and not is_whole)
                or _has_bits(tensor, view)
            ):
                self._separate(tensor)

    def _as_view(self, view: View, values: list[Any]) -> Any:
        try:
            result = view.op(*values)
        except (RuntimeError, ValueError):
            # The strides rule the view out. If more is wrong, the copying form says so.
            return None
        for tensor in tensors_in(result):
            self._borrowed[tensor] = True
            self._borrowers.setdefault(_memory(tensor), []).append(tensor_ref(tensor))
        return result

    def _separate(self, tensor: Tensor | None) -> None:
        if tensor is None or not self._borrowed.pop(tensor, False):
            return
        clone = aten.clone.default(tensor, memory_format=torch.contiguous_format)
        self._clones[tensor] = clone
        set_data(tensor, clone)

    def _current(self, argument: Any) -> Any:
        if isinstance(argument, Tensor):
            return self._clones.get(argument, argument)
        return argument

    def as_output(self, item: Any) -> Any:
        """Only the program's own tensor has its autograd history."""
        keeps_history = isinstance(item, Tensor) and item.requires_grad
        if keeps_history and item in self._clones and mode_count():
            with value_keys():
                aten.set_.source_Tensor(item, self._clones[item])
        return item if keeps_history else self._current(item)


def _has_bits(tensor: Tensor, view: View | None) -> bool:
    """A copy has no conj or neg bit, and views that change the dtype refuse one."""
    return view is not None and (tensor.is_conj() or tensor.is_neg())


def _memory(tensor: Tensor) -> int:
    return storage_key(tensor.untyped_storage()) if is_strided(tensor) else id(tensor)
