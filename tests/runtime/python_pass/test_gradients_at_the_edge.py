"""Gradients that depend on which autograd node a tensor is, or on a kernel's own operators."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*an autograd kernel was not registered"
)


def leaf():
    return torch.arange(1.0, 5).requires_grad_()


def hidden_and_more(x):
    hidden = (x * 2).add_(1)
    return hidden, hidden * hidden


def view_and_more(x):
    return (tail := (x * 2)[1:]), tail * tail


@pytest.mark.parametrize("program", [hidden_and_more, view_and_more])
def test_gradient_with_respect_to_an_output(functionalize, program):
    def gradients(fn):
        first, second, *_ = fn(x := leaf())
        return torch.autograd.grad((first + second).sum(), (first, x))

    torch.testing.assert_close(gradients(functionalize(program)), gradients(program))


def test_an_output_is_a_plain_tensor_with_eagers_node(functionalize):
    hidden, square = functionalize(hidden_and_more)(leaf())
    assert (type(hidden), hidden.grad_fn.name()) == (torch.Tensor, "AddBackward0")
    hidden.retain_grad()
    square.sum().backward()
    assert torch.equal(hidden.grad, 2 * hidden)


@pytest.fixture(scope="module")
def no_autograd_kernel():
    with torch.library._scoped_library("edge_test", "DEF") as library:
        library.define("pair(Tensor x, Tensor[] ys) -> (Tensor, Tensor)")
        library.impl("pair", lambda x, ys: (x.exp() * ys[0], x.argmax()), "CPU")
        yield torch.ops.edge_test.pair


@pytest.mark.parametrize("is_inside", [False, True])
def test_autograd_records_inside_a_kernel(agrees, no_autograd_kernel, is_inside):
    def loss(x):
        y = x * 1
        y[0].mul_(2)
        return (no_autograd_kernel(y, [x.flip(0)])[0].add_(x)).sum()

    def with_gradient(fn):
        return lambda x: torch.autograd.grad(fn(x), x)

    if is_inside:
        agrees(with_gradient(loss), lambda: (leaf(),))
    else:
        agrees(loss, lambda: (leaf(),), with_gradient)


def test_a_tangent_inside_a_kernel_is_refused(functionalize, no_autograd_kernel):
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        x = forward_ad.make_dual(torch.ones(2), torch.ones(2))
        functionalize(no_autograd_kernel)(x, [x])


@pytest.mark.parametrize(
    "write", [lambda y: y.detach().nan_to_num_(1, 2, 3), torch.no_grad()(torch.zero_)]
)
def test_a_graph_passes_the_gradient_over_what_is_not_finite(functionalize, write):
    def program(x):
        write(y := x * 1)
        return y * 2

    graph = make_fx(functionalize(program))(leaf())
    x = torch.tensor([torch.inf, -torch.inf, torch.nan, 1], requires_grad=True)
    assert torch.equal(graph(x), program(x))
    assert torch.autograd.grad(graph(x).sum(), x)[0].tolist() == [2] * 4


def test_a_view_after_its_base_was_detached_and_written_is_refused(functionalize):
    def program(x):
        y = x * 1
        view = y[1:]
        y.detach_().add_(1)
        return view * 2

    with pytest.raises(NotImplementedError, match="take the view after"):
        functionalize(program)(leaf())


def test_a_graph_keeps_the_detach_of_what_was_computed_under_no_grad(functionalize):
    def program(x):
        with torch.no_grad():
            target = x * 3
        return (x[:] * target.detach()).sum()

    graph = make_fx(functionalize(program))(x := leaf())
    assert torch.equal(torch.autograd.grad(graph(x), x)[0], 3 * x)
