"""`module()` refuses the inputs that its graph is wrong for, and runs all others."""

import io

import pytest
import torch
from torch import nn

from harness.models import AsModule


def ramp(*shape):
    return torch.arange(1.0, torch.Size(shape).numel() + 1).view(shape).clone()


@pytest.fixture
def remove():
    return "mutations"


@pytest.fixture
def loaded(export):
    def loaded(program, *examples, **options):
        torch.export.save(export(program, examples, **options), file := io.BytesIO())
        return torch.export.load(file).module()

    return loaded


def refused(text):
    return pytest.raises(AssertionError, match=f"Guard failed: .*{text}")


def test_inputs_that_overlap(loaded, same_effects):
    def fn(a, b):
        return a.add_(1).sum() * b

    run, x = loaded(fn, ramp(2, 2), ramp(2, 2)), ramp(2, 4)
    for other in x[:, :2], x[:, 1:3], torch.from_numpy(x.numpy()[:, 1:3]):
        with refused("must not overlap other inputs"):
            run(x[:, :2], other)
    with refused("its elements must not overlap"):
        run(ramp(3).unfold(0, 2, 1), ramp(2, 2))
    assert x.equal(ramp(2, 4))
    same_effects(run, fn, x[:, :2], x[:, 2:])
    same_effects(run, fn, x[:, ::2], x[:, 1::2])


def test_an_overlap_does_not_matter_before_the_write(loaded, same_effects):
    def fn(a, b):
        doubled = b * 2
        return doubled, a.add_(b).sum()

    x = ramp(3)
    run = loaded(fn, x, x)
    same_effects(run, fn, x, x)
    same_effects(run, fn, x, -x)


def test_an_input_that_overlaps_a_buffer(loaded):
    model = nn.Sequential(nn.Identity())
    model[0].register_buffer("total", ramp(3))
    model[0].forward = lambda x: model[0].total.add_(1) * x
    run = loaded(model, model[0].total.clone())
    assert run(ramp(3)).tolist() == [2, 6, 12]
    run.get_submodule("0").total = total = ramp(3)
    with refused("b_0_total"):
        run(total)


def through_contiguous(x):
    y = x * 2
    y.contiguous().add_(1)
    return y


def through_reshape(x):
    y = x.clone()
    y.reshape(-1).zero_()
    return y


@pytest.mark.parametrize(
    "fn",
    [through_contiguous, through_reshape, lambda x: x.as_strided((2,), (1,)) * 2],
)
def test_strides_that_matter(loaded, same_effects, fn):
    for example, other in (ramp(2, 3), ramp(3, 2).t()), (ramp(3, 2).t(), ramp(2, 3)):
        run = loaded(fn, example)
        same_effects(run, fn, example)
        with refused("like the example"):
            run(other)


def test_strides_that_matter_in_a_branch(loaded):
    def branch(x):
        return through_reshape(x).contiguous()

    run = loaded(lambda x: torch.cond(x.sum() > 0, branch, branch, (x,)), ramp(2, 3))
    assert not run(ramp(2, 3)).any()
    with refused("contiguous"):
        run(ramp(3, 2).t())


def test_an_offset_that_matters(loaded):
    run = loaded(lambda x: x.as_strided((2,), (1,), 1) * 2, ramp(4))
    with refused("storage offset 0"):
        run(ramp(5)[1:])


def test_dtypes_that_matter(loaded, same_effects):
    def fn(a, b):
        return a.clone().add_(b)

    run = loaded(fn, ramp(2), ramp(2))
    same_effects(run, fn, ramp(2).double(), ramp(2).double())
    with refused("one dtype"):
        run(ramp(2), ramp(2).double())
    with refused("dtype torch.float32"):
        loaded(lambda x: torch.zeros(2).add_(x), ramp(2))(ramp(2).double())
    with refused("dtype torch.float32"):
        loaded(fn, ramp(2), ramp(2).double())(ramp(2).double(), ramp(2).double())


def test_state_may_change_its_dtype_with_the_input(loaded):
    model = nn.Identity()
    model.register_buffer("total", ramp(2))
    model.forward = lambda x: model.total.add_(x) * 2
    run = loaded(model, ramp(2))
    with refused("one dtype"):
        run(ramp(2).double())
    assert run.double()(ramp(2).double()).tolist() == [4, 8]


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x * 2 + 1,
        lambda x: x[0].add_(1) * x,
        lambda x: (x * 2).contiguous().relu_(),
    ],
)
def test_other_inputs_run_where_nothing_relies_on_them(loaded, same_effects, fn):
    run = loaded(fn, ramp(2, 3))
    for x in ramp(3, 2).t(), ramp(3, 6)[1:, ::2], ramp(2, 3).double():
        same_effects(run, fn, x)


def test_the_checks_let_pytorch_trace_the_module(aten_module, same_effects):
    def fn(a, b):
        return a.reshape(-1).add_(b.flatten()) * b.sum()

    inputs = ramp(2, 2), ramp(2, 2)
    program = aten_module.export(AsModule(fn), inputs)
    compiled = torch.compile(program.module(), backend="eager", fullgraph=True)
    for run in compiled, program.run_decompositions().module():
        same_effects(run, fn, *inputs)
    with refused("overlap"):
        aten_module.export(program).module()(inputs[0], inputs[0])
