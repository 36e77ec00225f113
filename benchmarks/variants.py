"""A derived functional variant must clone what is mutated, and nothing else."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Iterator

import torch

from harness.allocations import allocated_bytes
from harness.isolation import isolated

from .processes import COMMAND, Settings, cost_of, emptied
from .rows import Row

SCHEMA = "accumulate(Tensor(a!) total, Tensor part, Tensor[] others) -> ()"
ELEMENTS = 2**20


def _accumulate(total: torch.Tensor, part: torch.Tensor, others: object) -> None:
    total.add_(part)


def cloned_bytes(settings: Settings) -> Iterator[Row]:
    folder = emptied("variant")
    (folder / "ops.yaml").write_text(f"- func: bench::{SCHEMA}\n")
    cost_of(COMMAND, "--yaml", folder / "ops.yaml", "-o", folder, "--name", "bench_ops")
    total, part = torch.ones(ELEMENTS), torch.ones(ELEMENTS)

    def allocated() -> int:
        library = torch.library.Library("bench", "FRAGMENT")
        library.define(SCHEMA)
        library.impl("accumulate", _accumulate, "CPU")
        sys.path.insert(0, str(folder))
        importlib.import_module("bench_ops").register()
        variant = torch.ops.bench.accumulate_functional
        return allocated_bytes(variant, total, part, [part, part])

    what = "Allocated by a derived variant; its mutated argument"
    yield Row(what, "MB", isolated(allocated) / 1e6, total.nbytes / 1e6, 1)
