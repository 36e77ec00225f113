"""Programs for `export` and `backend`, each compared with eager in the stacks that it names.

A scenario takes `run` and returns what it observed. `run(fn, make_inputs)` gives `fn` as the
stack runs it, and a stack that traces calls `make_inputs` for its examples.
"""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from harness.implementations import MODES
from harness.models import AsModule
from harness.releases import refused_before
from harness.scenarios import ramp
from harness.tensors import difference

VIEWS = "mutations_and_views"
EVERYWHERE = "export aot_eager inductor"
RUNS = []


def scenario(stacks):
    def add(fn):
        for stack in stacks.replace("called", " ".join(MODES)).split():
            marks = [pytest.mark.slow] if stack == "inductor" else []
            RUNS.append(
                pytest.param(fn, stack, id=f"{fn.__name__}-{stack}", marks=marks)
            )

    return add


# Control flow and other higher-order operators.


@scenario("called fake export aot_eager")
def cond_with_writes_and_views_in_its_branches(run):
    def bump(x):
        y = x.clone()
        y[0].add_(1)
        return y

    def f(x):
        x.mul_(2)
        return torch.cond(
            x.sum() > 0, bump, lambda x: x.t().cos().t().contiguous(), (x,)
        )

    graph = run(f, lambda: (ramp(2, 2),))
    return graph(ramp(2, 2)), graph(-ramp(2, 2))


@scenario("called export aot_eager")
def while_loop(run):
    def f(x):
        return torch.while_loop(
            lambda i, y: i < 3, lambda i, y: (i + 1, y * 2), (torch.tensor(0), x)
        )

    return run(f, lambda: (ramp(3),))(ramp(3))


@scenario("called export")
def flex_attention(run):
    from torch.nn.attention.flex_attention import flex_attention

    def f(x):
        return flex_attention(*[x.view(1, 1, 4, 16).cos()] * 3)

    return run(f, lambda: (ramp(4, 16),))(ramp(4, 16))


# Sizes and indices that come from data.


@scenario("symbolic export")
def write_into_nonzero(run):
    def f(x):
        found = (x > 0).nonzero().float()
        found[:, 0].add_(1)
        return found.sum(0)

    return run(f, lambda: (ramp(3, 3) - 4,))(ramp(3, 3) - 2)


@scenario("symbolic export")
def write_to_a_prefix(run):
    def f(x):
        y = x.clone()
        y[: (x[0] > 0).sum().item()].add_(1)
        return y

    return run(f, lambda: (ramp(4, 4) - 2,))(ramp(4, 4) - 1)


@scenario("export")
def split_by_counts(run):
    def f(x):
        count = (x[:, 0] > 0).sum()
        first, second = x.split(torch.stack([count, 4 - count]).tolist())
        return first.sum(0) - second.sum(0)

    return run(f, lambda: (ramp(4, 2) - 4,))(ramp(4, 2) - 2)


@scenario("fake symbolic export aot_eager")
def autocast_inside(run):
    def f(x, weight):
        with torch.autocast("cpu"):
            return x @ weight

    def make():
        return ramp(2, 2), ramp(2, 2)

    return run(f, make)(*make())


# Aliases across the edge of a graph.


@scenario("aot_eager inductor")
def view_of_the_second_of_two_aliases(run):
    def f(whole, tail):
        whole.mul_(3)
        return tail[1]

    x = ramp(5, 2)
    return run(f)(x, x[2:]), x


@scenario("aot_eager inductor")
def inputs_alias_only_in_the_second_call(run):
    compiled = run(lambda a, b: a.sub_(7) * b)
    compiled(ramp(3), ramp(3))
    x = ramp(4)
    return compiled(x[:3], x[1:]), x


@scenario("aot_eager inductor")
def view_lives_across_a_graph_break(run):
    def f(x):
        row = x[1]
        torch._dynamo.graph_break()
        row.add_(10)
        return x * 1

    return run(f)(ramp(2, 3))


@scenario(EVERYWHERE)
def scatter_is_kept_and_the_input_filled(run):
    def f(x, row):
        kept = x.select_scatter(row, 0, 1)
        x.fill_(-1)
        return kept

    x = ramp(3, 4)
    return run(f, lambda: (ramp(3, 4), ramp(4)))(x, ramp(4)), x


@scenario(EVERYWHERE)
def windows_with_gaps(run):
    x = ramp(7)
    return run(lambda x: x.unfold(0, 2, 3).fill_(7).sum(), lambda: (ramp(7),))(x), x


@scenario("aot_eager inductor")
def caller_writes_to_a_result_and_differentiates(run):
    x = ramp(3).requires_grad_()
    result = run(lambda x: x.sin().unsqueeze_(1))(x)
    result.mul_(4).sum().backward()
    return result, x.grad


@scenario("inductor")
def two_inputs_are_swapped(run):
    def f(a, b):
        old = a.clone()
        a.copy_(b)
        b.copy_(old)

    a, b = ramp(3), -ramp(3)
    return run(f)(a, b), a, b


@pytest.mark.parametrize(("observe", "stack"), RUNS)
def test_agrees_with_eager(aten_module, observe, stack):
    def run(fn, make_inputs=None):
        if stack in MODES:
            return aten_module.functionalize(fn, remove=stack)
        if stack in ("fake", "symbolic"):
            pure = aten_module.functionalize(fn, remove=VIEWS)
            return make_fx(pure, tracing_mode=stack)(*make_inputs())
        if stack == "export":
            return aten_module.export(
                AsModule(fn), make_inputs(), remove=VIEWS
            ).module()
        return torch.compile(fn, backend=aten_module.backend(stack))

    want = observe(lambda fn, make_inputs=None: fn)
    with refused_before(
        "2.10", (observe.__name__, stack) == ("write_to_a_prefix", "export")
    ):
        assert difference(observe(run), want) is None
