"""register() in a module that holds aten: its mutations under compilers and on lazy devices."""

import pytest
import torch
from torch._functorch.aot_autograd import aot_function

from harness.custom_shapes import inputs
from harness.custom_stacks import STACKS, Module, faults, targets_in
from harness.isolation import isolated
from harness.models import MODELS
from harness.tensors import difference, faithful_copy


def foreach_on_one_base(x, y):
    torch._foreach_add_([x[:3], x[1:]], [y[:3], y[1:]])


PROGRAMS = {
    "in place": lambda x, y: x[1].add_(y[0], alpha=2).mul_(3),
    "copy": lambda x, y: x[:, 1].copy_(y[:, 0].double()),
    "composite": lambda x, y: x.square_().true_divide_(2),
    "foreach": foreach_on_one_base,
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


def test_on_the_lazy_backend(registered):
    assert isolated(lambda: faults(STACKS["lazy"], PROGRAMS, inputs)) == {}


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


def test_the_graph_is_pytorchs_wherever_that_is_right(aten_module):
    def program(x, y):
        x[0] = y[1].double()
        torch._foreach_mul_([x[0], x[1]], 2)
        with torch.no_grad():
            torch._foreach_add_([x[2], x[3]], 2)
        torch.amax(x.relu_(), 0, out=y[0])
        return torch.add(x, 1, out=x.new_empty(0))

    def graphs():
        found = []
        aot_function(program, lambda graph, _: (found.append(graph.code), graph)[1])(
            *inputs()
        )
        return found

    def run():
        with aten_module.register() as registration:
            ours = graphs()
            registration.undo()
            return ours, graphs()

    ours, pytorchs = isolated(run)
    assert ours == pytorchs
