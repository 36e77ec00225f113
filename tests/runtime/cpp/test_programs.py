"""Small programs under torch.func.functionalize with the aten library loaded."""

import pytest
import torch
import torch.nn.functional as F
from torch.func import functionalize, grad, jacrev, jvp, vmap
from torch.fx.experimental.proxy_tensor import make_fx

from harness.faults import impurities
from harness.tensors import difference

pytestmark = pytest.mark.slow


def ramp(*shape):
    return torch.arange(1.0, torch.Size(shape).numel() + 1).reshape(shape).clone()


def operators(fn, *inputs, remove="mutations"):
    graph = make_fx(functionalize(fn, remove=remove))(*inputs).graph
    return [n.target.__name__ for n in graph.nodes if n.op == "call_function"]


def row_write(x):
    y = x.clone()
    y[1] += 1
    return y


def pieces_write(x):
    y = x.clone()
    y.split(1)[1].neg_()
    return y


def out_write(x):
    return torch.sum(x, 0, out=x.new_empty(0))


@pytest.mark.parametrize(
    ("fn", "with_views", "without"),
    [
        (lambda x: x.add_(1), "add.Tensor copy_.default", None),
        (out_write, "new_empty.default sum.dim_IntList", None),
        (
            row_write,
            "clone.default select.int add.Tensor select_scatter.default",
            "clone.default select_copy.int add.Tensor select_scatter.default",
        ),
        (
            pieces_write,
            "clone.default split.Tensor getitem getitem neg.default slice_scatter.default",
            "clone.default split_copy.Tensor getitem getitem neg.default slice_scatter.default",
        ),
        (
            lambda x: x.clone().t_(),
            "clone.default t.default",
            "clone.default t_copy.default",
        ),
        (lambda x: x.clone().square_(), "clone.default pow.Tensor_Scalar", None),
        (
            lambda x: torch._foreach_neg_([x.clone()]),
            "clone.default _foreach_neg.default getitem",
            None,
        ),
    ],
    ids=["in place", "out", "view", "pieces", "in-place view", "composite", "foreach"],
)
def test_graph(loaded, remove, fn, with_views, without):
    wanted = with_views if remove == "mutations" else without or with_views
    assert loaded(lambda: operators(fn, ramp(2, 3), remove=remove)) == wanted.split()


def rows(x):
    for row in x.unbind(0):
        row.add_(1)


def deep_view(x):
    view = x[1:].t()[0].unsqueeze(0)
    for _ in range(100):
        view.add_(1)


@pytest.mark.parametrize(("fn", "limit"), [(rows, 4 * 65), (deep_view, 120)])
def test_graphs_grow_linearly(loaded, remove, fn, limit):
    assert len(loaded(lambda: operators(fn, ramp(32, 2), remove=remove))) <= limit


def geometries(x):
    row = x[1]
    x.t().mul_(2)
    x.add_(ramp(4, 3).t())
    tensors = [x, row, x.t(), x[:, ::2], x.expand(2, 3, 4), x.t() * 2, x.t().clone()]
    return [(t.stride(), t.storage_offset(), t.is_contiguous()) for t in tensors]


@pytest.mark.parametrize(
    "make", [lambda: ramp(3, 4), lambda: ramp(4, 3).t(), lambda: ramp(4, 9)[1:, 1::2]]
)
def test_tensors_report_eagers_strides(loaded, remove, make):
    got = loaded(lambda: functionalize(geometries, remove=remove)(make()))
    assert got == geometries(make())


def grown(x):
    head = x[0]
    x.resize_(3, 3)[2] = 7
    return head.neg_()


def retyped(x):
    x[1].view(torch.int32).as_strided((2,), (1,), 0).zero_()


def on_another_storage(x):
    x.mul_(2)
    x.set_(x + 1).neg_()


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x[:, :2].t_().mul_(2),
        lambda x: x.as_strided_((2, 2), (1, 3), 1).mul_(2),
        lambda x: x.mul_(2).resize_(2),
        lambda x: x.t_()[0].zero_(),
        lambda x: x.detach().resize_(6)[4].zero_(),
        lambda x: x.data.mul_(2),
        grown,
        retyped,
        on_another_storage,
    ],
)
def test_an_input_ends_as_in_eager(loaded, remove, fn):
    def after(fn):
        x = ramp(2, 3)
        alias = x.view(-1)
        fn(x)
        return x.tolist(), x.stride(), x.storage_offset(), alias.tolist()

    assert loaded(lambda: after(functionalize(fn, remove=remove))) == after(fn)


