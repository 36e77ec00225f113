"""Compare `reinplace` with the functional graph and with eager, on seeded random programs.

PYTHONPATH=tests python -m harness.reinplaced_programs python:generated/aten --count 1000
"""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from .implementations import MODES, MODULE, command_line, load
from .program_generator import ALL_FEATURES, FEATURES, Program, generate, shrink
from .reinplacing import copies_in, copies_without_reason, layouts
from .tensors import describe, difference

# Where a functional graph comes from. The first three are our pass under make_fx.
SOURCES = ("real", "fake", "symbolic", "stock", "stock-export")


class Outcome(NamedTuple):
    outputs: list[torch.Tensor]
    inputs: list[torch.Tensor]
    bases: list[torch.Tensor]


class Untraceable(Exception):
    """There is no functional graph to start from."""


class _Module(torch.nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *inputs: torch.Tensor) -> Any:
        return self.function(*inputs)


def _trace(module: ModuleType, program: Program, source: str, mode: str) -> Any:
    function, inputs = program.function(), program.make_inputs(program.make_bases())
    if source == "stock-export":
        exported = torch.export.export(_Module(function), tuple(inputs))
        return exported.run_decompositions({} if mode == "mutations" else None)
    if source == "stock":
        return make_fx(torch.func.functionalize(function, remove=mode))(*inputs)
    pure = module.functionalize(function, remove=mode)
    return make_fx(pure, tracing_mode=source)(*inputs)


def _run(function: Any, program: Program) -> Outcome:
    if isinstance(function, torch.export.ExportedProgram):
        function = function.module()
    bases = program.make_bases()
    whole = [base.detach() for base in bases]  # the program may reshape a base itself
    inputs = program.make_inputs(bases)
    return Outcome(list(function(*inputs)), inputs, whole)


def _falls_back(result: Any, program: Program) -> bool:
    if isinstance(result, torch.export.ExportedProgram):
        return False
    return not result.check.passes(result, program.make_inputs(program.make_bases()))


def fault(
    module: ModuleType, program: Program, source: str, mode: str, tally: Counter[str]
) -> str | None:
    try:
        graph = _trace(module, program, source, mode)
        want = _run(graph, program)
    except Exception as error:
        raise Untraceable(describe(error)) from error
    tally[f"{source}: graphs"] += 1
    try:
        result = module.reinplace(graph)
        got = _run(result, program)
    except Exception as error:
        return f"raises {describe(error)}"
    tally[f"{source}: calls that ran the functional code"] += _falls_back(
        result, program
    )
    for when, each in ("before", graph), ("after", result):
        tally[f"{source}: copies {when}"] += len(copies_in(each))
    if unexplained := copies_without_reason(result):
        return f"no reason for {unexplained}"
    if found := difference(got, want, tolerance=0):
        return found
    ours, theirs = (layouts([*each.inputs, *each.outputs]) for each in (got, want))
    if ours != theirs:
        return f"strides and aliasing {ours}, not {theirs}"
    if source.startswith("stock"):
        return None
    found = difference(got, _run(program.function(), program), tolerance=0)
    return found and f"the functional graph differs from eager too: {found}"


def sweep(
    module: ModuleType,
    seeds: Sequence[int],
    sources: Sequence[str],
    modes: Sequence[str] = MODES,
    features: Collection[str] = FEATURES - {"errors"},
) -> tuple[Counter[str], list[tuple[int, str]]]:
    """Counts of what was done, and the smallest program of each fault by seed."""
    tally, faults = Counter[str](), []
    for seed in seeds:
        program = generate(seed, features)
        for source, mode in ((s, m) for s in sources for m in modes):

            def fails(
                each: Program, source: str = source, mode: str = mode
            ) -> str | None:
                try:
                    return fault(module, each, source, mode, Counter())
                except Untraceable:
                    return None

            try:
                found = fault(module, program, source, mode, tally)
            except Untraceable:
                continue
            if found:
                small = shrink(program, fails) if len(faults) < 5 else program
                faults.append((seed, f"[{source}, {mode}] {fails(small)}\n{small}"))
                break
    return tally, faults


def main() -> int:
    parser = command_line(__doc__)
    parser.add_argument("--seed", type=int, default=0, help="of the first program")
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--sources", nargs="+", choices=SOURCES, default=["real"])
    parser.add_argument("--all-features", action="store_true")
    options = parser.parse_args()
    load(options.implementation)
    seeds = range(options.seed, options.seed + options.count)
    features = (ALL_FEATURES if options.all_features else FEATURES) - {"errors"}
    tally, faults = sweep(
        sys.modules[MODULE], seeds, options.sources, options.modes, features
    )
    for rank, (seed, text) in enumerate(faults):
        print(
            f"seed {seed}: {text}\n"
            if rank < 5
            else f"seed {seed}: {text.splitlines()[0]}"
        )
    for what, count in tally.items():
        print(f"{what}: {count}")
    print(
        f"{len(seeds) - len(faults)}/{len(seeds)} programs are the same after reinplace"
    )
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
