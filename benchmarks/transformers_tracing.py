"""The time of make_fx over the architectures of `make models`, which needs `transformers`."""

from __future__ import annotations

import time
from collections.abc import Iterator
from functools import partial

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from harness.faults import calls
from harness.implementations import MODES, Functionalize, load
from harness.isolation import isolated
from harness.transformers_models import ARCHITECTURES, build

from .passes import implementation
from .processes import Settings, least
from .rows import Row


def _trace(name: str, functionalize: Functionalize, mode: str) -> tuple[float, int]:
    model, inputs, _ = build(name)
    state = {**dict(model.named_parameters()), **dict(model.named_buffers())}

    # Stock leaves the views of captured tensors in the graph, so both get them as inputs.
    def logits(state, inputs):
        return torch.func.functional_call(model, state, (), inputs).logits

    start = time.process_time()
    with torch.no_grad():
        trace = make_fx(
            functionalize(logits, remove=mode), _error_on_data_dependent_ops=False
        )
        graph = trace(state, inputs)
    return time.process_time() - start, len(calls(graph))


def _totals(settings: Settings, mode: str) -> list[list[float]]:
    """The seconds and the nodes of all architectures, for our pass and for stock."""
    passes = load(implementation("python", settings)), torch.func.functionalize
    totals = [[0.0, 0.0], [0.0, 0.0]]
    for name in ARCHITECTURES:
        runs = [partial(_trace, name, p, mode) for p in passes]
        for total, best in zip(
            totals, least(min(settings.repeats, 3), *runs), strict=True
        ):
            total[:] = map(sum, zip(total, best, strict=True))
    return totals


def python(settings: Settings) -> Iterator[Row]:
    for mode in MODES:
        ours, stock = isolated(lambda mode=mode: _totals(settings, mode), timeout=1800)
        what = f"Python `make_fx` of {len(ARCHITECTURES)} architectures, `{mode}`"
        yield Row(f"{what}: time; stock", "s", ours[0], stock[0], must=0.5)
        yield Row(f"{what}: size; stock", "nodes", ours[1], stock[1])
