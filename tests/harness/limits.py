"""The limits that the manual names, and how to tell that a random program met one."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import NamedTuple

from .stacks import FUNCTORCH, GRADIENTS, TRACERS, Case


class Difference(NamedTuple):
    case: Case
    detail: str
    agrees: Callable[[Case], bool]  # whether another case is free of wrong results

    def uses(self, pattern: str) -> bool:
        return any(re.search(pattern, step.source) for step in self.case.program.steps)

    def is_refusal(self, pattern: str) -> bool:
        return bool(re.search(f"raises NotImplementedError.*({pattern})", self.detail))


class Limit(NamedTuple):
    """`words` stand on that page of the manual; a test holds them there."""

    page: str
    words: str
    explains: Callable[[Difference], bool]


def _differentiates_a_graph(case: Case) -> bool:
    layers = case.layers
    return any(
        not GRADIENTS.isdisjoint(layers[:depth])
        for depth, layer in enumerate(layers)
        if layer in TRACERS
    )


OF_THE_PASS = [
    Limit(
        "python.md",
        "a write to inputs that alias each other",
        lambda d: d.case.has(FUNCTORCH) and d.is_refusal("shares memory with another"),
    ),
    Limit(
        "python.md",
        "growing an input",
        lambda d: d.case.has(FUNCTORCH) and d.is_refusal("storage the pass cannot see"),
    ),
    Limit(
        "python.md",
        "that a write went through `detach()` or `.data`",
        lambda d: _differentiates_a_graph(d.case)
        and "wrong values" in d.detail
        and d.uses(r"no_grad|\.detach|\.data\b|\.view\(torch\."),
    ),
]
LIMITS = {"python": OF_THE_PASS, "register": [], "cpp": [], "stock": []}


def limit_met(
    way_in: str, case: Case, detail: str, agrees: Callable[[Case], bool]
) -> Limit | None:
    difference = Difference(case, detail, agrees)
    return next((limit for limit in LIMITS[way_in] if limit.explains(difference)), None)
