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


def faults(ring, queue, state, previous, kept, counts, offset, order):
    """Each line or pair of lines goes wrong under PyTorch alone."""
    ring[-1] = 0
    ring.copy_(ring.roll(1, 0))
    queue[order[:1]] = -1
    queue[1:] = queue[:-1].clone()
    previous[:] = state[:]
    state.mul_(0.5)
    scattered = kept.select_scatter(state[0], 0, 1)
    kept.fill_(-1)
    counts.fill_(3).cumsum_(0).t().diagonal(1).fill_(3)
    total = offset.clone()
    absorb(total, total.clone())
    y, steps = state.cos(), torch.ones(4, 2).cumsum(0)
    steps.diagonal().zero_()
    return steps + y, scattered, total, y.index_put((order,), y), offset * torch.ones(6)


@pytest.fixture
def large_from(aten_module, monkeypatch):
    name = f"{aten_module.runtime.__name__}.graphs.hazards.inductor"
    module = importlib.import_module(name)
    return lambda count: monkeypatch.setattr(module, "LARGE_BYTES", count)


@pytest.mark.parametrize("large_bytes", [0, 1 << 30])
def test_faults_of_its_reinplacing(aten_module, large_from, large_bytes):
    large_from(large_bytes)

    def use(fn):
        inputs = [ramp(4, 2) * k for k in range(1, 7)]
        inputs += [ramp(12)[3:9], torch.tensor([2, 0, 3, 1])]
        results = fn(*inputs)
        results[-1].zero_()
        return results, inputs

    compiled = torch.compile(faults, backend=aten_module.backend())
    assert difference(use(compiled), use(faults)) is None


def permuted_values(a, b, c, d, mask):
    a.t().copy_(a * 2)
    b[:2, :2].t().copy_(b[:2, :2] * 2)
    c[mask] = 1
    c.t()[c > 6] = -4
    d.add_((d * 2).view(2, 2, 4).transpose(0, 1).reshape(4, 4))


def lists(a, b, c, d, mask):
    torch._foreach_add_([a], [a.flip(1)])
    torch._foreach_add_([b, c], [c * 3, b * 2])


def foreach_after_a_write(a, b, c, d, mask):
    a[:, torch.tensor([3, 1])] = b[:, :2]
    torch._foreach_add_([a], [a[torch.tensor([2, 0, 3, 1])]])


def reads_before_a_custom_write(a, b, c, d, mask):
    product = a @ b
    c.copy_(product * 2)
    absorb(product, a)
    d.copy_(b[1] * 2 + product)
    absorb(b[1], a[0])


def targets_before_a_custom_write(a, b, c, d, mask):
    a.copy_(b.flip(0))
    c[1] = b[2]
    absorb(b, d)
    a.index_fill_(1, torch.tensor([3, 1]), -7)


def reads_beside_a_second_write(a, b, c, d, mask):
    b[:, 1].add_((b * 1)[:, 1])
    results = b.clone(), b - b.amax(0)
    torch.add(b.tril().tril(), 1, out=b)
    return results


def masked_views(a, b, c, d, mask):
    product = a @ b
    c[torch.tensor([3, 1])] = product.t()[2:]
    product[mask] = -2
    clamped = b.clamp(-9, 9)
    a.t()[a > 6] = -6
    clamped[a > 3] = 3
    d.copy_(product + clamped)


def custom_targets(a, b, c, d, mask):
    a.add_(a * 1)
    absorb(a[:, :2].t(), a.clamp(-9, 9)[::2])
    a.fill_diagonal_(-1)
    order = torch.arange(4).flip(0)
    b.t().index_add_(0, order, torch.cat([b[2:], b[:2]]))
    b.index_copy_(0, order[:2], torch.stack(b.unbind(1))[2:])
    absorb(b, b.clone())


@pytest.mark.parametrize(
    "step",
    [
        permuted_values,
        lists,
        pytest.param(foreach_after_a_write, marks=pytest.mark.long),
        reads_before_a_custom_write,
        pytest.param(targets_before_a_custom_write, marks=pytest.mark.long),
        pytest.param(reads_beside_a_second_write, marks=pytest.mark.long),
        masked_views,
        pytest.param(custom_targets, marks=pytest.mark.long),
    ],
)
def test_a_write_whose_value_reads_its_target(aten_module, step):
    def use(fn):
        inputs = [ramp(4, 4) * k for k in range(1, 5)]
        return fn(*inputs, ramp(4, 4) % 3 == 0), inputs

    compiled = torch.compile(step, backend=aten_module.backend())
    assert difference(use(compiled), use(step)) is None


