"""The dispatcher's state in this thread: keys and modes."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import torch
import torch.utils._python_dispatch as python_dispatch

from .bindings import _C, DispatchKey, KeySet, Overload

ForceKeys = _C._ForceDispatchKeyGuard
ExcludeKeys = _C._ExcludeDispatchKeyGuard
IncludeKey = _C._IncludeDispatchKeyGuard
NoTorchFunction = _C.DisableTorchFunction
InferenceMode = _C._InferenceMode
mode_count: Callable[[], int] = _C._len_torch_dispatch_stack
function_mode_count: Callable[[], int] = _C._len_torch_function_stack
included_keys: Callable[[], KeySet] = _C._dispatch_tls_local_include_set
excluded_keys: Callable[[], KeySet] = _C._dispatch_tls_local_exclude_set
without_modes = python_dispatch._disable_current_modes
disabled_torch_function = _C._disabled_torch_function_impl


def key_set(names: Iterable[str]) -> KeySet:
    keys = _C.DispatchKeySet(DispatchKey.Undefined)
    for name in names:
        keys = keys.add(getattr(DispatchKey, name))
    return keys


PYTHON_KEYS = key_set(["Python", "PythonTLSSnapshot"])
VIEW_TRACKING_KEYS = key_set(["ADInplaceOrView"])
AUTOGRAD_KEYS = key_set(
    ["AutogradFunctionality", "AutogradOther", "AutogradNestedTensor"]
)
AUTOCAST_KEYS = key_set(n for n in DispatchKey.__members__ if n.startswith("Autocast"))
TRANSFORM_KEYS = key_set(
    [
        "FuncTorchDynamicLayerFrontMode",
        "FuncTorchDynamicLayerBackMode",
        "FuncTorchVmapMode",
    ]
)
# What a value needs for its own sake, and a Python handler finds switched off.
VALUE_KEYS = key_set(["Functionalize", "Conjugate", "Negative", "ZeroTensor"])
# torch.export records calls at this key, above autograd and above any mode.
EXPORT_KEYS = key_set(["PreDispatch"])
# A key above autograd that PyTorch leaves unused.
PRE_AUTOGRAD_NAME = "TESTING_ONLY_GenericMode"
PRE_AUTOGRAD = _C._dispatch_key_parse(PRE_AUTOGRAD_NAME)
PRE_AUTOGRAD_KEYS = _C.DispatchKeySet(PRE_AUTOGRAD)
# What would come before a mode, and belongs below the pass. Each lazy tensor is a wrapper.
BELOW_PASS_KEYS = EXPORT_KEYS | key_set(["Functionalize"])
_TRACKING_KEYS = VIEW_TRACKING_KEYS | AUTOGRAD_KEYS | TRANSFORM_KEYS
_OBSERVER_KEYS = _TRACKING_KEYS | PYTHON_KEYS | EXPORT_KEYS | PRE_AUTOGRAD_KEYS


def no_dispatch() -> Any:
    """A guard under which no mode, subclass, transform or autograd sees a call."""
    return ExcludeKeys(_OBSERVER_KEYS)


def with_callers_autocast(op: Overload) -> Any:
    """A guard for a mode to call `op` under, so that its kernel meets autocast as in eager."""
    nesting = torch.autocast_increment_nesting() - 1
    torch.autocast_decrement_nesting()
    # A fake tensor asks for its device through an operator that the dispatcher lacks.
    if not nesting or not _C._dispatch_has_kernel(op.name()):
        return nullcontext()
    if op.has_kernel_for_any_dispatch_key(AUTOCAST_KEYS):
        return nullcontext()
    with torch.overrides.enable_reentrant_dispatch():
        enabled = AUTOCAST_KEYS - excluded_keys()
    return ForceKeys(included_keys(), excluded_keys() - enabled)


def has_python_key(tensor: torch.Tensor) -> bool:
    return bool(_C._dispatch_keys(tensor).has(DispatchKey.Python))


def never_compile(function: Callable[..., Any]) -> None:
    """Keep Dynamo out of a function and its callees, without importing Dynamo."""
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(
        function.__code__, frames._FrameExecStrategy(skip, skip)
    )


class Patch:
    """A change to PyTorch, in force while any thread holds it. Get one from `patch`."""

    def __init__(self, turn: Callable[[bool], None]) -> None:
        self._turn, self._lock = turn, threading.RLock()
        self._holds: dict[int, int] = {}

    def holds(self) -> int:
        return self._holds.get(threading.get_ident(), 0)

    def set_holds(self, count: int) -> None:
        with self._lock:
            self._holds[threading.get_ident()] = count
            if count <= 0:
                del self._holds[threading.get_ident()]
            self._turn(bool(self._holds))

    def reset(self, count: int) -> None:
        """After an interrupt, which may have left this thread with the lock."""
        with suppress(RuntimeError):
            while True:
                self._lock.release()
        self.set_holds(count)

    def __enter__(self) -> None:
        self.set_holds(self.holds() + 1)

    def __exit__(self, *error: Any) -> None:
        self.set_holds(self.holds() - 1)


# Each generated module has its own copy of this file. They share their patches through this
# table, so that none undoes another's.
patches: dict[str, Patch] = vars(sys).setdefault("_gen_functionalization_patches_1", {})


def patch(name: str, turn: Callable[[bool], None]) -> Patch:
    """`turn(True)` and `turn(False)` must bear being repeated, or cut short."""
    return patches.setdefault(name, Patch(turn))


# PyTorch's flags that say whether any thread is in a mode, and their values before ours.
_mode_flags = vars(python_dispatch)
_FLAGS_IN_A_MODE = {
    n: True
    for n, v in _mode_flags.items()
    if n.startswith("_is_in_") and type(v) is bool
}
_flags_before: dict[str, bool] = {}
# In 2.9, Dynamo's guards have no copy of the flag.
_tell_guards: Callable[[bool], object] = getattr(
    _C._dynamo.guards, "set_is_in_mode_without_ignore_compile_internals", bool
)


def _turn_mode_flags(is_on: bool) -> None:
    if is_on and not _flags_before:
        _flags_before.update({name: _mode_flags[name] for name in _FLAGS_IN_A_MODE})
    _mode_flags.update(_FLAGS_IN_A_MODE if is_on else _flags_before)
    _tell_guards(python_dispatch.is_in_any_mode_without_ignore_compile_internals())
    if not is_on:
        _flags_before.clear()


_in_a_mode = patch("mode flags", _turn_mode_flags)


class DispatchMode(python_dispatch.TorchDispatchMode):
    """A mode that may be entered in several threads at once, and left in any order."""

    def __init__(self) -> None:
        pass

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __enter__(self) -> Any:
        _in_a_mode.__enter__()
        _C._push_on_torch_dispatch_stack(self)
        return self

    def __exit__(self, *error: Any) -> None:
        _pop_mode()
        _in_a_mode.__exit__()


def _pop_mode() -> None:
    # An interrupt may have left it off the stack, and must not be hidden by another error.
    if mode_count():
        _C._pop_torch_dispatch_stack(None)


@contextmanager
def mode_pushed(mode: DispatchMode) -> Iterator[None]:
    _C._push_on_torch_dispatch_stack(mode)
    try:
        yield
    finally:
        _pop_mode()


def mode_stack() -> list[Any]:
    return [_C._get_dispatch_stack_at(i) for i in range(mode_count())]


def running_passes() -> list[Any]:
    """Those of any generated module that see this thread's next call, outermost first."""
    return [mode.state for mode in mode_stack() if hasattr(mode, "is_functionalize")]


@contextmanager
def below_mode(mode: DispatchMode) -> Iterator[None]:
    """Suspend `mode` and the modes above it, if it is on this thread's stack."""
    stack = mode_stack()
    suspended = stack[stack.index(mode) :] if mode in stack else []
    for _ in suspended:
        _C._pop_torch_dispatch_stack(None)
    try:
        yield
    finally:
        for each in suspended:
            _C._push_on_torch_dispatch_stack(each)


def in_backward() -> bool:
    return bool(_C._current_graph_task_id() != -1)
