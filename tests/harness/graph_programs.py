"""Random programs through torch.compile and export, with our entries and without.

PYTHONPATH=tests python -m harness.graph_programs python:generated/aten --mixed --seeds 0:300

A program is right if each of its calls (repeated_calls.py) agrees with eager. Otherwise it
is refused with an error that names the cause, is broken by another error, or is wrong in
silence. Only a program that fails is compiled again, to see who else fails on it.
"""

from __future__ import annotations

import argparse
import functools
import importlib
import random
import sys
import textwrap
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch._dynamo
from torch._dynamo.backends.common import aot_autograd

from .eager_faults import why_eager_is_no_guide
from .graph_checks import StrictCompiler, flaws_in
from .implementations import economize, generated_module
from .isolation import Crash, isolated_map, spawned_map
from .models import AsModule
from .program_generator import ALL_FEATURES, FEATURES, Program, generate, shrink
from .program_steps import Step
from .refusals import OUTCOMES, innermost, is_refusal
from .repeated_calls import Call, Seen, calls_of, disagreement, observe
from .stacks import Case
from .tensors import describe

VIEWS = "mutations_and_views"
ENTRIES = ("aot_eager", "strict", "inductor", "export")
IN_DYNAMO = "fail in Dynamo with any backend"
NO_GUIDE = "have no right answer in eager"
LINES_PER_CAUSE = 5

MORE_FEATURES = {"reading_the_target", "indexing", "products", "no_grad"}
# Eager refuses most gradients of these; for foreach on aliases its own is wrong.
NOT_WITH_GRADIENTS = {
    *(
        "as_strided_",
        "conj_neg",
        "data",
        "foreach",
        "out",
        "resize",
        "set",
        "view_dtype",
    )
}
# A signature cannot say that inputs alias, or that one changes its shape or storage.
NOT_FOR_EXPORT = {
    *("aliased_inputs", "inplace_views", "as_strided", "as_strided_", "resize", "set")
}
# With --mixed, the share of programs that has each.
SHARES = {"gradients": 0.25, "breaks": 0.25, "dynamic": 0.08, "realiased": 0.4}


class Trial(NamedTuple):
    """`module` is a generated one, or None for PyTorch alone."""

    module: Any
    entry: str
    gradients: bool = False
    dynamic: bool = False
    remove: str = "mutations"
    realiased: bool = False
    device: str = "cpu"

    def calls(self, program: Program) -> list[Call]:
        compiles = self.entry != "export"
        calls = calls_of(
            program, compiles and self.realiased, compiles and self.dynamic
        )
        return [call._replace(device=self.device) for call in calls]

    def moved(self, program: Program) -> Program:
        """With the indices that it makes on the device too."""
        if self.device == "cpu":
            return program
        moved = rf"torch.tensor(\1, device={self.device!r})"
        return program.respelled(r"torch\.tensor\((\[[\d, ]*\])\)", moved)

    def watched(self, fn: Callable[..., Any], calls: list[Call]) -> Iterator[Seen]:
        return observe(fn, calls, self.gradients, aliases=self.entry != "export")

    def prepared(self, program: Program, example: Call) -> Callable[..., Any]:
        program = self.moved(program)
        if self.entry == "export":
            return self._exported(program, tuple(example.tensors(self.gradients)[2]))
        torch._dynamo.reset()
        compiler: Any = self.entry
        if self.entry == "strict" and self.module:
            compiler = self.module.backend(StrictCompiler(), remove=VIEWS)
        elif self.entry == "strict":
            compiler = aot_autograd(fw_compiler=StrictCompiler())
        elif self.module:
            compiler = self.module.backend(self.entry, remove=self.remove)
        return torch.compile(program.function(), backend=compiler, dynamic=self.dynamic)

    def _exported(self, program: Program, inputs: tuple) -> Callable[..., Any]:
        model = AsModule(program.function())
        if not self.module:
            return torch.export.export(model, inputs).run_decompositions({}).module()
        exported = self.module.export(model, inputs, remove=self.remove)
        assert not (flaws := flaws_in(exported.graph_module, self.remove)), flaws[0]
        return exported.module()


class Verdict(NamedTuple):
    kind: str
    why: str = ""
    call: int = 0  # the one that failed


def judge(trial: Trial, program: Program) -> Verdict | None:
    """None where eager itself raises, or its kernels for the device race."""
    calls = trial.calls(program)
    try:
        wanted = list(trial.watched(trial.moved(program).function(), calls))
        if trial.device != "cpu":
            on_cpu = [call._replace(device="cpu") for call in calls]
            if any(
                map(disagreement, trial.watched(program.function(), on_cpu), wanted)
            ):
                return None
    except (RuntimeError, IndexError, ValueError):
        return None
    number = 0
    try:
        for got in trial.watched(trial.prepared(program, calls[0]), calls):
            if found := disagreement(got, wanted[number]):
                return Verdict("wrong", found, number)
            number += 1
    except Exception as error:
        kind = "refused" if is_refusal(error) else "broken"
        return Verdict(kind, describe(innermost(error)), number)
    return Verdict("right")


