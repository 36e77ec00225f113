"""`reinplace` on a GraphModule: what goes in place, what must not, and the check of a call."""

import copy
import pickle

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from harness import reinplaced_programs, stateful_steps
from harness.implementations import MODES
from harness.reinplacing import (
    assert_same,
    calls,
    copies_in,
    decode,
    decode_inputs,
    layouts,
    ramp,
    reasons,
)
from harness.releases import skip_before

aten = torch.ops.aten


@pytest.fixture
def both(aten_module, remove):
    """The functional graph and the re-inplaced one, which agree on these inputs."""

    def both(function, *inputs, tracing_mode="real"):
        pure = aten_module.functionalize(function, remove=remove)
        graph = make_fx(pure, tracing_mode=tracing_mode)(*copy.deepcopy(inputs))
        result = aten_module.reinplace(graph)
        assert_same(result, graph, inputs)
        return graph, result

    return both


@pytest.fixture
def plain(aten_module):
    """The same, for a function that is traced as it is written."""

    def plain(function, *inputs):
        graph = make_fx(function)(*copy.deepcopy(inputs))
        result = aten_module.reinplace(graph)
        assert_same(result, graph, inputs)
        return graph, result

    return plain


@pytest.mark.parametrize("tracing_mode", ["real", "fake", "symbolic"])
def test_decode_step_copies_only_the_token(both, tracing_mode):
    _, result = both(decode, *decode_inputs(), tracing_mode=tracing_mode)
    assert not copies_in(result)
    assert calls(result)["copy_"] == 4
    assert result.check.passes(result, decode_inputs())
    if tracing_mode == "symbolic":
        assert result.check.passes(result, decode_inputs(length=11))
        assert_same(result, decode, decode_inputs(length=11))


@pytest.mark.parametrize("remove", MODES)
def test_stock_graph(aten_module, remove):
    graph = make_fx(torch.func.functionalize(lambda c, x: decode(c, x), remove=remove))
    result = aten_module.reinplace(graph(*decode_inputs()))
    assert not copies_in(result)
    assert_same(result, decode, decode_inputs())


def test_argument_is_untouched(aten_module):
    pure = aten_module.functionalize(decode, remove="mutations_and_views")
    graph = make_fx(pure, tracing_mode="symbolic")(*decode_inputs())
    sizes = next(iter(graph.graph.nodes)).meta["val"].fake_mode.shape_env

    def state():
        metas = [(node, dict(node.meta)) for node in graph.graph.nodes]
        facts = [(node, key, id(meta[key])) for node, meta in metas for key in meta]
        return graph.code, str(graph.graph), facts, len(sizes.guards)

    before = state()
    assert isinstance(aten_module.reinplace(graph), torch.fx.GraphModule)
    assert state() == before


def long_lived_views(x, y):
    keys, values = x[0], x[1]
    for row in range(2):
        keys[row, 1] = y[0, 0, 0]
        values[row, 1] = y[0, 1, 0]


def through_reshapes(x, y):
    x.transpose(0, 2).unsqueeze(0)[0, 1].mul_(2)
    x.view(-1)[3:7].add_(1)


def pieces(x, y):
    for piece in (*x.unbind(1), *x.split([1, 3], 2)):
        piece.add_(1)


IN_PLACE = {
    "chain": lambda x, y: x.add_(y).relu_().mul_(2),
    "itself": lambda x, y: x.mul_(x),
    "disjoint operand": lambda x, y: x[0].add_(x[1]),
    "index_put": lambda x, y: x[1].index_put_((torch.tensor([0, 2]),), y[0, 0]),
    "diagonal": lambda x, y: x[0].diagonal().zero_(),
    "foreach": lambda x, y: torch._foreach_mul_([x, y], 2),
    "random": lambda x, y: x.uniform_(),
    "detach": lambda x, y: x.detach()[0].add_(1),
    "long-lived views": long_lived_views,
    "reshapes": through_reshapes,
    "pieces": pieces,
}


@pytest.mark.parametrize("name", IN_PLACE)
@pytest.mark.parametrize("remove", MODES)
def test_goes_in_place(both, name):
    def function(x, y):
        IN_PLACE[name](x, y)

    _, result = both(function, ramp(2, 3, 4), ramp(2, 3, 4))
    assert not [name for name in copies_in(result) if name != "lift_fresh_copy"]
    assert calls(result)["copy_"] == (4 if name == "long-lived views" else 0)


def test_small_old_value_is_saved_and_the_rest_goes_in_place(both):
    def swap(x):
        old = x[0].clone()
        x[0] = x[1]
        x[1] = old

    _, result = both(swap, ramp(8, 4))
    assert copies_in(result) == ["clone"]
    (reason,) = reasons(result).values()
    assert "is read later" in reason