@pytest.mark.long
def test_a_custom_write_shows_in_all_views_of_an_intermediate(aten_module, large_from):
    large_from(0)

    def step(a, b):
        b.t().add_(a - a.amax(0))
        absorb(b[:, 1:3].t(), (b - b.amax(0))[2:])
        a.fill_diagonal_(2)
        b[::2].add_(b.t().clone()[:, :2].t())

    def use(fn):
        fn(*(inputs := [ramp(4, 4), ramp(4, 4) * 3]))
        return inputs

    compiled = torch.compile(step, backend=aten_module.backend())
    assert difference(use(compiled), use(step)) is None


@pytest.mark.parametrize("large_bytes", [0, 1 << 30])
def test_a_masked_fill_comes_after_earlier_writes(aten_module, large_from, large_bytes):
    large_from(large_bytes)

    def step(x, state, index):
        assigned, scattered, summed = x * 2, x * 3, x.cumsum(0)
        assigned[index] = x[:2]
        scattered.scatter_(0, index, x[:2])
        absorb(summed[1:], x[1:])
        state[-1] = 1
        state.index_copy_(0, index, state[:2] * 2)
        for each in assigned, scattered, summed, state:
            each[x > 2] = -1
        return assigned, scattered, summed

    def use(fn):
        return fn(ramp(6), state := ramp(6), torch.tensor([4, 1])), state

    compiled = torch.compile(step, backend=aten_module.backend())
    assert difference(use(compiled), use(step)) is None


RETYPED = {
    "complex": (torch.complex64, lambda x: x),
    "as real": (torch.complex64, lambda x: torch.view_as_real(x)[..., 1]),
    "narrower": (torch.float32, lambda x: x.view(torch.int16)),
    "same width": (torch.float32, lambda x: x.view(torch.int32)),
    "wider": (torch.int16, lambda x: x.view(torch.int32)),
    "there and back": (torch.int32, lambda x: x.view(torch.int16)[1:].view(x.dtype)),
    "as complex": (torch.float32, lambda x: torch.view_as_complex(x.view(8, 2, 2))),
    "conjugate": (torch.complex64, lambda x: x.conj()),
    "negative": (torch.complex64, lambda x: x.conj().imag),
}
WRITES = {
    "rows": lambda view: (view[0].fill_(5), view[1:3].copy_(view[:2] + 1)),
    "index": lambda view: view[1:].index_put_((torch.arange(2),), view[5:7] + 1),
    "custom": lambda view: torch.ops.whole.store(view[2:4], view[0] + 1, 1),
}


@pytest.mark.parametrize(
    ("view", "write"),
    [
        pytest.param(view, write, marks=[] if is_in_ci else [pytest.mark.long])
        for view in RETYPED
        for write in WRITES
        for is_in_ci in [(view, write) == ("as real", "rows")]
        # Dynamo cannot trace a custom operator that writes to a lazily negated view.
        if write != "custom" or view not in ("conjugate", "negative")
    ],
)
@pytest.mark.filterwarnings("ignore:Torchinductor does not support")
def test_a_write_through_a_view_of_another_type(
    aten_module, whole_library, large_from, view, write
):
    large_from(0)
    dtype, take = RETYPED[view]

    def step(state):
        before = take(state)[2] + 1
        WRITES[write](take(state))
        return before, take(state)[2] + 1

    def use(fn):
        state = (ramp(8, 4) * (1 + 2j if dtype.is_complex else 1)).to(dtype)
        return fn(state), state

    backend = aten_module.backend(libraries=[whole_library])
    compiled = torch.compile(step, backend=backend, fullgraph=True)
    assert difference(use(compiled), use(step)) is None


@pytest.mark.filterwarnings("ignore:Torchinductor does not support")
@pytest.mark.long
def test_reads_and_writes_of_complex_tensors_keep_their_order(aten_module):
    def step(first, second, third, order):
        old = first.clone()
        torch._foreach_add_([first, first], [first, first])
        old[order] = old - old.sum(0, keepdim=True)
        second[::2] = 1
        lifted, new = second[:, None].clone(), second.clone()
        new[order] += 7
        third[::2] += 2
        third.diagonal().imag.add_(2)
        return old, lifted, new

    def use(fn):
        inputs = [*(ramp(2, 3) * (k + 2j) for k in range(3)), torch.tensor([1, 0])]
        return fn(*inputs), inputs

    compiled = torch.compile(step, backend=aten_module.backend())
    assert difference(use(compiled), use(step)) is None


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
    if any(word in name for word in ("while_loop", "scan", "cond")):
        skip_before("2.13", "control flow may not write to its operands")
    step = stateful_steps.STEPS[name]
    ours, eagers = stateful_steps.inputs(), stateful_steps.inputs()
    with torch.no_grad():
        compiled = stateful_steps.by_backend(aten_module, step, ours)
        got, wanted = compiled(*ours), step.function(*eagers)
        torch.testing.assert_close((got, ours), (wanted, eagers), rtol=1e-4, atol=1e-4)
        assert allocated_bytes(compiled, *ours) < ours[0].nbytes / 8
