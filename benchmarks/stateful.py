"""Steps that change a little of a state of 32 MB, on each road, beside eager and stock."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterator, Mapping
from statistics import geometric_mean, median
from typing import Any

import torch

from harness import stateful_steps
from harness.allocations import allocated_bytes
from harness.implementations import MODULE
from harness.models import AsModule
from harness.stateful_steps import STEPS, Step, inputs, over_aot_autograd

from .passes import implementation, under
from .processes import Settings
from .rows import Row

Function = Callable[..., Any]

# Seconds for which one function is called before the next has its turn.
TURN = 0.02


def _stock_compiled(step: Step) -> Function:
    return torch.compile(step.function, fullgraph=True)


def _stock_exported(step: Step) -> Function:
    program = torch.export.export(AsModule(step.function), inputs())
    return program.run_decompositions({}).module()


def _stock_graph(step: Step, dynamic: bool = False) -> Function:
    return over_aot_autograd(step.function, lambda graph: graph, dynamic)


def _is_right(function: Function, step: Step) -> bool:
    ours, eager = inputs(), inputs()
    pairs = zip((function(*ours), *ours), (step.function(*eager), *eager), strict=True)
    return all(a.shape == b.shape and a.allclose(b, atol=1e-4) for a, b in pairs)


def _times(functions: Mapping[str, Function], repeats: int) -> dict[str, float]:
    """Milliseconds a call. The functions take turns on one state.

    It is the median: the least time would be that of a lucky call with a layer in the cache.
    """
    arguments, times = inputs(), {name: list[float]() for name in functions}
    for _ in range(3 * repeats):
        for name, function in functions.items():
            end = time.thread_time() + TURN
            while (start := time.thread_time()) < end:
                function(*arguments)
                times[name].append((time.thread_time() - start) * 1e3)
    return {name: median(each) for name, each in times.items()}


def _measured(
    road: Function, peer: Callable[[Step], Function], repeats: int
) -> dict[str, dict[str, float]]:
    """A step has no time for stock if stock refuses it or gets it wrong."""
    figures = {}
    for name, step in STEPS.items():
        torch.compiler.reset()
        functions = {"ours": road(sys.modules[MODULE], step, inputs())}
        assert _is_right(functions["ours"], step), name
        try:
            if _is_right(stock := peer(step), step):
                functions["stock"] = stock
        except Exception as error:
            print(f"stock refuses {name}: {type(error).__name__}", file=sys.stderr)
        figures[name] = _times({**functions, "eager": step.function}, repeats)
        figures[name]["MB"] = allocated_bytes(functions["ours"], *inputs()) / 2**20
    return figures


def _rows(
    settings: Settings, what: str, road: Function, peer: Callable[[Step], Function]
) -> Iterator[Row]:
    measure = torch.no_grad()(lambda _: _measured(road, peer, settings.repeats))
    figures = under(implementation("python", settings), measure)
    state = inputs()[0].nbytes / 2**20
    compared = {name: each for name, each in figures.items() if "stock" in each}

    name = max(figures, key=lambda name: figures[name]["MB"])
    label = f"{what}, largest allocation ({name}); the state"
    yield Row(label, "MB", figures[name]["MB"], state, 1 / 8)
    for against, among, limit in ("eager", figures, 1.2), ("stock", compared, 1.0):
        name = max(among, key=lambda name: among[name]["ours"] / among[name][against])
        label = f"{what}, worst of {len(among)} steps ({name}); {against}"
        yield Row(label, "ms", among[name]["ours"], among[name][against], limit)
    ours, stock = (
        geometric_mean(each[who] for each in compared.values())
        for who in ("ours", "stock")
    )
    yield Row(f"{what}, geometric mean; stock", "ms", ours, stock, 0.5)


def compiled(settings: Settings) -> Iterator[Row]:
    what = 'Stateful steps through `backend("inductor")`'
    return _rows(settings, what, stateful_steps.by_backend, _stock_compiled)


def exported(settings: Settings) -> Iterator[Row]:
    what = "Stateful steps by `reinplace(export(...))`"
    return _rows(settings, what, stateful_steps.by_export, _stock_exported)


def own_compiler(settings: Settings) -> Iterator[Row]:
    what = "Stateful steps by `reinplace` in a compiler"
    return _rows(settings, what, stateful_steps.by_own_compiler, _stock_graph)


def own_dynamic_compiler(settings: Settings) -> Iterator[Row]:
    what = "Stateful steps by `reinplace` in a compiler, `dynamic=True`"
    road = stateful_steps.by_own_dynamic_compiler
    return _rows(settings, what, road, lambda step: _stock_graph(step, True))
