"""`export` takes what torch.export takes, and changes only what has to change."""

import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

from harness.graph_checks import targets_in
from harness.implementations import MODES
from harness.models import AsModule
from harness.releases import skip_before
from harness.tensors import difference, faithful_copy


def ramp(*shape):
    return torch.arange(1.0, torch.Size(shape).numel() + 1).view(shape).clone()


@pytest.fixture
def remove():
    return "mutations"


class WithHazard(nn.Module):
    """Adds a write that PyTorch's own functionalization gets wrong."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner
        self.register_buffer("windows", torch.zeros(7))

    def forward(self, *args, **kwargs):
        self.windows.unfold(0, 2, 3).add_(1)
        return self.inner(*args, **kwargs)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.linear, self.norm = nn.Linear(4, 4), nn.LayerNorm(4)
        self.register_buffer("steps", torch.zeros(()))

    def forward(self, x):
        self.steps += 1
        heads = self.norm(self.linear(x)).relu_()[None, None].contiguous()
        return F.scaled_dot_product_attention(heads, heads, heads)


COMPOSITES = {
    f"aten.{name}.default"
    for name in ("linear", "layer_norm", "scaled_dot_product_attention")
}


def test_a_program_without_hazards_is_pytorchs_own(export):
    theirs = torch.export.export(Block(), (ramp(3, 4),)).run_decompositions({})
    ours = export(Block(), (ramp(3, 4),))
    assert targets_in(ours.graph_module) == targets_in(theirs.graph_module)


@pytest.mark.parametrize("remove", MODES)
def test_composites_stay_whole_unless_preserve_says_otherwise(export, same_effects):
    model = WithHazard(Block())
    program = export(model, (ramp(3, 4),))
    assert set(targets_in(program.graph_module)) >= COMPOSITES
    same_effects(program.module(), WithHazard(Block()), ramp(3, 4))
    assert model.windows.tolist() == [1, 1, 0, 1, 1, 0, 0]
    apart = export(model, (ramp(3, 4),), preserve=())
    assert COMPOSITES.isdisjoint(targets_in(apart.graph_module))


@pytest.mark.parametrize(
    "alias",
    [
        lambda x: torch.einsum("ij->ji", x),
        lambda x: x.type_as(x),
        lambda x: torch.atleast_2d(x),
        lambda x: F.dropout(x, 0.5, training=False),
        lambda x: F.alpha_dropout(x, 0.0, training=True),
    ],
)
def test_a_write_through_a_composite_that_returns_a_view(export, same_effects, alias):
    def fn(x):
        alias(x).add_(torch.einsum("ij,jk->ik", x, x))
        return x * 2

    program = export(fn, (ramp(2, 2),))
    assert targets_in(program.graph_module).count("aten.einsum.default") == 1
    same_effects(program.module(), fn, ramp(2, 2))


def test_statistics_that_a_composite_updates(export):
    def make():
        return nn.InstanceNorm1d(2, track_running_stats=True)

    run, eager = export(make(), (ramp(1, 2, 3),)).module(), make()
    run(ramp(1, 2, 3)), eager(ramp(1, 2, 3))
    assert difference(run.running_mean, eager.running_mean) is None


@pytest.mark.parametrize("strict", [False, True])
def test_the_arguments_of_torch_export(export, strict):
    model = WithHazard(nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True)))
    shapes, x = torch.export.ShapesCollection(), ramp(3, 4)
    shapes[x] = {0: torch.export.Dim("batch")}
    program = export(
        model,
        (x,),
        dynamic_shapes=shapes,
        strict=strict,
        preserve_module_call_signature=("inner",),
    )
    inner = torch.export.unflatten(program).inner
    torch.testing.assert_close(inner(ramp(5, 4)), model.inner(ramp(5, 4)))
    with pytest.raises(TypeError, match="stricter"):
        export(model, (x,), stricter=True)


class Paired(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(TwoTensor(ramp(2, 2), -ramp(2, 2)), False)
        self.register_buffer("total", TwoTensor(ramp(2), ramp(2)))

    def forward(self, x):
        self.total.add_(1)
        both = F.linear(x, self.weight) + self.total
        return both.a * both.b


def test_state_that_is_a_subclass(export, same_effects):
    program = export(WithHazard(Paired()), (ramp(3, 2),))
    assert "inner.parametrizations.weight.original1" in program.state_dict
    assert {type(t) for t in program.state_dict.values()} == {
        torch.Tensor,
        nn.Parameter,
    }
    torch.export.save(program, file := io.BytesIO())
    run, eager = torch.export.load(file).module(), Paired()
    for _ in range(2):
        same_effects(run, eager, ramp(3, 2))


def test_an_input_that_is_a_subclass(export):
    skip_before("2.10", "torch.export fails on such an input")
    x = TwoTensor(ramp(2), -ramp(2))
    result = export(lambda x: (x * 2).add_(1), (x,)).module()(x)
    assert (result.a.tolist(), result.b.tolist()) == ([3, 5], [-1, -3])


@pytest.fixture(scope="module")
def operators():
    library = torch.library.Library("drop_in", "DEF")
    kernels = {
        "bump(Tensor(a!) x, Tensor by) -> ()": lambda x, by: (x.add_(by), None)[1],
        "swap(Tensor(a!)[] xs, Tensor(b!)? y=None) -> Tensor": lambda xs, y=None: (
            xs[0].neg_() + xs[1].mul_(2)
        ),
    }
    for schema, kernel in kernels.items():
        library.impl(library.define(schema), kernel, "CompositeExplicitAutograd")
    yield torch.ops.drop_in
    library._destroy()


@pytest.mark.parametrize("wrap", [lambda model: model, WithHazard])
def test_custom_operators_that_no_library_knows(export, same_effects, operators, wrap):
    def fn(x):
        operators.bump(x[0], x[1] * 2)
        return operators.swap([x[:, 0], x[:, 1]]) + x

    same_effects(export(wrap(AsModule(fn)), (ramp(2, 2),)).module(), fn, ramp(2, 2))
    with pytest.raises(NotImplementedError, match=r"overlaps another.*clone"):
        export(wrap(AsModule(lambda x: operators.bump(x, x))), (ramp(2),))


def test_script_objects(aten_module):
    impls = pytest.importorskip("torch.testing._internal.torchbind_impls")
    try:
        impls.init_torchbind_implementations()
    except OSError:
        pytest.skip("this build of PyTorch has no library of test classes")

    def fn(queue, x):
        queue.push(x.sin())
        queue.push(x)
        return queue.pop().add_(1)

    for model in AsModule(fn), WithHazard(AsModule(fn)):
        run = aten_module.export(model, (impls._empty_tensor_queue(), ramp(2))).module()
        queue = impls._empty_tensor_queue()
        assert run(queue, ramp(2)).equal(ramp(2).sin() + 1)
        assert queue.size() == 1


@pytest.mark.long
def test_the_examples_that_ship_with_pytorch(export):
    from torch._export.db.case import SupportLevel
    from torch._export.db.examples import filter_examples_by_support_level

    skip_before("2.10", "torch.export fails on one of them, which slices by data")
    for case in filter_examples_by_support_level(SupportLevel.SUPPORTED).values():
        inputs = case.example_args, case.example_kwargs
        results = []
        for each in torch.export.export, lambda *a, **k: export(*a, preserve=(), **k):
            program = each(case.model, *inputs, dynamic_shapes=case.dynamic_shapes)
            args, kwargs = faithful_copy(inputs)
            torch.manual_seed(0)
            results.append(program.module()(*args, **kwargs))
        assert difference(*results) is None, case.name
