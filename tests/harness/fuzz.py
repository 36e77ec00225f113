"""Compare a pass with eager on random programs in which a few features meet.

PYTHONPATH=tests python -m harness.fuzz python:generated/aten --count 20000

A seed picks two features of the program, and the stack that it runs in (stacks.py).
It ends right, refused, broken or wrong (refusals.py). A failure is excused only where eager
contradicts itself (eager_faults.py), or where the same failure comes without us.
"""

from __future__ import annotations

import random
import re
import sys
import traceback
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import torch

from . import random_programs
from .eager_faults import why_eager_is_no_guide
from .implementations import MODES, Functionalize, command_line, load
from .isolation import Crash, isolated, isolated_map, warm_up
from .program_generator import (
    ALL_FEATURES,
    BASIC,
    INPUT_FEATURES,
    SOURCE_NAME,
    Program,
    defined_part,
    generate_around,
    shrink,
)
from .refusals import BROKEN, OUTCOMES, REFUSED, RIGHT, WRONG, failure, outcome_of
from .stacks import (
    GRADIENTS,
    PLAIN,
    STACKS,
    TRACED_START,
    TRACERS,
    Case,
    Function,
    guards_rule_out,
    run,
    run_in_eager,
)
from .tensors import describe, scaled_difference

# Only a compiler can get `reading_the_target` wrong.
PAIRED = sorted(ALL_FEATURES - BASIC - INPUT_FEATURES - {"reading_the_target"})

AGREES = RIGHT
UNDEFINED = "have no right answer in eager"
NO_KERNEL = "have a wrong gradient through .data without us too"
PYTORCHS = "raise the same error without us"


class Verdict(NamedTuple):
    outcome: str
    detail: str = ""

    @property
    def fails(self) -> bool:
        return self.outcome in (BROKEN, WRONG)

    @property
    def kind(self) -> tuple[str, str]:
        """What failures with one cause mostly share."""
        return (
            self.outcome,
            re.sub(r"\(.*?\)|\[.*?\]|\d+|aten::\S+", "", self.detail)[:90],
        )


class Choices(NamedTuple):
    """What a seed may draw. Every program has the `always` features."""

    stacks: Sequence[str] = tuple(STACKS)
    modes: Sequence[str] = MODES
    features: Sequence[str] = tuple(PAIRED)
    always: Collection[str] = ()


def draw(seed: int, choices: Choices = Choices()) -> Case:  # noqa: B008
    """A case that eager runs, except that a plain call may end in an error."""
    rng = random.Random(seed)
    (stack,) = rng.choices(choices.stacks, [STACKS[name] for name in choices.stacks])
    mode = rng.choice(choices.modes)
    while True:
        features = {*rng.sample(choices.features, 2), *choices.always}
        features |= {name for name in sorted(INPUT_FEATURES) if rng.random() < 0.25}
        if rng.random() < 0.1:
            features.add("conj_neg")
        if stack == PLAIN:
            return Case(generate_around(rng, features), stack, mode)
        features.discard("errors")
        if "symbolic" in stack:
            features.add("size_expressions")
        if case := _accepted_part(Case(generate_around(rng, features), stack, mode)):
            return case


def _accepted_part(case: Case) -> Case | None:
    """Drop the steps that eager refuses in this stack, such as out= under autograd."""
    if case.has(GRADIENTS) and case.program.bases[0].dtype == torch.int32:
        return None
    program = case.program
    while program.steps:
        if (
            defined := _defined_in_both_runs(case._replace(program=program))
        ) != program:
            program = defined
            continue
        try:
            run_in_eager(case._replace(program=program))
        except Exception as error:
            steps = list(program.steps)
            del steps[_step_that_raised(error, len(steps))]
            program = defined_part(program._replace(steps=tuple(steps)))
        else:
            return case._replace(program=program)
    return None


def _defined_in_both_runs(case: Case) -> Program:
    """A graph is traced on other values than it runs on, and perhaps other sizes."""
    program = case.program
    if case.has({"symbolic"}):
        program = defined_part(program.grown())._replace(bases=program.bases)
    if case.has(TRACERS):
        program = defined_part(defined_part(program, TRACED_START))
    return program