def _excuse(trial: Trial, program: Program, verdict: Verdict) -> Verdict | None:
    """Shows that eager contradicts itself, or that Dynamo fails before any backend can."""
    if verdict.kind == "wrong" and verdict.why.startswith("gradients"):
        failing = trial.calls(program)[verdict.call].of(program)
        case = Case(failing, "autograd inputs pass", trial.remove)
        if reason := why_eager_is_no_guide(case):
            return Verdict(NO_GUIDE, reason)
    if trial.entry == "export":
        return None
    alone = judge(trial._replace(module=None, entry="eager"), program)
    if not alone or alone.kind == "right" or alone.call > verdict.call:
        return None
    # An error there excuses no wrong result here, and the other way round.
    is_alike = (alone.kind == "wrong") == (verdict.kind == "wrong")
    return Verdict(IN_DYNAMO, alone.why) if is_alike else None


def judge_entry(trial: Trial, program: Program) -> Verdict | None:
    verdict = judge(trial, program)
    if not verdict or verdict.kind == "right":
        return verdict
    if excuse := _excuse(trial, program, verdict):
        return excuse
    if verdict.kind == "refused" and trial.module:
        stocks = judge(trial._replace(module=None), program)
        if stocks and stocks.kind == "right":
            return verdict._replace(kind="broken", why=f"stock runs it: {verdict.why}")
    return verdict


def judge_hazards(trial: Trial, program: Program) -> Verdict | None:
    """Right if find_hazards warns, or stock needs no warning; wrong if it missed one."""

    def warns(call: Call) -> bool:
        torch._dynamo.reset()
        inputs = tuple(call.tensors(trial.gradients)[2])
        return bool(trial.module.find_hazards(trial.moved(program).function(), inputs))

    stock, calls = trial._replace(module=None), trial.calls(program)
    try:
        if warns(calls[0]):
            return Verdict("right", "warned")
        verdict = judge(stock, program)
        if not verdict or verdict.kind == "right":
            return verdict
        if verdict.call and warns(calls[verdict.call]):
            return Verdict("right", "warned")
        verdict = verdict._replace(kind="wrong", why=f"no hazard, yet {verdict.why}")
    except Exception as error:
        verdict = Verdict("broken", f"find_hazards: {describe(innermost(error))}")
    return judge(stock, program) and (_excuse(stock, program, verdict) or verdict)


def features_for(trial: Trial, features: Collection[str] = FEATURES) -> set[str]:
    chosen = {*features, *MORE_FEATURES} - {"errors"}
    chosen -= NOT_WITH_GRADIENTS if trial.gradients else {"no_grad"}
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
    return program.respelled("unsafe_split", "split")


def draw(trial: Trial, seed: int, options: argparse.Namespace) -> tuple[Trial, Program]:
    rng = random.Random(f"ways {seed}")
    ways = {
        way: (rng.random() < share and options.mixed) or getattr(options, way)
        for way, share in SHARES.items()
    }
    breaks = ways.pop("breaks") and trial.entry != "export"
    trial = trial._replace(**ways)
    basis = options.only or FEATURES.union(options.more)
    program = program_for(seed, features_for(trial, basis), breaks)
    if trial.gradients and trial.entry == "export":
        program = with_writes_in_sight(program)
    return trial, program


def script(trial: Trial, program: Program) -> str:
    """Runs with PYTHONPATH=tests, and prints what eager shows, then what the entry shows."""
    calls = trial.calls(program)
    backend = repr(trial.entry)
    backend = (
        f"backend({backend}, remove={trial.remove!r})" if trial.module else backend
    )
    prepared = f"torch.compile(program, backend={backend}, dynamic={trial.dynamic})"
    if trial.entry == "export":
        examples = f"tuple(calls[0].tensors({trial.gradients})[2])"
        prepared = f"export(program, {examples}, remove={trial.remove!r}).module()"
    lines = [
        "import torch",
        "from gen_functionalization.aten import backend, export",
        "from harness.repeated_calls import Call, observe",
        trial.moved(program).definition(),
        "calls = [",
        *(f"    {call}," for call in calls),
        "]",
        f"for fn in program, {prepared}:",
        f"    print(*observe(fn, calls, gradients={trial.gradients}), sep='\\n')",
    ]
    return "\n".join(lines)


