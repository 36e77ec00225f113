"""cond and its kin, with writes and views in their bodies."""

import pytest
import torch
from torch._higher_order_ops import map as map_items
from torch._higher_order_ops.scan import scan
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from harness.faults import impurities
from harness.releases import refused_before, skip_before
from harness.tensors import difference

higher_order = torch.ops.higher_order


@pytest.fixture
def remove():
    return "mutations_and_views"


def as_written(fn):
    """Without Dynamo, PyTorch runs these operators as plain Python."""

    def run(*args):
        with torch.compiler.set_stance("force_eager"):
            return fn(*args)

    return run


def inputs(sign=1, requires_grad=False):
    x = torch.arange(1.0, 7).view(3, 2) * sign / 7
    return x.requires_grad_(requires_grad), (x.detach() + 2).requires_grad_(
        requires_grad
    )


def bumped(x):
    y = x.clone()
    y[0].mul_(3)
    return y


class Python:
    """The meaning of each operator, which gives the gradients to compare with."""

    def cond(pred, if_true, if_false, operands):
        return if_true(*operands) if pred else if_false(*operands)

    def while_loop(goes_on, step, carry):
        while goes_on(*carry):
            carry = step(*carry)
        return carry

    def scan(combine, carry, xs):
        ys = []
        for x in xs:
            carry, y = combine(carry, x)
            ys.append(y)
        return carry, torch.stack(ys)

    def map(step, xs):
        return torch.stack([step(x) for x in xs])


class Operators:
    cond, while_loop, scan, map = torch.cond, torch.while_loop, scan, map_items


def branches(ops, x, w):
    y = x * 1
    y[1].add_(1)
    column = w.t()[0]

    def if_true(a):
        return {"a": bumped(a) * w, "b": a.sum() * w.detach().sum()}

    def if_false(a):
        return {"a": (a.t() * column).t().contiguous(), "b": y.max()}

    result = ops.cond(x.sum() > 0, if_true, if_false, (y,))
    result["a"].view(-1)[0].zero_()
    return result["a"] * result["b"]


def nested(ops, x, w):
    def inner(a):
        return ops.cond(a[0, 0] < -0.1, lambda: bumped(w) * a, lambda: a.cos(), ())

    return ops.cond(x.sum() > 0, lambda a: a * w, inner, (x,))


def loop(ops, x, w):
    limit = (x[0, 0] > 0) + 2
    start = torch.zeros((), dtype=torch.int64)
    step = lambda i, y: (i + 1, bumped(y).sin() * w)  # noqa: E731
    return ops.while_loop(lambda i, y: i < limit, step, (start, x))[1]


def scanned(ops, x, w):
    def combine(carry, row):
        return bumped(carry) * w[0] + row, (carry * row).view(2, 1).clone()

    carry, ys = ops.scan(combine, x[0] * 1, x)
    return ys.squeeze(2) * carry


def mapped(ops, x, w):
    return ops.map(lambda row: bumped(row) * w.t()[0, :2], x.t().contiguous().t())


PROGRAMS = [branches, nested, loop, scanned, mapped]


def with_gradients(program, ops):
    def run(x, w):
        result = program(ops, x, w)
        return result, torch.autograd.grad((result * result).sum(), (x, w))

    return run


def assert_pure(graph):
    for module in graph.modules():
        assert not impurities(module, "mutations_and_views")


def assert_agrees(candidate, reference, requires_grad=False):
    for sign in (1, -1):
        got, want = inputs(sign, requires_grad), inputs(sign, requires_grad)
        assert difference((candidate(*got), got), (reference(*want), want)) is None


def holds_operator(graph):
    kind = torch._ops.HigherOrderOperator
    return any(isinstance(node.target, kind) for node in graph.graph.nodes)


@pytest.mark.parametrize("program", PROGRAMS)
def test_called(functionalize, program):
    functional = functionalize(with_gradients(program, Operators))
    assert_agrees(functional, with_gradients(program, Python), requires_grad=True)


@pytest.mark.parametrize("mode", ["real", "fake", "symbolic"])
@pytest.mark.parametrize("program", PROGRAMS)
def test_traced(functionalize, program, mode):
    functional = functionalize(lambda x, w: program(Operators, x, w))
    graph = make_fx(functional, tracing_mode=mode)(*inputs())
    assert holds_operator(graph) != (program is scanned and mode == "real")
    assert_pure(graph)
    assert_agrees(graph, lambda x, w: program(Python, x, w))


@pytest.mark.parametrize("program", PROGRAMS)
def test_traced_with_gradients(functionalize, program):
    with refused_before("2.10", program is scanned):
        functional = functionalize(with_gradients(program, Operators))
        graph = make_fx(functional, tracing_mode="symbolic")(
            *inputs(requires_grad=True)
        )
        assert_pure(graph)
        with torch.no_grad():
            got = [graph(*inputs(sign)) for sign in (1, -1)]
        want = [
            with_gradients(program, Python)(*inputs(sign, True)) for sign in (1, -1)
        ]
        torch.testing.assert_close(got, want)


def written_by_a_branch(ops, x, w):
    row = w[1]
    result = ops.cond(
        x.sum() > 0, lambda a: a.add_(1) * 2, lambda a: a * row.mul_(2), (x,)
    )
    return result + w


