"""Variations of each kind of fault in which two features meet, held to eager.

A case is the body of a function of `x`. Its last statement is what it returns.
"""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

from harness.implementations import MODES
from harness.releases import skip_before
from harness.scenarios import ramp
from harness.tensors import describe, difference

pytestmark = pytest.mark.slow


def function(body):
    *statements, result = body.split("; ")
    lines = ["def program(x):", *statements, f"return {result}"]
    names = {"torch": torch, "F": F, "ramp": ramp}
    exec("\n    ".join(lines), names)
    return names["program"]


def bodies(pattern, *choices):
    return [pattern.format(*each) for each in itertools.product(*choices)]


@pytest.fixture
def faults(loaded):
    """`observe(fn, is_functional)` runs once in eager, and once in each mode."""

    def fault(body, observe, remove):
        fn = function(body)
        functional = torch.func.functionalize(fn, remove=remove)
        want = observe(fn, False)
        try:
            return difference(observe(lambda x: functional(x), True), want)
        except Exception as error:
            return describe(error)

    def faults(cases, observe, modes=MODES):
        runs = list(itertools.product(cases, modes))
        found = loaded(lambda: [fault(body, observe, mode) for body, mode in runs])
        return {run: text for run, text in zip(runs, found, strict=True) if text}

    return faults


def loss(result):
    return (result * ramp(*result.shape)).real.sum()


def by_autograd(fn, x):
    result = fn(x.requires_grad_() * 1)
    return result, torch.autograd.grad(loss(result), x)


DERIVATIVES = {
    "autograd": by_autograd,
    "grad": lambda fn, x: torch.func.grad(lambda x: loss(fn(x * 1)))(x),
    "jvp": lambda fn, x: torch.func.jvp(
        lambda x: fn(x * 1), (x,), (torch.ones_like(x),)
    ),
    "vmap": lambda fn, x: by_autograd(torch.vmap(fn), torch.stack([x, x + 1])),
}
WRITES = [
    "y[1].neg_()",
    "y[:, -1] = x[0, 0]",
    "y.narrow(1, 0, 1).zero_()",
    "y.detach()[0].fill_(2)",
    "y.detach().mul_(2); y = y + y.detach()",
    "alias = y.detach(); alias.sub_(x); x[0].neg_(); y = alias * 2 + y",
    "y = torch.zeros_like(x); y.detach().add_(x); y = y + y.detach() + x",
    "y.mul_(x)",
    "y[None].mul_(2); torch.zeros_like(y)",
    "row = y[0]; y.mul_(x); torch.full_like(row, 2); y = y + row",
]


@pytest.mark.parametrize("derivative", DERIVATIVES)
@pytest.mark.parametrize("factor", [1, 1 + 2j], ids=["real", "complex"])
def test_derivatives_of_writes(faults, derivative, factor):
    def observe(fn, _):
        return DERIVATIVES[derivative](fn, ramp(2, 2) * factor)

    assert faults(bodies("y = x * 3; {}; y * 2", WRITES), observe) == {}


@pytest.mark.parametrize("derivative", ["autograd", "grad", "jvp"])
def test_unrecorded_writes_over_infinity(faults, derivative):
    writes = [
        "with torch.no_grad(): y.clamp_(-1, 1)",
        "with torch.no_grad(): torch._foreach_zero_([y])",
        "with torch.no_grad(): y.transpose_(0, 0)",
        "y.detach().fill_(2)",
        "y.view(torch.int32).bitwise_and_(-2)",
        "y[0].view(torch.uint8).zero_()",
    ]

    def observe(fn, _):
        return DERIVATIVES[derivative](fn, torch.tensor([[torch.inf, 1], [2, 3]]))

    assert faults(bodies("y = {}; {}; y * 2", ["x", "x * 1"], writes), observe) == {}


def test_derivatives_of_foreach_and_in_place_views(faults):
    calls = ["zero_([v])", "mul_([v], 3.0)", "add_([v], [v * 2])", "exp_([v])"]
    views = ["unsqueeze_(0)", "t_()", "as_strided_((3,), (1,), 1)"]
    cases = [
        *bodies("v = {}; torch._foreach_{}; v + x.sum()", ["x", "x[1]"], calls),
        *bodies("x.{}; x * x", views),
    ]
    assert faults(cases, lambda fn, _: by_autograd(fn, ramp(2, 3))) == {}


