"""Seeded shares of the OpInfo sweep. `make sweep` runs all of it."""

import pytest

from harness import opinfo_sweep
from harness.opinfo_forms import FORMS, operators
from harness.opinfo_gaps import GAPS
from harness.opinfo_gradients import GRADIENT_FORMS

pytestmark = pytest.mark.slow

# Each way in draws its own operators, so that together they cover more.
SEEDS = {"python": 0, "register": 1, "cpp": 2}
SHARES = {"python": 0.06, "register": 0.01, "cpp": 0.05}


def assert_agrees(way_in, under, **options):
    operators()
    options["seed"] = SEEDS[way_in]
    report = under(lambda functionalize: opinfo_sweep.sweep(functionalize, **options))
    report.check(GAPS[way_in])


def test_a_share_of_the_operators(way_in, under):
    assert_agrees(way_in, under, forms=list(FORMS), share=SHARES[way_in], samples=3)


def test_gradients_through_a_view(way_in, under):
    assert_agrees(way_in, under, forms=list(GRADIENT_FORMS), share=0.15, samples=2)
