"""Run jobs in a forked child, because a faulty kernel can crash or hang its process."""

from __future__ import annotations

import faulthandler
import functools
import gc
import multiprocessing
import queue
import random
import warnings
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from threading import Thread
from typing import NamedTuple, TypeVar
from unittest import SkipTest

import torch
from torch.fx.experimental.proxy_tensor import make_fx

Job = TypeVar("Job")
Result = TypeVar("Result")


class Crash(NamedTuple):
    message: str


def isolated_map(
    work: Callable[[Job], Result],
    jobs: Sequence[Job],
    timeout: float | None = 300,
    start: str = "fork",
) -> Iterator[Result | Crash]:
    """Yield a result for each job. One child serves until it dies; then the next does."""
    context = multiprocessing.get_context(start)
    done = 0
    while done < len(jobs):
        receiver, sender = context.Pipe(duplex=False)
        child = context.Process(target=_serve, args=(work, jobs[done:], sender))
        child.start()
        sender.close()
        try:
            while done < len(jobs):
                result = _receive(receiver, timeout)
                done += 1
                yield result
                if isinstance(result, Crash):
                    break
        finally:
            child.kill()
            child.join()
            receiver.close()


def spawned_map(
    work: Callable[[Job], Result], jobs: Sequence[Job], workers: int
) -> Iterator[tuple[Job, Result | Crash]]:
    """In new processes, which can use a GPU, and in the order of finishing."""
    finished: queue.SimpleQueue[tuple[Job, Result | Crash]] = queue.SimpleQueue()

    def feed(share: Sequence[Job]) -> None:
        for pair in zip(share, isolated_map(work, share, start="spawn"), strict=True):
            finished.put(pair)

    threads = [Thread(target=feed, args=(jobs[i::workers],)) for i in range(workers)]
    for thread in threads:
        thread.start()
    for _ in jobs:
        yield finished.get()
    for thread in threads:
        thread.join()


def isolated(work: Callable[[], Result], timeout: float | None = 300) -> Result:
    """Call `work` in a child of its own, so that what it registers or loads is undone."""
    (result,) = isolated_map(lambda _: work(), [None], timeout)
    if isinstance(result, Crash):
        kind, _, why = result.message.partition(": ")
        raise SkipTest(why) if kind == "SkipTest" else AssertionError(result.message)
    return result


@functools.cache
def warm_up() -> None:
    """Pay for PyTorch's lazy imports once, not in every child."""
    make_fx(torch.neg, tracing_mode="symbolic")(torch.ones(2))
    torch.func.jvp(torch.func.grad(torch.sum), (torch.ones(2),), (torch.ones(2),))


def seeded_share(items: Sequence[Job], share: float, seed: int = 0) -> list[Job]:
    """That fraction of `items`, in their order."""
    count = min(len(items), max(1, round(share * len(items))))
    chosen = random.Random(seed).sample(range(len(items)), count)
    return [items[index] for index in sorted(chosen)]


def _serve(
    work: Callable[[Job], Result], jobs: Sequence[Job], sender: Connection
) -> None:
    faulthandler.disable()
    gc.freeze()  # a collection would copy every page of the parent
    warnings.simplefilter("ignore")
    torch._C._functorch._set_vmap_fallback_warning_enabled(False)
    torch.set_num_threads(1)  # the parent's OpenMP threads do not survive a fork
    for job in jobs:
        try:
            sender.send(work(job))
        except Exception as error:
            sender.send(Crash(f"{type(error).__name__}: {error}"))


def _receive(receiver: Connection, timeout: float | None) -> Result | Crash:
    if not receiver.poll(timeout):
        return Crash(f"no answer in {timeout:g} s")
    try:
        return receiver.recv()
    except EOFError:
        return Crash("crashed")