def written_by_a_loop(ops, x, w):
    def step(i):
        w[0].add_(x[1])
        return (i + 1,)

    ops.while_loop(lambda i: i < 3, step, (torch.tensor(0),))
    return w * 1


def written_by_a_scan(ops, x, w):
    return ops.scan(lambda c, row: (c + w.mul_(2)[0], row * c), x[0].clone(), x)


@pytest.mark.parametrize(
    "program", [written_by_a_branch, written_by_a_loop, written_by_a_scan]
)
def test_body_writes_to_a_tensor_from_outside(functionalize, program):
    functional = functionalize(lambda x, w: program(Operators, x, w))
    graph = make_fx(functional, tracing_mode="symbolic")(*inputs())
    assert_pure(graph)
    for candidate in (functional, graph):
        assert_agrees(candidate, lambda x, w: program(Python, x, w))


def test_writes_that_no_graph_can_hold(functionalize):
    def through_an_alias(x, w):
        row = x[0]
        return torch.cond(w.sum() > 0, lambda: x.add_(1) * row, lambda: x * 1, ())

    def to_a_slice(x, w):
        return map_items(lambda row: row.add_(1) * 2, x)

    for program, name in ((through_an_alias, "cond"), (to_a_slice, "map_impl")):
        with pytest.raises(NotImplementedError, match=f"{name} cannot be .* writes to"):
            make_fx(functionalize(program), tracing_mode="fake")(*inputs())


def test_loop_that_never_runs_keeps_its_structure(agrees):
    def program(x, w):
        return torch.while_loop(
            lambda d: d["x"].sum() < 0, lambda d: ({"x": d["x"] + 1},), ({"x": x},)
        )

    agrees(program, inputs)


def test_cond_under_vmap(functionalize):
    def program(row):
        return torch.cond(row.sum() > 0.5, bumped, torch.cos, (row,))

    x = inputs()[0]
    want = torch.stack([bumped(row) if row.sum() > 0.5 else row.cos() for row in x])
    assert torch.equal(torch.vmap(functionalize(program))(x), want)
    assert torch.equal(functionalize(torch.vmap(program))(x), want)


def test_flex_attention(functionalize):
    def program(x, table):
        table[0].add_(1)

        def score_mod(score, batch, head, row, column):
            return score.clone().mul_(2) + table[column]

        query = x.view(1, 4, 2, 16).transpose(1, 2)
        return flex_attention(query, query.cos(), query, score_mod, causal)

    def make():
        return torch.arange(128.0).sin(), torch.arange(4.0)

    causal = create_block_mask(lambda b, h, q, k: q >= k, None, None, 4, 4, "cpu")
    functional = functionalize(program)
    graph = make_fx(functional)(*make())
    assert holds_operator(graph)
    assert_pure(graph)
    for candidate in (functional, graph):
        assert difference(candidate(*make()), as_written(program)(*make())) is None


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return bumped(x)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2


def test_operators_in_a_graph_of_dynamo(functionalize):
    skip_before("2.10", "a garbage collection clears a fake that cond's backward holds")
    region = torch.compiler.nested_compile_region(bumped)

    def program(x, w):
        y = torch.utils.checkpoint.checkpoint(bumped, x * w, use_reentrant=False)
        return branches(Operators, region(Doubled.apply(y)), w)

    def step(*args):
        (result,) = graphs[0](*args)
        return result, torch.autograd.grad(result.sum(), args)

    graphs, (x, w) = [], inputs(requires_grad=True)
    torch.compile(program, backend=lambda g, _: graphs.append(g) or g, fullgraph=True)(
        x, w
    )
    result = branches(Python, bumped(Doubled.apply(bumped(x * w))), w)
    want = result, torch.autograd.grad(result.sum(), (x, w))
    traced = make_fx(functionalize(step), tracing_mode="fake")(x, w)
    assert_pure(traced)
    torch.testing.assert_close(traced(*inputs()), want)
    torch.testing.assert_close(functionalize(step)(x, w), want)


def test_unknown_operator_is_refused_by_name(functionalize):
    class Mystery(torch._ops.HigherOrderOperator):
        def __call__(self, x):
            return super().__call__(x)

    mystery = Mystery("mystery")
    mystery.fallthrough(torch._C.DispatchKey.AutogradCPU)
    with pytest.raises(NotImplementedError, match="mystery cannot be functionalized"):
        functionalize(mystery)(torch.ones(1))


@pytest.mark.parametrize("fullgraph", [False, True])
def test_compiled_function_still_compiles_afterwards(functionalize, fullgraph):
    graphs = []

    def compiler(graph, examples):
        graphs.append(graph)
        return graph

    torch._dynamo.reset()
    compiled = torch.compile(bumped, backend=compiler, fullgraph=fullgraph)
    x = inputs()[0]
    for count in (0, 1):
        assert torch.equal(functionalize(compiled)(x), bumped(x))
        assert len(graphs) == count
        assert torch.equal(compiled(x), bumped(x))
        assert len(graphs) == 1


@pytest.mark.parametrize("mode", ["fake", "symbolic"])
def test_autocast_inside_a_traced_program(traces, mode):
    def program(x, w):
        with torch.autocast("cpu"):
            return torch.cond(x.sum() > 0, lambda: x @ w.t(), lambda: w @ x.t(), ()) @ x

    traces(program, inputs, tracing_mode=mode)
