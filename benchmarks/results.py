"""The rows of each benchmark's last run, and the table and chart that docs/ gets of them."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence

from . import ROOT
from .processes import WORK
from .rows import HEADER, Row

PAGE, CHART = ROOT / "docs" / "figures.md", ROOT / "docs" / "benchmark.svg"
TABLES = re.compile(r"(?s)(<!-- benchmark -->\n).*?(<!-- end of benchmark -->)")


def save(name: str, rows: Sequence[Row]) -> None:
    (WORK / "results").mkdir(parents=True, exist_ok=True)
    (WORK / "results" / f"{name}.json").write_text(json.dumps(rows, indent=1))


def load(name: str) -> list[Row]:
    path = WORK / "results" / f"{name}.json"
    if not path.exists():
        raise SystemExit(f"{name} has not run yet: python -m benchmarks {name}")
    return [Row(*cells) for cells in json.loads(path.read_text())]


def publish(sections: Mapping[str, Sequence[Row]]) -> None:
    from .chart import draw  # only this needs matplotlib

    tables = "".join(
        "\n".join([f"\n### {title}\n", HEADER, *map(str, rows), ""])
        for title, rows in sections.items()
    )
    page = PAGE.read_text("utf-8")
    page, count = TABLES.subn(lambda marks: f"{marks[1]}{tables}\n{marks[2]}", page)
    if count != 1:
        raise SystemExit(f"{PAGE} needs one pair of the marks {TABLES.pattern}")
    draw(sections, CHART)
    PAGE.write_text(page, "utf-8")
