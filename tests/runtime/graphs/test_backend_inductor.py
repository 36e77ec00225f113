"""Inductor's own passes: what they get wrong is mended, and a large input is not copied."""

import importlib

import pytest
import torch
from torch._inductor.utils import run_and_get_code

from harness import stateful_steps
from harness.allocations import allocated_bytes
from harness.releases import skip_before
from harness.scenarios import ramp
from harness.tensors import difference

pytestmark = pytest.mark.slow


@torch.library.custom_op("under_inductor::absorb", mutates_args=["total"])
def absorb(total: torch.Tensor, part: torch.Tensor) -> None:
    total.add_(part).add_(part)


def faults(ring, queue, state, previous, kept, offset, order):
    """Each line or pair of lines goes wrong under PyTorch alone."""
    ring[-1] = 0
    ring.copy_(ring.roll(1, 0))
    queue[order[:1]] = -1
    queue[1:] = queue[:-1].clone()
    previous[:] = state[:]
    state.mul_(0.5)
    scattered = kept.select_scatter(state[0], 0, 1)
    kept.fill_(-1)
    total = offset.clone()
    absorb(total, total.clone())
    y = state.cos()
    return scattered, total, y.index_put((order,), y), offset * torch.ones(6)


@pytest.mark.parametrize("large_bytes", [0, 1 << 30])
def test_faults_of_its_reinplacing(aten_module, monkeypatch, large_bytes):
    name = f"{aten_module.runtime.__name__}.graphs.hazards.inductor"
    monkeypatch.setattr(importlib.import_module(name), "LARGE_BYTES", large_bytes)

    def use(fn):
        inputs = [ramp(4, 2) * k for k in range(1, 6)]
        inputs += [ramp(12)[3:9], torch.tensor([2, 0, 3, 1])]
        results = fn(*inputs)
        results[-1].zero_()
        return results, inputs

    compiled = torch.compile(faults, backend=aten_module.backend())
    assert difference(use(compiled), use(faults)) is None


def test_a_read_comes_before_a_branch_that_writes(aten_module):
    skip_before("2.13", "Dynamo refuses a body that writes to its operand")

    def fn(state, x):
        before = state * 2
        total = torch.cond(x.sum() > 0, lambda s: s.add_(1).sum(), torch.sum, (state,))
        return before + total

    def use(fn):
        with torch.no_grad():
            return fn(state := ramp(4), ramp(2)), state

    assert (
        difference(use(torch.compile(fn, backend=aten_module.backend())), use(fn))
        is None
    )


def test_a_graph_without_a_hazard_gets_pytorchs_code(aten_module):
    def step(cache, x, slots):
        cache.index_copy_(0, slots, x)
        return (cache @ x.t()).relu_()

    codes = []
    for backend in "inductor", aten_module.backend():
        torch._dynamo.reset()
        inputs = torch.zeros(4096, 64), torch.ones(2, 64), torch.tensor([3, 5])
        _, (code,) = run_and_get_code(torch.compile(step, backend=backend), *inputs)
        codes.append(code.partition("\n")[2])
    assert codes[0] == codes[1]


def test_the_users_own_pass_still_runs(aten_module):
    seen = []
    compiled = torch.compile(
        lambda x: x + torch.zeros_like(x),
        backend=aten_module.backend(),
        options={"post_grad_custom_post_pass": seen.append},
    )
    x = ramp(3)
    assert compiled(x).data_ptr() != x.data_ptr()
    assert len(seen) == 1


def test_a_custom_write_at_a_symbolic_offset_is_done_in_place(aten_module):
    step = stateful_steps.store_in_one_layer
    compiled = torch.compile(step, backend=aten_module.backend(), dynamic=True)
    for length in 1024, 2048:
        ours, eagers = stateful_steps.inputs(length), stateful_steps.inputs(length)
        torch.testing.assert_close((compiled(*ours), ours), (step(*eagers), eagers))
        assert allocated_bytes(compiled, *ours) < ours[0].nbytes / 8


IN_CI = ("assignment in each layer",)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name in IN_CI else [pytest.mark.long])
        for name in stateful_steps.STEPS
    ],
)
def test_a_step_does_not_copy_its_state(aten_module, name):
    step = stateful_steps.STEPS[name]
    ours, eagers = stateful_steps.inputs(), stateful_steps.inputs()
    with torch.no_grad():
        compiled = stateful_steps.by_backend(aten_module, step, ours)
        got, wanted = compiled(*ours), step.function(*eagers)
        torch.testing.assert_close((got, ours), (wanted, eagers), rtol=1e-4, atol=1e-4)
        assert allocated_bytes(compiled, *ours) < ours[0].nbytes / 8
