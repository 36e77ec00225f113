"""Gradients of what autograd does not see, and what a tracer forgets."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.func import functionalize, grad, vmap
from torch.fx.experimental.proxy_tensor import make_fx

from harness.tensors import difference

pytestmark = pytest.mark.slow

UNRECORDED = {
    "no_grad": torch.no_grad()(lambda y: y.mul_(3)),
    "a view under no_grad": torch.no_grad()(lambda y: y[1:].mul_(3)),
    "detach": lambda y: y.detach().nan_to_num_(1, 2, 3),
    "another dtype": lambda y: y.view(torch.int32).bitwise_xor_(-(2**31)),
}


def gradient(fn, x):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(fn(x).sum(), x)


def test_an_unrecorded_write_keeps_the_history(loaded, remove):
    x = torch.tensor([torch.inf, 2, torch.nan, 4])

    def faults(write):
        def fn(x):
            y = x * 1
            write(y)
            return y * 2

        pure, want = functionalize(fn, remove=remove), gradient(fn, x)
        for tracked in False, True:
            graph = make_fx(pure)(torch.ones(4, requires_grad=tracked))
            yield difference((graph(x), gradient(graph, x)), (fn(x), want))
        if write is not UNRECORDED["another dtype"]:  # eager's vmap may lack that view
            yield difference(grad(lambda x: vmap(pure)(x).sum())(x[None])[0], want[0])

    found = loaded(
        lambda: {n: [*filter(None, faults(w))] for n, w in UNRECORDED.items()}
    )
    assert found == {name: [] for name in UNRECORDED}


def test_a_trace_under_no_grad_has_no_arithmetic_for_gradients(loaded):
    def work():
        with torch.no_grad():
            graph = make_fx(functionalize(lambda x: (x * 2).add_(1)))(torch.ones(2))
        return len(graph.graph.nodes)

    assert loaded(work) == 4


@pytest.mark.parametrize(
    "steps",
    [
        "y.detach_()",
        "y.add_(1).detach_()",
        "v.mul_(2); y.detach_()",
        "y.detach_().mul_(x)",
    ],
)
def test_detach_of_a_tensor_that_has_views(loaded, remove, steps):
    def fn(x):
        y = x * 2
        v = y[:2]
        exec(steps)
        return v * x[:2] + y[1:]

    x, pure = torch.tensor([1.0, 2, 3]), functionalize(fn, remove=remove)
    assert loaded(lambda: difference(gradient(pure, x), gradient(fn, x))) is None


def test_unpack_dual(loaded):
    def work():
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(torch.ones(2), torch.ones(2))
            pure = functionalize(lambda x: forward_ad.unpack_dual(x * 3))
            return pure(dual).tangent.tolist()

    assert loaded(work) == [3, 3]


def read_again(x, n):
    return x[: n.item()] * 2, x[: n.item()] * 3


def taken_again(x, n):
    view = x[: n.item()]
    first = view * 2
    x.add_(1)
    return first, view * 3


@pytest.mark.parametrize("fn", [read_again, taken_again])
def test_a_graph_checks_a_number_that_the_tracer_has_fixed(loaded, fn):
    def work():
        trace = make_fx(functionalize(fn), tracing_mode="symbolic")
        graph = trace(torch.ones(5), torch.tensor(1))
        with pytest.raises(RuntimeError, match=r"only where item\(\) gives 1"):
            graph(torch.ones(5), torch.tensor(4))
        one = torch.tensor(1)
        return difference(graph(torch.ones(5), one), fn(torch.ones(5), one))

    assert loaded(work) is None