def rewritten_through_expand(x):
    y = x * 1
    y.expand(3, 2, 4)[1].copy_(x.detach())
    return y


def rewritten_through_windows(x):
    y = x * x
    y.unfold(1, 2, 1)[:, 1].mul_(x[:, :2] / x[:, :2].detach())
    return y


def between_windows(x):
    y = x * 1
    y.unfold(1, 1, 2).sin_()
    return y


def assigned(x):
    y = x.sin()
    y[1:] = x[0]
    y[:, -3:-1] = x[:, :2] * 3
    y[0, 0] = x[1, 1]
    return y


def strided(x):
    y = x * x
    y[1].as_strided((2,), (3,), 1).mul_(x[0, :2])
    return y


def hidden_from_autograd(x):
    y = x * x
    with torch.no_grad():
        y[0].clamp_(max=2)
    y.detach()[1].zero_()
    return y * x


def bagged(x):
    return F.embedding_bag(torch.tensor([[0, 1]]), x, mode="max")


DIFFERENTIABLE = [
    rewritten_through_expand,
    rewritten_through_windows,
    between_windows,
    assigned,
    strided,
    hidden_from_autograd,
    bagged,
]


@pytest.mark.parametrize("fn", DIFFERENTIABLE)
def test_gradients(loaded, remove, fn):
    def gradient(fn):
        x = ramp(2, 4).requires_grad_()
        result = fn(x)
        return torch.autograd.grad(result, x, ramp(*result.shape))

    functional = functionalize(fn, remove=remove)
    assert loaded(lambda: difference(gradient(functional), gradient(fn))) is None


def test_an_input_that_a_derivative_saves_may_be_written_back(loaded, remove):
    def gradient(fn):
        weight = ramp(3).requires_grad_()
        return torch.autograd.grad(fn(weight * 2, weight).sum(), weight)

    functional = functionalize(torch.Tensor.mul_, remove=remove)
    found = loaded(
        lambda: difference(gradient(functional), gradient(torch.Tensor.mul_))
    )
    assert found is None


TRANSFORMS = {
    "grad": lambda fn: grad(lambda x: fn(x).square().sum()),
    "jacrev": jacrev,
    "jvp": lambda fn: lambda x: jvp(fn, (x,), (x * 2,)),
    "vmap": lambda fn: lambda x: vmap(fn)(torch.stack([x, x * 2], 1).transpose(0, 1)),
}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
@pytest.mark.parametrize("fn", [assigned, rewritten_through_windows, row_write])
def test_transforms_on_either_side(loaded, remove, transform, fn):
    def differences():
        want = transform(fn)(ramp(2, 4))
        outside = transform(functionalize(fn, remove=remove))(ramp(2, 4))
        inside = functionalize(transform(fn), remove=remove)(ramp(2, 4))
        return difference(outside, want), difference(inside, want)

    assert loaded(differences) == (None, None)


@pytest.mark.parametrize("needs_grad", [False, True])
def test_autocast_treats_operators_as_in_eager(loaded, remove, needs_grad):
    def fn(x):
        with torch.autocast("cpu"):
            return (
                x.clone().addmm_(x, x),
                F.linear(x, x),
                torch.linalg.matrix_power(x, 3),
            )

    def compare():
        x = (ramp(3, 3) / 7).requires_grad_(needs_grad)
        return difference(functionalize(fn, remove=remove)(x), fn(x), tolerance=0)

    assert loaded(compare) is None


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x.tensor_split(torch.tensor([1]))[1].neg_(),
        lambda x: torch.linalg.matrix_rank(x, out=torch.zeros((), dtype=torch.int64)),
        lambda x: F.linear(x, x, out=x.new_empty(0)),
        lambda x: F.linear(F.silu(F.linear(x[None], x, x[0]), inplace=True), x, x[1]),
    ],
    ids=["reads memory", "forgets out", "composite variant", "holds sizes"],
)
def test_awkward_composites(loaded, remove, fn):
    def compare():
        x, y = ramp(3, 3), ramp(3, 3)
        functional = functionalize(fn, remove=remove)
        graph = make_fx(functional, _error_on_data_dependent_ops=False)(ramp(3, 3))
        return difference((functional(x), x), (fn(y), y)), impurities(graph, remove)

    assert loaded(compare) == (None, [])


