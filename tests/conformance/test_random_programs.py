"""Seeded slices of the random programs. `make fuzz` and `make sweep` run many more."""

from collections import Counter

import pytest
import torch

from harness import fuzz, random_programs
from harness.command import ROOT
from harness.isolation import isolated
from harness.limits import LIMITS
from harness.program_generator import FEATURES

# Each way in draws its own programs, so that together they cover more.
SEEDS = {"python": range(200), "register": range(200, 300), "cpp": range(300, 450)}

# The wrapper raises for about a fifth of the stacks, such as autograd inside the function.
LEAST_AGREEING = {"python": 0.95, "register": 0.6, "cpp": 0.68}

# torch.func.functionalize wraps each input by itself, and sees none of the storage
# around it. Those programs are held only to what PyTorch's kernels get right.
BEYOND_THE_WRAPPER = {"aliased_inputs", "set", "strided_inputs"}
PYTORCHS_VIEWS = {
    "as_strided",
    "as_strided_",
    "conj_neg",
    "data",
    "expand",
    "inplace_views",
}
PYTORCHS_VIEWS |= {
    "multi_output",
    "reshape",
    "resize",
    "unfold",
    "view_dtype",
    "errors",
}
LEFT_OUT = {
    "python": set(),
    "register": BEYOND_THE_WRAPPER | PYTORCHS_VIEWS | {"out"},  # it expands
    "cpp": BEYOND_THE_WRAPPER,
}


def test_pairs_of_features(way_in, under):
    def work(functionalize):
        found = fuzz.verdicts(functionalize, way_in, SEEDS[way_in])
        failing = [seed for seed, verdict in found.items() if verdict.fails(way_in)]
        shrunk = fuzz.explanations(functionalize, way_in, failing[:3])
        return Counter(verdict.outcome for verdict in found.values()), shrunk

    outcomes, failures = under(work)
    assert not failures, "\n".join(failures)
    assert outcomes[fuzz.AGREES] >= LEAST_AGREEING[way_in] * outcomes.total()


@pytest.mark.parametrize(("traced", "count"), [(False, 100), (True, 20)])
def test_long_programs_of_views_and_writes(way_in, under, traced, count):
    checks = ["replay"] if traced else random_programs.checks_for(way_in)
    features = FEATURES - LEFT_OUT[way_in]
    found = under(lambda f: random_programs.failures(f, range(count), features, checks))
    if way_in == "register":  # PyTorch's own write-back refuses some strided views
        found = [f for f in found if "view size is not compatible" not in f.fault]
    assert found == []


def test_what_pytorch_gets_right_stays_right(under, remove):
    def failing(functionalize):
        found = random_programs.failures(functionalize, range(100), modes=[remove])
        return {failure.seed for failure in found}

    assert under(failing) < isolated(lambda: failing(torch.func.functionalize))


@pytest.mark.parametrize("way_in", LIMITS)
def test_the_manual_names_each_limit(way_in):
    for limit in LIMITS[way_in]:
        page = (ROOT / "docs" / limit.page).read_text("utf-8")
        assert limit.words in " ".join(page.split())
