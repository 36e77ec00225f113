"""Generating and importing: whole processes, into an empty folder."""

from __future__ import annotations

import re
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from .processes import (
    COMMAND,
    MODULE,
    Cost,
    Settings,
    aten_output,
    aten_sources,
    cost_of,
    emptied,
    least,
)
from .rows import Row

MEMORY_LIMIT_MB = 150
SMALL_LIBRARY = (
    "lib::scale{}_(Tensor(a!) x, float factor=2.0) -> Tensor(a!)",
    "lib::norm{}(Tensor! out, Tensor x, Tensor? weight, float eps) -> ()",
    "lib::append{}(Tensor(a!)[] caches, Tensor key, SymInt position) -> Tensor",
    "lib::heads{}(Tensor(a) x, int count) -> Tensor(a)",
    "lib::pure{}(Tensor x, int[] sizes) -> Tensor",
)
# Ten times the operators of a large library. Each shape is its entries and its rules.
MANY = 4_000
SHAPES = {
    "overloads of one name, paired": (
        "- func: lib::f_.a{0}(Tensor(a!) x, int k{0}) -> Tensor(a!)\n"
        "- func: lib::f.a{0}(Tensor x, int k{0}) -> Tensor\n",
        "",
    ),
    "overloads of one view": (
        "- func: lib::v.a{0}(Tensor(a) x, int k) -> Tensor(a)\n"
        "- func: lib::v_copy.a{0}(Tensor x, int k) -> Tensor\n",
        "",
    ),
    "rules for unknown operators": (
        "- func: lib::f{0}(Tensor! x) -> ()\n",
        "- {{op: lib::g{0}, skip: true}}\n",
    ),
}
IMPORTS = f"""
import sys, time
start = time.process_time()
import torch
middle = time.process_time()
sys.path.insert(0, sys.argv[1])
import {MODULE}
print(time.process_time() - middle, middle - start)
"""


def _generating(*inputs: object, status: int = 0) -> Callable[[], Cost]:
    return lambda: cost_of(COMMAND, *inputs, "-o", emptied("output"), status=status)


def aten(settings: Settings) -> Iterator[Row]:
    step = sys.executable, Path(__file__).with_name("torchgen_step.py")
    ours, peer = least(
        settings.repeats,
        _generating("--aten"),
        lambda: cost_of(*step, aten_sources() / "native"),
    )
    yield Row("Generating aten; torchgen's step", "s", ours.seconds, peer.seconds, 0.25)
    yield Row(
        "Generating aten: memory; torchgen's", "MB", ours.megabytes, peer.megabytes
    )
    yield Row(
        "Generating aten: memory; the limit", "MB", ours.megabytes, MEMORY_LIMIT_MB, 1
    )


def small_library(settings: Settings) -> Iterator[Row]:
    path = emptied("input") / "ops.yaml"
    schemas = [schema.format(copy) for copy in range(4) for schema in SMALL_LIBRARY]
    path.write_text("".join(f"- func: {schema}\n" for schema in schemas))
    ours, peer = least(
        3 * settings.repeats,
        _generating("--yaml", path),
        lambda: cost_of(sys.executable, "-c", "import yaml, jinja2"),
    )
    what = "Generating 20 operators; importing yaml and jinja2"
    yield Row(what, "s", ours.seconds, peer.seconds, 2.5, 1.5)


def _renamed(text: str, mark: str) -> str:
    """Mark each operator's name, so that its variants still pair up."""

    def rename(name: re.Match[str]) -> str:
        is_dunder = name[0].startswith("__")
        return f"{name[0][:-2]}{mark}__" if is_dunder else f"{mark}{name[0]}"

    def rename_all(names: re.Match[str]) -> str:
        return names[1] + re.sub(r"(?<![\w.])\w+", rename, names[2])

    return re.sub(
        r"(func: |autogen: |structured_delegate: )([\w., ]+)", rename_all, text
    )


def ten_times(settings: Settings) -> Iterator[Row]:
    text = (aten_sources() / "native" / "native_functions.yaml").read_text("utf-8")
    path = emptied("input") / "nine_more.yaml"
    path.write_text("\n".join(_renamed(text, f"k{copy}") for copy in range(9)), "utf-8")
    ours, peer = least(
        min(settings.repeats, 2),
        _generating("--aten", "--yaml", path),
        _generating("--aten"),
    )
    yield Row(
        "Generating ten times aten; aten", "s", ours.seconds, peer.seconds, 12, 10
    )
    yield Row(
        "Generating ten times aten: memory; aten's",
        "MB",
        ours.megabytes,
        peer.megabytes,
        12,
        10,
    )


def growth(settings: Settings) -> Iterator[Row]:
    folder = emptied("input")
    for what, (entry, rule) in SHAPES.items():
        runs = []
        for size in (MANY, MANY // 4):
            ops, rules = folder / f"ops{size}.yaml", folder / f"rules{size}.yaml"
            ops.write_text("".join(map(entry.format, range(size))))
            rules.write_text("rules:\n" + "".join(map(rule.format, range(size))))
            status = 2 if rule else 0
            runs.append(_generating("--yaml", ops, "--rules", rules, status=status))
        ours, peer = least(min(settings.repeats, 2), *runs)
        title = f"Generating for {MANY:,} {what}; a quarter of them"
        yield Row(title, "s", ours.seconds, peer.seconds, 6, 4)


def importing(settings: Settings) -> Iterator[Row]:
    command = [sys.executable, "-c", IMPORTS, str(aten_output())]
    cost_of(sys.executable, "-m", "compileall", "-q", command[-1])
    runs = [subprocess.check_output(command).split() for _ in range(settings.repeats)]
    ours, peer = (min(map(float, column)) for column in zip(*runs, strict=True))
    yield Row(
        "Importing the aten module; torch", "ms", ours * 1e3, peer * 1e3, 0.1, 0.03
    )
