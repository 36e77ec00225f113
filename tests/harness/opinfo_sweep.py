"""Compare a pass with eager over PyTorch's OpInfo database.

PYTHONPATH=tests python -m harness.opinfo_sweep python:generated/aten --ops 'add*'
"""

from __future__ import annotations

import re
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import torch

from .implementations import MODES, Functionalize, command_line, load
from .isolation import Crash, isolated_map, seeded_share
from .opinfo_forms import FORMS, Program, has_random_output, operators, samples_of
from .opinfo_gradients import GRADIENT_FORMS
from .purity import Watcher, watched
from .tensors import difference, error_difference, faithful_copy, is_dense, tensors_in

ALL_FORMS = FORMS | GRADIENT_FORMS
ON_STRIDED_TENSORS = {
    "inplace_on_view",
    "function_on_view",
    "out_strided",
    *GRADIENT_FORMS,
}

# Beside the entries that OpInfo marks itself. Only shapes and dtypes are compared.
UNDEFINED_VALUES = {
    "resize_": "new elements are uninitialised",
    "resize_as_": "new elements are uninitialised",
    "linalg.lstsq": "the gelsy driver reads an uninitialised pivot array",
}


class Result(NamedTuple):
    """One operator in one form and mode. `fault` is that of the first bad sample."""

    op: str
    form: str
    mode: str
    fault: str | None

    @property
    def key(self) -> str:
        return f"{self.op} {self.form} {self.mode}"

    @property
    def kind(self) -> str:
        """Errors are those that only one side raises, and crashes."""
        if "got below the pass" in self.fault:
            return "leaks"
        is_wrong = re.match(
            r"(under a dispatch mode: )?(output|input afterwards):", self.fault
        )
        return "wrong values" if is_wrong else "errors"

    def matches(self, gap: str) -> bool:
        parts = (self.op, self.form, self.mode)
        return all(map(fnmatchcase, parts, gap.split()))


class Report(NamedTuple):
    """Known gaps map `"OP [FORM [MODE]]"`, each a glob, to the cause."""

    results: list[Result]

    @property
    def failures(self) -> list[Result]:
        return [result for result in self.results if result.fault]

    @property
    def agreement(self) -> float:
        return 1 - len(self.failures) / len(self.results)

    def unexplained(self, gaps: Mapping[str, str]) -> list[Result]:
        return [r for r in self.failures if not any(map(r.matches, gaps))]

    def mended(self, gaps: Mapping[str, str]) -> list[str]:
        """Gaps that were run and no longer fail."""
        ran = [gap for gap in gaps if any(r.matches(gap) for r in self.results)]
        return [gap for gap in ran if not any(r.matches(gap) for r in self.failures)]

    def check(self, gaps: Mapping[str, str]) -> None:
        assert self.results, "nothing was run"
        assert not self.unexplained(gaps), "\n" + grouped(self.unexplained(gaps))
        assert not self.mended(gaps), f"no longer gaps: {self.mended(gaps)}"

    def __str__(self) -> str:
        agreed = len(self.results) - len(self.failures)
        kinds = Counter(failure.kind for failure in self.failures)
        split = ", ".join(
            f"{kinds[k]} {k}" for k in ("wrong values", "errors", "leaks")
        )
        return f"{agreed}/{len(self.results)} agree with eager ({self.agreement:.2%}); {split}"


class Outcome(NamedTuple):
    result: Any
    inputs: list[torch.Tensor]
    error: Exception | None
    drew_random: bool


def sweep(
    functionalize: Functionalize,
    *,
    ops: Sequence[str] = ("*",),
    share: float = 1.0,
    seed: int = 0,
    forms: Sequence[str] = tuple(ALL_FORMS),
    modes: Sequence[str] = MODES,
    dtype: torch.dtype | None = None,
    samples: int = 8,
) -> Report:
    """Run in child processes. `ops` are globs over OpInfo's full names."""
    names = [n for n in operators() if any(fnmatchcase(n, glob) for glob in ops)]
    names = seeded_share(names, share, seed)
    jobs = [(name, form) for name in names for form in forms]
    drawn: dict[str, Any] = {}

    def work(job: tuple[str, str]) -> list[Result]:
        name, form = job
        op = operators()[name]
        if name not in drawn:
            drawn.clear()
            drawn[name] = samples_of(op, dtype, samples, seed)
        programs = list(ALL_FORMS[form](op, drawn[name]))
        defined = not (has_random_output(op) or op.name in UNDEFINED_VALUES)
        faults: dict[str, str | None] = dict.fromkeys(modes)
        for index, program in enumerate(programs):
            want = _run(program.fn, program)
            # A random stream is laid over a tensor in the order of its memory.
            scattered = form in ON_STRIDED_TENSORS
            scattered |= not all(is_dense(t) and t.is_contiguous() for t in want.inputs)
            values = defined and not (want.drew_random and scattered)
            for mode in (mode for mode in modes if not faults[mode]):
                found = _fault(functionalize, program, mode, want, values)
                if not (found or want.error or form in GRADIENT_FORMS):
                    found = _fault_under_watcher(
                        functionalize, program, mode, want, values
                    )
                if found:
                    faults[mode] = f"{found} [sample {index}]"
        return [Result(name, form, *item) for item in faults.items() if programs]

    results = []
    for job, found in zip(jobs, isolated_map(work, jobs), strict=True):
        if isinstance(found, Crash):
            found = [Result(*job, mode, found.message) for mode in modes]
        results += found
    return Report(results)


