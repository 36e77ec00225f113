"""A seeded slice of what `make graphs` runs."""

import pytest

from harness.graph_programs import VIEWS, Trial, features_for, judge, program_for


@pytest.mark.slow
@pytest.mark.parametrize(
    ("entry", "options", "count"),
    [
        ("aot_eager", {}, 6),
        ("strict", {"breaks": True}, 10),
        ("strict", {"gradients": True}, 10),
        ("inductor", {}, 2),
        ("export", {"remove": VIEWS}, 10),
    ],
    ids=str,
)
def test_random_programs_agree_with_eager(aten_module, entry, options, count):
    options = dict(options)
    breaks = options.pop("breaks", False)
    trial = Trial(aten_module, entry, **options)
    programs = [program_for(seed, features_for(trial), breaks) for seed in range(count)]
    judged = [(judge(trial, program), program) for program in programs]
    assert [pair for pair in judged if pair[0] and pair[0].kind != "right"] == []
    assert sum(verdict is not None for verdict, _ in judged) > count / 2
