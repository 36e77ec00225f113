"""The dispatch mode through which a program's calls reach the pass."""

from __future__ import annotations

from typing import Any

from ...compat.bindings import Overload
from ...compat.dispatch import (
    DispatchMode,
    NoTorchFunction,
    function_mode_count,
    mode_count,
    never_compile,
)
from ...compat.operators import name_of
from ...compat.tracing import eager_stance
from ...core.checks import Unsupported
from .subclasses import UnwrapFirst


class Mode(DispatchMode):
    supports_higher_order_operators = is_functionalize = True

    def __init__(self, state: Any) -> None:
        super().__init__()
        self.state = state

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Asked by a Dynamo that the program has only just loaded."""
        eager_stance.set_holds(eager_stance.holds())
        return False

    def __torch_dispatch__(
        self, func: Overload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        state = self.state
        shortcut = state.shortcuts.get(id(func))
        if shortcut and not (kwargs or mode_count() or function_mode_count()):
            try:
                result = shortcut(state, args)
            except Unsupported as why:
                raise why.naming(name_of(func)) from None
            if result is not None:
                return result
        with state.lock:
            below, decompositions = state.below, state.settings.decompositions
            is_alone = state.has_autograd_above and not mode_count()
            idle = below.idle_guards if is_alone else []
            try:
                guards = idle.pop()
            except IndexError:
                guards = state.kernel_keys(), NoTorchFunction()
            try:
                with guards[0], guards[1]:
                    if state.streams:
                        state.streams.follow()
                    if decompositions and func in decompositions:
                        result = state.decomposed(func, args, kwargs or {})
                        if result is not NotImplemented:
                            return result
                    kernel = state.settings.kernels[func]
                    if below.fake_mode and func.namespace == "aten":
                        return below.fake_mode.call(kernel, state, args, kwargs)
                    return kernel(state, args, kwargs)
            except UnwrapFirst:
                return NotImplemented
            except Unsupported as why:
                raise why.naming(name_of(func)) from None
            finally:
                idle.append(guards)


never_compile(Mode.__torch_dispatch__)
