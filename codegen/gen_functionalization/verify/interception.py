"""Stand between an operator's callers and its kernels, in every thread.

A TorchDispatchMode would not do: it holds in one thread, never sees a composite operator,
and switches torch.compile off. So each operator gets a kernel on BackendSelect, which every
call passes on its way to a device. One with an autograd or composite kernel may never get
there, and so it is met on the autograd keys too.
"""

from __future__ import annotations

import ctypes
import functools
import inspect
import threading
import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.machinery import ExtensionFileLoader
from typing import Any

import torch
from torch._ops import OpOverload

from ..runtime.python.compat.dispatch import (
    AUTOCAST_KEYS,
    AUTOGRAD_KEYS,
    PYTHON_KEYS,
    VIEW_TRACKING_KEYS,
    ForceKeys,
    NoTorchFunction,
    key_set,
    never_compile,
)

Function = Callable[..., Any]
# Takes the call to make, then the arguments as the dispatcher passes them.
Observer = Callable[[Function, tuple[Any, ...], dict[str, Any]], Any]

_C: Any = torch._C
_SELECT = "BackendSelect"
_AUTOGRAD = tuple(f"Autograd{each}" for each in ("CPU", "CUDA", "XPU", "MPS"))
_ABOVE_DEVICES = ("Autograd", "CompositeImplicitAutograd")
_BELOW_SELECT = _C._dispatch_keyset_full_after(_C.DispatchKey.BackendSelect).add(
    _C.DispatchKey.PythonDispatcher
)
_WRAPPER_BITS = key_set(
    ["Python", "Functionalize", "FuncTorchBatched", "FuncTorchGradWrapper"]
).raw_repr()
_TRACERS = ("FAKE", "FUNCTIONAL")
_QUIET_KEYS = PYTHON_KEYS | AUTOGRAD_KEYS | AUTOCAST_KEYS | VIEW_TRACKING_KEYS