KEPT = {
    "read later": (
        lambda x: (t := x * 2, t + 1, t * 3)[1:],
        "add",
        "read later, by mul_1",
    ),
    "returned": (lambda x: (t := x * 2, t + 1), "add", "is returned"),
    "input": (lambda x: x + 1, "add", "does not write to"),
    "promotes": (lambda x: x.int() + 0.5, "add", "another shape or dtype"),
    "broadcasts": (lambda x: x[0].neg() + x, "add", "another shape or dtype"),
    "expanded": (
        lambda x: (x[0].neg().expand(4, 4) + x).sum(),
        "add",
        "may share memory",
    ),
    "overlaps": (lambda x: (t := x * 2) + t.t(), "add", "overlaps what it writes"),
    "shifted": (lambda x: ((t := x * 2)[1:] + t[:-1]).sum(), "add", "overlaps"),
    "not pointwise": (lambda x: torch.addmm(t := x * 2, t, t), "addmm", "overlaps"),
}


@pytest.mark.parametrize("name", KEPT)
def test_says_why_a_copy_stays(plain, name):
    function, node, why = KEPT[name]
    assert why in reasons(plain(function, ramp(4, 4))[1])[node]


RESULTS = {
    "copy of an input": lambda x: aten.view_copy(x, [-1]),
    "clone": lambda x: x.clone(),
    "two copies": lambda x: (aten.alias_copy(t := x * 2), aten.t_copy(t), t),
    "views of one copy": lambda x: ((t := aten.t_copy(x))[0], t, t.view(-1)),
    "strides of a product": lambda x: aten.t_copy(x) * 2,
    "view that needs strides": lambda x: aten.t_copy(x).view(-1).sum(),
    "window of a copy": lambda x: aten.slice_copy(x, 0, 1).as_strided([2], [1], 1) * 1,
    "window past its base": lambda x: ((t := x * 2)[1:] + 1, t[0].as_strided([9], [1])),
    "random in memory order": lambda x: aten.uniform(aten.t_copy(x * 2)) * 1,
    "hidden view": lambda x: (aten._unsafe_view(t := x * 2, [-1]) + 1, t.sum()),
    "new value of an input": lambda x: (x.copy_(new := x + 1), new)[1],
    "view that sees a write": lambda x: (row := x[0], x.copy_(x + 1), row * 2)[2],
    "copy that does not": lambda x: (t := aten.t_copy(x), x.copy_(x + 1), t * 2)[2],
    "transposed onto itself": lambda x: x.copy_(aten.t_copy(x)),
    "mutation of a copy": lambda x: aten.t_copy(x).add_(1),
}


@pytest.mark.parametrize("name", RESULTS)
def test_values_strides_and_aliases_stay(plain, name):
    plain(RESULTS[name], ramp(4, 4))


def test_one_row_is_copied_to_another_of_an_input_that_changes_shape(aten_module):
    def function(x):
        x.unsqueeze_(0)[0, 1].copy_(x[0, 0])

    graph = make_fx(aten_module.functionalize(function))(ramp(2, 2))
    assert_same(aten_module.reinplace(graph), function, [ramp(2, 2)])


def test_a_window_of_a_conjugate_still_aliases_the_input(plain):
    plain(lambda x: x.conj()[1:].as_strided((2,), (2,)), ramp(4) * 1j)


def test_dimensions_around_one_of_size_one_are_not_merged(aten_module):
    def function(x):
        return aten.view_copy(x, [1, 4]) * 2

    x = ramp(1, 2, 1, 3)[..., :2]
    assert torch.equal(aten_module.reinplace(make_fx(function)(x))(x), function(x))


