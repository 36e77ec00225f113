"""Measure each figure beside its peer, and print a Markdown table of the ratios.

Times are CPU time on one thread, the least of several runs. The exit status is 1 if a
target is missed. Each benchmark's rows are saved in build/bench/results.
"""

from __future__ import annotations

import argparse
import os
import sys
import time
import warnings
from fnmatch import filter as matching
from importlib import import_module
from pathlib import Path

from . import results
from .processes import Settings
from .rows import HEADER

# By section, in the order of running. Those that measure the memory of a process come
# before torch is imported.
SECTIONS = {
    "Generating and building": {
        "generate-aten": ("generating", "aten"),
        "generate-small": ("generating", "small_library"),
        "generate-tenfold": ("generating", "ten_times"),
        "generate-growth": ("generating", "growth"),
        "compile": ("compiling", "compiling"),
        "size": ("compiling", "size"),
        "import": ("generating", "importing"),
    },
    "One operator": {
        "cpp-operators": ("operators", "cpp"),
        "python-operators": ("operators", "python"),
        "eager-calls": ("eager_calls", "eager_calls"),
    },
    "Large tensors": {
        "cpp-large": ("large_tensors", "cpp"),
        "python-large": ("large_tensors", "python"),
        "variant": ("variants", "cloned_bytes"),
    },
    "Growth": {
        "cpp-growth": ("loads", "cpp_growth"),
        "python-growth": ("loads", "growth"),
        "python-memory": ("loads", "memory"),
        "python-nodes": ("loads", "nodes"),
    },
    "Tracing models": {
        "cpp-models": ("tracing", "cpp"),
        "python-models": ("tracing", "python"),
        "python-transformers": ("transformers_tracing", "python"),
    },
    "Ordinary models under Inductor": {
        "backend-models": ("compiled_models", "models"),
        "backend-tiny": ("compiled_models", "tiny"),
    },
    "Models with state": {
        "decode-reinplaced": ("decoding", "reinplaced"),
        "decode-compiled": ("decoding", "compiled"),
        "stateful-compiled": ("stateful", "compiled"),
        "stateful-exported": ("stateful", "exported"),
        "stateful-own": ("stateful", "own_compiler"),
        "stateful-own-dynamic": ("stateful", "own_dynamic_compiler"),
    },
}
BENCHMARKS = {name: at for section in SECTIONS.values() for name, at in section.items()}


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
    parser.add_argument(
        "--publish",
        action="store_true",
        help="run nothing; put the saved rows into docs/figures.md, and draw the chart",
    )
    options = parser.parse_args()
    for glob in options.names:
        if not matching(BENCHMARKS, glob):
            parser.error(f"no benchmark matches {glob!r}")
    chosen = {
        name for glob in options.names or "*" for name in matching(BENCHMARKS, glob)
    }
    if options.publish:
        sections = {
            title: [
                row for name in names if name in chosen for row in results.load(name)
            ]
            for title, names in SECTIONS.items()
        }
        results.publish({title: rows for title, rows in sections.items() if rows})
        return 0
    settings = Settings(options.repeats, options.peer_shards, options.library)
    os.environ["OMP_NUM_THREADS"] = "1"
    warnings.simplefilter("ignore")

    print(HEADER, flush=True)
    missed = 0
    for name, (module, function) in BENCHMARKS.items():
        if name in chosen:
            measure = getattr(import_module(f"{__package__}.{module}"), function)
            start, rows = time.monotonic(), []
            for row in measure(settings):
                print(row, flush=True)
                rows.append(row)
            results.save(name, rows)
            missed += sum(row.is_missed for row in rows)
            print(f"({name}: {time.monotonic() - start:.0f} s)", file=sys.stderr)
    print(f"\nMissed targets: {missed}")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
