"""Graphs: what they hold for each kind of operator, how they grow, and symbolic shapes."""

import numpy
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from harness.faults import calls, impurities
from harness.isolation import isolated
from harness.models import MODELS, AsModule


def matrix(rows=4):
    return (torch.arange(rows * 4.0).view(rows, 4).clone(),)


def operators(graph):
    return " ".join(node.target._schema.name[6:] for node in calls(graph))


def out_variant(x):
    return torch.neg(x, out=x.clone())


def two_outs(x):
    values, indices = x.new_zeros(4), x.new_zeros(4, dtype=torch.int64)
    return tuple(torch.max(x, 0, out=(values, indices)))


def foreach(x):
    tensors = [x.sin(), x.cos()]
    torch._foreach_neg_(tensors)
    return tensors


def view(x):
    y = x.sin()
    y.t().neg_()
    return y


def piece(x):
    y = x.sin()
    y.split(2)[1].neg_()
    return y


def in_place_view(x):
    return x.sin().unsqueeze_(0).neg()


def composite(x):
    y = x.sin()
    y.narrow(0, 1, 2).square_()
    return y


def batch_norm(x):
    mean, variance = x.sum(0), x.amax(0)
    torch.native_batch_norm(x, None, None, mean, variance, True, 0.1, 1e-5)
    return mean


# With its views; "mutations_and_views" has `_copy` where this has `*`.
GRAPHS = {
    "in_place": (lambda x: x.add_(1), "add copy_"),
    "out": (out_variant, "clone neg"),
    "two_outs": (two_outs, "new_zeros new_zeros max"),
    "foreach": (foreach, "sin cos _foreach_neg"),
    "view": (view, "sin t* neg t*"),
    "piece": (piece, "sin split* neg slice_scatter"),
    "in_place_view": (in_place_view, "sin unsqueeze* neg"),
    "composite": (composite, "sin slice* pow slice_scatter"),
    "hidden": (batch_norm, "sum amax _native_batch_norm_legit_functional"),
    "returned_view": (lambda x: x.sin().view(-1), "sin view*"),
    "functional": (lambda x: x.sin() + x, "sin add"),
}


@pytest.mark.parametrize(("program", "expected"), GRAPHS.values(), ids=GRAPHS)
def test_expected_graph(traces, remove, program, expected):
    suffix = "" if remove == "mutations" else "_copy"
    assert operators(traces(program, matrix)) == expected.replace("*", suffix)


def unbound_rows(x):
    for row in x.unbind(0):
        row.add_(1)


def deep_view(x):
    deep = x.view(4, 8, 4).transpose(0, 1)[1:][2].t()[0]
    for _ in range(100):
        deep.add_(1)


def rows_by_index(x):
    for index in range(1, 32):
        x[index] = x[index - 1] * 2


@pytest.mark.parametrize("program", [unbound_rows, deep_view, rows_by_index])
def test_graphs_grow_linearly(traces, program):
    graph = traces(program, lambda: matrix(32))
    assert len(calls(graph)) <= 4 * len(calls(make_fx(program)(*matrix(32))))


def test_view_taken_again_is_written_back_once(traces, remove):
    def program(x):
        for _ in range(3):
            x[1][2:].neg_()

    suffix = "" if remove == "mutations" else "_copy"
    expected = "select* slice* neg neg neg slice_scatter select_scatter copy_"
    assert operators(traces(program, matrix)) == expected.replace("*", suffix)


def test_long_chain_of_views(agrees):
    def program(x):
        tail = x
        for _ in range(1500):
            tail = tail[1:]
        tail.neg_()

    agrees(program, lambda: (torch.arange(1502.0),))


def many_shapes(x):
    y = x.t().sin()
    y[1:].mul_(2)
    y.reshape(-1)[::2] = 0
    y.unsqueeze(0).expand(2, -1, -1)[1, 0].add_(1)
    x.view(-1, 2).split(1, dim=1)[1].neg_()
    x[:, :2].unfold(0, 1, 2).add_(3)
    return torch.cumsum(y, 1, out=x.new_empty(0)), x.diagonal().clone()


@pytest.mark.parametrize("tracing_mode", ["real", "fake"])
def test_tracing_modes(traces, tracing_mode):
    traces(many_shapes, lambda: matrix(5), tracing_mode=tracing_mode)


def test_symbolic_graph_serves_other_sizes(traces):
    traces(many_shapes, lambda: matrix(5), lambda: matrix(7), tracing_mode="symbolic")