def test_a_graph_with_detach_can_be_differentiated(faults):
    def observe(fn, is_functional):
        example = ramp(2).requires_grad_() * 1
        # Without a table, make_fx records detach as an alias from 2.14.
        trace = make_fx(fn, decomposition_table={})
        return by_autograd(trace(example) if is_functional else fn, ramp(2))

    cases = ["x.exp().detach() * x", "y = x * x; y.detach().mul_(2); y * 1"]
    assert faults(cases, observe) == {}


def test_an_in_place_view_of_an_input_under_vmap(faults):
    def observe(fn, _):
        batch = ramp(2, 2, 3)
        return torch.vmap(lambda x: (fn(x), x * 1))(batch), batch

    views = ["t_()", "unsqueeze_(0)", "transpose_(0, 1).unsqueeze_(-1)"]
    assert faults(bodies("x.{}; {}", views, ["x + 0", "x.mul_(2)"]), observe) == {}


# Whether the last write reaches `y` depends on its strides.
FLATTENED = "{}; y = {}; y.flatten(1 if y.dim() > 2 else 0).zero_(); y, y.stride()"


def test_results_follow_a_written_transposed_tensor(faults):
    writes = ["x.masked_fill_(x > 5, 0)", "x.tril_()", "x[0] = 1"]
    uses = [
        *("x.flip(0)", "x.sort(0)[0]", "x.cumsum(0)", "torch.zeros_like(x)"),
        *("x.int()", "torch._foreach_mul([x], 2)[0]", "x.expand(2, 3, 4) * 2"),
    ]
    cases = bodies(FLATTENED, writes, uses)
    assert faults(cases, lambda fn, _: fn(ramp(4, 3).t())) == {}


def test_results_follow_channels_last(faults):
    writes = ["x.masked_fill_(x > 5, 0)", "x.permute(0, 2, 3, 1).view(-1).neg_()"]
    uses = [
        "x.double()",
        "F.max_pool2d(x, 1)",
        "F.batch_norm(x, None, None, training=True)",
        "F.batch_norm(x, torch.zeros(2), torch.ones(2), training=True)",
    ]

    def observe(fn, _):
        return fn(ramp(2, 2, 2, 4).contiguous(memory_format=torch.channels_last))

    assert faults(bodies(FLATTENED, writes, uses), observe) == {}


def test_pointwise_results_follow_a_view(faults):
    uses = [
        *("v * 2", "ramp(4) + v", "v.expand(2, 3, 4) * 2", "v.double()"),
        *("v.frexp()[0]", "v.masked_fill(v > 1, 0)", "2**v", "v.where(v > 1, x.t())"),
    ]
    cases = bodies(FLATTENED, ["v = x.t()"], uses)
    assert faults(cases, lambda fn, _: fn(ramp(4, 3))) == {}


def traced_with(example, other, tracing_mode):
    def observe(fn, is_functional):
        if is_functional:
            fn = make_fx(fn, tracing_mode=tracing_mode)(example.clone())
        x = other.clone()
        return fn(x), x

    return observe


def test_no_view_fixes_a_symbolic_size(faults):
    views = [
        "narrow(1, 1, x.size(1) - 1)",
        "select(0, x.size(0) - 1)",
        "split([1, x.size(0) - 1])[1]",
    ]
    cases = bodies("v = x.{}; v[0].add_(1); v", views)
    assert faults(cases, traced_with(ramp(6, 4), ramp(9, 7), "symbolic")) == {}


def test_bounds_that_come_from_data(faults):
    skip_before("2.10", "slice takes no bounds that depend on data")
    uses = ["x[-n:] * 2", "x[:n].add_(1); x * 1", "y = x[x[:, 0] > 3]; y[1:].neg_(); y"]
    cases = bodies("n = (x[:, 0] > 8).sum().item(); {}", uses)
    assert faults(cases, traced_with(ramp(6, 4), ramp(7, 3), "symbolic")) == {}


def test_a_size_from_data_survives_a_cast(faults):
    views = ["view(-1)", "expand(2, -1, -1)[0]", "unfold(0, 1, 1)"]
    cases = bodies("y = (x > 0).nonzero().float(); y.{}.fill_(3); y", views)
    assert faults(cases, traced_with(ramp(4) - 3, ramp(4), "real")) == {}
