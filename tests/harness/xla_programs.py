"""Count the seeded random programs that give eager's results on an XLA device.

PJRT_DEVICE=CPU PYTHONPATH=tests python -m harness.xla_programs python:generated/aten

Each XLA tensor is a functional wrapper, so `stock` and `cpp:` run a program as it is.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch_xla  # noqa: F401 (it starts no thread until a tensor is on the device)

from .implementations import command_line, load
from .isolation import Crash, isolated_map
from .program_generator import FEATURES, Program, generate, shrink
from .tensors import difference, error_difference

# Given the program, returns what runs on the device.
Wrap = Callable[[Callable[..., Any]], Callable[..., Any]]


def _observed(fn: Callable[..., Any], program: Program, device: str) -> Any:
    bases = [base.to(device) for base in program.make_bases()]
    inputs = program.make_inputs(bases)
    return [tensor.cpu() for tensor in (*fn(*inputs), *inputs, *bases)]


def fault(wrap: Wrap, program: Program) -> str | None:
    fn = program.function()
    try:
        want, refusal = _observed(fn, program, "cpu"), None
    except Exception as error:
        want, refusal = None, error
    try:
        got = _observed(wrap(fn), program, "xla")
    except Exception as error:
        return error_difference(error, refusal)
    return error_difference(None, refusal) or difference(got, want, tolerance=1e-6)


def faults(wrap: Wrap, seeds: Sequence[int]) -> dict[int, str]:
    found = isolated_map(lambda seed: fault(wrap, generate(seed, FEATURES)), seeds)
    return {
        seed: text.message if isinstance(text, Crash) else text
        for seed, text in zip(seeds, found, strict=True)
        if text
    }


def main() -> int:
    parser = command_line(__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=range(120))
    parser.add_argument("--show", action="store_true", help="shrink each failure")
    parser.add_argument("--at-least", type=int, default=0, help="or exit with 1")
    options = parser.parse_args()
    functionalize = load(options.implementation)
    wrap = functools.partial(functionalize, remove=options.modes[-1])
    if not options.implementation.startswith("python:"):
        wrap = torch.nn.Identity()

    def smallest(seed: int) -> Program:
        return shrink(generate(seed, FEATURES), functools.partial(fault, wrap))

    found = faults(wrap, options.seeds)
    for seed, text in found.items():
        print(f"seed {seed}: {text}")
        if options.show:
            print(*isolated_map(smallest, [seed]), end="\n\n")
    agreeing = len(options.seeds) - len(found)
    way_in = options.implementation.partition(":")[0]
    print(f"{way_in}: {agreeing} of {len(options.seeds)} agree with eager")
    return int(agreeing < options.at_least)


if __name__ == "__main__":
    sys.exit(main())
