"""`reinplace` in the bodies of control flow."""

import copy

import pytest
import torch
from torch._higher_order_ops.map import map as map_items
from torch._higher_order_ops.scan import scan
from torch.fx.experimental.proxy_tensor import make_fx

from harness.models import AsModule
from harness.reinplacing import assert_same, calls, copies_in, ramp, reasons, reloaded
from harness.releases import skip_before


@pytest.fixture(autouse=True)
def _recent():
    skip_before("2.13", "control flow may not write to its operands")


def with_row(state, row):
    state = state.clone()
    state[1] += row
    return state


def loop(state, row, rounds=3, step=with_row):
    def body(count, state):
        return count + 1, step(state, row)

    start = torch.tensor(0), state
    return torch.while_loop(lambda count, _: count < rounds, body, start)[1]


def only_state(state, row):
    state.copy_(loop(state, row))


def no_rounds(state, row):
    state.copy_(loop(state, row, 0))


def nested(state, row):
    def step(state, row):
        return torch.cond(row[0] > 0, with_row, lambda s, _: s.clone(), (state, row))

    state.copy_(loop(state, row, step=step))


def two_halves(state, row):
    def body(halves, row):
        first, second = (with_row(half, row) for half in halves)
        return (first, second), first[1] - second[0]

    (first, second), rows = scan(
        body, (state[:4].clone(), state[4:].clone()), row[None]
    )
    state[:4], state[4:] = first, second
    return rows


def exported(function, *inputs):
    return torch.export.export(AsModule(function), inputs).run_decompositions({})


@pytest.mark.parametrize(
    "function",
    [
        two_halves,
        only_state,
        *(pytest.param(f, marks=pytest.mark.long) for f in (no_rounds, nested)),
    ],
)
def test_state_is_written(aten_module, function):
    inputs = ramp(8, 3), ramp(3)
    result = aten_module.reinplace(exported(function, *inputs))
    assert not copies_in(result)
    module = reloaded(result).module()
    module.graph.eliminate_dead_code()
    module.recompile()
    assert_same(module, function, inputs)
    assert_same(aten_module.export(result).module(), function, inputs)


def test_state_that_is_still_needed_is_copied_once(aten_module):
    inputs = ramp(8, 3), ramp(3)
    program = exported(lambda state, row: loop(state, row), *inputs)
    result = aten_module.reinplace(program)
    assert copies_in(result) == ["clone"]
    assert any("does not write to" in why for why in reasons(result).values())
    assert_same(result.module(), loop, inputs)
    assert not copies_in(aten_module.reinplace(program, donate=[0]))


def test_body_that_reads_all_of_the_old_state(aten_module):
    def step(state, row):
        return torch.select_scatter(with_row(state, row), state.sum(0), 0, 0)

    def function(state, row):
        state.copy_(loop(state, row, step=step))

    inputs = ramp(8, 3), ramp(3)
    result = aten_module.reinplace(exported(function, *inputs))
    assert "does not compute the new state" in reasons(result)["while_loop"]
    assert_same(result.module(), function, inputs)


def test_values_inside_a_body(aten_module):
    def function(rows):
        return map_items(lambda row: with_row(row * 2, 1), rows)

    rows = ramp(3, 4, 2)
    result = aten_module.reinplace(exported(function, rows))
    assert not copies_in(result)
    assert_same(result.module(), function, [rows])


@pytest.mark.parametrize("copied", [lambda m: m, copy.deepcopy, copy.copy])
def test_module_falls_back_on_the_old_bodies(aten_module, copied):
    def function(state, row):
        state.copy_(torch.cond(row[0] > 0, with_row, with_row, (state, row)))
        return row * 2

    pure = aten_module.functionalize(function)
    graph = make_fx(pure, tracing_mode="fake")(ramp(8, 3), ramp(3))
    result = aten_module.reinplace(graph)
    assert not copies_in(result)
    assert_same(result, function, (ramp(8, 3), ramp(3)))
    result = copied(result)
    ours, theirs = ramp(8, 3), ramp(8, 3)
    assert torch.equal(result(ours, ours[1]), graph(theirs, theirs[1]))
    assert torch.equal(ours, theirs)


class Trained(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(ramp(3))

    def forward(self, state, row):
        return loop(state, row * self.weight).square().sum()


def test_gradient_through_a_loop_is_kept_or_refused(aten_module):
    model, inputs = Trained(), (ramp(8, 3), ramp(3))
    program = torch.export.export(model, inputs).run_decompositions({})
    kept = aten_module.reinplace(program)
    assert "torch.no_grad()" in reasons(kept)["while_loop"]
    module = kept.module()
    (got,) = torch.autograd.grad(module(*inputs), module.weight)
    torch.testing.assert_close(
        got, torch.autograd.grad(model(*inputs), model.weight)[0]
    )
    with torch.no_grad():
        module = aten_module.reinplace(program).module()
        assert not calls(module)["select_scatter"]
        torch.testing.assert_close(module(*inputs), model(*inputs))
    with pytest.raises(AssertionError, match="autograd cannot follow"):
        module(*inputs)


def test_input_that_comes_to_require_grad_is_refused(aten_module):
    module = aten_module.reinplace(exported(only_state, ramp(8, 3), ramp(3))).module()
    with pytest.raises(AssertionError, match="requires grad"):
        module(ramp(8, 3), ramp(3).requires_grad_())
