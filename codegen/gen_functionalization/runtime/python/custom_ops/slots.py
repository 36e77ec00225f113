"""One place on the dispatcher, shared by all the modules that have a kernel for it."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from ..compat.bindings import KeySet
from ..compat.compilers import CompilerMode, CompilerTensor
from ..compat.operators import dispatch_rules
from ..compat.registrations import (
    LAZY_AUTOGRAD_KEYS,
    autograd_kernel,
    current_kernel,
    defined_meanwhile,
    kernel_owner,
    process_wide,
    register_kernel,
)
from .declared import DeclaredOp

# Takes the dispatch keys or the compiler's mode, the arguments, and the keyword arguments.
# NotImplemented leaves the call to an earlier module, and in the end to PyTorch.
Handler = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]
Undo = Callable[[], None]

COMPILER_MODE = "FunctionalTensorMode"


class _Slot:
    """PyTorch remembers one Python kernel for a key, and one rule for a mode."""

    def __init__(self, op: DeclaredOp, key: str) -> None:
        self.op, self.place = op, (op.name, key)
        self.handlers: tuple[Handler, ...] = ()
        if key == COMPILER_MODE:
            handle = dispatch_rules(op.name).register(CompilerMode, self._rule)
            self._unregister: Undo = handle.destroy
            return
        schema = op.kernel.schema if op.has_known_types else f"{op.name}() -> ()"
        with defined_meanwhile(op.name, schema):
            self._earlier = current_kernel(op.name, key)
            self._unregister = register_kernel(op.name, key, self._kernel)

    def _kernel(self, keys: KeySet, /, *args: Any, **kwargs: Any) -> Any:
        for handler in self.handlers:
            if (result := handler(keys, args, kwargs)) is not NotImplemented:
                return result
        if self.place[1] in LAZY_AUTOGRAD_KEYS:
            # The author may have registered a kernel since, or our C++ been loaded.
            return autograd_kernel(self.op.overload)(keys, *args, **kwargs)
        return self._earlier(keys, *args, **kwargs)

    def _rule(self, mode: Any, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if all(kind is CompilerTensor for kind in types):
            for handler in self.handlers:
                if (result := handler(mode, args, kwargs)) is not NotImplemented:
                    return result
        return mode.__torch_dispatch__(op, types, args, kwargs)

    def remove(self, handler: Handler) -> None:
        shared = process_wide()
        with shared.lock:
            self.handlers = tuple(h for h in self.handlers if h is not handler)
            if not self.handlers:
                del shared.slots[self.place]
                self._unregister()


def add_handler(op: DeclaredOp, key: str, handler: Handler, last: bool = False) -> Undo:
    """It is asked first, or `last`. The author's kernels and our C++ are never replaced."""
    shared = process_wide()
    with shared.lock:
        slot = shared.slots.get((op.name, key))
        if slot is None:
            if _is_taken(op.name, key):
                return lambda: None
            slot = shared.slots[op.name, key] = _Slot(op, key)
        slot.handlers = (*slot.handlers, handler) if last else (handler, *slot.handlers)
    return partial(slot.remove, handler)


def _is_taken(name: str, key: str) -> bool:
    if key == COMPILER_MODE:
        return dispatch_rules(name).find(CompilerMode) is not None
    return kernel_owner(name, key) in ("author", "cpp")
