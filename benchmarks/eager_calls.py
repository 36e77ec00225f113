"""register() must not slow an eager call, whatever the operator's shape."""

from __future__ import annotations

import importlib
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from harness.isolation import isolated

from .processes import COMMAND, MODULE, Settings, aten_output, cost_of, emptied
from .rows import Row

CALLS = 1000
# The kernels do nothing, so that any cost of ours shows in full.
KERNELS: dict[str, Callable[..., Any]] = {
    "write(Tensor(a!) x) -> ()": lambda x: None,
    "same_(Tensor(a!) x) -> Tensor(a!)": lambda x: x,
    "view(Tensor(a) x) -> Tensor(a)": lambda x: x,
}


def _seconds(op: Any) -> float:
    x = torch.ones(2)
    start = time.process_time()
    for _ in range(CALLS):
        op(x)
    return (time.process_time() - start) / CALLS


def _with_and_without(module: Any, ops: list[Any], repeats: int) -> list[list[float]]:
    """They take turns, so that load hits both alike."""
    ours, peers = [], []
    for _ in range(3 * repeats):
        peers += [[_seconds(op) for op in ops] for _ in range(5)]
        with module.register(export_variants=False):
            ours += [[_seconds(op) for op in ops] for _ in range(5)]
    return [[min(times) * 1e6 for times in zip(*r, strict=True)] for r in (ours, peers)]


def eager_calls(settings: Settings) -> Iterator[Row]:
    folder = emptied("eager")
    (folder / "ops.yaml").write_text("".join(f"- func: eager::{s}\n" for s in KERNELS))
    cost_of(COMMAND, "--yaml", folder / "ops.yaml", "-o", folder, "--name", "eager_ops")
    paths = [str(folder), str(aten_output())]

    def measure() -> list[tuple[str, float, float]]:
        sys.path[:0] = paths
        library = torch.library.Library("eager", "FRAGMENT")
        for schema, kernel in KERNELS.items():
            library.impl(library.define(schema), kernel, "CPU")
        eager, aten = torch.ops.eager, torch.ops.aten
        modules = {
            "eager_ops": {
                "a custom mutation": eager.write.default,
                "one that returns its argument": eager.same_.default,
                "a custom view": eager.view.default,
            },
            MODULE: {"aten's zero_": aten.zero_.default, "aten's t": aten.t.default},
        }
        found = []
        for name, ops in modules.items():
            module = importlib.import_module(name)
            times = _with_and_without(module, [*ops.values()], settings.repeats)
            found += zip(ops, *times, strict=True)
        return found

    for what, ours, peer in isolated(measure):
        yield Row(
            f"Eager call of {what} after register(); without", "µs", ours, peer, 1.1
        )
