"""The pending work of a collective, as its operator returns it."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import torch


def unboxed_work(boxed: Any) -> Any:
    """None for a collective that has run on the caller's own stream."""
    return None if boxed is None else torch.distributed.Work.unbox(boxed)


def work_followed_by(boxed: Any, then: Callable[[], None]) -> Any:
    """Work that calls `then` before it reports that the given work is done."""
    work = unboxed_work(boxed)
    if work is None:
        then()
        return boxed
    return _followed_work()(work, then).boxed()


@cache
def _followed_work() -> Any:
    class FollowedWork(torch.distributed.Work):
        # The dispatcher holds only the C++ half of each.
        unfinished: set[Any] = set()  # noqa: RUF012

        def __init__(self, work: Any, then: Callable[[], None]) -> None:
            super().__init__()
            self._work, self._then = work, then
            self.unfinished.add(self)

        def _finish(self, is_done: bool) -> bool:
            if is_done and self in self.unfinished:
                self.unfinished.remove(self)
                self._then()
            return is_done

        def wait(self, *timeout: Any, **named: Any) -> bool:
            return self._finish(self._work.wait(*timeout, **named))

        def is_completed(self) -> bool:
            return self._finish(self._work.is_completed())

        def _source_rank(self) -> Any:
            return self._work._source_rank()

        source_rank = _source_rank

    return FollowedWork