class Interception:
    """The kernels of one operator. It need not be defined yet."""

    def __init__(self, name: str, observer: Observer) -> None:
        self.name, self._observer = name, observer
        self._library: Any = None
        self._registrations = ""
        self._python_kernels: dict[str, list[tuple[Any, Function, bool]]] = {}

    def refresh(self) -> None:
        """Get in front of whatever the dispatcher holds now."""
        if _C._dispatch_dump(self.name) == self._registrations:
            return
        self.withdraw()
        # Not through torch.ops, which would cache the overloads that exist so far.
        base, _, overload = self.name.partition(".")
        if f"\nschema: {base}" in _C._dispatch_dump(self.name):
            self._install(_C._dispatch_find_schema_or_throw(base, overload))
        self._registrations = _C._dispatch_dump(self.name)

    def withdraw(self) -> None:
        if self._library is not None:
            self._library.reset()
        self._library, self._registrations = None, ""

    def note_python_kernel(
        self, library: Any, key: str, kernel: Function, takes_keys: bool
    ) -> None:
        entry = weakref.ref(library), kernel, takes_keys
        self._python_kernels.setdefault(key, []).append(entry)

    def _install(self, handle: Any) -> None:
        has_kernel = functools.partial(
            _C._dispatch_has_kernel_for_dispatch_key, self.name
        )
        is_above = any(map(has_kernel, _ABOVE_DEVICES))
        keys = [key for key in _AUTOGRAD if is_above or has_kernel(key)]
        below = {key: self._kernel_at(handle, key) for key in (_SELECT, *keys)}
        namespace = self.name.partition("::")[0]
        self._library = _C._dispatch_library("IMPL", namespace, "", __file__, 0)
        with warnings.catch_warnings():
            warnings.filterwarnings(
                "ignore", "(?s).*Overriding a previously registered"
            )
            for key, kernel in below.items():
                if kernel is not None:
                    observed = self._observed(kernel, is_last=key == _SELECT)
                    self._library.impl(self.name, key, observed, True)

    def _kernel_at(self, handle: Any, key: str) -> Function | None:
        """What serves that key without us, taking the key set first."""
        # Under a mode, PyTorch would find ours in place of a Python kernel on the same key.
        for owner, kernel, takes_keys in reversed(self._python_kernels.get(key, ())):
            if getattr(owner(), "m", None) is None:
                continue
            if kernel is torch.library.fallthrough_kernel:
                break
            return kernel if takes_keys else _ignoring_keys(kernel)
        passes = f"\n{key}: fallthrough" in "\n" + _C._dispatch_dump_table(self.name)
        if not passes:
            stored = _C._dispatch_get_computed_kernel_for_dispatch_key
            return stored(self.name, getattr(_C.DispatchKey, key)).call_boxed  # type: ignore[no-any-return]
        if key != _SELECT:
            return None
        redispatch = handle.redispatch_boxed
        return lambda keys, /, *a, **k: redispatch(keys & _BELOW_SELECT, *a, **k)

    def _observed(self, kernel: Function, is_last: bool) -> Function:
        def observed(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
            if not is_last and _is_tracing():
                return kernel(keys, *args, **kwargs)
            return self._observer(functools.partial(kernel, keys), args, kwargs)

        never_compile(observed)
        return observed


class Interceptions:
    """Keeps them in place while the program defines operators and registers kernels."""

    def __init__(self, observers: dict[str, Observer]) -> None:
        self._all = [Interception(*item) for item in observers.items()]
        self._by_base: dict[str, list[Interception]] = defaultdict(list)
        for each in self._all:
            self._by_base[_base_of(each.name)].append(each)
        self._lock = threading.RLock()
        self._is_busy = False

    def install(self) -> None:
        library = torch.library.Library
        self._around(library, "define", about=1)
        self._around(library, "impl", about=1, withdraws=True)
        self._around(torch.library, "get_kernel", about=0, withdraws=True)
        self._around(torch._ops, "_get_packet", about=0)
        self._around(library, "_destroy")
        self._around(torch.library, "_del_library")
        self._around(ctypes.CDLL, "__init__")
        self._around(ExtensionFileLoader, "exec_module")
        with self._changing(self._all, withdraws=False):
            pass

    def _around(
        self, owner: Any, name: str, about: int | None = None, withdraws: bool = False
    ) -> None:
        """Argument number `about` names the operator; without one, any may change."""
        function = getattr(owner, name)

        @functools.wraps(function)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            concerned = self._all
            if about is not None and about < len(args):
                concerned = self._by_base.get(_base_of(args[about]), [])
            with self._changing(concerned, withdraws):
                result = function(*args, **kwargs)
                if name == "impl" and concerned:
                    _note_kernel(concerned, inspect.signature(function), args, kwargs)
                return result

        never_compile(wrapper)
        setattr(owner, name, wrapper)

    @contextmanager
    def _changing(
        self, concerned: list[Interception], withdraws: bool
    ) -> Iterator[None]:
        if withdraws:
            self._each(concerned, Interception.withdraw)
        try:
            yield
        finally:
            self._each(concerned, Interception.refresh)

    def _each(
        self, concerned: list[Interception], step: Callable[[Interception], None]
    ) -> None:
        with self._lock:
            if self._is_busy:  # A library may be collected at any moment.
                return
            self._is_busy = True
            try:
                for each in concerned:
                    step(each)
            finally:
                self._is_busy = False


@contextmanager
def unobserved() -> Iterator[None]:
    """No mode, subclass, transform, autocast or autograd of the program sees a call."""
    with (
        NoTorchFunction(),
        ForceKeys(key_set([_SELECT]), _QUIET_KEYS),
    ):
        yield


def refuse_collectives(refuse: Function) -> object:
    """Every process group's call is an operator of `c10d`. Lasts as long as the result."""
    library = _C._dispatch_library("IMPL", "c10d", "", __file__, 0)
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        for name in _C._dispatch_get_all_op_names():
            if name.startswith("c10d::"):
                library.impl(name, _SELECT, refuse, False)
    return library


def fill_new_tensors() -> None:
    """With NaN or the largest integer. The public switch would import Inductor."""
    _C._set_deterministic_algorithms(True, warn_only=True)
    _C._set_deterministic_fill_uninitialized_memory(True)


def is_readable(tensor: torch.Tensor) -> bool:
    """Whether it has values of its own now, unlike a fake, lazy or wrapping tensor."""
    if _C._dispatch_keys(tensor).raw_repr() & _WRAPPER_BITS:
        return False
    if tensor.is_cuda:  # While a graph is captured, no kernel runs.
        return not torch.cuda.is_current_stream_capturing()
    return tensor.is_cpu or tensor.device.type not in ("meta", "lazy", "xla")


def _ignoring_keys(kernel: Function) -> Function:
    return lambda _, /, *args, **kwargs: kernel(*args, **kwargs)


def _is_tracing() -> bool:
    """Real arguments may then give results that were never computed."""
    keys = _C._TorchDispatchModeKey
    return any(_C._get_dispatch_mode(getattr(keys, name)) for name in _TRACERS)


def _base_of(operator: object) -> str:
    """`add`, from a name, a schema or an OpOverload."""
    text = operator.name() if isinstance(operator, OpOverload) else str(operator)
    return text.partition("(")[0].rpartition("::")[2].partition(".")[0].strip()


def _note_kernel(
    concerned: list[Interception], impl: inspect.Signature, args: Any, kwargs: Any
) -> None:
    given = impl.bind(*args, **kwargs).arguments
    library, operator = given["self"], given["op_name"]
    name = operator.name() if isinstance(operator, OpOverload) else operator
    name = name if "::" in name else f"{library.ns}::{name}"
    key = given.get("dispatch_key") or library.dispatch_key
    for each in concerned:
        if each.name == name:
            takes_keys = given.get("with_keyset", False)
            each.note_python_kernel(library, key, given["fn"], takes_keys)