def _run(fn: Callable[..., Any], program: Program) -> Outcome:
    inputs = faithful_copy(program.tensors)
    state = torch.default_generator.manual_seed(0).get_state()
    try:
        result, error = program.around(fn)(*inputs), None
    except Exception as caught:
        result, error = None, caught
    drew_random = not torch.equal(state, torch.get_rng_state())
    return Outcome(result, inputs, error, drew_random)


def _fault(
    functionalize: Functionalize,
    program: Program,
    mode: str,
    want: Outcome,
    values: bool,
) -> str | None:
    got = _run(functionalize(program.fn, remove=mode), program)
    if _is_sparse_refusal(got.error, want):
        return None
    return _disagreement(got, want, program, values)


def _fault_under_watcher(
    functionalize: Functionalize,
    program: Program,
    mode: str,
    want: Outcome,
    values: bool,
) -> str | None:
    """Composites take other paths under a dispatch mode, so this is a run of its own."""
    leaks: list[str] = []

    def under_watcher(*inputs: torch.Tensor) -> Any:
        result, leaks[:] = watched(functionalize, program.fn, mode, inputs)
        return result

    got = _run(under_watcher, program)
    if _is_sparse_refusal(got.error, want):
        return None
    if found := _disagreement(got, want, program, values):
        eager = _run(lambda *inputs: _under_mode(program.fn, inputs), program)
        if not _disagreement(eager, want, program, values):
            return f"under a dispatch mode: {found}"
    return f"{leaks[0]} got below the pass" if leaks else None


def _under_mode(fn: Callable[..., Any], inputs: Sequence[torch.Tensor]) -> Any:
    with Watcher("mutations"):
        return fn(*inputs)


def _is_sparse_refusal(error: Exception | None, want: Outcome) -> bool:
    if type(error) is not NotImplementedError or "Could not run" in str(error):
        return False
    sparse = not all(map(is_dense, tensors_in((want.inputs, want.result))))
    return sparse and "sparse" in str(error).lower()


def _disagreement(
    got: Outcome, want: Outcome, program: Program, values: bool
) -> str | None:
    if got.error or want.error:
        return error_difference(got.error, want.error)
    if found := difference(got.result, want.result, values=values):
        return f"output: {found}"
    if found := difference(got.inputs, want.inputs, values=values):
        return f"input afterwards: {found}"
    for before, a, b in zip(program.tensors, got.inputs, want.inputs, strict=True):
        kept_shape = is_dense(b) and b.shape == before.shape and b.numel() > 1
        if kept_shape and b.stride() == before.stride() != a.stride():
            return f"input afterwards: strides {a.stride()}, not {b.stride()}"
    return None


def grouped(failures: Sequence[Result]) -> str:
    """A paragraph for each kind of fault, the commonest first."""
    groups: dict[str, list[Result]] = defaultdict(list)
    for failure in failures:
        groups[re.sub(r"\(.*?\)|\[.*?\]|\d+", "", failure.fault)[:90]].append(failure)
    lines = []
    for group in sorted(groups.values(), key=len, reverse=True):
        modes: dict[str, list[str]] = defaultdict(list)
        for failure in group:
            modes[f"{failure.op}:{failure.form}"].append(failure.mode)
        places = [p if len(m) > 1 else f"{p}:{m[0]}" for p, m in modes.items()]
        lines += [f"{len(group):4} x {group[0].fault}", "       " + " ".join(places)]
    return "\n".join(lines)


def main() -> int:
    parser = command_line(__doc__)
    parser.add_argument("--ops", nargs="+", default=["*"], metavar="GLOB")
    parser.add_argument(
        "--forms", nargs="+", choices=ALL_FORMS, default=list(ALL_FORMS)
    )
    parser.add_argument("--share", type=float, default=1.0, help="of the operators")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--samples", type=int, default=8, help="for each operator")
    parser.add_argument("--dtype", type=lambda name: getattr(torch, name))
    parser.add_argument("--quiet", action="store_true", help="print the total only")
    options = vars(parser.parse_args())
    quiet = options.pop("quiet")
    report = sweep(load(options.pop("implementation")), **options)
    if not report.results:
        parser.error("no operator has that name and form")
    if report.failures and not quiet:
        print(grouped(report.failures))
    print(report)
    return 1 if report.failures else 0


if __name__ == "__main__":
    sys.exit(main())
