"""The cost of whole processes, and the outputs that the benchmarks share."""

from __future__ import annotations

import functools
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple, TypeVar

from . import ROOT

WORK = ROOT / "build" / "bench"
COMMAND = Path(sysconfig.get_path("scripts")) / "gen-functionalization"
MODULE = "RegisterFunctionalizationEverything"


class Settings(NamedTuple):
    repeats: int
    peer_shards: int
    library: Path | None


class Cost(NamedTuple):
    """CPU time of a process and its children, and the peak memory of the largest.

    A child starts with its parent's peak, so measure before importing torch.
    """

    seconds: float
    megabytes: float


Measure = TypeVar("Measure", bound=float | tuple[float, ...])


def cost_of(*words: object, status: int = 0) -> Cost:
    environment = {
        k: v for k, v in os.environ.items() if k != "PYTHONDONTWRITEBYTECODE"
    }
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(
            [str(word) for word in words], stdout=log, stderr=log, env=environment
        )
        _, waited, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(waited)
        if process.returncode != status:
            log.seek(0)
            raise SystemExit(f"{words[0]} failed:\n{log.read()[-4000:]}")
    unit = 1 if sys.platform == "darwin" else 1024
    return Cost(usage.ru_utime + usage.ru_stime, usage.ru_maxrss * unit / 1e6)


def least(repeats: int, *runs: Callable[[], Measure]) -> list[Measure]:
    """The cheapest of each run. They take turns, so that load hits all of them alike."""
    rounds = [[run() for run in runs] for _ in range(repeats)]
    return [min(costs) for costs in zip(*rounds, strict=True)]


def emptied(name: str) -> Path:
    folder = WORK / name
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    return folder


def package_dir(name: str) -> Path:
    spec = find_spec(name)
    assert spec is not None and spec.origin is not None, f"{name} is not installed"
    return Path(spec.origin).parent


def aten_sources() -> Path:
    return package_dir("torchgen") / "packaged" / "ATen"


@functools.cache
def aten_output() -> Path:
    cost_of(COMMAND, "--aten", "-o", WORK / "module")
    return WORK / "module"


@functools.cache
def aten_library(settings: Settings) -> Path:
    if settings.library is not None:
        return settings.library
    cost_of(COMMAND, "build", "--aten", "-o", WORK / "aten")
    return WORK / "aten" / f"lib{MODULE}.so"
