"""`reinplace` as Inductor's `post_grad_custom_post_pass`."""

import random

import pytest
import torch

from harness.reinplacing import assert_same, ramp
from harness.releases import skip_before


@torch.library.custom_op("reinplace_pass::blend", mutates_args=["rows"])
def blend(rows: torch.Tensor, x: torch.Tensor) -> None:
    rows.copy_(rows * 2 + x[:, :1])


def compiled(aten_module, function):
    options = {"post_grad_custom_post_pass": aten_module.reinplace}
    return torch.compile(function, fullgraph=True, options=options)


def test_later_write_is_not_fused_with_a_read_of_its_elements(aten_module):
    def function(state, x):
        state[0, :32] = x[0]
        old = state[2:4, :32] * 3
        state[3:5, :32] = x
        shifted = (state[3:5, :32] + x).roll(1, 1)
        state[4:6, 2:34].index_add_(0, torch.arange(2).flip(0), shifted)
        return old

    assert_same(compiled(aten_module, function), function, (ramp(8, 64), -ramp(2, 32)))


@pytest.mark.long
def test_first_write_is_not_fused_with_a_permuted_read(aten_module):
    def function(state):
        state[::2].copy_((state * 1)[:, 1:3].t())
        blend(state[::2], state[1::2] + 1)

    assert_same(compiled(aten_module, function), function, (ramp(4, 4),))


def test_read_is_not_put_off_past_a_custom_write(aten_module):
    def function(state, old, x):
        old.copy_(state[2:4] * 2)
        blend(state[6:], x)
        blend(state[2:4], x)

    inputs = ramp(8, 4), ramp(2, 4), -ramp(2, 4)
    assert_same(compiled(aten_module, function), function, inputs)


@pytest.mark.long
@pytest.mark.parametrize("is_loop", [False, True])
@torch.no_grad()
def test_reads_around_control_flow_that_writes(aten_module, is_loop):
    def function(state, x):
        def body(count):
            state[1].add_(x)
            return (count + 1,)

        before = state[1] * 2
        if is_loop:
            torch.while_loop(lambda count: count < 3, body, (torch.tensor(0),))
        else:
            torch.cond(x[0] > 0, body, lambda count: (count - 1,), (torch.tensor(0),))
        return before + state[1]

    skip_before("2.13", "control flow may not write to its operands")
    assert_same(compiled(aten_module, function), function, (ramp(8, 4), ramp(4)))


@pytest.mark.long
@torch._dynamo.config.patch(capture_scalar_outputs=True)
def test_position_from_data(aten_module):
    def function(cache, x, position):
        at = position.item()
        torch._check(at >= 0)
        torch._check(at < cache.shape[1])
        cache[1].select(0, at).copy_(x)
        cache[0].narrow(0, at, 1).add_(x)
        return cache.sum(1)

    inputs = ramp(2, 6, 4), ramp(4), torch.tensor(3)
    assert_same(compiled(aten_module, function), function, inputs)


def random_step(seed):
    """Writes to windows of one state, whose values read other windows."""
    rng = random.Random(seed)

    def window():
        i, j = rng.randrange(6), rng.randrange(3)
        rows, pages = f"c[{i}:{i + 2}, {j}:{j + 32}]", f"c.view(2, 4, 64)[:, {j}, :32]"
        return rng.choice([rows, pages, f"c.t()[{j}:{j + 32}, {i}:{i + 2}].t()"])

    def value():
        forms = "x", "o", "{}.flip(1)", "{} * 2", "{}.clone()", "({} + x).roll(1, 1)"
        return rng.choice(forms).format(window())

    statements = (
        "{}.copy_({})",
        "{}.add_({})",
        "o = {} * 3 + {}; seen.append(o)",
        "{}.index_add_(0, torch.arange(2).flip(0), {})",
        "{}.scatter_(1, torch.arange(32).flip(0).expand(2, 32), {})",
        "blend({}, {})",
    )
    lines = [rng.choice(statements).format(window(), value()) for _ in range(5)]
    names = {"torch": torch, "blend": blend}
    body = "\n    ".join(["o, seen = x + 1, []", *lines, "return seen"])
    exec(f"def step(c, x):\n    {body}", names)
    return names["step"]


@pytest.mark.long
@pytest.mark.parametrize("seed", range(30))
def test_random_steps(aten_module, seed):
    step = random_step(seed)
    assert_same(compiled(aten_module, step), step, (ramp(8, 64), -ramp(2, 32)))
