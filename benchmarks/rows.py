"""A measured figure, its targets, and how it is printed."""

from __future__ import annotations

from typing import NamedTuple

HEADER = (
    "| What | Ours | Peer | Ratio | Must reach | Aim | Result |\n"
    "| --- | ---: | ---: | ---: | ---: | ---: | --- |"
)


class Row(NamedTuple):
    """`must` and `aim` are the largest ratios allowed. Less is better everywhere."""

    what: str
    unit: str
    ours: float
    peer: float
    must: float | None = None
    aim: float | None = None

    @property
    def ratio(self) -> float:
        return self.ours / self.peer

    @property
    def is_missed(self) -> bool:
        return self.must is not None and round(self.ratio, 2) > self.must

    @property
    def result(self) -> str:
        if self.must is None:
            return ""
        if self.is_missed:
            return "MISSED"
        return "aim" if self.aim is not None and self.ratio <= self.aim else "reached"

    def __str__(self) -> str:
        figures = [f"{_number(value)} {self.unit}" for value in (self.ours, self.peer)]
        targets = ["" if t is None else f"{t:g}x" for t in (self.must, self.aim)]
        cells = [self.what, *figures, f"{self.ratio:.2f}x", *targets, self.result]
        return f"| {' | '.join(cells)} |"


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
