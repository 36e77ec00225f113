"""A step that changes a little of a large state allocates little, on each road."""

import pytest
import torch

from harness import stateful_steps
from harness.allocations import allocated_bytes
from harness.releases import skip_before
from harness.stateful_steps import STEPS

LENGTH = 4096


def as_inductor_pass(module, step, examples, dynamic=False):
    def reinplace(graph):
        module.reinplace(graph, libraries=step.libraries)

    options = {"post_grad_custom_post_pass": reinplace}
    return torch.compile(
        step.function, dynamic=dynamic, fullgraph=True, options=options
    )


def as_dynamic_inductor_pass(module, step, examples):
    return as_inductor_pass(module, step, examples, dynamic=True)


# The steps that CI runs on each road. `make long` runs the rest.
ROADS = {
    stateful_steps.by_export: list(STEPS)[::2],
    stateful_steps.by_own_compiler: list(STEPS)[1::2],
    stateful_steps.by_own_dynamic_compiler: [
        "store into one layer",
        "index_add_ into two halves",
    ],
    as_inductor_pass: [],
    as_dynamic_inductor_pass: [],
    stateful_steps.by_backend: ["carried by scan"],
}
RUNS = [
    pytest.param(road, name, marks=() if name in quick else pytest.mark.long)
    for road, quick in ROADS.items()
    for name in STEPS
]


@pytest.mark.parametrize(("road", "name"), RUNS)
@torch.no_grad()
def test_state_is_not_copied(aten_module, road, name):
    if any(word in name for word in ("while_loop", "scan", "cond")):
        skip_before("2.13", "control flow may not write to its operands")
    if (road, name) == (stateful_steps.by_export, "paged cache"):
        skip_before("2.10", "export copies each of two written views of one base")
    step = STEPS[name]
    ours, eager = stateful_steps.inputs(LENGTH), stateful_steps.inputs(LENGTH)
    function = road(aten_module, step, stateful_steps.inputs(LENGTH))
    torch.testing.assert_close(function(*ours), step.function(*eager))
    assert all(
        torch.allclose(a, b, atol=1e-5) for a, b in zip(ours, eager, strict=True)
    )
    assert allocated_bytes(function, *ours) < ours[0].nbytes / 8
