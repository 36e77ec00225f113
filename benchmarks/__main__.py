"""Measure each figure beside its peer, and print a Markdown table of the ratios.

Times are CPU time on one thread, the least of several runs. The exit status is 1 if a
"must reach" ratio is missed.
"""

from __future__ import annotations

import argparse
import os
import sys
import warnings
from fnmatch import filter as matching
from importlib import import_module
from pathlib import Path

from .processes import Settings
from .rows import HEADER

# In the order of running. Those that measure memory come before torch is imported.
BENCHMARKS = {
    "generate-aten": ("generating", "aten"),
    "generate-small": ("generating", "small_library"),
    "generate-tenfold": ("generating", "ten_times"),
    "generate-growth": ("generating", "growth"),
    "compile": ("compiling", "compiling"),
    "size": ("compiling", "size"),
    "import": ("generating", "importing"),
    "cpp-operators": ("operators", "cpp"),
    "python-operators": ("operators", "python"),
    "cpp-large": ("large_tensors", "cpp"),
    "python-large": ("large_tensors", "python"),
    "variant": ("variants", "cloned_bytes"),
    "eager-calls": ("eager_calls", "eager_calls"),
    "cpp-models": ("tracing", "cpp"),
    "python-models": ("tracing", "python"),
    "cpp-growth": ("loads", "cpp_growth"),
    "python-growth": ("loads", "growth"),
    "python-memory": ("loads", "memory"),
    "python-nodes": ("loads", "nodes"),
    "python-transformers": ("transformers_tracing", "python"),
    "decode-reinplaced": ("decoding", "reinplaced"),
    "decode-compiled": ("decoding", "compiled"),
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "names",
        nargs="*",
        metavar="GLOB",
        help=f"of {', '.join(BENCHMARKS)} (default: all)",
    )
    parser.add_argument(
        "--repeats", type=int, default=5, choices=range(1, 100), metavar="N"
    )
    parser.add_argument(
        "--peer-shards",
        type=int,
        choices=range(1, 5),
        default=4,
        help="compile only so many of torchgen's shards, and scale the time",
    )
    parser.add_argument(
        "--library", type=Path, help="an aten library that is built already"
    )
    options = parser.parse_args()
    for glob in options.names:
        if not matching(BENCHMARKS, glob):
            parser.error(f"no benchmark matches {glob!r}")
    chosen = {
        name for glob in options.names or "*" for name in matching(BENCHMARKS, glob)
    }
    settings = Settings(options.repeats, options.peer_shards, options.library)
    os.environ["OMP_NUM_THREADS"] = "1"
    warnings.simplefilter("ignore")

    print(HEADER, flush=True)
    missed = 0
    for name, (module, function) in BENCHMARKS.items():
        if name in chosen:
            for row in getattr(import_module(f"{__package__}.{module}"), function)(
                settings
            ):
                print(row, flush=True)
                missed += row.is_missed
    print(f"\nMissed targets: {missed}")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
