"""The time of one operator on a 4x4 tensor, inside a functionalized program."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch._subclasses import functional_tensor
from torch.utils._python_dispatch import TorchDispatchMode

from harness.implementations import Functionalize
from harness.isolation import isolated

from .passes import implementation, under
from .processes import Settings
from .rows import Row

CALLS = 200
BATCHES = 15

STATEMENTS: dict[str, Callable[[torch.Tensor, torch.Tensor], object]] = {
    "y.add_(x)": lambda x, y: y.add_(x),
    "y[1].add_(1)": lambda x, y: y[1].add_(1),
    "y.view(16)": lambda x, y: y.view(16),
    "y.add(x)": lambda x, y: y.add(x),
    "y.sum()": lambda x, y: y.sum(),
    # Our kernels reuse the view that was last written. Here they cannot.
    "y[1].add_(1), y[2].add_(1)": lambda x, y: (y[1].add_(1), y[2].add_(1)),
}
CPP_TARGETS = ((0.2, 0.1), (0.4, 0.2), (1, 0.8), (1, 0.8), (), ())


def _microseconds(functionalize: Functionalize) -> list[float]:
    def timed(statement: Callable[..., object]) -> float:
        times = []

        def program(x: torch.Tensor) -> torch.Tensor:
            y = x.clone()
            start = time.process_time()
            for _ in range(CALLS):
                statement(x, y)
            result = y.clone()  # a pass may put the write-back off until here
            times.append(time.process_time() - start)
            return result

        for _ in range(BATCHES):
            functionalize(program)(torch.ones(4, 4))
        return min(times) / CALLS * 1e6

    return [timed(statement) for statement in STATEMENTS.values()]


def _least(settings: Settings, *runs: Callable[[], list[float]]) -> list[list[float]]:
    rounds = [[run() for run in runs] for _ in range(settings.repeats)]
    by_run = zip(*rounds, strict=True)
    return [[min(times) for times in zip(*each, strict=True)] for each in by_run]


def cpp(settings: Settings) -> Iterator[Row]:
    name = implementation("cpp", settings)
    figures = _least(
        settings,
        lambda: under(name, _microseconds),
        lambda: under("stock", _microseconds),
    )
    for source, ours, peer, targets in zip(
        STATEMENTS, *figures, CPP_TARGETS, strict=True
    ):
        yield Row(f"C++ `{source}`; stock", "µs", ours, peer, *targets)


def _with_functional_tensor_mode(fn: Callable[..., Any]) -> Callable[..., Any]:
    mode = functional_tensor.FunctionalTensorMode()
    return functional_tensor.dispatch_functionalize(fn, mode)


class _EmptyMode(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


def _with_empty_mode(fn: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any) -> Any:
        with _EmptyMode():
            return fn(*args)

    return run


PYTHON_PEERS = {
    "an empty dispatch mode": (_with_empty_mode, ((), (), *[(2.5, 1.5)] * 3, ())),
    "FunctionalTensorMode": (_with_functional_tensor_mode, (*[(0.25, 0.1)] * 5, ())),
    "torch.func.functionalize": (torch.func.functionalize, ((),) * 6),
}


def python(settings: Settings) -> Iterator[Row]:
    name = implementation("python", settings)
    _with_functional_tensor_mode(torch.neg)(torch.ones(1))  # its imports, only once
    figures, *peers = _least(
        settings,
        lambda: under(name, _microseconds),
        *(
            partial(isolated, partial(_microseconds, w))
            for w, _ in PYTHON_PEERS.values()
        ),
    )
    for (peer, (_, limits)), times in zip(PYTHON_PEERS.items(), peers, strict=True):
        for source, *pair, targets in zip(
            STATEMENTS, figures, times, limits, strict=True
        ):
            yield Row(f"Python `{source}`; {peer}", "µs", *pair, *targets)
