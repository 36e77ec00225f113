"""Gradients through an exported program are eager's."""

import pytest
import torch
import torch.nn.functional as F
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan

from harness.implementations import MODES
from harness.tensors import difference


def ramp(*shape):
    return torch.arange(1.0, torch.Size(shape).numel() + 1).view(shape) / 4


def gradient(fn, x):
    result = fn(x.requires_grad_() * 1)
    return result, torch.autograd.grad(result.square().sum(), x)


def body(x):
    return (
        F.linear(x.sin().view(1, -1, 2), torch.arange(4.0).view(2, 2)).view(x.shape) * 2
    )


def loop(x):
    start = torch.tensor(0), x.clone()
    return torch.while_loop(lambda i, y: i < 2, lambda i, y: (i + 1, body(y)), start)[1]


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: torch.cond(x.sum() > 0, body, lambda x: x.t().cos().t() * 2, (x,)),
        lambda x: map_rows(body, x),
        lambda x: scan(lambda c, row: (body(c) + row, body(row)), x[0].clone(), x)[1],
        loop,
    ],
    ids=["cond", "map", "scan", "while_loop"],
)
def test_views_in_bodies(export, fn):
    run = export(fn, (ramp(2, 2).requires_grad_(),)).module()
    assert difference(gradient(run, ramp(2, 2)), gradient(fn, ramp(2, 2))) is None


@pytest.mark.parametrize(
    "write",
    [
        torch.no_grad()(lambda y: y.mul_(3)),
        torch.no_grad()(lambda y: y[:2].copy_(y[2:] * 2)),
        lambda y: y.detach().mul_(3),
        lambda y: y.data[1:].mul_(3),
        lambda y: y.unsafe_split(2)[0].mul_(3),
        lambda y: y[:2].copy_(y[2:] * 2),
        lambda y: y.add_(torch.no_grad()(torch.sin)(y)),
    ],
)
@pytest.mark.parametrize("remove", MODES)
def test_a_write_even_if_the_example_has_no_gradient(export, write):
    def fn(x):
        y = x * 1
        write(y)
        return y * x

    run = export(fn, (ramp(4),)).module()
    assert difference(gradient(run, ramp(4)), gradient(fn, ramp(4))) is None


@pytest.mark.parametrize("remove", ["mutations"])
def test_an_unseen_write_to_an_input_holds_only_for_inputs_like_the_example(export):
    def fn(x):
        x.detach().mul_(3)
        return x * 2

    with pytest.raises(AssertionError, match="must not require grad"):
        gradient(export(fn, (ramp(2),)).module(), ramp(2))
    run = export(fn, (ramp(2).requires_grad_() * 1,)).module()
    assert difference(gradient(run, ramp(2)), gradient(fn, ramp(2))) is None
