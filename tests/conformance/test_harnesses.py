"""The harnesses accept eager itself, and catch a pass that is wrong in a known way."""

import os

import pytest
import torch
from benchmarks.passes import in_turns

from harness import fuzz, opinfo_sweep, random_programs
from harness.command import ROOT, python
from harness.isolation import Crash, isolated_map
from harness.program_generator import FEATURES, generate, shrink
from harness.repeated_calls import calls_of, disagreement, observe
from harness.stacks import Case, written_case


def no_pass(fn, remove):
    return fn


def forgets_to_write_back(fn, remove):
    functional = torch.func.functionalize(fn, remove=remove)
    return lambda *inputs: functional(*(tensor.clone() for tensor in inputs))


def test_a_crash_costs_one_job():
    results = list(isolated_map(lambda job: job or os.abort(), [1, 0, 2]))
    assert results == [1, Crash("crashed"), 2]


def test_sweep_sees_what_gets_below_the_pass():
    report = opinfo_sweep.sweep(
        no_pass, ops=["neg", "t"], forms=["function", "inplace"]
    )
    assert {f.key: f.fault.split()[0] for f in report.failures} == {
        "neg inplace mutations": "aten.neg_.default",
        "neg inplace mutations_and_views": "aten.neg_.default",
        "t function mutations_and_views": "aten.t.default",
        "t inplace mutations": "aten.t_.default",
        "t inplace mutations_and_views": "aten.t_.default",
    }


def test_sweep_holds_a_pass_to_its_list_of_gaps():
    report = opinfo_sweep.sweep(
        forgets_to_write_back, ops=["neg"], forms=["function", "inplace"]
    )
    report.check({"neg inplace": "inputs are not written back"})
    with pytest.raises(AssertionError, match="input afterwards: wrong values"):
        report.check({})
    with pytest.raises(AssertionError, match="no longer gaps"):
        report.check({"neg inplace": "as before", "neg function": "made up"})


def test_eager_agrees_with_itself_on_random_programs():
    checks = ["layouts", "aliasing"]
    assert random_programs.failures(no_pass, range(200), checks=checks) == []


def test_a_seed_fixes_the_program_and_its_source_runs():
    program = generate(3, FEATURES - {"errors"})
    assert program == generate(3, FEATURES - {"errors"}) != generate(4)
    exec(f"from harness.program_generator import *\n{program}", {})


def test_a_failure_shrinks_to_its_cause():
    def fails(program):
        return random_programs.fault(forgets_to_write_back, program, "mutations")

    programs = (generate(seed, random_programs.BASIC) for seed in range(50))
    program = next(p for p in programs if len(p.steps) > 8 and fails(p))
    small = shrink(program, fails)
    assert fails(small)
    assert len(small.steps) <= 2


def raising(error):
    def functionalize(fn, remove):
        raise error

    return functionalize


@pytest.mark.parametrize(
    ("functionalize", "outcome"),
    [
        (no_pass, "right"),
        (forgets_to_write_back, "wrong"),
        (raising(NotImplementedError("f cannot be functionalized: why")), "refused"),
        (raising(RuntimeError("view size is not compatible")), "broken"),
        (raising(RuntimeError("isFunctionalTensor INTERNAL ASSERT FAILED")), "broken"),
        (raising(ImportError("no module gen_functionalization")), "broken"),
    ],
)
def test_only_an_error_that_names_its_cause_is_a_refusal(functionalize, outcome):
    case = Case(*written_case("grad inputs pass", "x0[0].add_(1)"), "mutations")
    assert fuzz.judge(functionalize, "python", case).outcome == outcome


def test_an_exception_is_no_proof_that_eager_is_wrong():
    source = "v = x0[: (x0 > 9).sum().item()]; x0.add_(1)"  # make_fx refuses item()
    case = Case(*written_case("inputs trace pass", source), "mutations")
    assert fuzz.why_eager_is_no_guide(case) is None


def test_eager_is_no_guide_where_it_contradicts_itself():
    source = "v = x0 * x0; x0.data.mul_(2)"
    case = Case(*written_case("autograd inputs pass", source), "mutations")
    assert "saves copies" in fuzz.why_eager_is_no_guide(case)


def test_a_wrong_gradient_in_eager_excuses_no_wrong_value():
    source = "v = x0 * x0; x0.data.mul_(2)"
    case = Case(*written_case("autograd inputs pass", source), "mutations")
    assert fuzz.judge(forgets_to_write_back, "python", case).outcome == "wrong"


def test_a_scatter_into_windows_that_overlap_has_no_one_answer():
    windows, values = torch.zeros(4).unfold(0, 2, 1), torch.arange(4.0).view(2, 2)
    answers = []
    for rows in (0, 1), (1, 0):
        result = windows
        for row in rows:
            result = result.select_scatter(values[row], 0, row)
        answers.append(result.tolist())
    assert answers[0] != answers[1]  # the rows differ, so the order should not matter


def copies_its_results(fn):
    return lambda *inputs: [result.clone() for result in fn(*inputs)]


def reuses_its_last_result(fn):
    kept = torch.empty(4, 4)
    return lambda *inputs: [*(results := fn(*inputs))[:-1], kept.copy_(results[-1])]


def takes_inputs_to_lie_apart(fn):
    return lambda first, second: fn(first, second.clone())


@pytest.mark.parametrize(
    ("compiler", "part"),
    [
        (lambda fn: fn, None),
        (copies_its_results, "aliases"),
        (reuses_its_last_result, "results of earlier calls"),
        (takes_inputs_to_lie_apart, "outputs"),
    ],
)
def test_repeated_calls_show_what_one_call_hides(compiler, part):
    program, _ = written_case("", "v = x0[0]; x0.add_(1); w = x1 * 2")
    program = program._replace(bases=program.bases * 2, inputs=("b0", "b1"))
    calls, fn = calls_of(program, realiased=True, grown=False), program.function()
    found = map(disagreement, observe(compiler(fn), calls), observe(fn, calls))
    assert next((text.partition(":")[0] for text in found if text), None) == part


def test_benchmarks_take_turns_and_keep_the_least():
    def measure(*figures):
        return lambda: (("time", figure) for figure in figures)

    assert in_turns(measure(3, 1, 2), measure(5)) == [{"time": 1}, {"time": 5}]


def test_benchmarks_print_a_row_with_its_targets():
    script = (
        "from benchmarks import generating, processes\n"
        "print(*generating.small_library(processes.Settings(1, 1, None)))"
    )
    cells = python("-c", script, cwd=ROOT).stdout.split(" | ")
    assert cells[0].startswith("| Generating 20 operators")
    assert cells[4] == "2.5x, aim 1.5x |\n"
