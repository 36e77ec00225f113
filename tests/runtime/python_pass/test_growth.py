"""The pass's work, memory and graphs grow no faster than the program."""

import gc
import sys

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from harness import loads
from harness.allocations import allocated_bytes
from harness.faults import calls

by_name = {"ids": lambda function: function.__name__}


def python_calls(program, inputs):
    count = 0

    def counted(*_):
        nonlocal count
        count += 1

    sys.setprofile(counted)
    try:
        program(*inputs)
    finally:
        sys.setprofile(None)
    return count


@pytest.mark.parametrize("load", loads.GROWING, **by_name)
def test_four_times_the_program_is_about_four_times_the_work(aten_module, load):
    def work(size):
        program, inputs = load(size)
        pure = aten_module.functionalize(program)
        pure(*load(size)[1])  # fills the caches, which the two sizes would share
        return python_calls(pure, inputs)

    assert work(400) < 5 * work(100)


@pytest.mark.parametrize(
    "parts",
    [
        lambda base: base.view(-1).split(6),
        lambda base: base.unbind(),
        lambda base: [row.t() for row in base],
    ],
    ids=["slices", "rows", "transposed"],
)
@pytest.mark.parametrize("shape", [(-1,), (-1, 2, 3)], ids=["flat", "shaped"])
def test_a_write_to_each_part_of_an_input_does_not_copy_it_each_time(
    functionalize, agrees, parts, shape
):
    def program(*tensors):
        for i, tensor in enumerate(tensors):
            tensor.add_(i)

    def inputs(count):
        base = torch.zeros(count, 2, 3)
        return base.view(shape), *parts(base)

    def allocated(count):
        return allocated_bytes(functionalize(program), *inputs(count))

    agrees(program, lambda: inputs(12))
    assert allocated(200) < 5 * allocated(50)


@pytest.mark.parametrize("load", loads.GROWING, **by_name)
def test_long_programs_agree(agrees, traces, load):
    agrees(load(70)[0], lambda: load(70)[1])
    traces(load(40)[0], lambda: load(40)[1])


def test_a_long_chain_of_views_keeps_its_gradients(agrees):
    def program(x, weight):
        y = x.clone()
        for _ in range(40):
            y = y.t()[:, :]
        y[1].mul_(weight)
        return torch.autograd.grad(y.square().sum(), weight)

    agrees(program, lambda: (loads.cube()[0], torch.ones(8, requires_grad=True)))


def test_reshaping_and_writing_holds_no_old_values(functionalize):
    count, most = 1 << 17, 0

    def program(x):
        nonlocal most
        y = x.clone()
        for i in range(40):
            y = y.view(2, -1) if i % 2 else y.view(-1)
            y.add_(1)
        held = [t for t in gc.get_objects() if type(t) is torch.Tensor and t is not x]
        with torch._C.DisableTorchFunction():
            most = sum(t.numel() == count for t in held)
        return y

    gc.collect()
    result = functionalize(program)(torch.zeros(count))
    assert result.eq(40).all()
    assert 1 <= most <= 2


@pytest.mark.parametrize("step", [1, 2])
def test_writes_along_a_chain_of_large_views(agrees, step):
    def program(x):
        y, kept = x.clone(), []
        for i in range(8):
            y = y.view(-1)[step:].view(1, -1) if i % 3 else y.t()
            kept.append(y.add_(i).t().contiguous().view(-1)[:3] * 1)
        return y, kept

    agrees(program, lambda: (torch.arange(1 << 18).view(1, -1),))


@pytest.mark.parametrize("program", loads.REPETITIVE, **by_name)
def test_graphs_have_at_most_three_times_eagers_nodes(agrees, traces, program):
    agrees(program, lambda: (loads.cube(),))
    graph = traces(program, lambda: (loads.cube(),))
    assert len(calls(graph)) <= 3 * len(calls(make_fx(program)(loads.cube())))


def test_views_that_overlap_and_are_written_in_turn(agrees, traces):
    def program(x):
        first, second = x[0][1:].t()[2], x.transpose(0, 2)[2][1:][:, 0]
        window = x[0].unfold(1, 3, 2)
        for i in range(4):
            first.add_(1)
            second.mul_(2)
            window[i].fill_(i)
            window.zero_() if i == 1 else window.masked_fill_(window == 2, -1)
        return first, window

    agrees(program, lambda: (loads.cube(),))
    traces(program, lambda: (loads.cube(),))


@pytest.mark.parametrize(
    "take",
    [lambda x: x[1:].unfold(1, 3, 1), lambda x: x.transpose(0, 1).unfold(2, 4, 2)],
)
def test_masked_fills_of_windows_take_few_nodes(traces, take):
    def program(x):
        windows = take(x)
        mask = windows % 5 == 0
        for i in range(20):
            (take(x) if i % 4 else windows).masked_fill_(mask[0] if i % 3 else mask, -i)
        return windows + 0

    graph = traces(program, lambda: (loads.cube(),))
    assert len(calls(graph)) <= 3 * len(calls(make_fx(program)(loads.cube())))