def _step_that_raised(error: Exception, count: int) -> int:
    """The last one, if the error came later, as from the backward pass."""
    for frame, line in traceback.walk_tb(error.__traceback__):
        if frame.f_code.co_filename == SOURCE_NAME and 0 <= line - 2 < count:
            return line - 2
    return -1


def fault(functionalize: Functionalize, way_in: str, case: Case) -> Verdict:
    """Compare with eager, and make no excuses."""
    if case.stack == PLAIN:
        found = random_programs.fault(
            functionalize, case.program, case.mode, random_programs.checks_for(way_in)
        )
    else:
        try:
            want = run_in_eager(case)
        except Exception as error:
            return Verdict(UNDEFINED, describe(error))
        try:
            found = scaled_difference(run(case, functionalize), want)
        except Exception as error:
            found = failure(error)
    return Verdict(outcome_of(found), found or "")


def judge(functionalize: Functionalize, way_in: str, case: Case) -> Verdict:
    verdict = fault(functionalize, way_in, case)
    if verdict.outcome == BROKEN and _raises_alike(_no_pass, case, verdict):
        return Verdict(PYTORCHS, verdict.detail)
    if not verdict.fails:
        return verdict
    if not (reason := why_eager_is_no_guide(case)):
        with suppress(Exception):
            if guards_rule_out(case, functionalize):
                return Verdict(REFUSED, "the graph's guards rule out the other sizes")
        if way_in == "cpp" and _is_only_data(functionalize, case):
            return Verdict(NO_KERNEL, verdict.detail)
        return verdict
    if case.has(GRADIENTS):  # a wrong gradient in eager excuses no wrong value
        values = judge(functionalize, way_in, case.without(*GRADIENTS))
        if values.outcome == WRONG:
            return values
    return Verdict(UNDEFINED, reason)


def _is_only_data(functionalize: Functionalize, case: Case) -> bool:
    """On PyTorch's wrapper `.data` calls no operator, so no kernel can stop its gradient.

    The values have to be right, and with `.detach()` in its place the gradients too.
    """
    other = case.respelled(r"\.data\b", ".detach()")
    if other == case or not case.has(GRADIENTS):
        return False
    checked = other, case.without(*GRADIENTS)
    return all(fault(functionalize, "cpp", each).outcome == RIGHT for each in checked)


def _no_pass(fn: Function, remove: str) -> Function:
    return fn


def _raises_alike(functionalize: Functionalize, case: Case, verdict: Verdict) -> bool:
    return fault(functionalize, "stock", case).kind == verdict.kind


def beside_stock(
    found: dict[int, Verdict],
    choices: Choices = Choices(),  # noqa: B008
) -> dict[int, Verdict]:
    """Sets apart what torch.func.functionalize does by itself, as the C++ runs under it.

    Call it in a process that has loaded and registered nothing.
    """
    stock = torch.func.functionalize

    def checked(seed: int) -> Verdict:
        verdict, case = found[seed], draw(seed, choices)
        if verdict.outcome == NO_KERNEL:
            is_right = fault(stock, "stock", case).outcome == RIGHT
            return verdict._replace(outcome=WRONG) if is_right else verdict
        is_alike = _raises_alike(stock, case, verdict)
        return verdict._replace(outcome=PYTORCHS) if is_alike else verdict

    seeds = [seed for seed in found if found[seed].outcome in (BROKEN, NO_KERNEL)]
    pairs = zip(seeds, isolated_map(checked, seeds), strict=True)
    return found | {seed: each for seed, each in pairs if not isinstance(each, Crash)}


def shrunk(functionalize: Functionalize, way_in: str, case: Case) -> Case:
    """The smallest case within this one that fails in the same way."""
    kind = judge(functionalize, way_in, case).kind

    def fails(other: Case) -> bool:
        is_defined = _defined_in_both_runs(other) == other.program
        return is_defined and judge(functionalize, way_in, other).kind == kind

    for stack in sorted(STACKS, key=lambda name: len(name.split())):
        is_part = not Counter(stack.split()) - Counter(case.layers)
        if is_part and stack != case.stack and fails(case._replace(stack=stack)):
            case = case._replace(stack=stack)
            break
    program = shrink(case.program, lambda p: fails(case._replace(program=p)))
    return case._replace(program=program)


