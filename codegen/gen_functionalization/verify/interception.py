"""Stand between an operator's callers and its kernels, in every thread.

A TorchDispatchMode would not do: it holds in one thread, never sees a composite operator,
and switches torch.compile off. So each operator gets a kernel on BackendSelect, which every
call passes on its way to a device. One with an autograd or composite kernel may never get
there, and so it is met on the autograd keys too. Each of these kernels calls the one that
it hides, and is put in front again whenever the operator's registrations have changed.
"""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch

from ..runtime.python.compat.bindings import _C
from ..runtime.python.compat.registrations import register_kernel

Function = Callable[..., Any]
# Takes the call to make, then the arguments as the dispatcher passes them.
Observer = Callable[[Function, tuple[Any, ...], dict[str, Any]], Any]

_SELECT = "BackendSelect"
_AUTOGRAD = tuple(f"Autograd{each}" for each in ("CPU", "CUDA", "XPU", "MPS"))
_ABOVE_DEVICES = ("Autograd", "CompositeImplicitAutograd")
_TRACERS = _C._TorchDispatchModeKey.FAKE, _C._TorchDispatchModeKey.FUNCTIONAL

_get_kernel = torch.library.get_kernel  # as it is before registrations.py wraps it
_lock = threading.RLock()


class Interception:
    """The kernels of one operator. It need not be defined yet."""

    def __init__(self, name: str, observer: Observer) -> None:
        self.name, self._observer = name, observer
        self._removers: list[Callable[[], None]] = []
        self._registrations = ""
        self._hidden: dict[str, Function] = {}
        self._python_kernels: dict[str, list[tuple[Any, Function, bool]]] = {}

    def refresh(self) -> None:
        """Get in front of whatever the dispatcher holds now."""
        with _lock:
            if _C._dispatch_dump(self.name) == self._registrations:
                return
            self.withdraw()
            base = self.name.partition(".")[0]
            if f"\nschema: {base}" in _C._dispatch_dump(self.name):
                self._install()
            self._registrations = _C._dispatch_dump(self.name)

    def withdraw(self) -> None:
        with _lock:
            while self._removers:
                self._removers.pop()()
            self._registrations = ""

    def note_python_kernel(
        self, library: Any, key: str, kernel: Function, takes_keys: bool
    ) -> None:
        entry = weakref.ref(library), kernel, takes_keys
        self._python_kernels.setdefault(key, []).append(entry)

    def _install(self) -> None:
        has_kernel = functools.partial(
            _C._dispatch_has_kernel_for_dispatch_key, self.name
        )
        is_above = any(map(has_kernel, _ABOVE_DEVICES))
        keys = [_SELECT, *(key for key in _AUTOGRAD if is_above or has_kernel(key))]
        self._hidden = {key: self._kernel_at(key) for key in (_SELECT, *_AUTOGRAD)}
        self._removers = [
            register_kernel(self.name, key, self._observed(key)) for key in keys
        ]

    def _kernel_at(self, key: str) -> Function:
        """What serves that key without us, taking the key set first."""
        # Under a mode, PyTorch would find ours in place of a Python kernel on the same key.
        for owner, kernel, takes_keys in reversed(self._python_kernels.get(key, ())):
            if getattr(owner(), "m", None) is None:
                continue
            if kernel is torch.library.fallthrough_kernel:
                break
            return kernel if takes_keys else _ignoring_keys(kernel)
        if f"\n{key}: fallthrough" not in "\n" + _C._dispatch_dump_table(self.name):
            return _get_kernel(self.name, key).call_boxed
        # Not through torch.ops, which would cache the overloads that exist so far.
        base, _, overload = self.name.partition(".")
        redispatch = _C._dispatch_find_schema_or_throw(base, overload).redispatch_boxed
        last = _SELECT if key == _SELECT else "AutogradOther"
        below = _C._dispatch_keyset_full_after(getattr(_C.DispatchKey, last))
        below = below.add(_C.DispatchKey.PythonDispatcher)
        return lambda keys, /, *args, **kwargs: redispatch(
            keys & below, *args, **kwargs
        )

    def _observed(self, key: str) -> Function:
        def observed(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
            self.refresh()  # the hidden kernel's library may be gone
            call = functools.partial(self._hidden[key], keys)
            # Under a tracer, real arguments may give results that were never computed.
            if key != _SELECT and any(map(_C._get_dispatch_mode, _TRACERS)):
                return call(*args, **kwargs)
            return self._observer(call, args, kwargs)

        return observed


def _ignoring_keys(kernel: Function) -> Function:
    return lambda _, /, *args, **kwargs: kernel(*args, **kwargs)
