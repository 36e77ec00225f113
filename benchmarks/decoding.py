"""One token into a stacked KV cache of 32 MB, after `reinplace` and through `backend`."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from harness.implementations import MODES, MODULE

from .passes import implementation, under
from .processes import Settings
from .rows import Row

LAYERS, HEADS, LENGTH, WIDTH = 4, 8, 2048, 64
POSITION = LENGTH // 2
CALLS = 10

Step = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


def decode(cache: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    for layer in range(LAYERS):
        cache[layer, 0, :, POSITION] = x
        cache[layer, 1, :, POSITION] = -x
        keys, values = cache[layer, :, :, : POSITION + 1]
        weights = (x[:, None] @ keys.transpose(1, 2) / WIDTH**0.5).softmax(-1)
        x = x + (weights @ values)[:, 0]
    return x


class Decoder(torch.nn.Module):
    def forward(self, cache: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        return decode(cache, x)


def _inputs() -> tuple[torch.Tensor, torch.Tensor]:
    torch.manual_seed(0)
    return torch.randn(LAYERS, 2, HEADS, LENGTH, WIDTH), torch.randn(HEADS, WIDTH)


def _times(steps: Mapping[str, Step], repeats: int) -> dict[str, float]:
    """Milliseconds a call. The steps take turns, on one cache, once each is seen to be right."""
    cache, x = _inputs()
    wanted = decode(cache, x), cache
    for step in steps.values():
        cache, x = _inputs()
        torch.testing.assert_close(
            (step(cache, x), cache), wanted, rtol=1e-4, atol=1e-4
        )
    best = dict.fromkeys(steps, float("inf"))
    for _ in range(repeats):
        for name, step in steps.items():
            start = time.process_time()
            for _ in range(CALLS):
                step(cache, x)
            best[name] = min(best[name], (time.process_time() - start) / CALLS * 1e3)
    return best


def _measured(
    settings: Settings, steps: Callable[[ModuleType], Mapping[str, Step]]
) -> dict[str, float]:
    def measure(_: Any) -> dict[str, float]:
        return _times(steps(sys.modules[MODULE]), settings.repeats)

    return under(implementation("python", settings), measure)


def reinplaced(settings: Settings) -> Iterator[Row]:
    def steps(module: ModuleType) -> dict[str, Step]:
        graphs = {
            f"`{mode}`": make_fx(module.functionalize(decode, remove=mode))(*_inputs())
            for mode in MODES
        }
        programs = {
            "our export": module.export(Decoder(), _inputs()),
            "stock's export": torch.export.export(
                Decoder(), _inputs()
            ).run_decompositions(),
        }
        return {
            "eager": decode,
            **{name: module.reinplace(graph) for name, graph in graphs.items()},
            **{
                name: module.reinplace(each).module() for name, each in programs.items()
            },
        }

    times = _measured(settings, steps)
    eager = times.pop("eager")
    for name, ours in times.items():
        yield Row(f"Decode step re-inplaced from {name}; eager", "ms", ours, eager, 1.5)


def compiled(settings: Settings) -> Iterator[Row]:
    def steps(module: ModuleType) -> dict[str, Step]:
        ours = torch.compile(decode, backend=module.backend("inductor"))
        return {"ours": ours, "stock": torch.compile(Decoder())}

    times = _measured(settings, steps)
    what = 'Decode step through `backend("inductor")`; `torch.compile`'
    yield Row(what, "ms", times["ours"], times["stock"], 1.2)