def test_captured_tensors_are_written_to(loaded, remove):
    def run(wrap):
        torch.manual_seed(0)
        module = torch.nn.BatchNorm1d(3)
        return wrap(module)(ramp(4, 3)), module.state_dict()

    got = loaded(
        lambda: difference(
            run(lambda m: functionalize(m, remove=remove)), run(lambda m: m)
        )
    )
    assert got is None


def test_inference_mode(loaded, remove):
    def compare():
        with torch.inference_mode():
            return difference(
                functionalize(assigned, remove=remove)(ramp(2, 4)), assigned(ramp(2, 4))
            )

    assert loaded(compare) is None


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (
            lambda x: x[0].add_(x * 1),
            "output with shape [3] doesn't match the broadcast shape [2, 3]",
        ),
        (
            lambda x: x.long().div_(2),
            "result type Float can't be cast to the desired output type Long",
        ),
        (
            lambda x: x.expand(2, 2, 3).add_(1),
            "more than one element of the written-to tensor",
        ),
        (
            lambda x: x[0, 1:].add_(x[0, :2]),
            "some elements of the input tensor and the written-to",
        ),
        (
            lambda x: x.unfold(1, 2, 1).add_(1),
            "aten::add_.Tensor cannot be functionalized",
        ),
        (lambda x: x.as_strided((2,), (1,), 0).zero_(), "Pass in the tensor that owns"),
        (lambda x: x.to_sparse()._values().zero_(), "_values"),
    ],
)
def test_errors(loaded, remove, fn, message):
    def error():
        with pytest.raises(RuntimeError) as caught:
            functionalize(fn, remove=remove)(ramp(3, 3)[1:])
        return str(caught.value)

    assert message in loaded(error)


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.unsqueeze(1),
        lambda x: x[:, :1].squeeze(1),
        lambda x: x[None].squeeze((0, 2)),
        lambda x: x.view(-1),
        lambda x: x.view(-1)[1:].view(-1, 1),
        lambda x: x.t()[1],
        lambda x: x.split(8)[0],
        lambda x: x.expand(2, -1, -1)[1],
        lambda x: x.unfold(1, 1, 2),
    ],
)
@pytest.mark.parametrize("rows_traced", [1, 2])
def test_no_inverse_freezes_a_size_that_depends_on_data(
    loaded, remove, view, rows_traced
):
    def fn(x):
        kept = x[x[:, 0] > 0] * 2
        view(kept).neg_()
        return kept

    def compare():
        example = ramp(4, 3) - 3 * (4 - rows_traced)
        graph = make_fx(functionalize(fn, remove=remove))(example)
        return difference(graph(ramp(4, 3) - 3), fn(ramp(4, 3) - 3))

    assert loaded(compare) is None


def test_a_permuted_view_gives_a_convolution_its_format(loaded, remove):
    def fn(x):
        y = F.conv2d(x.permute(0, 3, 1, 2), torch.ones(2, 2, 1, 1))
        y.flatten(1).zero_()
        return y.sum().item(), y.stride()

    got = loaded(lambda: functionalize(fn, remove=remove)(ramp(2, 3, 4, 2)))
    assert got == fn(ramp(2, 3, 4, 2))


@pytest.mark.parametrize(
    "view",
    [
        lambda y: y[1],
        lambda y: y.conj()[:, 1:],
        lambda y: y.t().diagonal(),
        lambda y: y.tensor_split(2)[1],
        lambda y: y.unfold(1, 1, 2),
        lambda y: y.imag,
    ],
)
def test_complex_gradients_through_views(loaded, remove, view):
    def fn(x):
        y = x * x
        view(y).mul_(view(x))
        y[0, 0] = 2
        y.detach()[1, 1].mul_(2)
        return y * view(y).sum()

    def gradient(fn):
        x = (ramp(2, 3) * (1 + 2j) / 9).requires_grad_()
        return torch.autograd.grad(fn(x).real.sum(), x)

    functional = functionalize(fn, remove=remove)
    assert loaded(lambda: difference(gradient(functional), gradient(fn))) is None
