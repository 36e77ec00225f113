"""The dispatch mode through which a program's calls reach the pass."""

from __future__ import annotations

from typing import Any

from ...compat.bindings import Overload
from ...compat.dispatch import (
    DispatchMode,
    function_mode_count,
    mode_count,
    mode_stack,
    never_compile,
)
from ...compat.operators import name_of
from ...compat.tracing import stay_eager_where
from ...core.checks import Unsupported
from .subclasses import UnwrapFirst


class Mode(DispatchMode):
    supports_higher_order_operators = True

    def __init__(self, state: Any) -> None:
        super().__init__()
        self.state = state

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Asked when the mode is entered, and by a Dynamo that was loaded after that."""
        stay_eager_where(_is_in_program)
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
            # Making guards takes a tenth of a call, so the usual ones serve again.
            guards = state.idle_guards
            is_usual = guards is not None and not mode_count()
            keys, no_functions = guards if guards and is_usual else state.new_guards()
            try:
                state.idle_guards = None
                with keys, no_functions:
                    if state.decompositions and func in state.decompositions:
                        result = state.decomposed(func, args, kwargs or {})
                        if result is not NotImplemented:
                            return result
                    kernel = state.kernels[func]
                    if not is_usual and state.fake_mode and func.namespace == "aten":
                        return state.fake_mode.call(kernel, state, args, kwargs)
                    return kernel(state, args, kwargs)
            except UnwrapFirst:
                return NotImplemented
            except Unsupported as why:
                raise why.naming(name_of(func)) from None
            finally:
                state.idle_guards = guards


never_compile(Mode.__torch_dispatch__)


def running_passes() -> list[Any]:
    """Those that see this thread's next call, outermost first."""
    return [mode.state for mode in mode_stack() if isinstance(mode, Mode)]


def _is_in_program() -> bool:
    return bool(running_passes())
