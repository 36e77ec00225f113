"""Run measurements in processes of their own, since a loaded library stays loaded.

A shared machine is slow for milliseconds or seconds at a time. So the processes that are
compared stay alive side by side and take turns, one short measurement each, and a figure
is the least of all its turns.
"""

from __future__ import annotations

import ctypes
import gc
import multiprocessing
import os
from collections.abc import Callable, Hashable, Iterable
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from harness.implementations import Functionalize, load, quieten
from harness.isolation import isolated

from .processes import Settings, aten_library, aten_output

Figure = TypeVar("Figure")
# Yields what it has measured, and the figure. Each yield ends a turn.
Series = Iterable[tuple[Hashable, Any]]

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
TURNS_ON_A_CORE = 7
LANGUAGES = {"cpp": "C++", "python": "Python"}


def implementation(language: str, settings: Settings) -> str:
    """The name that `harness.implementations.load` takes."""
    path = aten_library(settings) if language == "cpp" else aten_output()
    return f"{language}:{path}"


def under(name: str, measure: Callable[[Functionalize], Figure]) -> Figure:
    return isolated(lambda: measure(load(name)))


def beside_stock(
    name: str, measure: Callable[[Functionalize], Series]
) -> list[dict[Any, Any]]:
    return in_turns(lambda: measure(load(name)), lambda: measure(load("stock")))


def in_turns(*measures: Callable[[], Series]) -> list[dict[Any, Any]]:
    """For each, the least figure of all that it measured."""
    context = multiprocessing.get_context("fork")
    children, pipes = [], []
    for measure in measures:
        ours, theirs = context.Pipe()
        children.append(context.Process(target=_serve, args=(measure, theirs)))
        children[-1].start()
        theirs.close()
        pipes.append(ours)
    least: list[dict[Any, Any]] = [{} for _ in measures]
    running = list(zip(pipes, least, strict=True))
    try:
        while running:
            pipe, figures = running.pop(0)
            pipe.send(None)
            if turn := pipe.recv():
                what, figure = turn
                figures[what] = min(figures.get(what, figure), figure)
                running.append((pipe, figures))
    finally:
        for child in children:
            child.kill()
            child.join()
    return least


def _keep_freed_memory() -> None:
    """Left alone, glibc hands freed tensors back to the system or not, by chance, and the
    page faults of the next one cost more than its kernel."""
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 32 << 20)
    ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, 1 << 30)


def _serve(measure: Callable[[], Series], pipe: Connection) -> None:
    gc.freeze()  # a collection would copy every page of the parent
    quieten()
    _keep_freed_memory()
    pipe.recv()
    cores = sorted(os.sched_getaffinity(0))
    for number, turn in enumerate(measure()):
        pipe.send(turn)
        # One core may be slower than another for long, so all sides visit them alike.
        os.sched_setaffinity(0, {cores[number // TURNS_ON_A_CORE % len(cores)]})
        pipe.recv()
    pipe.send(None)
