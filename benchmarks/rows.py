"""A measured figure, its targets, and how it is printed."""

from __future__ import annotations

import math
from typing import NamedTuple

HEADER = (
    "| What; the peer | Ours | Peer | Ratio | Target |\n"
    "| --- | ---: | ---: | ---: | ---: |"
)


class Row(NamedTuple):
    """`must` is the largest ratio allowed, and `aim` one to hope for. Less is better."""

    what: str
    unit: str
    ours: float
    peer: float
    must: float | None = None
    aim: float | None = None

    @property
    def ratio(self) -> float:
        return self.ours / self.peer if self.peer else math.inf

    @property
    def is_missed(self) -> bool:
        return self.must is not None and round(self.ratio, 2) > self.must

    def __str__(self) -> str:
        figures = [f"{_number(value)} {self.unit}" for value in (self.ours, self.peer)]
        target = "" if self.must is None else f"{self.must:g}x"
        target += "" if self.aim is None else f", aim {self.aim:g}x"
        ratio = (
            f"**{self.ratio:.2f}x, missed**" if self.is_missed else f"{self.ratio:.2f}x"
        )
        cells = [self.what, *figures, ratio, target.lstrip(", ")]
        return f"| {' | '.join(cells)} |"


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
