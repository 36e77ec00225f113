"""Seeded shares of the OpInfo sweep. `make sweep` runs all of it."""

import pytest
import torch

from harness import opinfo_sweep
from harness.opinfo_forms import FORMS, operators
from harness.opinfo_gaps import GAPS
from harness.opinfo_gradients import GRADIENT_FORMS

pytestmark = pytest.mark.slow

# Each way in draws its own operators, so that together they cover more.
SEEDS = {"python": 0, "register": 1, "cpp": 2}
SHARES = {"python": 0.06, "register": 0.03, "cpp": 0.05}
FORMS_OF_MUTATIONS = {form for form in FORMS if form.startswith(("inplace", "out"))}


def left_to_pytorch(report, options):
    """register() serves mutations, and keeps what PyTorch's views and composites get wrong."""
    ops = {failure.op for failure in report.failures}
    if not ops:
        return {}
    options = options | {"ops": ops, "share": 1}
    pytorchs = opinfo_sweep.sweep(torch.func.functionalize, **options)
    return {
        failure.key: "PyTorch's own pass fails here too"
        for failure in report.failures
        if failure.key in {theirs.key for theirs in pytorchs.failures}
        if failure.kind == "leaks" or failure.form not in FORMS_OF_MUTATIONS
    }


def assert_agrees(way_in, under, **options):
    operators()
    options["seed"] = SEEDS[way_in]
    report = under(lambda functionalize: opinfo_sweep.sweep(functionalize, **options))
    inherited = left_to_pytorch(report, options) if way_in == "register" else {}
    report.check(GAPS[way_in] | inherited)


def test_a_share_of_the_operators(way_in, under):
    assert_agrees(way_in, under, forms=list(FORMS), share=SHARES[way_in], samples=3)


def test_gradients_through_a_view(way_in, under):
    assert_agrees(way_in, under, forms=list(GRADIENT_FORMS), share=0.15, samples=2)
