"""Gradients through a compiled graph are eager's, and the backward graph is functional too."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from harness.graph_checks import targets_in
from harness.models import ConvNet
from harness.tensors import difference, tensors_in


def ramp(*shape):
    return torch.arange(1.0, torch.Size(shape).numel() + 1).view(shape) / 4


def trained(make_inputs, sizes=(4,)):
    """`make_inputs` takes views of a tensor that has a history."""

    def use(fn):
        seen = []
        for size in sizes:
            leaf, weight = ramp(size, 3).requires_grad_(), ramp(3).requires_grad_()
            base = leaf * 1
            results = fn(*make_inputs(base, weight))
            tensors = [t for t in tensors_in([results, base]) if t.requires_grad]
            sum((t * (i + 1)).sin().sum() for i, t in enumerate(tensors)).backward()
            flags = [t.requires_grad for t in tensors_in(results)]
            seen += [results, flags, base, leaf.grad, weight.grad]
        return seen

    return use


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -3 * gradient


def clamped_unseen(x, w):
    y = x * w
    with torch.no_grad():
        y.clamp_(max=0.5)
    y.detach()[0].mul_(2)
    return y * y


def hooked(x, w):
    y = x * w
    y.register_hook(lambda gradient: gradient * 5)
    return y[1:]


PROGRAMS = {
    "write": lambda x, w: x.mul_(w).sum(0),
    "write to a row": lambda x, w: x[1].copy_(w.exp()),
    "zeroed": lambda x, w: x.zero_() + 1,
    "views of both": lambda x, w: (x.t(), w[1:], (x * w)[0], x.detach()[1]),
    "results that alias": lambda x, w: ((y := x * w)[0], y.t(), y.detach()),
    "in-place view": lambda x, w: x.mul_(w).t_() * 2,
    "unseen writes": clamped_unseen,
    "custom Function": lambda x, w: (Reversed.apply(x), Reversed.apply(x * w) + w),
    "hook": hooked,
    "one input unused": lambda x, w: (x * 2, w.detach() + 1),
    "complex views": lambda x, w: torch.view_as_complex(x.view(-1, 2) * w[0]).imag,
    "dropout": lambda x, w: F.dropout(x * w, 0.5),
    "checkpoint": lambda x, w: checkpoint(
        lambda x: F.dropout((x * w).tanh(), 0.5).cos(), x, use_reentrant=False
    ),
    "autocast": lambda x, w: torch.autocast("cpu")(lambda: x @ w[:, None])().float(),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_gradients(agrees, name):
    agrees(PROGRAMS[name], trained(lambda x, w: (x, w)))


@pytest.mark.parametrize("name", ["write", "write to a row", "results that alias"])
def test_one_pair_of_graphs_serves_all_sizes(agrees, compiler, name):
    agrees(PROGRAMS[name], trained(lambda x, w: (x, w), (4, 6, 5)), dynamic=True)
    assert len(compiler.graphs) == 2


@pytest.mark.parametrize(
    "pair",
    [
        lambda x: (x, x[1]),
        lambda x: (x[1:], x[:-1].t()),
        lambda x: (x[0], x[2]),
        lambda x: (x[1:], x.detach()),
        lambda x: (x.detach()[1:], x),
        lambda x: (x[:2], x.detach().requires_grad_()),
    ],
)
def test_inputs_that_alias(agrees, pair):
    def fn(a, b, w):
        a.mul_(w)
        return b * 2, b[0], a.sum()

    agrees(fn, trained(lambda x, w: (*pair(x), w)))


def test_a_buffer_gets_a_history(agrees):
    def use(fn):
        cache, weight = torch.zeros(3, 3), ramp(3).requires_grad_()
        row = fn(cache, cache[1], weight)
        (cache.sum() + row.sum()).backward()
        return cache, row, weight.grad

    agrees(lambda cache, row, w: row.numel() * cache.add_(w).numel() * row, use)


def test_the_caller_writes_to_results_that_alias(agrees):
    def use(fn):
        x = ramp(2, 3).requires_grad_()
        row, whole = fn(x)
        row.mul_(x[0])
        whole.sum().backward()
        return whole, x.grad

    agrees(lambda x: ((y := x * 2)[1], y), use)


def test_a_model_with_batch_norm_trains(compile, compiler):
    models = [ConvNet()]
    models.append(copy.deepcopy(models[0]))
    for model, run in zip(models, (models[0], compile(models[1])), strict=True):
        torch.manual_seed(0)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(2):
            (
                run(torch.randn(4, 3, 8, 8)) * run(torch.randn(4, 3, 8, 8))
            ).mean().backward()
            optimizer.step()
    assert difference(*(model.state_dict() for model in models)) is None
    assert len(compiler.graphs) == 2


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.Adamax])
def test_an_optimizer_step_is_compiled(compile, kind):
    steps = []
    for wrap in (lambda fn: fn, compile):
        weight = nn.Parameter(ramp(2, 3))
        weight.grad = ramp(2, 3)
        step = wrap(kind([weight], lr=0.1, foreach=kind is torch.optim.AdamW).step)
        steps.append([step(), step(), weight])
    assert difference(*steps) is None


def test_a_later_write_to_a_result_does_not_spoil_the_gradient(compile):
    x, w = ramp(3, 3).requires_grad_(), ramp(3, 3)
    result = compile(lambda x: (x @ w).softmax(0))(x)
    (wanted,) = torch.autograd.grad((x @ w).softmax(0)[0].sum(), x)
    try:
        (got,) = torch.autograd.grad(result.add_(1)[0].sum(), x)
    except RuntimeError as error:
        assert "modified by an inplace operation" in str(error)
    else:
        assert torch.allclose(got, wanted)


def test_a_second_derivative_is_refused(compile):
    x = ramp(3).requires_grad_()
    (first,) = torch.autograd.grad(
        compile(lambda x: x**3)(x).sum(), x, create_graph=True
    )
    assert torch.allclose(first, 3 * x**2)
    with pytest.raises(RuntimeError, match="double backward"):
        torch.autograd.grad((first * x).sum(), x)


def test_a_checkpoint_saves_only_its_inputs(compile, compiler):
    fn = compile(
        lambda x: checkpoint(lambda x: x.sin().sin() * 2, x, use_reentrant=False)
    )
    fn(ramp(3).requires_grad_()).sum().backward()
    forward, backward = compiler.graphs
    _, *saved = forward.graph.output_node().args[0]
    assert [node.op for node in saved] == ["placeholder"]
    assert "aten.sin.default" in targets_in(backward)


def test_the_gradient_of_an_input_beside_one_that_is_written_unseen(agrees):
    def fn(head, tail):
        head.data.mul_(3)
        return tail * 2

    def use(fn):
        whole = ramp(4).requires_grad_() * 1
        tail = whole[2:]
        return torch.autograd.grad(fn(whole[:2], tail).sum(), tail), whole

    agrees(fn, use)


def test_the_grad_mode_may_change_inside(agrees):
    def fn(x):
        with torch.enable_grad():
            y = x * 2
        torch.set_grad_enabled(True)
        return y, x[0]

    def use(fn):
        with torch.no_grad():
            results = fn(ramp(3).requires_grad_())
            return [t.grad_fn is None for t in results], torch.is_grad_enabled()

    agrees(fn, use)
