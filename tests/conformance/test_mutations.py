"""One program for each kind of mutation, called and traced, and eager's errors for a write."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from harness.custom_shapes import inputs
from harness.implementations import MODES
from harness.tensors import difference


def foreach_on_one_base(x, y):
    torch._foreach_add_([x[:3], x[1:]], [y[:3], y[1:]])


def batch_norm_on_views(x, y):
    y.abs_()
    return torch.native_batch_norm(x, None, None, y[0], y[1], True, 0.1, 1e-5)[0]


def composite_that_returns_another_tensor(x, y):
    out = x.new_zeros((), dtype=torch.int64)
    torch.linalg.matrix_rank(x, out=out)
    return out


PROGRAMS = {
    "in place": lambda x, y: x[1].add_(y[0], alpha=2).mul_(3),
    "copy": lambda x, y: x[:, 1].copy_(y[:, 0].double()),
    "out": lambda x, y: torch.sort(x, out=(y, x.new_empty(0, dtype=torch.int64)))[0],
    "composite": lambda x, y: x.square_().true_divide_(2),
    "composite out": lambda x, y: torch.matmul(x, y.t(), out=x.new_empty(4, 4)),
    "left out by stock": lambda x, y: x.abs_().polygamma_(1),
    "foreach": foreach_on_one_base,
    "hidden": batch_norm_on_views,
    "out is not the result": composite_that_returns_another_tensor,
}
REFUSED = {
    "doesn't match the broadcast shape": lambda x, y: x[0].add_(y),
    "can't be cast": lambda x, y: x.long().mul_(y),
    "more than one element": lambda x, y: x[0].expand(4, 6).add_(y),
    "some elements of the input": lambda x, y: x[1:].add_(x[:3]),
}


def observed(fn):
    arguments = inputs()
    return fn(*arguments), arguments


def test_programs_called_and_traced(under):
    def work(functionalize):
        found = {}
        for name, program in PROGRAMS.items():
            for mode in MODES:
                functional = functionalize(program, remove=mode)
                graph = make_fx(functional)(*inputs())
                got, want = map(observed, (functional, graph)), observed(program)
                found[name, mode] = difference(list(got), [want, want])
        return {run: text for run, text in found.items() if text}

    assert under(work) == {}


def test_eagers_errors(under):
    def work(functionalize):
        for message, program in REFUSED.items():
            for fn in program, functionalize(program):
                with pytest.raises(RuntimeError, match=message):
                    fn(*inputs())

    under(work)


def test_gradients_and_vmap_pass_through_a_copy(under):
    def program(x, y):
        x = x.clone()
        x[1] = y[1] * 2
        return (x * x).sum()

    def work(functionalize):
        return [
            difference(
                around(functionalize(program))(*inputs()), around(program)(*inputs())
            )
            for around in (torch.vmap, lambda f: torch.func.grad(f, (0, 1)))
        ]

    assert under(work) == [None, None]


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("training", [False, True])
def test_the_gradient_of_rrelu_uses_its_noise(under, training, inplace):
    def loss(x):
        return torch.nn.functional.rrelu(x - 2, 0.1, 0.4, training, inplace).sum()

    def gradient(fn):
        torch.manual_seed(0)
        return torch.func.grad(fn)(torch.arange(-2.5, 4)).tolist()

    assert under(lambda functionalize: gradient(functionalize(loss))) == gradient(loss)
