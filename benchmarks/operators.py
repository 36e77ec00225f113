"""The time of one operator on a 4x4 tensor, inside a functionalized program."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch._subclasses import functional_tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from harness.implementations import Functionalize, load
from harness.purity import QuietMode

from .passes import Series, beside_stock, implementation, in_turns
from .processes import Settings
from .rows import Row

CALLS = 200
TURNS = 20  # for each repeat

STATEMENTS: dict[str, Callable[[torch.Tensor, torch.Tensor], object]] = {
    "y.add_(x)": lambda x, y: y.add_(x),
    "y[1].add_(1)": lambda x, y: y[1].add_(1),
    "y.view(16)": lambda x, y: y.view(16),
    "y.add(x)": lambda x, y: y.add(x),
    "y.sum()": lambda x, y: y.sum(),
    # Our kernels reuse the view that was last written. Here they cannot.
    "y[1].add_(1), y[2].add_(1)": lambda x, y: (y[1].add_(1), y[2].add_(1)),
}
CPP_TARGETS = ((0.2, 0.1), (0.4, 0.2), (0.9,), (0.9,), (1,), ())


def _microseconds(turns: int, functionalize: Functionalize) -> Series:
    times = []

    def program(x: torch.Tensor, statement: Callable[..., object], calls: int) -> Any:
        y = x.clone()
        start = time.process_time()
        for _ in range(calls):
            statement(x, y)
        result = y.clone()  # a pass may put the write-back off until here
        times.append((time.process_time() - start) / calls * 1e6)
        return result

    for _ in range(turns):
        for source, statement in STATEMENTS.items():
            # The other process has had the processor's caches since the last turn.
            for calls in CALLS // 10, CALLS:
                run = partial(program, statement=statement, calls=calls)
                functionalize(run)(torch.ones(4, 4))
            yield source, times[-1]


def cpp(settings: Settings) -> Iterator[Row]:
    measure = partial(_microseconds, TURNS * settings.repeats)
    figures = map(dict.values, beside_stock(implementation("cpp", settings), measure))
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


_make_wrapper = torch.Tensor._make_wrapper_subclass


class _Wrapper(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, *_):
        raise NotImplementedError

    @staticmethod
    def around(value: torch.Tensor) -> torch.Tensor:
        wrapper = _make_wrapper(_Wrapper, value.shape, None, None, None, value.dtype)
        wrapper.value = value
        return wrapper


class _OnlyAdds(QuietMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return _Wrapper.around(torch.add(args[0].value, args[1].value))


class _EmptyFunctionMode(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*args)


def _floor(turns: int) -> Series:
    """`y.add(x)` with what PyTorch asks of any such pass, and no work of the pass's own.

    It needs a function mode for captured tensors, and a subclass for each result.
    """
    x = _Wrapper.around(torch.ones(4, 4))
    add = STATEMENTS["y.add(x)"]
    for _ in range(turns * len(STATEMENTS)):
        with _EmptyFunctionMode(), _OnlyAdds():
            start = time.process_time()
            for _ in range(CALLS):
                add(x, x)
            seconds = time.process_time() - start
        yield "floor", seconds / CALLS * 1e6


PYTHON_PEERS = {
    "an empty dispatch mode": (_with_empty_mode, ((), (), *[(1.5,)] * 3, ())),
    "FunctionalTensorMode": (_with_functional_tensor_mode, (*[(0.25, 0.1)] * 5, ())),
    "stock": (torch.func.functionalize, ((),) * 6),
}


def python(settings: Settings) -> Iterator[Row]:
    name = implementation("python", settings)
    _with_functional_tensor_mode(torch.neg)(torch.ones(1))  # its imports, only once
    turns = TURNS * settings.repeats // 2
    measures = [lambda: _microseconds(turns, load(name))]
    for wrap, _ in PYTHON_PEERS.values():
        is_slow = wrap is _with_functional_tensor_mode  # it would take most of the run
        measures.append(partial(_microseconds, turns // 5 if is_slow else turns, wrap))
    *found, floor = in_turns(*measures, partial(_floor, turns))
    figures, *peers = (list(each.values()) for each in found)
    for (peer, (_, limits)), times in zip(PYTHON_PEERS.items(), peers, strict=True):
        for source, *pair, targets in zip(
            STATEMENTS, figures, times, limits, strict=True
        ):
            yield Row(f"Python `{source}`; {peer}", "µs", *pair, *targets)
    what = "The floor for `y.add(x)`: two modes and a wrapper; an empty dispatch mode"
    yield Row(what, "µs", floor["floor"], found[1]["y.add(x)"])