def test_sizes_that_depend_on_data(traces):
    def program(x):
        chosen = x[x > 5].mul_(2)
        chosen.unsqueeze(0).add_(1)
        return chosen.sum()

    traces(program, matrix, lambda: matrix(6), tracing_mode="symbolic")


def test_backward_outside_is_traced_from_the_inputs(functionalize):
    def gradient(fn):
        return lambda x: torch.autograd.grad(fn(x).sum(), x)[0]

    def program(x):
        return (x.t() @ x).exp_()[1:] * x[0]

    graph = make_fx(gradient(functionalize(program)))(
        torch.rand(4, 4, requires_grad=True)
    )
    x = torch.rand(4, 4, requires_grad=True)
    torch.testing.assert_close(graph(x), gradient(program)(x))


def test_graph_does_not_write_to_its_constants(traces):
    traces(lambda x: torch.from_numpy(numpy.ones((4, 4), "f")).add_(x), matrix)


@pytest.mark.filterwarnings("error:NotImplemented should not")
def test_export_records_below_the_pass(functionalize, remove):
    exported = torch.export.export(AsModule(functionalize(many_shapes)), matrix(5))
    assert not impurities(exported.graph_module, remove)
    torch.testing.assert_close(exported.module()(*matrix(5)), many_shapes(*matrix(5)))


def test_tracing_inside_is_refused(functionalize):
    with pytest.raises(NotImplementedError, match="make_fx inside"):
        functionalize(make_fx(piece))(*matrix())


def test_lazy_tensors(functionalize):
    import torch._lazy.ts_backend

    def run():
        torch._lazy.ts_backend.init()
        (want,) = matrix()
        got = want.to("lazy")
        results = functionalize(many_shapes)(got)
        torch.testing.assert_close([r.cpu() for r in results], many_shapes(want))
        return torch.equal(got.cpu(), want)

    assert isolated(run) is True


def test_lazy_inputs_that_alias_or_move(functionalize):
    import torch._lazy.ts_backend

    def program(whole, row, turned, grown):
        column = whole[:, 0]
        before = column.clone()
        row.add_(1)
        column.mul_(2)
        turned[0].zero_()
        turned.t_()[0].add_(5)
        grown.resize_(13).fill_(3)
        return before + column + row[0]

    def results(fn, device):
        base, *others = (torch.arange(12.0).view(3, 4).to(device) for _ in range(3))
        alias = others[0].detach()
        result = fn(base[:], base[1], *others)
        return [tensor.cpu() for tensor in (result, base, alias, *others)]

    def run():
        torch._lazy.ts_backend.init()
        got = results(functionalize(program), "lazy")
        torch.testing.assert_close(got, results(program, "cpu"))
        shared = torch.ones(2).to("lazy")
        with pytest.raises(NotImplementedError, match="grows"):
            functionalize(lambda x: x.resize_(3))(shared[:])

    isolated(run)


def test_growing_a_symbolic_input_raises_what_it_does_without_the_pass(functionalize):
    def program(x):
        return x.resize_(0).resize_(20).fill_(1)

    for fn in program, functionalize(program):
        with pytest.raises(RuntimeError, match="modify sizes"):
            make_fx(fn, tracing_mode="symbolic")(torch.ones(2, 3, 2))


@pytest.mark.parametrize("name", MODELS)
def test_real_models(agrees, traces, name):
    fn = MODELS[name]().fn
    agrees(fn, lambda: MODELS[name]().inputs)
    traces(fn, lambda: MODELS[name]().inputs)


@pytest.mark.parametrize("remove", ["mutations_and_views"])
@pytest.mark.parametrize("name", MODELS)
def test_real_models_with_any_batch_size(traces, name):
    fn = MODELS[name]().fn
    batches = (lambda: MODELS[name](7).inputs), (lambda: MODELS[name](9).inputs)
    traces(fn, *batches, tracing_mode="symbolic")


def test_the_gradient_of_a_graph_that_fills_a_complex_row(aten_module, remove):
    def program(x):
        x[0].fill_(1)
        return (x * x).real.sum()

    leaf = torch.randn(3, 4, dtype=torch.complex64, requires_grad=True)
    graph = make_fx(aten_module.functionalize(program, remove=remove))(leaf.clone())
    got, want = (torch.autograd.grad(f(leaf.clone()), leaf) for f in (graph, program))
    torch.testing.assert_close(got, want)
