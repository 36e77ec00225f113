"""`preserve=`."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

from harness.faults import calls, impurities
from harness.tensors import difference

aten = torch.ops.aten
WHOLE = [aten.linear, aten.scaled_dot_product_attention.default]


def names(graph):
    return {node.target._schema.name[6:] for node in calls(graph)}


def attention(x, weight):
    y = x * 1
    y[0].mul_(2)
    query = F.linear(y, weight).view(1, 2, 2, 2).transpose(1, 2)
    return F.scaled_dot_product_attention(query, query.cos(), query).add_(1)


def inputs(requires_grad=False):
    torch.manual_seed(0)
    return [torch.randn(n, 3, requires_grad=requires_grad) for n in (2, 4)]


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("mode", ["real", "fake", "symbolic"])
def test_stays_whole(functionalize, remove, mode, requires_grad):
    functional = functionalize(attention, preserve=WHOLE)
    graph = make_fx(functional, tracing_mode=mode)(*inputs(requires_grad))
    assert {"linear", "scaled_dot_product_attention"} <= names(graph)
    assert not {"mm", "t", "t_copy"} & names(graph)
    assert not impurities(graph, remove)
    torch.testing.assert_close(graph(*inputs()), attention(*inputs()))
    assert "linear" not in names(make_fx(functionalize(attention))(*inputs()))


def test_in_inference_mode_and_over_a_decomposition(functionalize):
    table = {aten.linear: lambda x, weight, bias=None: x @ weight.t()}
    with torch.inference_mode():
        functional = functionalize(attention, preserve=WHOLE, decompositions=table)
        assert "linear" in names(make_fx(functional)(*inputs()))


def test_gradients_of_two_orders(functionalize):
    def layer(x, weight):
        y = x * 2
        return F.linear(y, y * weight[:2]).sin()

    def gradients(fn, *tensors):
        first = torch.autograd.grad(fn(*tensors).sum(), tensors, create_graph=True)
        return first, torch.autograd.grad(first[0].sum(), tensors)

    want = gradients(layer, *inputs(True))
    outside = gradients(functionalize(layer, preserve=WHOLE), *inputs(True))
    inside = functionalize(lambda *t: gradients(layer, *t), preserve=WHOLE)
    torch.testing.assert_close(outside, want)
    torch.testing.assert_close(inside(*inputs(True)), want)
    torch.testing.assert_close(make_fx(inside)(*inputs(True))(*inputs()), want)


def test_argument_that_eager_does_not_save_may_be_overwritten(functionalize):
    def residual(x):
        y = x * 2
        y += F.linear(y, torch.eye(3) * 3)
        return torch.autograd.grad(y.sum(), x)

    x = inputs(True)[0]
    assert difference(functionalize(residual, preserve=WHOLE)(x), residual(x)) is None


def test_autocast(functionalize):
    def program(x, weight):
        with torch.autocast("cpu"):
            return F.linear(x, weight)

    graph = make_fx(functionalize(program, preserve=WHOLE))(*inputs(True))
    assert "linear" in names(graph)
    assert difference(graph(*inputs()), program(*inputs())) is None


def test_dropout_keeps_its_gradient(functionalize):
    def program(x, weight):
        torch.manual_seed(1)
        result = F.scaled_dot_product_attention(x, x, x, dropout_p=0.5)
        return torch.autograd.grad(result.sum(), x)

    functional = functionalize(program, preserve=WHOLE)
    torch.testing.assert_close(functional(*inputs(True)), program(*inputs(True)))
    with pytest.raises(NotImplementedError, match=r"attention.*numbers it drew"):
        make_fx(functional)(*inputs(True))


@pytest.mark.parametrize(
    "name", ["reshape", "add_", "dropout", "batch_norm", "native_batch_norm"]
)
def test_refuses_what_may_alias_or_mutate(functionalize, name):
    with pytest.raises(ValueError, match=f"aten.{name}.*cannot be preserved"):
        functionalize(attention, preserve=[getattr(aten, name)])


@pytest.mark.parametrize(
    ("name", "program"),
    [
        ("einsum", lambda x: torch.einsum("ij->ji", x)),
        ("type_as", lambda x: x.type_as(x)),
        ("instance_norm", lambda x: F.instance_norm(x[None], x[:, 0], x[:, 1])),
    ],
)
def test_refuses_a_call_that_does(functionalize, name, program):
    with pytest.raises((ValueError, NotImplementedError), match=f"{name}.*preserved"):
        functionalize(program, preserve=[getattr(aten, name)])(inputs()[0])


@pytest.mark.parametrize("bad", ["linear", [F.linear], ["aten::linear"]])
def test_takes_only_operators(functionalize, bad):
    with pytest.raises(TypeError, match="preserve= takes operators"):
        functionalize(attention, preserve=bad)


def test_threads_with_their_own_settings(functionalize):
    doubled = {aten.linear: lambda x, weight, bias=None: 2 * x @ weight.t()}
    x, weight = inputs()
    work = [
        (F.linear, 1),
        (functionalize(F.linear, preserve=WHOLE), 1),
        (functionalize(F.linear, decompositions=doubled), 2),
    ]

    def repeat(fn, factor):
        return all(
            torch.allclose(fn(x, weight), factor * x @ weight.t()) for _ in range(100)
        )

    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(repeat, *zip(*work, strict=True)))
