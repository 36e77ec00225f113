"""A custom mutation through views of aten that PyTorch's pass writes back wrongly."""

import pytest
import torch
from torch.func import functionalize
from torch.testing import assert_close

from harness.custom_shapes import inputs, ops
from harness.custom_stacks import STACKS, faults_in_one_graph
from harness.isolation import isolated

WRITES = {
    "unfold": lambda y: ops.scale_(y.unfold(1, 2, 3)),
    "one window": lambda y: ops.scale_(y.unfold(1, 2, 1)[:, 1]),
    "expand": lambda y: ops.scale_(y[0].expand(3, 6)[1]),
    "detach": lambda y: ops.scale_(y.detach()[1]),
    "dtype": lambda y: ops.scale_(y.view(torch.float32)),
    "no_grad": torch.no_grad()(lambda y: ops.scale_(y[:2])),
}


def around(write):
    def program(x, weight):
        write(y := x * 1)
        return y * x * weight

    return program


PROGRAMS = {name: around(write) for name, write in WRITES.items()}


@pytest.mark.parametrize("name", PROGRAMS)
def test_values_and_gradients(registered, name, remove):
    def results(function):
        x, weight = inputs()
        result = function(x.requires_grad_(), weight)
        return result, torch.autograd.grad(result.sum(), x)

    program = PROGRAMS[name]
    assert_close(results(functionalize(program, remove=remove)), results(program))


@pytest.mark.parametrize(
    "stack", ["lazy", pytest.param("export", marks=pytest.mark.slow)]
)
def test_values(registered, stack):
    assert isolated(lambda: faults_in_one_graph(STACKS[stack], PROGRAMS, inputs)) == {}


def test_a_view_keeps_its_history_after_a_write_under_no_grad(registered):
    def program(x):
        row = (x * 1)[1]
        with torch.no_grad():
            ops.scale_(row)
        return row.sum()

    gradient = torch.func.grad(functionalize(program))(torch.ones(2, 2))
    assert gradient.tolist() == [[0, 0], [1, 1]]


def test_no_wrong_gradient_through_as_strided(registered):
    program = around(lambda y: ops.scale_(y.as_strided([2], [2])))
    result = functionalize(program)(inputs()[0].requires_grad_(), 1)
    with pytest.raises(RuntimeError, match="derivative for aten::copy"):
        result.sum().backward()
