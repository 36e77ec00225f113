"""The short way through the pass, which a call takes from its second time on."""

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode

from harness.tensors import difference

CALLS = {
    "tensors": lambda x: x + x,
    "number": lambda x: x * 2.5,
    "number first": lambda x: 1 - x,
    "broadcast": lambda x: torch.maximum(x, x.sum()),
    "other dtype": lambda x: x > 2,
    "indices": lambda x: x.long() + 1,
    "keyword": lambda x: torch.add(x, x, alpha=2),
    "transposed": lambda x: x.t() + 1,
    "conjugate": lambda x: (x * 1j).conj() * 2,
    "reduction": lambda x: x.sum([0]),
    "product": lambda x: x @ x.t().clone(),
    "column-major result": lambda x: torch.linalg.inv(x[:, :2].contiguous()),
    "positions": lambda x: x.argmax(1),
    "view": lambda x: x.view(3, 2),
    "row": lambda x: x[1],
    "view of a view": lambda x: x[1:].t()[0],
    "dtype": lambda x: x.view(torch.int32),
    "inference": torch.inference_mode()(lambda x: x[0] + 1),
}


def facts(tensor, base):
    is_alias = torch._C._is_alias_of(tensor, base)
    return tensor.stride(), tensor.storage_offset(), tensor.is_inference(), is_alias


@pytest.mark.parametrize("name", CALLS)
def test_each_of_several_calls_is_eagers(agrees, name):
    def program(x):
        y, results = x.clone(), []
        for _ in range(3):
            result = CALLS[name](y)
            results += [result, result.clone(), facts(result, y)]
            y[1].add_(1)
            y.mul_(2)
        return results

    agrees(program, lambda: (torch.arange(6.0).view(2, 3).clone(),))


def repeated(x):
    return [(x.clone() + x).view(-1) for _ in range(3)]


class Functions(TorchFunctionMode):
    def __init__(self):
        self.seen = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.seen.append(func.__name__)
        return func(*args, **(kwargs or {}))


def test_a_function_mode_sees_only_the_programs_calls(functionalize):
    def program(x):
        with Functions() as mode:
            repeated(x)
        return mode.seen

    assert functionalize(program)(torch.ones(2)) == program(torch.ones(2))


def test_a_dispatch_mode_below_sees_every_call(functionalize):
    class Count(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            self.count += func is torch.ops.aten.add.Tensor
            return func(*args, **(kwargs or {}))

    functionalize(repeated)(torch.ones(2))
    with Count() as mode:
        functionalize(repeated)(torch.ones(2))
    assert mode.count == 3


def test_a_subclass_that_comes_later_keeps_its_parts(functionalize):
    two = TwoTensor(torch.ones(2), torch.zeros(2))

    def program(x):
        return [(y.a, y.b) for y in repeated(repeated(x)[0] + two)]

    want = program(torch.ones(2))
    assert difference(functionalize(program)(torch.ones(2)), want) is None


def test_a_sparse_result_passes_each_time(functionalize):
    for _ in range(2):
        sparse = functionalize(lambda x: x.clone().to_sparse(1))(torch.ones(2))
        assert sparse.to_dense().tolist() == [1, 1]


def test_a_captured_parameter_takes_the_short_way_too(agrees):
    def program(x, weight):
        results = [(x * weight).sum() + torch.dot(weight, x) for _ in range(3)]
        weight.data.add_(1)
        return torch.autograd.grad(sum(results), weight), x * weight

    agrees(program, lambda: (torch.ones(2), torch.nn.Parameter(torch.arange(2.0))))
