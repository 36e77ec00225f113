"""Many rows of one tensor and long chains of views: right, and with linear work."""

import random

import pytest
import torch
from torch.func import functionalize, vmap
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from harness.faults import impurities
from harness.tensors import difference

pytestmark = pytest.mark.slow


def live_rows(x):
    rows = x.unbind()
    for row in rows:
        row.add_(row.sum())
    return rows


def rows_as_they_come(x):
    rows = []
    for index in range(len(x)):
        rows.append(x[index])
        x[index] *= 2
    return rows


def elements_of_columns(x):
    column = x.t()[1]
    for index in reversed(range(len(x))):
        column[index] = index
    return x


def long_chain(x):
    view = x[0] * 1
    for step in range(len(x)):
        view = view.view(2, 2).t().t() if step % 2 else view.view(-1)
        view.add_(1)
    return view


class Elements(TorchDispatchMode):
    """Counts the calls, and the elements of every result that is no view."""

    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        tensors = [] if op.is_view else filter(torch.is_tensor, tree_leaves(result))
        self.count += 1 + sum(tensor.numel() for tensor in tensors)
        return result


@pytest.mark.parametrize(
    "fn", [live_rows, rows_as_they_come, elements_of_columns, long_chain]
)
def test_four_times_the_work_costs_under_six_times(loaded, remove, fn):
    def cost(rows):
        x = torch.arange(rows * 4.0).view(rows, 4).clone()
        y = x.clone()
        with Elements() as elements:
            got = functionalize(fn, remove=remove)(x)
        assert difference((got, x), (fn(y), y)) is None
        return elements.count

    small, large = loaded(lambda: (cost(100), cost(400)))
    assert large < 6 * small


def scattered_writes(seed):
    """Mostly writes to pieces along one dimension, and now and then anything else."""

    def program(x):
        draw, y = random.Random(seed), x * 1
        views = [y[draw.randrange(24)] for _ in range(4)]
        pieces = [
            lambda i: y[i],
            lambda i: y[i : i + 1],
            lambda i: y[i, 1:],
            lambda i: y[None][0, i].view(2, 2).t(),
            lambda i: y.t()[:, i],
            lambda i: y[i // 2 * 2 : i // 2 * 2 + 2],
            lambda i: y[:, i % 4],
            lambda i: draw.choice(views),
        ]
        weights = [40, 2, 10, 5, 1, 1, 1, 5] if seed % 2 else [9, 2, 2, 2, 2, 2, 1, 4]
        for _ in range(90):
            view = draw.choices(pieces, weights)[0](draw.randrange(24))
            other = draw.choice(views[:4]).sum() / 50
            with torch.set_grad_enabled(draw.random() > 0.03):
                view.mul_(0.5).add_(other)
            views.append(view)
        return torch.cat([view.flatten() for view in (*views, y)])

    return program


@pytest.mark.parametrize("is_turned", [False, True])
def test_collected_writes_match_eager(loaded, remove, is_turned):
    def observed(fn):
        x = torch.linspace(0, 1, 96)
        x = (x.view(4, 24).t() if is_turned else x.view(24, 4)).requires_grad_()
        result = fn(x)
        return result, torch.autograd.grad(result, x, torch.arange(len(result)) % 3.0)

    def faults():
        programs = [scattered_writes(seed) for seed in range(4)]
        functions = [functionalize(fn, remove=remove) for fn in programs]
        found = [
            difference(observed(function), observed(fn), tolerance=1e-4)
            for function, fn in zip(functions, programs, strict=True)
        ]
        batch = torch.rand(2, 24, 4)
        found.append(difference(vmap(functions[1])(batch), vmap(programs[1])(batch)))
        return [
            *filter(None, found),
            *impurities(make_fx(functions[1])(batch[0]), remove),
        ]

    assert loaded(faults) == []
