"""Random programs through torch.compile and export, with our entries and without.

PYTHONPATH=tests python -m harness.graph_programs python:generated/aten --count 300

A program is right if it agrees with eager, twice, in its values, in what it did to its
inputs, and in which results alias. Otherwise it raises, or is wrong in silence.
"""

from __future__ import annotations

import argparse
import importlib
import logging
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
import torch._dynamo
from torch._dynamo.backends.common import aot_autograd

from .graph_checks import StrictCompiler, flaws_in
from .implementations import MODULE
from .isolation import Crash, isolated_map
from .models import AsModule
from .program_generator import (
    ALL_FEATURES,
    DIFFERENTIABLE,
    FEATURES,
    Program,
    generate,
    shrink,
)
from .program_steps import Step
from .tensors import describe, difference, storage_id

VIEWS = "mutations_and_views"
IN_DYNAMO = "in Dynamo, with any backend: "
TARGETS = {"aot_eager": 0.99, "strict": 0.99, "inductor": 0.95, "export": 0.97}
# A signature cannot say that inputs alias, or that one changes its shape or storage.
NOT_FOR_EXPORT = {
    *("aliased_inputs", "inplace_views", "as_strided", "as_strided_", "resize", "set")
}


class Trial(NamedTuple):
    """`module` is a generated one, or None for PyTorch alone."""

    module: Any
    entry: str
    gradients: bool = False
    dynamic: bool = False
    remove: str = "mutations"

    def prepared(self, program: Program) -> Callable[..., Any]:
        if self.entry == "export":
            return self._exported(program)
        torch._dynamo.reset()
        compiler: Any = self.entry
        if self.entry == "strict" and self.module:
            compiler = self.module.backend(StrictCompiler(), remove=VIEWS)
        elif self.entry == "strict":
            compiler = aot_autograd(fw_compiler=StrictCompiler())
        elif self.module:
            compiler = self.module.backend(self.entry, remove=self.remove)
        return torch.compile(program.function(), backend=compiler, dynamic=self.dynamic)

    def _exported(self, program: Program) -> Callable[..., Any]:
        model = AsModule(program.function())
        inputs = tuple(program.make_inputs(_bases(program, 1, self.gradients)[1]))
        if not self.module:
            return torch.export.export(model, inputs).run_decompositions({}).module()
        exported = self.module.export(model, inputs, remove=self.remove)
        assert not (flaws := flaws_in(exported.graph_module, self.remove)), flaws[0]
        return exported.module()


class Verdict(NamedTuple):
    kind: str  # right, raises or wrong
    why: str = ""


def _bases(program: Program, start: int, gradients: bool) -> tuple[list, list]:
    leaves = program.make_bases(start)
    if not gradients:
        return [], leaves
    return leaves, [leaf.requires_grad_().clone() for leaf in leaves]


def _observed(
    fn: Callable[..., Any], program: Program, start: int, trial: Trial
) -> Any:
    leaves, bases = _bases(program, start, trial.gradients)
    whole = [base.detach() for base in bases]  # the program may reshape a base itself
    inputs = program.make_inputs(bases)
    outputs = list(fn(*inputs))
    seen = {"outputs": outputs, "inputs": inputs, "bases": whole}
    if trial.entry != "export":
        tensors = [t for t in (*inputs, *outputs) if t.numel()]
        storages = [storage_id(tensor) for tensor in tensors]
        seen["aliases"] = [storages.index(storage) for storage in storages]
        seen["strides of the inputs"] = [_strides(t) for t in inputs if t.numel()]
    if trial.gradients:
        loss = sum(leaf.sum().real for leaf in leaves)
        for i, tensor in enumerate([*outputs, *bases]):
            weights = (torch.arange(tensor.numel()) + i) % 5 + 1
            loss = loss + (tensor * weights.view(tensor.shape)).sum().real
        seen["gradients"] = torch.autograd.grad(loss, leaves)
    return seen


def _strides(tensor: torch.Tensor) -> list[int]:
    pairs = zip(tensor.shape, tensor.stride(), strict=True)
    return [tensor.storage_offset(), *(stride for size, stride in pairs if size > 1)]


def judge(trial: Trial, program: Program) -> Verdict | None:
    """None where eager itself raises."""
    try:
        wanted = [_observed(program.function(), program, s, trial) for s in (1, 0)]
    except (RuntimeError, IndexError, ValueError):
        return None
    try:
        fn = trial.prepared(program)
        got = [_observed(fn, program, start, trial) for start in (1, 0)]
    except Exception as error:
        why = describe(getattr(error, "inner_exception", error))
        is_dynamos = trial.module and _dynamo_fails(trial, program)
        return Verdict("raises", f"{IN_DYNAMO}{why}" if is_dynamos else why)
    for ours, eagers in zip(got, wanted, strict=True):
        for part in eagers:
            if found := difference(ours[part], eagers[part], tolerance=1e-5):
                return Verdict("wrong", f"{part}: {found}")
    return Verdict("right")


