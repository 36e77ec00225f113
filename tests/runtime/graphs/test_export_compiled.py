"""AOTInductor makes an exported graph write in place again, and must not spoil it."""

import pytest
import torch
from torch import nn

from harness.graph_checks import targets_in
from harness.models import AsModule


def ramp(*shape):
    return torch.arange(1.0, torch.Size(shape).numel() + 1).view(shape).clone()


@pytest.fixture
def remove():
    return "mutations"


def keeps_the_previous_state(x, other, rows):
    other[:] = x[:]
    x.mul_(0.5)


def swaps(x, other, rows):
    old = x.clone()
    x.copy_(other)
    other.copy_(old)


def fills_and_shifts(x, other, rows):
    x[rows] = other[:2]
    x[1:] = x[:-1].clone()


def fills_and_flips(x, other, rows):
    x[rows] = 0
    x.copy_(x.flip(0))


def transposes(x, other, rows):
    x.copy_(x.t().clone())


def permutes_out_of_place(x, other, rows):
    y = x[:2].cos()
    return y.index_put((rows,), y)


def keeps_a_scatter(x, other, rows):
    kept = x.select_scatter(other[0], 0, 1)
    x.fill_(-1)
    return kept


def returns_a_snapshot(x, other, rows):
    x[0] = 5
    snapshot = x.clone()
    x[1] = 6
    return snapshot


def masks_after_a_write(x, other, rows):
    y = x * 2
    y[rows] = other[:2]
    y[x > 3] = -1
    return y


def masks_after_a_read(x, other, rows):
    y = x @ other
    sums = y[1:].sum(0)
    y[x > 12] = 0
    return sums, y


AT_RISK = [
    *(keeps_the_previous_state, swaps, fills_and_shifts, fills_and_flips, transposes),
    *(permutes_out_of_place, keeps_a_scatter, returns_a_snapshot),
    *(masks_after_a_write, masks_after_a_read),
]


def updates_layers(x, other, rows):
    for layer in x.view(2, 4, 8).unbind():
        layer[rows] = other[:2]
        layer[3] += 1
    x[:, :2] *= 2
    x.t()[5] += other[0]
    return x.sum(0), x[0]


def inputs():
    return ramp(8, 8), -ramp(8, 8), torch.tensor([1, 0])


@pytest.mark.parametrize("fn", [*AT_RISK, updates_layers])
def test_only_a_value_at_risk_gets_a_copy(export, same_effects, fn):
    program = export(fn, inputs())
    assert ("aten.where.self" in targets_in(program.graph_module)) is (fn in AT_RISK)
    same_effects(program.module(), fn, *inputs())


class OnBuffers(nn.Module):
    def __init__(self, fn):
        super().__init__()
        self.fn, self.x, self.other = fn, *map(nn.Buffer, inputs()[:2])

    def forward(self, rows):
        before = self.x * 2, self.other * 2
        return before, self.fn(self.x, self.other, rows)


class All(nn.Module):
    """One compile for all, on inputs and on buffers."""

    def __init__(self):
        super().__init__()
        functions = [*AT_RISK, updates_layers]
        self.on_inputs = nn.ModuleList(map(AsModule, functions))
        self.on_buffers = nn.ModuleList(map(OnBuffers, functions))

    def forward(self, groups):
        parts = zip(self.on_inputs, self.on_buffers, groups, strict=True)
        results = [(first(*group), second(group[2])) for first, second, group in parts]
        leaves = torch.utils._pytree.tree_leaves(results)
        return [leaf for leaf in leaves if leaf is not None]


@pytest.mark.long
@torch.no_grad()
def test_aotinductor_gives_eagers_results(export, same_effects, tmp_path):
    eager = All()
    groups = [inputs() for _ in eager.on_inputs]
    path = torch._inductor.aoti_compile_and_package(
        export(All(), (groups,)), package_path=str(tmp_path / "all.pt2")
    )
    run = torch._inductor.aoti_load_package(path)
    for _ in range(2):
        same_effects(run, eager, groups)
