"""register() in a module that holds aten: its mutations, on PyTorch's wrapper."""

import pytest
import torch
from torch.func import functionalize
from torch.testing import assert_close

from harness.custom_shapes import inputs
from harness.custom_stacks import STACKS, Module, fault, faults, targets_in
from harness.isolation import isolated
from harness.models import MODELS
from harness.tensors import difference, faithful_copy


def foreach_on_one_base(x, y):
    torch._foreach_add_([x[:3], x[1:]], [y[:3], y[1:]])


def batch_norm_on_views(x, y):
    y.abs_()
    return torch.native_batch_norm(x, None, None, y[0], y[1], True, 0.1, 1e-5)[0]


PROGRAMS = {
    "in place": lambda x, y: x[1].add_(y[0], alpha=2).mul_(3),
    "copy": lambda x, y: x[:, 1].copy_(y[:, 0].double()),
    "out": lambda x, y: torch.sort(x, out=(y, x.new_empty(0, dtype=torch.int64)))[0],
    "composite": lambda x, y: x.square_().true_divide_(2),
    "composite out": lambda x, y: torch.matmul(x, y.t(), out=x.new_empty(4, 4)),
    "left out by stock": lambda x, y: x.abs_().polygamma_(1),
    "foreach": foreach_on_one_base,
    "hidden": batch_norm_on_views,
}


@pytest.fixture(scope="module")
def registered(aten_module):
    with aten_module.register() as registration:
        yield registration


def origin(name):
    lines = torch._C._dispatch_dump(name).splitlines()
    return next((line for line in lines if line.startswith("Functionalize:")), "")


def test_it_serves_mutations_and_nothing_else(registered):
    for name in "aten::add_.Tensor", "aten::mm.out", "aten::square_":
        assert "gen-functionalization/python" in origin(name)
    for name in (
        "aten::view",
        "aten::t_",
        "aten::resize_",
        "aten::linear",
        "aten::reshape",
    ):
        assert "gen-functionalization/python" not in origin(name)


@pytest.mark.parametrize("name", [name for name in STACKS if name.startswith("func")])
def test_programs_match_eager(registered, name):
    assert faults(STACKS[name], PROGRAMS, inputs) == {}


def test_out_is_written_where_the_composite_returns_another_tensor(registered):
    def program(x, y):
        out = x.new_zeros((), dtype=torch.int64)
        torch.linalg.matrix_rank(x, out=out)
        return out

    assert fault(STACKS["func-mutations"], program, inputs) is None


@pytest.mark.parametrize(
    ("program", "message"),
    [
        (lambda x, y: x[0].add_(y), "doesn't match the broadcast shape"),
        (lambda x, y: x.long().mul_(y), "can't be cast"),
        (lambda x, y: x[0].expand(4, 6).add_(y), "more than one element"),
        (lambda x, y: x[1:].add_(x[:3]), "some elements of the input"),
    ],
)
def test_eagers_errors(registered, program, message):
    for function in program, functionalize(program):
        with pytest.raises(RuntimeError, match=message):
            function(*inputs())


def test_gradients_and_vmap_pass_through_a_copy(registered):
    def program(x, y):
        x = x.clone()
        x[1] = y[1] * 2
        return (x * x).sum()

    for transform in torch.vmap, lambda f: torch.func.grad(f, (0, 1)):
        got = transform(functionalize(program))(*inputs())
        assert_close(got, transform(program)(*inputs()))


def test_on_the_lazy_backend(registered):
    programs = {n: PROGRAMS[n] for n in ("in place", "copy", "composite", "foreach")}
    assert isolated(lambda: faults(STACKS["lazy"], programs, inputs)) == {}


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_models_compile(registered, name):
    function, arguments = MODELS[name]()
    ours, eagers = faithful_copy(arguments), faithful_copy(arguments)
    got = STACKS["aot_eager"](function, ours)
    assert difference((got, ours), (function(*eagers), eagers)) is None


@pytest.mark.slow
def test_export_keeps_the_same_composites(aten_module, registered):
    def program(x, y):
        return torch.nn.functional.linear(x.square_(), y).add_(1).softmax(0)

    def exported():
        result = torch.export.export(Module(program), inputs()).run_decompositions({})
        return [str(op) for op in targets_in(result.graph_module)]

    def with_stock():
        registered.undo()
        return exported()

    ours = exported()
    assert ours == isolated(with_stock) and "aten.linear.default" in ours