class Run(NamedTuple):
    """One entry of one implementation. A child process gets this, and a seed."""

    implementation: str
    entry: str
    options: argparse.Namespace

    def drawn(self, seed: int) -> tuple[Trial, Program]:
        options = self.options
        module = _loaded(self.implementation, options.no_thresholds)
        trial = Trial(module, self.entry, remove=options.remove, device=options.device)
        return draw(trial, seed, options)

    def verdict(self, seed: int) -> Verdict | None:
        decide = judge_hazards if self.options.hazards else judge_entry
        return decide(*self.drawn(seed))

    def explanation(self, seed: int) -> str:
        """The smallest program within that seed's that fails in the same way."""
        trial, program = self.drawn(seed)
        decide = judge_hazards if self.options.hazards else judge
        wanted = _cause(decide(trial, program))
        small = shrink(program, lambda p: _cause(decide(trial, p)) == wanted)
        return f"# {decide(trial, small)}\n{script(trial, small)}"

    def in_children(self, work: Callable[[int], Any], seeds: Sequence[int]) -> Any:
        """A kernel can crash. A fork saves the imports, but cannot use a GPU."""
        if self.options.jobs > 1 or self.options.device != "cpu":
            return spawned_map(work, seeds, self.options.jobs)
        judge(self.drawn(0)[0]._replace(entry="aot_eager"), generate(0))
        return zip(seeds, isolated_map(work, seeds), strict=True)


@functools.cache
def _loaded(implementation: str, no_thresholds: bool) -> Any:
    economize()
    module = generated_module(implementation)
    if module and no_thresholds:
        name = f"{module.runtime.__name__}.graphs.hazards.inductor"
        thresholds = importlib.import_module(name)
        assert thresholds.LARGE_BYTES
        thresholds.LARGE_BYTES = 0
    return module


def _report(run: Run) -> bool:
    """Whether nothing of ours is wrong or broken."""
    is_ours, seeds = run.implementation != "stock", run.options.seeds
    counts: Counter[str] = Counter()
    causes: Counter[object] = Counter()
    for done, (seed, verdict) in enumerate(run.in_children(run.verdict, seeds), 1):
        if isinstance(verdict, Crash):
            verdict = Verdict("broken", verdict.message)
        counts[verdict.kind if verdict else NO_GUIDE] += 1
        counts["warned"] += bool(verdict) and verdict.why == "warned"
        if is_ours and verdict and verdict.kind in OUTCOMES[1:]:
            causes[_cause(verdict)] += 1
            if causes[_cause(verdict)] <= LINES_PER_CAUSE:
                print(
                    f"  seed {seed} {verdict.kind}, call {verdict.call}: {verdict.why}"
                )
            if causes[_cause(verdict)] == 1 and len(causes) <= run.options.show:
                ((_, text),) = run.in_children(run.explanation, [seed])
                print(textwrap.indent(str(text), "    "))
        if done % 500 == 0 and done < len(seeds):
            print(f"  after {done}: {_summary(counts)}")
    print(f"{run.entry:9} {'ours' if is_ours else 'stock':5} {_summary(counts)}")
    return not is_ours or not (counts["wrong"] or counts["broken"])


def _cause(verdict: Verdict | None) -> object:
    return verdict and (verdict.kind, "".join(filter(str.isalpha, verdict.why))[:40])


def _summary(counts: Counter[str]) -> str:
    others = [kind for kind in (IN_DYNAMO, NO_GUIDE, "warned") if counts[kind]]
    return ", ".join(f"{counts[kind]} {kind}" for kind in (*OUTCOMES, *others))


def _seeds(text: str) -> range:
    return range(*map(int, text.split(":")))


def _options(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("implementations", nargs="+", help="python:DIR, stock, or both")
    add("--entries", nargs="+", choices=ENTRIES, default=["aot_eager"])
    add("--seeds", "--count", type=_seeds, default="200", metavar="[FIRST:]END")
    add("--remove", choices=("mutations", VIEWS), default="mutations")
    add("--gradients", action="store_true", help="also compare gradients")
    add(
        "--dynamic", action="store_true", help="dynamic=True, and a call on other sizes"
    )
    add("--breaks", action="store_true", help="put a graph break into each program")
    add("--realiased", action="store_true", help="a call whose inputs alias otherwise")
    add("--mixed", action="store_true", help="each seed draws from the four above")
    add("--no-thresholds", action="store_true", help="every tensor counts as large")
    add("--hazards", action="store_true", help="judge find_hazards against stock")
    add("--with", dest="more", nargs="+", choices=sorted(ALL_FEATURES), default=[])
    add("--only", nargs="+", choices=sorted(ALL_FEATURES), help="and MORE_FEATURES")
    add("--device", default="cpu")
    add("--jobs", type=int, default=1, help="how many processes run the programs")
    add("--show", type=int, default=0, help="how many kinds of fault to shrink")
    return parser.parse_args(arguments)


def main(arguments: Sequence[str] | None = None) -> int:
    options = _options(arguments)
    sys.stdout.reconfigure(line_buffering=True)
    met = [
        _report(Run(implementation, entry, options))
        for entry in options.entries
        for implementation in options.implementations
        if implementation != "stock" or not options.hazards
    ]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
