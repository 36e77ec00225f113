"""The time of make_fx over the tests' models, and the size of its graph."""

from __future__ import annotations

import time
from collections.abc import Iterator
from functools import partial

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from harness.faults import calls
from harness.implementations import Functionalize
from harness.models import MODELS

from .passes import LANGUAGES, Series, beside_stock, implementation
from .processes import Settings
from .rows import Row


def _trace(repeats: int, functionalize: Functionalize) -> Series:
    def once(name: str) -> tuple[float, int]:
        fn, inputs = MODELS[name]()
        start = time.process_time()
        graph = make_fx(functionalize(fn, remove="mutations_and_views"))(*inputs)
        return (time.process_time() - start) * 1e3, len(calls(graph))

    return ((name, once(name)) for _ in range(3 * repeats) for name in MODELS)


def _rows(language: str, settings: Settings) -> Iterator[Row]:
    make_fx(torch.neg)(torch.ones(1))  # its imports, only once
    trace = partial(_trace, settings.repeats)
    figures = map(dict.values, beside_stock(implementation(language, settings), trace))
    for name, ours, stock in zip(MODELS, *figures, strict=True):
        what = f"{LANGUAGES[language]} `make_fx` of {name}"
        yield Row(f"{what}: time; stock", "ms", ours[0], stock[0])
        yield Row(f"{what}: size; stock", "nodes", ours[1], stock[1])


def cpp(settings: Settings) -> Iterator[Row]:
    return _rows("cpp", settings)


def python(settings: Settings) -> Iterator[Row]:
    return _rows("python", settings)