def verdicts(
    functionalize: Functionalize,
    way_in: str,
    seeds: Sequence[int],
    choices: Choices = Choices(),  # noqa: B008
) -> dict[int, Verdict]:
    """Runs in child processes. A crash counts as broken."""
    results = isolated_map(
        lambda s: judge(functionalize, way_in, draw(s, choices)), seeds
    )
    return {
        seed: Verdict(BROKEN, result.message) if isinstance(result, Crash) else result
        for seed, result in zip(seeds, results, strict=True)
    }


def explanations(
    functionalize: Functionalize,
    way_in: str,
    seeds: Sequence[int],
    choices: Choices = Choices(),  # noqa: B008
) -> list[str]:
    def explain(seed: int) -> str:
        case = shrunk(functionalize, way_in, draw(seed, choices))
        return f"# seed {seed}: {judge(functionalize, way_in, case).detail}\n{case}\n"

    return [
        f"# seed {seed}: {text.message}\n" if isinstance(text, Crash) else text
        for seed, text in zip(seeds, isolated_map(explain, seeds), strict=True)
    ]


def _print_groups(found: dict[int, Verdict]) -> list[int]:
    """Return the seeds to show: one of each group, then a second of each, and so on."""
    groups = defaultdict(list)
    for seed, verdict in found.items():
        if verdict.outcome != AGREES:
            groups[verdict.kind].append(seed)
    for (outcome, _), seeds in sorted(
        groups.items(), key=lambda g: (g[0][0], -len(g[1]))
    ):
        some = " ".join(map(str, seeds[:5]))
        print(f"{len(seeds):5} {outcome}: {found[seeds[0]].detail}; seeds {some}")
    rank = {seed: i for seeds in groups.values() for i, seed in enumerate(seeds)}
    return sorted(rank, key=lambda s: rank[s] / (4 if found[s].outcome == WRONG else 1))


def main() -> int:
    parser = command_line(__doc__)
    parser.add_argument("--seed", type=int, default=0, help="of the first program")
    parser.add_argument("--count", type=int, default=500)
    parser.add_argument("--stacks", default="*", metavar="GLOB", help="as '*vmap*'")
    parser.add_argument("--with", nargs="+", choices=PAIRED, default=[], dest="always")
    parser.add_argument("--without", nargs="+", choices=PAIRED, default=[])
    parser.add_argument("--show", type=int, default=5, help="failures to shrink")
    options = parser.parse_args()
    stacks = [name for name in STACKS if fnmatchcase(name, options.stacks)]
    if not stacks:
        parser.error(f"no stack matches; there are: {', '.join(STACKS)}")
    features = [name for name in PAIRED if name not in options.without]
    choices = Choices(stacks, options.modes, features, options.always)
    way_in = options.implementation.partition(":")[0]
    seeds = range(options.seed, options.seed + options.count)

    def loaded(work: Callable[..., Any], seeds: Sequence[int]) -> Any:
        name = options.implementation
        return isolated(lambda: work(load(name), way_in, seeds, choices), timeout=None)

    warm_up()
    found = loaded(verdicts, seeds)
    if way_in == "cpp":
        found = beside_stock(found, choices)
    shown = [seed for seed in _print_groups(found) if found[seed].fails][: options.show]
    print("", *loaded(explanations, shown), sep="\n")
    counts = Counter(verdict.outcome for verdict in found.values())
    outcomes = [*OUTCOMES, *(o for o in (UNDEFINED, PYTORCHS, NO_KERNEL) if counts[o])]
    print(f"Of {len(found)} programs,", ", ".join(f"{counts[o]} {o}" for o in outcomes))
    return 1 if counts[BROKEN] or counts[WRONG] else 0


if __name__ == "__main__":
    sys.exit(main())
