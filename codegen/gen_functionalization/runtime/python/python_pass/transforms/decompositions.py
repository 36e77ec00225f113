"""Tables for `decompositions=`, and a way to meet composites before autograd takes them apart."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from ... import compat
from ...compat import Overload
from ..engine.state import Mode

Table = dict[Overload, Callable[..., Any]]

_AUTOGRAD_KEYS = ("AutogradCPU", "AutogradCUDA", "AutogradMeta", "AutogradPrivateUse1")

_lock = threading.Lock()
_users: Counter[Overload] = Counter()
_libraries: dict[Overload, Any] = {}
_calling = threading.local()


def as_table(decompositions: Mapping[Any, Callable[..., Any]] | None) -> Table:
    """A key is an overload, or a packet that stands for all of its overloads."""
    if decompositions is None:
        return {}
    table: Table = {}
    for key, function in decompositions.items():
        if not callable(function) or not (callable(key) and hasattr(key, "__name__")):
            raise TypeError(
                "decompositions= maps operators, such as torch.ops.aten.addmm.default, to"
                f" functions; got {key!r}: {function!r}"
            )
        for op in compat.overloads_of(key):
            if op is key or op not in table:
                table[op] = function
    return table


def composites_in(table: Table) -> list[Overload]:
    return [op for op in table if compat.composite_kernel(op) is not None]


@contextmanager
def ahead_of_autograd(composites: list[Overload]) -> Iterator[None]:
    """Autograd runs a composite's own kernel before any mode sees the call."""
    with _lock:
        for op in composites:
            if not _users[op]:
                _libraries[op] = _override(op)
            _users[op] += 1
    try:
        yield
    finally:
        with _lock:
            for op in composites:
                _users[op] -= 1
                if not _users[op]:
                    compat.destroy(_libraries.pop(op))


def _override(op: Overload) -> Any:
    own = compat.composite_kernel(op)
    assert own is not None

    def kernel(*args: Any, **kwargs: Any) -> Any:
        states = [m.state for m in compat.mode_stack() if isinstance(m, Mode)]
        function = states[-1].decompositions.get(op) if states else None
        calling = vars(_calling).setdefault("ops", set())
        if function is None or op in calling:
            return own(*args, **kwargs)
        calling.add(op)
        try:
            result = function(*args, **kwargs)
        finally:
            calling.remove(op)
        return own(*args, **kwargs) if result is NotImplemented else result

    library = torch.library.Library(op.namespace, "IMPL")
    for key in _AUTOGRAD_KEYS:
        backend = key.removeprefix("Autograd")
        is_taken = any(compat.has_kernel(op, k) for k in (key, backend, "Autograd"))
        if not is_taken:
            library.impl(op, kernel, key)
    return library