def _dynamo_fails(trial: Trial, program: Program) -> bool:
    """With the backend that only runs the graph."""
    if trial.entry == "export":
        return False
    verdict = judge(trial._replace(module=None, entry="eager"), program)
    return verdict is not None and verdict.kind == "raises"


def features_for(trial: Trial, features: Collection[str] = FEATURES) -> set[str]:
    # Eager's own gradient is wrong for a foreach operator on tensors that alias.
    chosen = set(DIFFERENTIABLE - {"foreach"} if trial.gradients else features)
    chosen -= {"errors"}
    return chosen - NOT_FOR_EXPORT if trial.entry == "export" else chosen


def program_for(seed: int, features: Collection[str], breaks: bool = False) -> Program:
    program = generate(seed, features)
    if not breaks:
        return program
    cut, steps = seed % (len(program.steps) + 1), program.steps
    pause = Step("torch._dynamo.graph_break()")
    return program._replace(steps=(*steps[:cut], pause, *steps[cut:]))


def with_writes_in_sight(program: Program) -> Program:
    """Autograd misses a write through unsafe_split, and an exported graph cannot say that."""
    sources = (step.source.replace("unsafe_split", "split") for step in program.steps)
    pairs = zip(program.steps, sources, strict=True)
    return program._replace(steps=tuple(s._replace(source=text) for s, text in pairs))


def verdicts(trial: Trial, programs: Sequence[Program]) -> list[Verdict | None]:
    """From child processes, since a compiled kernel can crash."""
    found = isolated_map(lambda program: judge(trial, program), programs)
    return [Verdict("raises", v.message) if isinstance(v, Crash) else v for v in found]


def explain(trial: Trial, program: Program, kind: str) -> str:
    """The smallest program within this one that fails in the same way."""

    def fails(smaller: Program) -> bool:
        verdict = judge(trial, smaller)
        return verdict is not None and verdict.kind == kind

    small = shrink(program, fails)
    return f"{judge(trial, small)}\n{small}"


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("implementations", nargs="+", help="python:DIR, stock, or both")
    add("--entries", nargs="+", choices=TARGETS, default=list(TARGETS))
    add("--seed", type=int, default=0, help="of the first program")
    add("--count", type=int, default=200)
    add("--remove", choices=("mutations", VIEWS), default="mutations")
    add("--gradients", action="store_true", help="also compare gradients")
    add("--dynamic", action="store_true", help="compile with dynamic=True")
    add("--breaks", action="store_true", help="put a graph break into each program")
    add("--with", dest="more", nargs="+", choices=sorted(ALL_FEATURES), default=[])
    add("--show", type=int, default=0, help="how many faults of ours to shrink")
    return parser.parse_args()


def _load(name: str) -> Any:
    if name == "stock":
        return None
    if not name.startswith("python:"):
        raise SystemExit(f"{name!r} is neither stock nor python:DIR")
    sys.path.insert(0, name.removeprefix("python:"))
    return importlib.import_module(MODULE)


def _report(trial: Trial, options: argparse.Namespace) -> bool:
    """Whether the target is met."""
    features = features_for(trial, FEATURES.union(options.more))
    seeds = range(options.seed, options.seed + options.count)
    programs = [program_for(seed, features, options.breaks) for seed in seeds]
    if trial.gradients and trial.entry == "export":
        programs = [*map(with_writes_in_sight, programs)]
    found = verdicts(trial, programs)
    counts = Counter(verdict.kind for verdict in found if verdict)
    print(
        f"{trial.entry:9} {'ours' if trial.module else 'stock':5} {counts['right']} right,"
        f" {counts['raises']} raise, {counts['wrong']} wrong in silence",
        flush=True,
    )
    faults = [
        i for i, v in enumerate(found) if trial.module and v and v.kind != "right"
    ]
    for rank, i in enumerate(faults):
        print(f"  seed {seeds[i]} {found[i].kind}: {found[i].why}", flush=True)
        if rank < options.show:
            print(
                *isolated_map(lambda i: explain(trial, programs[i], found[i].kind), [i])
            )
    beyond_help = sum(found[i].why.startswith(IN_DYNAMO) for i in faults)
    needed = TARGETS[trial.entry] * (counts.total() - beyond_help)
    return not trial.module or (counts["right"] >= needed and not counts["wrong"])


def main() -> int:
    options = _options()
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    torch.set_num_threads(1)
    modules = [_load(name) for name in options.implementations]
    ways = options.gradients, options.dynamic, options.remove
    trials = [Trial(m, entry, *ways) for entry in options.entries for m in modules]
    met = [_report(trial, options) for trial in trials]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