def test_parameters_and_constants_are_not_written(aten_module):
    class Scaled(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(ramp(4), requires_grad=False)
            self.register_buffer("count", torch.zeros(4))

        def forward(self, x):
            self.count += 1
            return (self.weight + 1) * (
                torch.tensor([1.0, 2, 3, 4]).mul_(2) + self.count
            )

    model = Scaled()
    graph = make_fx(aten_module.functionalize(model, remove="mutations_and_views"))(
        ramp(4)
    )
    result = aten_module.reinplace(graph)
    for count in (2, 3):
        assert torch.equal(result(ramp(4)), (ramp(4) + 1) * (2 * ramp(4) + count))
    assert torch.equal(model.weight, ramp(4))
    assert calls(result)["copy_"] == 0


def two_inputs(x, y):
    x.add_(1)
    return y * 2


CALLS = {
    "same": lambda b: (b[:4], b[:4]),
    "overlapping": lambda b: (b[:4], b[2:6]),
    "on one array": lambda b: (b[:4], torch.from_numpy(b.numpy()[2:6])),
    "strided": lambda b: (b[::2], ramp(4)),
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("copied", [lambda m: m, copy.copy, copy.deepcopy, "pickle"])
@pytest.mark.parametrize("remove", MODES)
def test_other_inputs_than_traced_get_the_functional_result(both, name, copied):
    graph, result = both(two_inputs, ramp(4), ramp(4))
    result = (
        pickle.loads(pickle.dumps(result)) if copied == "pickle" else copied(result)
    )
    assert calls(result)["add_"] == 1
    ours, theirs = ramp(8), ramp(8)
    assert torch.equal(result(*CALLS[name](ours)), graph(*CALLS[name](theirs)))
    assert torch.equal(ours, theirs)


@pytest.mark.parametrize("tracing_mode", ["real", "symbolic"])
def test_other_sizes_than_traced_get_the_functional_result(both, tracing_mode):
    def function(x, y):
        return aten.slice(x * 2, 0, 0, 4) + y

    graph, result = both(function, ramp(4, 3), ramp(4, 3), tracing_mode=tracing_mode)
    assert calls(result)["add_"] == 1
    for inputs in (ramp(6, 3), ramp(4, 3)), (ramp(4, 1), ramp(4, 3)):
        assert_same(result, graph, inputs)


def test_under_compile_and_vmap(both):
    graph, result = both(two_inputs, ramp(4), ramp(4))
    compiled = torch.compile(result, backend="eager", fullgraph=True)
    assert_same(compiled, graph, (ramp(4), ramp(4)))
    assert_same(torch.vmap(result), torch.vmap(graph), (ramp(2, 4), ramp(2, 4)))


def test_disjoint_parts_of_one_storage_run_in_place(both):
    _, result = both(two_inputs, ramp(4), ramp(4))
    assert result.check.passes(result, ramp(8).chunk(2))


@pytest.mark.parametrize("remove", MODES)
def test_inputs_that_overlap_when_traced(both):
    def function(x, y):
        x.add_(1)
        y.mul_(2)
        return x + y

    for tracing_mode in ("real", "fake"):
        base = ramp(6)
        both(function, base[:4], base[2:], tracing_mode=tracing_mode)


def test_containers_and_keywords(both):
    def function(state, x):
        state["total"].add_(x)
        return {"twice": state["total"] * 2}

    _, result = both(function, {"total": ramp(3)}, ramp(3))
    assert calls(result)["add_"] == 1
    assert torch.equal(result({"total": ramp(3)}, x=ramp(3))["twice"], 4 * ramp(3))


def saves_values(x):
    y = (x * 2 + 1).sin().exp() * 3
    z = torch.select_scatter(y, y[0] * y[1], 0, 2)
    return torch.select_scatter(z, z[1].detach() + 1, 0, 1).tanh() + 1


@pytest.mark.parametrize("traced_with_grad", [True, False])
def test_gradients(aten_module, traced_with_grad):
    graph = make_fx(saves_values)(ramp(3, 2).requires_grad_(traced_with_grad))
    result = aten_module.reinplace(graph)
    x = (ramp(3, 2) / 7).requires_grad_()
    assert result.check.passes(result, [x]) == traced_with_grad
    assert calls(result)["add_"] >= 1
    got, want = (torch.autograd.grad(each(x).sum(), x) for each in (result, graph))
    torch.testing.assert_close(got, want)


@pytest.mark.parametrize("remove", MODES)
def test_backward_through_a_cache(both):
    cache, x = decode_inputs()
    graph, result = both(decode, cache, x.requires_grad_())
    assert not copies_in(result)
    got, want = (
        torch.autograd.grad(f(cache.clone(), x).sum(), x) for f in (result, graph)
    )
    torch.testing.assert_close(got, want)


def test_autocast_at_the_call(plain):
    graph, result = plain(lambda x: x @ x + x, ramp(4, 4))
    with torch.autocast("cpu"):
        assert_same(result, graph, [ramp(4, 4)])


def test_branches_keep_their_operands(aten_module):
    skip_before("2.10", "cond refuses branches whose strides differ")

    def function(x, flag):
        t = x * 2
        chosen = torch.cond(flag, lambda a: a + 1, lambda a: a.t().clone().t(), (t,))
        return chosen + (t + 1).sum()

    graph = make_fx(function)(ramp(3, 1), torch.tensor(True))
    result = aten_module.reinplace(graph)
    assert calls(result)["add_"] == 2
    for flag in (True, False):
        assert_same(result, graph, [ramp(3, 1), torch.tensor(flag)])


def test_many_rows_copy_the_base_once_at_most(both):
    def function(x):
        for row in x.unbind():
            row.add_(1)

    _, result = both(function, ramp(150, 2))
    assert len(copies_in(result)) <= 1


def test_a_graph_is_edited(aten_module):
    module = make_fx(aten_module.functionalize(decode))(*decode_inputs())
    graph, inputs = module.graph, module.graph.find_nodes(op="placeholder")
    assert aten_module.reinplace(graph) is graph
    assert graph.find_nodes(op="placeholder") == inputs
    graph.lint()
    assert not copies_in(module)
    assert_same(module, decode, decode_inputs())


def test_a_graph_without_a_module(aten_module):
    graph = copy.deepcopy(
        make_fx(aten_module.functionalize(decode))(*decode_inputs()).graph
    )
    graph.owning_module = None
    module = torch.fx.GraphModule({}, aten_module.reinplace(graph))
    assert not copies_in(module)
    assert_same(module, decode, decode_inputs())


def new_values(x, y, z):
    return torch.select_scatter(x, y, 0, 1), y + 1, z * 2


def test_donated_inputs_hold_the_results(aten_module):
    inputs = ramp(4, 3), ramp(3), ramp(2)
    graph = make_fx(new_values)(*inputs)
    given = copy.deepcopy(inputs)
    results = aten_module.reinplace(graph, donate=[0, 2])(*given)
    torch.testing.assert_close(results, graph(*inputs))
    reused = [a.data_ptr() == b.data_ptr() for a, b in zip(results, given, strict=True)]
    assert reused == [True, False, True]
    assert torch.equal(given[1], inputs[1])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x + 1, x),
        lambda x: (x + 1, x[0]),
        lambda x: (x.clone(), x.clone(), x),
        lambda x: (x + 1, x * 2),
        lambda x: (x[0] + 1, x[1] + 1),
    ],
)
def test_donated_input_that_is_still_needed(aten_module, function):
    result = aten_module.reinplace(make_fx(function)(ramp(4, 3)), donate=[0])
    got, want = result(ramp(4, 3)), function(ramp(4, 3))
    torch.testing.assert_close(got, want)
    assert layouts(got) == layouts(want)


