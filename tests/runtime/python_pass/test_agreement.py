"""Seeded shares of the broad comparisons with eager. `make sweep` and `make fuzz` run all."""

import pytest
from hypothesis import given, settings

from harness import faults, opinfo_sweep, random_programs

# Eager's own gradient of a foreach call is wrong when members of its lists alias each other.
WITH_SOUND_GRADIENTS = random_programs.DIFFERENTIABLE - {"foreach"}


def test_known_faults(aten_module):
    assert faults.faults(aten_module.functionalize) == {}


@pytest.mark.slow
def test_opinfo_share(aten_module):
    report = opinfo_sweep.sweep(aten_module.functionalize, share=0.35)
    report.check(opinfo_sweep.GAPS)
    assert report.agreement >= 0.995


@settings(max_examples=150, deadline=None, derandomize=True)
@given(random_programs.programs(random_programs.FEATURES))
def test_random_programs(aten_module, program):
    checks = ["layouts", "aliasing", "purity"]
    random_programs.assert_agrees(aten_module.functionalize, program, checks)


@pytest.mark.parametrize(
    ("features", "check"),
    [
        (random_programs.FEATURES, "replay"),
        (WITH_SOUND_GRADIENTS, "gradients"),
    ],
    ids=["replay", "gradients"],
)
def test_seeded_programs(aten_module, features, check):
    found = random_programs.failures(
        aten_module.functionalize, range(150), features, [check]
    )
    assert found == []
