"""What only running a kernel shows: that it detaches, or works on memory, wholly or in part."""

import pytest
import torch
from torch.func import functionalize
from torch.testing import assert_close

from harness.custom_shapes import inputs

ops = torch.ops.dry


def put(x, cache, row):
    assert cache.data_ptr() % 16 == cache.untyped_storage().data_ptr() % 16 == 0
    cache[row].add_(x)


def square(calls, x):
    calls.add_(1)
    return x @ x.t()


SCHEMAS = """
- func: dry::put(Tensor x, Tensor(a!) cache, int row) -> ()
- func: dry::square(Tensor! calls, Tensor x) -> Tensor
- func: dry::frozen(Tensor(a) x) -> Tensor(a)
  functionalize: {decomposition: x.view(x.shape)}
- func: dry::clear(Tensor(a!) x) -> ()
  dispatch: {CompositeImplicitAutograd: clear}
"""


@pytest.fixture(scope="module")
def module(generated):
    library = torch.library.Library("dry", "FRAGMENT")
    for line in SCHEMAS.splitlines():
        if line.startswith("- func"):
            library.define(line.removeprefix("- func: dry::"))
    library.impl("put", put, "CPU")
    library.impl("put", lambda *_: None, "Meta")
    library.impl("square", square, "CompositeExplicitAutograd")
    library.impl("frozen", torch.detach, "CompositeExplicitAutograd")
    library.impl("clear", lambda x: x.numpy().fill(0), "CompositeImplicitAutograd")
    module = generated("Dry", SCHEMAS)
    with module.register():
        yield module


def reads_a_pointer(x):
    cache = torch.ones(4, 6)
    ops.put(x[0], cache, 1)
    return cache * x


def detaches(x):
    return ops.frozen(x) * x


def under_autocast(x):
    with torch.autocast("cpu"):
        return ops.square(torch.zeros(1), x).float()


def gradient(function):
    x = inputs()[0].requires_grad_()
    return torch.autograd.grad(function(x).sum(), x)[0]


@pytest.mark.parametrize("program", [reads_a_pointer, detaches, under_autocast])
def test_the_gradient_is_eagers(aten_module, module, program):
    wanted = gradient(program)
    ours = aten_module.functionalize(program, libraries=[module])
    for function in functionalize(program), ours:
        assert_close(gradient(function), wanted)
    for function in functionalize(program), ours, program:
        found = torch.func.grad(lambda x, f=function: f(x).sum())(inputs()[0])
        assert_close(found, wanted)


@pytest.mark.slow
@pytest.mark.parametrize("program", [reads_a_pointer, detaches])
def test_the_compiled_gradient_is_eagers(module, program):
    compiled = torch.compile(program, backend="aot_eager", fullgraph=True)
    assert_close(gradient(compiled), gradient(program))


def test_a_composite_that_works_on_memory_is_not_decomposed(module, remove):
    x = torch.ones(2, 2)
    functionalize(lambda x: ops.clear(x[0]), remove=remove)(x)
    assert x.tolist() == [[0, 0], [1, 1]]