def test_donated_input_that_another_one_overlaps_or_requires_grad(aten_module):
    graph = make_fx(new_values)(ramp(4, 3), ramp(3), ramp(2))
    result, x = aten_module.reinplace(graph, donate=[0]), ramp(4, 3)
    result(x, x[0], x[1, :2])
    assert torch.equal(x, ramp(4, 3))
    result(x.requires_grad_(), ramp(3), ramp(2))[0].sum().backward()
    assert x.grad.sum() == 9


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1)])
def test_one_graph_for_each_layer_of_a_pool(aten_module, order, dynamic):
    def function(layer, x, slots):
        stateful_steps.store(layer[0], x, slots)
        stateful_steps.store(layer[1], -x, slots)

    def compiler(graph):
        result = aten_module.reinplace(graph)
        assert not copies_in(result)
        return result

    ours, eager = ramp(3, 2, 4, 5), ramp(3, 2, 4, 5)
    compiled = stateful_steps.over_aot_autograd(function, compiler, dynamic)
    for each, pool in (compiled, ours), (function, eager):
        for layer in order:
            each(pool[layer].detach(), ramp(1, 5) + layer, torch.tensor([2]))
    assert torch.equal(ours, eager)


def test_bad_arguments(aten_module):
    with pytest.raises(
        TypeError, match="GraphModule or an ExportedProgram, not function"
    ):
        aten_module.reinplace(decode)
    with pytest.raises(ValueError, match="Trace it again with make_fx"):
        aten_module.reinplace(torch.fx.symbolic_trace(lambda x: x + 1))
    graph = make_fx(lambda x, n: x + n, tracing_mode="symbolic")(ramp(2), 3)
    for donate, message in ([2], "2 inputs"), ([-1], "2 inputs"), ([1], "no tensor"):
        with pytest.raises(ValueError, match=message):
            aten_module.reinplace(graph, donate=donate)
    with pytest.raises(TypeError, match="list of positions"):
        aten_module.reinplace(graph, donate=0)


@pytest.mark.parametrize(
    ("source", "count"), [("real", 25), ("stock", 8), ("symbolic", 2)]
)
def test_random_programs(aten_module, source, count):
    tally, faults = reinplaced_programs.sweep(aten_module, range(count), [source])
    assert not faults, "\n".join(text for _, text in faults)
    assert tally[f"{source}: graphs"] >= count
