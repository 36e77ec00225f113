"""How the time, the memory and the graphs of a pass grow with a program."""

from __future__ import annotations

import ctypes
import resource
import time
from collections.abc import Iterator
from functools import partial

from torch.fx.experimental.proxy_tensor import make_fx

from harness import loads
from harness.faults import calls
from harness.implementations import MODES, Functionalize

from .passes import LANGUAGES, M_MMAP_THRESHOLD, implementation, under
from .processes import Settings, least
from .rows import Row

SIZE = 10_000
LARGE = 1024, 2048  # 8 MB


def _seconds(load, size: int, functionalize: Functionalize) -> float:
    for each in 8, size:  # the first pays for imports
        program, inputs = load(each)
        start = time.process_time()
        functionalize(program)(*inputs)
    return time.process_time() - start


def growth(settings: Settings, language: str = "python") -> Iterator[Row]:
    name = implementation(language, settings)
    # A run of the Python pass takes seconds, which evens out by itself.
    repeats = settings.repeats if language == "cpp" else min(settings.repeats, 2)
    for load in loads.GROWING:
        runs = [
            partial(under, name, partial(_seconds, load, n)) for n in (4 * SIZE, SIZE)
        ]
        large, small = least(repeats, *runs)
        what = f"{LANGUAGES[language]}, {_words(load)}: {4 * SIZE:,}; {SIZE:,}"
        limit = 4.5 if (language, load) == ("cpp", loads.live_rows) else 6
        yield Row(what, "s", large, small, limit)


def _words(function) -> str:
    return function.__name__.replace("_", " ")


cpp_growth = partial(growth, language="cpp")


def _megabytes(mode: str, functionalize: Functionalize) -> float:
    # Left alone, glibc keeps some of the freed tensors, in eager too, and how many is chance.
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 1 << 17)
    for shape in (4, 4), LARGE:  # the first pays for imports
        program, inputs = loads.reshapes_and_writes(400, shape)
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        functionalize(program, remove=mode)(*inputs)
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024


def memory(settings: Settings) -> Iterator[Row]:
    for mode in MODES:
        used = under(implementation("python", settings), partial(_megabytes, mode))
        what = f"Python, 400 reshapes and writes of 8 MB, `{mode}`: memory; the limit"
        yield Row(what, "MB", used, 50, must=1)


def _node_counts(functionalize: Functionalize) -> list[tuple[int, int]]:
    def count(program) -> int:
        return len(calls(make_fx(program)(loads.cube())))

    return [
        (
            max(count(functionalize(program, remove=mode)) for mode in MODES),
            count(program),
        )
        for program in loads.REPETITIVE
    ]


def nodes(settings: Settings) -> Iterator[Row]:
    counts = under(implementation("python", settings), _node_counts)
    worst = max(counts, key=lambda pair: pair[0] / pair[1])
    what = f"Python graph, the worst of {len(counts)} repetitive programs; eager's"
    yield Row(what, "nodes", *worst, 3)
    masked = counts[loads.REPETITIVE.index(loads.masked_fills_of_windows)]
    what = "Python graph of `masked_fill_` on windows that overlap; eager's"
    yield Row(what, "nodes", *masked, 3)
