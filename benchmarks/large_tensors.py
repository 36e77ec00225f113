"""Bytes written below the pass, and time, for writes to a 4 MB tensor."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any

import torch

from harness.implementations import MODES, Functionalize
from harness.purity import QuietMode, is_view
from harness.tensors import tensors_in

from .passes import LANGUAGES, Series, beside_stock, implementation
from .processes import Settings
from .rows import Row

SIDE = 1024
TURNS = 4  # for each repeat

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


def _measure(turns: int, functionalize: Functionalize) -> Series:
    def program(statement: Callable[..., object], x: torch.Tensor) -> torch.Tensor:
        y = x.neg()
        statement(x, y)
        return y

    for turn, mode, source in product(range(turns), MODES, PROGRAMS):
        functional = functionalize(partial(program, PROGRAMS[source]), remove=mode)
        x = torch.ones(SIDE, SIDE)
        if turn == 0:
            with _ByteCounter() as counter:
                functional(x)
            yield ("MB", mode, source), counter.count / 1e6
        functional(x)
        start = time.process_time()
        functional(x)
        yield ("ms", mode, source), (time.process_time() - start) * 1e3


def _rows(language: str, settings: Settings) -> Iterator[Row]:
    measure = partial(_measure, TURNS * settings.repeats)
    both = beside_stock(implementation(language, settings), measure)
    for mode in MODES:
        what = f"{LANGUAGES[language]}, {len(PROGRAMS)} writes, `{mode}`"
        sizes = [[each["MB", mode, source] for each in both] for source in PROGRAMS]
        worst = max(sizes, key=lambda pair: pair[0] / pair[1])
        yield Row(f"{what}: bytes of the worst; stock", "MB", *worst, 1)
        times = [sum(each["ms", mode, source] for source in PROGRAMS) for each in both]
        yield Row(f"{what}: time; stock", "ms", *times, 1)


def cpp(settings: Settings) -> Iterator[Row]:
    return _rows("cpp", settings)


def python(settings: Settings) -> Iterator[Row]:
    return _rows("python", settings)
