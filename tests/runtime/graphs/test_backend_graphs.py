"""What a compiler gets from `backend`, and its options."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch.testing._internal.two_tensor import TwoTensor

from harness.graph_checks import calls_in, targets_in
from harness.implementations import MODES
from harness.releases import skip_before
from harness.tensors import difference, storage_id

aten = torch.ops.aten


def ramp(*shape):
    return torch.arange(1.0, torch.Size(shape).numel() + 1).view(shape).clone()


def test_a_compiler_can_run_its_examples(aten_module):
    def tracing(graph, example_inputs):
        assert all(type(example) is torch.Tensor for example in example_inputs)
        graph(*example_inputs)
        return graph

    x = ramp(3).requires_grad_()
    cache = ramp(3)
    compiled = torch.compile(
        lambda x, c: x * c.add_(1), backend=aten_module.backend(tracing)
    )
    compiled(x, cache).sum().backward()
    assert x.grad.tolist() == cache.tolist() == [2, 3, 4]


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_compiler_may_be_built_on_aot_autograd(aten_module, compiler, dynamic):
    inner = aot_autograd(fw_compiler=lambda *a: make_boxed_func(compiler(*a)))
    backend = aten_module.backend(inner, remove=compiler.remove)
    compiled = torch.compile(
        lambda x, w: x.t().mm(w)[0], backend=backend, dynamic=dynamic
    )
    w = ramp(3, 4).requires_grad_()
    compiled(ramp(3, 2), w).sum().backward()
    assert w.grad[:, 0].tolist() == [1, 3, 5]


@pytest.mark.parametrize("remove", MODES)
def test_symbolic_sizes_need_one_graph(agrees, compiler):
    def fn(x, count):
        x.view(-1).narrow(0, 1, count).add_(1)
        first, second = x.chunk(2, 1)
        second.mul_(first)
        return x.t().reshape(-1)[count:], x.shape[0] * count, None

    def use(fn):
        inputs = [ramp(rows, 2 * rows + 2) for rows in (3, 4, 5)]
        return [fn(x, count) for count, x in enumerate(inputs, 5)], inputs

    agrees(fn, use, dynamic=True)
    assert len(compiler.graphs) == 1


@pytest.mark.parametrize("name", ["eager", "aot_eager"])
def test_floats_that_vary(aten_module, name):
    def fn(a, b, factor):
        return F.dropout(a.mul_(factor), factor / 10, training=False) + b

    compiled = torch.compile(fn, backend=aten_module.backend(name), dynamic=True)
    for factor in (1.5, 2.5, 3.5):
        x, y = ramp(4), ramp(4)
        assert torch.equal(compiled(ramp(3), x[1:], factor), fn(ramp(3), x[1:], factor))
        assert torch.equal(compiled(x[:3], x[1:], factor), fn(y[:3], y[1:], factor))


@pytest.mark.skipif(
    torch.__version__.startswith("2.10."),
    reason="on 2.10, Dynamo fails on the slice before any backend sees it",
)
@pytest.mark.parametrize("remove", MODES)
def test_sizes_that_depend_on_data(agrees):
    skip_before("2.10", "the min-cut partitioner fails on the size of this slice")

    def fn(x, w):
        picked = (x * w)[x > 2]
        picked[:1].add_(1)
        return picked, picked[1:]

    def use(fn):
        w = ramp(5).requires_grad_()
        results = [fn(ramp(5) + shift, w) for shift in (0, 1)]
        sum(tail.sum() for _, tail in results).backward()
        return results, w.grad

    with torch._dynamo.config.patch(
        capture_dynamic_output_shape_ops=True, capture_scalar_outputs=True
    ):
        agrees(fn, use, fullgraph=True)


def test_random_operators_draw_eagers_numbers(agrees):
    def fn(x):
        x[0].uniform_()
        return x + torch.randn(3) * torch.tensor([1.0, 2.0, 3.0])

    agrees(fn, lambda fn: [fn(ramp(2, 3)), fn(ramp(2, 3)), torch.rand(1)])


def test_autocast_around_the_call(agrees):
    def fn(x):
        with torch.autocast("cpu", enabled=False):
            exact = x @ x
        return exact, x @ x

    agrees(fn, torch.autocast("cpu")(lambda fn: fn(ramp(2, 2) / 7)))


def test_nodes_point_at_the_users_lines(compile, compiler):
    class Block(nn.Module):
        def forward(self, x):
            x[0].mul_(x[1].exp())
            return x.unbind()[1].sin()

    compile(nn.Sequential(Block()))(ramp(64, 2).requires_grad_() * 1).sum().backward()
    lines = {}
    for node in (node for graph in compiler.graphs for node in calls_in(graph)):
        assert "test_backend_graphs.py" in node.stack_trace, node
        assert "Block" in str(node.meta["nn_module_stack"])
        lines.setdefault(str(node.target), node.stack_trace)
    assert "mul_" in lines["aten.select_scatter.default"]
    assert "sin()" in lines["aten.cos.default"]


def test_preserve_and_decompositions(compile, compiler):
    model = nn.Sequential(nn.Linear(3, 3), nn.SiLU(inplace=True))
    table = {aten.silu.default: lambda x: x.clone().mul_(x.sigmoid())}
    options = {"preserve": iter([aten.linear.default]), "decompositions": table}
    gradients = []
    for run in (model, compile(model, **options)):
        gradients.append(torch.autograd.grad(run(ramp(2, 3)).sum(), model.parameters()))
    assert difference(*gradients) is None
    targets = targets_in(compiler.graphs[0])
    assert {"aten.linear.default", "aten.sigmoid.default"} <= set(targets)
    assert "aten.silu.default" not in targets


def test_preserve_in_a_branch(agrees, compiler):
    def fn(x):
        return torch.cond(x.sum() > 0, lambda x: F.linear(x, x), torch.sin, (x,))

    agrees(fn, lambda fn: fn(ramp(2, 2)), preserve=[aten.linear])
    assert "aten.linear.default" in targets_in(compiler.graphs[0])


@pytest.mark.parametrize("remove", MODES)
def test_custom_operators_that_write_and_alias(agrees, whole_library):
    ops = torch.ops.whole

    def fn(cache, row):
        halves = ops.halves(cache)
        ops.store(cache, row, 1)
        ops.scale_(halves[0], 2.0)
        return halves

    def use(fn):
        cache = ramp(4, 2)
        halves = fn(cache, ramp(2))
        return halves, cache, storage_id(halves) == storage_id(cache)

    agrees(fn, use, libraries=[whole_library], fullgraph=True)


@torch.library.custom_op("whole_compliant::advance", mutates_args=["state"])
def advance(state: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    return state.add_(x).sum()


advance.register_fake(lambda state, x: x.new_empty(()))


def test_a_custom_op_that_writes_needs_no_library(agrees, export, same_effects):
    def fn(x):
        return advance(x[:, 1], x[:, 0]), x * 2

    agrees(fn, lambda fn: [fn(x := ramp(2, 2)), x], fullgraph=True)
    same_effects(export(fn, (ramp(2, 2),)).module(), fn, ramp(2, 2))


@pytest.mark.parametrize("dynamic", [False, True])
def test_inputs_of_a_wrapper_subclass(aten_module, dynamic):
    def fn(x, y):
        x[0].mul_(2)
        return x + y

    compiled = torch.compile(
        fn, backend=aten_module.backend("aot_eager"), dynamic=dynamic
    )
    x = TwoTensor(ramp(2, 2), -ramp(2, 2))
    assert compiled(x, ramp(2, 2)).b.tolist() == [[-1, -2], [0, 0]]
    assert x.a.tolist() == [[2, 4], [3, 4]]
    assert compiled(x, x.a).a.tolist() == [[8, 16], [6, 8]]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"remove": "views"}, ValueError, "remove="),
        ({"compiler": "inductr"}, Exception, "inductr"),
        ({"compiler": 3}, TypeError, "name of a torch.compile backend"),
        ({"preserve": [aten.reshape.default]}, ValueError, "reshape"),
        ({"libraries": ["ops"]}, TypeError, "libraries="),
    ],
)
def test_bad_options_are_refused_at_once(aten_module, arguments, error, message):
    with pytest.raises(error, match=message):
        aten_module.backend(**arguments)
