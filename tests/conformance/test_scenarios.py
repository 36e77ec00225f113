"""Where two features meet, each way in agrees with eager."""

import functools

import numpy
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_map_only

from harness.implementations import MODES
from harness.isolation import Crash, isolated_map
from harness.scenarios import SCENARIOS
from harness.tensors import difference


def as_in_eager(fn, make_inputs=None):
    return fn


def as_in(stack, functionalize):
    def run(fn, make_inputs=None):
        if stack in MODES:
            return functionalize(fn, remove=stack)
        pure = functionalize(fn, remove="mutations_and_views")
        return make_fx(pure, tracing_mode=stack)(*make_inputs())

    return run


def observed(name, run):
    """In a child of its own, since a scenario may start a process group."""

    def work(_):
        torch.manual_seed(0)
        result = SCENARIOS[name].fn(run)

        def plain(t):
            return (
                str(t.dtype),
                t.detach().resolve_conj().to(torch.cdouble).numpy(),
            )

        return tree_map_only(torch.Tensor, plain, result)

    (result,) = isolated_map(work, [None])
    return result


@functools.cache
def eagers_answers():
    return {name: observed(name, as_in_eager) for name in SCENARIOS}


def fault(functionalize, name, stack, want):
    got = observed(name, as_in(stack, functionalize))
    if isinstance(got, Crash):
        is_refusal = (
            got.message.startswith("NotImplementedError")
            and "functionalize" in got.message
        )
        return None if is_refusal and SCENARIOS[name].may_refuse else got.message
    return difference(*tree_map_only(numpy.ndarray, torch.tensor, (got, want)))


@pytest.mark.slow
def test_scenarios(way_in, under):
    runs = [
        (name, stack)
        for name, scenario in SCENARIOS.items()
        if scenario.wrapper or way_in != "cpp"
        for stack in scenario.stacks
    ]
    runs = runs[:: 4 if way_in == "register" else 1]  # it hands over to the Python pass
    want = eagers_answers()
    assert not [answer for answer in want.values() if isinstance(answer, Crash)]
    found = under(
        lambda f: {(n, stack): fault(f, n, stack, want[n]) for n, stack in runs}
    )
    assert {run: text for run, text in found.items() if text} == {}
