"""Four times the input takes under six times the work, counted in calls."""

import sys

import pytest
from benchmarks.generating import SHAPES

from gen_functionalization.analysis import analyze
from gen_functionalization.diagnostics import Diagnostics
from harness.reading import Reading


def calls_for(entry, rule, size):
    calls = 0

    def count(frame, event, argument):
        nonlocal calls
        calls += 1

    ops, rules = ("".join(map(text.format, range(size))) for text in (entry, rule))
    sys.setprofile(count)
    try:
        plan = analyze(Reading(ops, rules=rules).inputs, Diagnostics())
    finally:
        sys.setprofile(None)
    assert len(plan.operators) == size * entry.count("func:")
    if not rule:  # Each overload has found its own partner.
        assert {variant.role for variant in plan.variants.values()} <= {"scatter"}
    return calls


@pytest.mark.parametrize("shape", SHAPES)
def test_work_grows_with_the_input(shape):
    small, large = (calls_for(*SHAPES[shape], size) for size in (50, 200))
    assert large < 6 * small
