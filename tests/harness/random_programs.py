"""Compare a pass with eager on seeded random programs of views and mutations.

PYTHONPATH=tests python -m harness.random_programs python:generated/aten --count 50000
"""

from __future__ import annotations

import re
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from .implementations import MODES, Functionalize, command_line, load
from .isolation import Crash, isolated_map
from .program_generator import (
    BASIC,
    FEATURES,
    Program,
    generate,
    shrink,
)
from .purity import watched
from .refusals import OUTCOMES, RIGHT, failure, is_refusal, outcome_of
from .tensors import difference, error_difference, storage_id

__all__ = ["BASIC", "FEATURES", "Program", "generate", "shrink"]


class Outcome(NamedTuple):
    outputs: list[torch.Tensor]
    inputs: list[torch.Tensor]
    bases: list[torch.Tensor]
    error: Exception | None


class Failure(NamedTuple):
    seed: int
    mode: str
    fault: str


def _run(fn: Callable[..., Any], program: Program, start: int = 1) -> Outcome:
    bases = program.make_bases(start)
    whole = [base.detach() for base in bases]  # the program may reshape a base itself
    inputs = program.make_inputs(bases)
    try:
        return Outcome(fn(*inputs), inputs, whole, None)
    except Exception as error:
        return Outcome([], inputs, whole, error)


def _layout(tensor: torch.Tensor) -> tuple:
    """Leaves out the strides and the offset that address nothing."""
    if tensor.numel() == 0:
        return ()
    pairs = zip(tensor.shape, tensor.stride(), strict=True)
    return [stride for size, stride in pairs if size > 1], tensor.storage_offset()


def _disagreement(got: Outcome, want: Outcome) -> str | None:
    if got.error or want.error:
        found = error_difference(got.error, want.error)
        is_refused = found and got.error and is_refusal(got.error)
        return failure(got.error) if is_refused else found
    for part in ("outputs", "inputs", "bases"):
        if found := difference(getattr(got, part), getattr(want, part), tolerance=0):
            return f"{part}: {found}"
    return None


def _check_layouts(_: Any, got: Outcome, want: Outcome, **__: Any) -> str | None:
    """Inputs end with eager's strides and offset."""
    for a, b in zip(got.inputs, want.inputs, strict=True):
        if _layout(a) != _layout(b):
            return f"an input has strides and offset {_layout(a)}, not {_layout(b)}"
    return None


def _check_aliasing(_: Any, got: Outcome, want: Outcome, **__: Any) -> str | None:
    """An output shares storage with an input exactly where eager's does."""
    for i, (a, b) in enumerate(zip(got.outputs, want.outputs, strict=True)):
        for x, y in zip(got.inputs, want.inputs, strict=True):
            aliases = storage_id(b) == storage_id(y)
            if b.numel() and (storage_id(a) == storage_id(x)) != aliases:
                verb = "lost its alias of" if aliases else "aliases"
                return f"an output {verb} an input (number {i})"
    return None


def _check_purity(
    program: Program, *_: Outcome, functionalize: Functionalize, mode: str
) -> str | None:
    inputs = program.make_inputs(program.make_bases())
    leaks = watched(functionalize, program.function(), mode, inputs)[1]
    return f"{leaks[0]} got below the pass" if leaks else None


def _check_replay(
    program: Program, *_: Outcome, functionalize: Functionalize, mode: str
) -> str | None:
    """The traced graph does the work itself, on other values."""
    fn = program.function()
    inputs = program.make_inputs(program.make_bases())
    graph = make_fx(functionalize(fn, remove=mode))(*inputs)
    return _disagreement(_run(graph, program, start=0), _run(fn, program, start=0))


# Values, dtypes, shapes and errors are always compared; these come on request.
CHECKS = {
    "layouts": _check_layouts,
    "aliasing": _check_aliasing,
    "purity": _check_purity,
    "replay": _check_replay,
}


def checks_for(way_in: str) -> list[str]:
    """PyTorch's wrapper, in which the C++ runs, returns copies for views."""
    checks = {"stock": [], "cpp": ["purity"]}
    return ["layouts", *checks.get(way_in, ["aliasing", "purity"])]


def fault(
    functionalize: Functionalize,
    program: Program,
    mode: str,
    checks: Sequence[str] = (),
) -> str | None:
    fn = program.function()
    got, want = _run(functionalize(fn, remove=mode), program), _run(fn, program)
    found = _disagreement(got, want)
    if found or want.error:
        return found
    for name in checks:
        check = CHECKS[name]
        try:
            found = check(program, got, want, functionalize=functionalize, mode=mode)
        except Exception as error:
            found = failure(error)
        if found:
            return f"{name}: {found}"
    return None


def explain(
    functionalize: Functionalize,
    program: Program,
    mode: str,
    checks: Sequence[str] = (),
) -> str:
    """The fault and source of the smallest failing program within this one."""
    small = shrink(program, lambda p: fault(functionalize, p, mode, checks))
    return f"[{mode}] {fault(functionalize, small, mode, checks)}\n{small}"


def failures(
    functionalize: Functionalize,
    seeds: Sequence[int],
    features: Collection[str] = FEATURES,
    checks: Sequence[str] = (),
    modes: Sequence[str] = MODES,
) -> list[Failure]:
    """Run in child processes; report each program's worst mode."""

    def work(seed: int) -> Failure | None:
        program = generate(seed, features)
        found = [
            Failure(seed, m, fault(functionalize, program, m, checks)) for m in modes
        ]
        worst = max(found, key=lambda each: OUTCOMES.index(outcome_of(each.fault)))
        return worst if worst.fault else None

    return [
        (
            Failure(seed, modes[0], f"raises {found.message}")
            if isinstance(found, Crash)
            else found
        )
        for seed, found in zip(seeds, isolated_map(work, seeds), strict=True)
        if found
    ]


def main() -> int:
    parser = command_line(__doc__)
    parser.add_argument("--seed", type=int, default=0, help="of the first program")
    parser.add_argument("--count", type=int, default=2000)
    parser.add_argument("--checks", nargs="+", choices=CHECKS, default=[])
    parser.add_argument("--only", nargs="*", choices=sorted(FEATURES), help="and BASIC")
    parser.add_argument("--without", nargs="+", choices=sorted(FEATURES), default=[])
    parser.add_argument("--show", type=int, default=5, help="kinds of fault to shrink")
    options = parser.parse_args()
    functionalize, checks = load(options.implementation), options.checks
    features = FEATURES if options.only is None else BASIC.union(options.only)
    features = features.difference(options.without)
    seeds = range(options.seed, options.seed + options.count)
    found = failures(functionalize, seeds, features, checks, options.modes)

    groups: dict[str, list[Failure]] = defaultdict(list)
    for each in found:
        groups[re.sub(r"\(.*?\)|\[.*?\]|\d+", "", each.fault)[:70]].append(each)

    def example(failure: Failure) -> str:
        program = generate(failure.seed, features)
        return explain(functionalize, program, failure.mode, checks)

    for rank, group in enumerate(sorted(groups.values(), key=len, reverse=True)):
        some = " ".join(str(failure.seed) for failure in group[:6])
        print(f"{len(group):4} x {group[0].fault}; seeds {some}")
        if rank < options.show:
            (text,) = isolated_map(example, group[:1])
            print(generate(group[0].seed, features) if type(text) is Crash else text)
            print()
    counts = Counter(outcome_of(each.fault) for each in found)
    counts[RIGHT] = len(seeds) - len(found)
    print(f"Of {len(seeds)} programs,", ", ".join(f"{counts[o]} {o}" for o in OUTCOMES))
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
