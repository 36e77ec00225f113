"""Our C++ beside the four shards that torchgen writes."""

from __future__ import annotations

import os
import shlex
import sys
from collections.abc import Iterable, Iterator
from importlib.metadata import version
from pathlib import Path

from .processes import (
    COMMAND,
    WORK,
    Settings,
    aten_output,
    aten_sources,
    cost_of,
    emptied,
    package_dir,
)
from .rows import Row

SHARDS = 4


def _stock_shards() -> list[Path]:
    """Run all of torchgen, once for each release: the shards need its headers."""
    folder = WORK / f"torchgen-{version('torch')}"
    if not (folder / "done").exists():
        options = "--per-operator-headers", "-s", aten_sources(), "-d", folder / "ATen"
        aoti = "--aoti-install-dir", folder / "aoti"
        cost_of(sys.executable, "-m", "torchgen.gen", *options, *aoti)
        (folder / "done").touch()
    return [
        folder / "ATen" / f"RegisterFunctionalization_{i}.cpp" for i in range(SHARDS)
    ]


def _lines(paths: Iterable[Path]) -> int:
    return sum(path.read_bytes().count(b"\n") for path in paths)


def size(settings: Settings) -> Iterator[Row]:
    ours = _lines(p for p in aten_output().rglob("*") if p.suffix in (".cpp", ".h"))
    everything = _stock_shards()[0].with_name("RegisterFunctionalizationEverything.cpp")
    what = "Size of the aten C++, with its headers; torchgen's"
    yield Row(what, "lines", ours, _lines([everything]), 0.25, 0.15)


def compiling(settings: Settings) -> Iterator[Row]:
    """Ours includes generating and linking; the peer is only compiled."""
    ours = cost_of(COMMAND, "build", "--aten", "-o", emptied("aten"))
    shards = _stock_shards()[: settings.peer_shards]
    compiler = [
        *shlex.split(os.environ.get("CXX", "c++")),
        "-std=c++20",
        "-O1",
        "-fPIC",
    ]
    compiler += ["-DAT_PER_OPERATOR_HEADERS", f"-I{package_dir('torch') / 'include'}"]
    compiler += [f"-I{shards[0].parents[1]}", "-o", str(emptied("output") / "shard.o")]
    peers = [cost_of(*compiler, "-c", shard) for shard in shards]
    seconds = sum(peer.seconds for peer in peers) * SHARDS / len(peers)
    scaled = "" if len(peers) == SHARDS else f", scaled from {len(peers)}"
    what = f"Compiling the aten C++; torchgen's {SHARDS} shards{scaled}"
    yield Row(what, "s", ours.seconds, seconds, 0.5, 0.25)
    largest = max(peer.megabytes for peer in peers)
    yield Row(
        "Compiling the aten C++: memory; the largest shard's",
        "MB",
        ours.megabytes,
        largest,
        1,
    )
