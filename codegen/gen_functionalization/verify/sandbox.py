"""Run a function in a fork of the program, from which nothing gets out but its result.

An operator may draw random numbers, count its calls, print, or talk to other processes. A
second call can only be harmless in a copy of the process, cut off from what a copy shares.
"""

from __future__ import annotations

import ctypes
import faulthandler
import gc
import mmap
import os
import pickle
import select
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, TypeVar

import torch

from ..runtime.python.compat.bindings import _C
from ..runtime.python.compat.registrations import register_kernel

Result = TypeVar("Result")

_DEADLINE = 120.0
# A fork has none of the program's other threads, so a call that waits for one never ends.
_LONGEST_WAIT = 2.0
_OUTWARD_EVENTS = (
    *("socket.", "subprocess.", "shutil.", "os.system", "os.exec", "os.posix_spawn"),
    *("os.fork", "os.kill", "os.remove", "os.rename", "os.rmdir", "os.truncate"),
    *("os.link", "os.symlink", "os.chmod", "sqlite3."),
)


class Aborted(NamedTuple):
    reason: str


def sandboxed(function: Callable[[], Result]) -> Result | Aborted:
    """`function` runs in a new thread, and so under none of the program's modes."""
    if not hasattr(os, "fork"):
        return Aborted("this system cannot fork")
    reader, writer = os.pipe()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # About threads.
        child = os.fork()
    if child == 0:
        try:
            _serve(function, writer)
        finally:
            os._exit(1)
    os.close(writer)
    try:
        poll = select.poll()
        poll.register(reader)
        if not poll.poll(_DEADLINE * 1000):
            return Aborted(f"it took over {_DEADLINE:g} s")
        answer = os.read(reader, 1 << 16)
        crash = Aborted("it cannot run in a fork, or writes to shared memory")
        return pickle.loads(answer) if answer else crash
    finally:
        os.close(reader)
        with suppress(ProcessLookupError, ChildProcessError):
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)


def _serve(function: Callable[[], object], writer: int) -> NoReturn:
    def finish(result: object) -> NoReturn:
        os.write(writer, pickle.dumps(result))
        os._exit(0)

    def work() -> None:
        try:
            torch.set_num_threads(1)
            collective = Aborted("it is a collective")
            _fill_new_tensors()
            _kept = _refuse_collectives(lambda *_, **__: finish(collective))
            sys.addaudithook(guard)
            finish(function())
        except BaseException as error:
            finish(Aborted(f"{type(error).__name__}: {error}"[:200]))

    def guard(event: str, details: tuple[Any, ...]) -> None:
        writes = event == "open" and details[2] & (os.O_WRONLY | os.O_RDWR)
        if writes or event.startswith(_OUTWARD_EVENTS):
            finish(Aborted("it acts outside its process"))

    _cut_off(kept=writer)
    worker = threading.Thread(target=work)
    worker.start()
    while True:
        used = time.process_time()
        worker.join(_LONGEST_WAIT)
        if time.process_time() - used < 0.002:
            finish(Aborted("it waits for another thread or process"))


def _refuse_collectives(refuse: Callable[..., object]) -> object:
    """Every process group's call is an operator of `c10d`. Lasts as long as the result."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return None
    names = [n for n in _C._dispatch_get_all_op_names() if n.startswith("c10d::")]
    return [register_kernel(name, "BackendSelect", refuse) for name in names]


def _fill_new_tensors() -> None:
    """With NaN or the largest integer. The public switch would import Inductor."""
    _C._set_deterministic_algorithms(True, warn_only=True)
    _C._set_deterministic_fill_uninitialized_memory(True)


def _cut_off(kept: int) -> None:
    import resource  # Like fork, it is missing on Windows.

    gc.disable()  # A finalizer may remove the program's files.
    faulthandler.disable()
    signal.signal(signal.SIGSEGV, signal.SIG_DFL)
    sys.dont_write_bytecode = True
    warnings.simplefilter("ignore")
    threading.settrace(None)
    threading.setprofile(None)
    nowhere = os.open(os.devnull, os.O_RDWR)
    for descriptor in map(int, os.listdir("/dev/fd")):
        if descriptor not in (kept, nowhere):
            os.dup2(nowhere, descriptor)
    for limit in (resource.RLIMIT_FSIZE, resource.RLIMIT_CORE):
        resource.setrlimit(limit, (0, 0))
    _protect_shared_memory()


def _protect_shared_memory() -> None:
    """A write to it then ends the fork."""
    maps = Path("/proc/self/maps")
    protect = ctypes.pythonapi.mprotect
    for line in maps.read_bytes().splitlines() if maps.exists() else ():
        span, permissions, _ = line.split(maxsplit=2)
        if permissions[1::2] == b"ws":
            start, end = (int(address, 16) for address in span.split(b"-"))
            protect(
                ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.PROT_READ
            )
