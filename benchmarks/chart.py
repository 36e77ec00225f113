"""One bar for each row: our ratio to the peer, on a logarithmic scale around 1."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from .rows import Row

COLOURS = {"meets its target": "#2b7bba", "misses it": "#d1495b", "has none": "#a9b0b8"}
TICKS = 0.1, 0.3, 1, 3
LINE_INCHES = 0.165


def _colour(row: Row) -> str:
    met, missed, free = COLOURS.values()
    return free if row.must is None else missed if row.is_missed else met


def draw(sections: Mapping[str, Sequence[Row]], path: Path) -> None:
    lines = [line for title, rows in sections.items() for line in (title, *rows)]
    figure = Figure(figsize=(10, 1 + LINE_INCHES * len(lines)), layout="constrained")
    axes = figure.subplots()
    low, high = TICKS[0] / 2, TICKS[-1] * 2
    for y, line in enumerate(lines):
        if isinstance(line, Row):
            ratio = min(max(line.ratio, low), high)
            axes.barh(y, ratio - 1, 0.7, left=1, color=_colour(line))
            axes.text(high * 1.05, y, f"{line.ratio:.2f}x", size=7, va="center")
            if line.must is not None:
                axes.plot(line.must, y, "k|", markersize=7)
    names = [
        (
            line.what.replace("`", "").replace("; ", " / ")
            if isinstance(line, Row)
            else line
        )
        for line in lines
    ]
    axes.set_yticks(range(len(lines)), names, size=7)
    for label, line in zip(axes.get_yticklabels(), lines, strict=True):
        if isinstance(line, str):
            label.set(weight="bold", size=8)
    axes.set(xscale="log", xlim=(low, high), ylim=(len(lines), -1))
    axes.set_xticks(TICKS, [f"{tick:.2g}x" for tick in TICKS], size=8)
    axes.minorticks_off()
    axes.tick_params(left=False, labeltop=True)
    axes.spines[:].set_visible(False)
    axes.grid(axis="x", color="#e3e6ea")
    axes.set_axisbelow(True)
    axes.axvline(1, color="#444444", linewidth=0.8)
    keys = [Patch(color=colour, label=name) for name, colour in COLOURS.items()]
    keys.append(Line2D([], [], color="k", marker="|", linestyle="", label="target"))
    title = "Ours / peer. Less is better."
    figure.legend(
        handles=keys, title=title, loc="outside upper center", ncols=4, fontsize=8
    )
    # Text stays text, and the same figures give the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure.savefig(path, metadata={"Date": None})
