"""Seeded slices of the random programs. `make fuzz` and `make sweep` run many more."""

from collections import Counter

import pytest
import torch

from harness import fuzz, random_programs
from harness.isolation import isolated
from harness.refusals import REFUSED, RIGHT, outcome_of

# Each way in draws its own programs, so that together they cover more.
SEEDS = {"python": range(200), "register": range(200, 250), "cpp": range(300, 450)}

# PyTorch's wrapper refuses a fifth of the stacks, such as autograd inside the function.
LEAST_RIGHT = {"python": 0.95, "register": 0.9, "cpp": 0.72}
# Of the long programs. The wrapper sees none of the storage around an input.
MOST_REFUSED = {"python": 0, "register": 0, "cpp": 0.1}


def test_pairs_of_features(way_in, under):
    found = under(lambda f: fuzz.verdicts(f, way_in, SEEDS[way_in]))
    if way_in == "cpp":
        found = fuzz.beside_stock(found)
    failing = [seed for seed, verdict in found.items() if verdict.fails]
    assert not failing, under(lambda f: fuzz.explanations(f, way_in, failing[:3]))
    outcomes = Counter(verdict.outcome for verdict in found.values())
    assert outcomes[RIGHT] >= LEAST_RIGHT[way_in] * outcomes.total()


@pytest.mark.parametrize(("traced", "count"), [(False, 100), (True, 20)])
def test_long_programs_of_views_and_writes(way_in, under, traced, count):
    checks = ["replay"] if traced else random_programs.checks_for(way_in)
    found = under(lambda f: random_programs.failures(f, range(count), checks=checks))
    assert [each for each in found if outcome_of(each.fault) != REFUSED] == []
    assert len(found) <= MOST_REFUSED[way_in] * count


def test_what_pytorch_gets_right_stays_right(under, remove):
    def failing(functionalize):
        found = random_programs.failures(functionalize, range(100), modes=[remove])
        return {failure.seed for failure in found}

    assert under(failing) < isolated(lambda: failing(torch.func.functionalize))
