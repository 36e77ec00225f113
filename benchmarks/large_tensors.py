"""Bytes written below the pass, and time, for writes to a 4 MB tensor."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from harness.implementations import MODES, Functionalize
from harness.purity import QuietMode, is_view
from harness.tensors import tensors_in

from .passes import LANGUAGES, implementation, under
from .processes import Settings
from .rows import Row

SIDE = 1024
RUNS = 5

# Only those that PyTorch's pass gets right. `x` is an input and `y` is not.
PROGRAMS: dict[str, Callable[[torch.Tensor, torch.Tensor], object]] = {
    "y.add_(x)": lambda x, y: y.add_(x),
    "x.add_(y)": lambda x, y: x.add_(y),
    "y[1].add_(1)": lambda x, y: y[1].add_(1),
    "x[1].add_(1)": lambda x, y: x[1].add_(1),
    "y[:, ::2] = x[:, 1::2]": lambda x, y: y[:, ::2].copy_(x[:, 1::2]),
    "y.t().mul_(x)": lambda x, y: y.t().mul_(x),
    "y.view(-1)[5:].zero_()": lambda x, y: y.view(-1)[5:].zero_(),
    "y.chunk(4)[1].neg_()": lambda x, y: y.chunk(4)[1].neg_(),
    "y.unfold(0, 2, 2).neg_()": lambda x, y: y.unfold(0, 2, 2).neg_(),
    "y.as_strided(...).neg_()": lambda x, y: y.as_strided((SIDE,), (3,)).neg_(),
    "torch.add(x, x, out=y)": lambda x, y: torch.add(x, x, out=y),
    "_foreach_add_([x, y], 1)": lambda x, y: torch._foreach_add_([x, y], 1),
}


class _ByteCounter(QuietMode):
    """Counts the results of all operators that write memory."""

    def __init__(self) -> None:
        super().__init__()
        self.count = 0

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = op(*args, **(kwargs or {}))
        only_metadata = is_view(op) or torch.Tag.inplace_view in op.tags
        if not only_metadata and "empty" not in op.name():
            self.count += sum(t.nbytes for t in tensors_in(result) if not t.is_meta)
        return result


def _measure(
    functionalize: Functionalize,
) -> dict[tuple[str, str], tuple[float, float]]:
    """Megabytes and milliseconds for each program and mode."""

    def measure(statement: Callable[..., object], mode: str) -> tuple[float, float]:
        def program(x: torch.Tensor) -> torch.Tensor:
            y = x.neg()
            statement(x, y)
            return y

        functional, x = functionalize(program, remove=mode), torch.ones(SIDE, SIDE)
        with _ByteCounter() as counter:
            functional(x)
        times = []
        for _ in range(RUNS):
            start = time.process_time()
            functional(x)
            times.append(time.process_time() - start)
        return counter.count / 1e6, min(times) * 1e3

    return {
        (s, mode): measure(fn, mode) for mode in MODES for s, fn in PROGRAMS.items()
    }


def _rows(language: str, settings: Settings) -> Iterator[Row]:
    ours = under(implementation(language, settings), _measure)
    stock = under("stock", _measure)
    title = LANGUAGES[language]
    for source, mode in ours:
        what = f"{title} `{source}`, {mode}: bytes; stock"
        yield Row(what, "MB", ours[source, mode][0], stock[source, mode][0], 1)
    for mode in MODES:
        times = [sum(each[s, mode][1] for s in PROGRAMS) for each in (ours, stock)]
        yield Row(f"{title}, all of these, {mode}: time; stock", "ms", *times)


def cpp(settings: Settings) -> Iterator[Row]:
    return _rows("cpp", settings)


def python(settings: Settings) -> Iterator[Row]:
    return _rows("python", settings)
