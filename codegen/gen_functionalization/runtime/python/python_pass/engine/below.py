"""What lies below one pass, and the dispatcher's state in which its kernels call that."""

from __future__ import annotations

from typing import Any

from ...compat.dispatch import (
    AUTOCAST_KEYS,
    AUTOGRAD_KEYS,
    EXPORT_KEYS,
    PRE_AUTOGRAD_KEYS,
    PYTHON_KEYS,
    TRANSFORM_KEYS,
    VIEW_TRACKING_KEYS,
    ForceKeys,
    excluded_keys,
    included_keys,
    mode_count,
    mode_stack,
    no_dispatch,
)
from ...compat.functorch import is_exporting, is_tracing
from ...compat.tracing import SharedFakeMode


class Below:
    """Taken as the pass starts. Autograd is off below, unless it is not above."""

    def __init__(self, has_autograd_above: bool) -> None:
        self.modes = mode_count()
        self.is_traced = is_tracing() or is_exporting()
        # Whether `add_back_views` is there, which changes the strides of values.
        self.moves_values = self.modes > 0 and any(
            getattr(mode, "moves_values", False) for mode in mode_stack()
        )
        self._included = included_keys() - _NOT_FOR_KERNELS
        self._excluded = self._excluded_below = excluded_keys() | AUTOCAST_KEYS
        if has_autograd_above:
            self._excluded_below = self._excluded | _TRACKING_KEYS
        # A guard serves one call at a time, and costs more to make than to enter.
        self.idle_guards: list[tuple[Any, Any]] = []
        self.no_dispatch = no_dispatch()
        is_shared = self.is_traced and SharedFakeMode.is_useful()
        self.fake_mode = SharedFakeMode() if is_shared else None

    def kernel_keys(self) -> Any:
        """The caller's keys, which PyTorch switches off inside a mode."""
        modes = mode_count()
        if not modes:
            return ForceKeys(self._included, self._excluded_below)
        if modes > self.modes and is_tracing() and not self.is_traced:
            raise NotImplementedError(
                "functionalize: make_fx inside the function would record below the pass, and"
                " miss its inputs. Call make_fx on the functionalized function instead."
            )
        return ForceKeys(self._included | PYTHON_KEYS, self._excluded_below)

    def program_keys(self, tracks_views: bool) -> Any:
        """For more of the program, from within a kernel. Autograd has seen the call already."""
        off = AUTOGRAD_KEYS if tracks_views else _TRACKING_KEYS
        included = (self._included | PYTHON_KEYS) - TRANSFORM_KEYS
        return ForceKeys(included, self._excluded | off | EXPORT_KEYS)


_NOT_FOR_KERNELS = PYTHON_KEYS | PRE_AUTOGRAD_KEYS
_TRACKING_KEYS = AUTOGRAD_KEYS | VIEW_TRACKING_KEYS
