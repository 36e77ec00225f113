"""While aten is registered, torch.func.functionalize runs the Python pass."""

import functorch
import pytest
import torch
from torch.func import functionalize
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from harness.custom_shapes import PROGRAMS, inputs
from harness.custom_stacks import STACKS, Module, fault, faults, targets_in
from harness.isolation import isolated


def fill_windows(x):
    """PyTorch's pass zeroes the element between the windows."""
    x.unfold(0, 2, 3).fill_(7)
    return x + 0


WRAPPED_EARLIER = functionalize(fill_windows)
RIGHT = [7, 7, 1, 7, 7]


def filled(function):
    return function(torch.ones(5)).tolist()


@pytest.fixture(scope="module")
def with_aten(aten_module):
    with aten_module.register():
        yield


def test_every_name_is_reached_and_undo_gives_all_back(aten_module):
    def results():
        entries = functionalize, torch.func.functionalize, functorch.functionalize
        functions = [WRAPPED_EARLIER, *(entry(fill_windows) for entry in entries)]
        return [*map(filled, functions)]

    def patched():
        has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
        return functionalize.__code__, WRAPPED_EARLIER.__code__, has_kernel

    before = results(), patched()
    with aten_module.register():
        during, wrapped_during = results(), functionalize(fill_windows)
    assert during == [RIGHT] * 4 and RIGHT not in before[0]
    assert (results(), patched()) == before
    assert filled(wrapped_during) == before[0][0]


def test_a_selection_of_aten_leaves_the_rest_to_pytorch(generated):
    def program(x):
        return (x * 1).t_()[0].copy_(x[1]).mul_(3).sum()

    with generated("Selection", [], aten=True, ops=["aten::copy_"]).register():
        gradient = torch.func.grad(functionalize(program))(torch.ones(2, 2))
    assert gradient.tolist() == [[0, 0], [3, 3]]


def test_a_bad_option_is_pytorchs_error(with_aten):
    with pytest.raises(RuntimeError, match="invalid argument for remove"):
        functionalize(fill_windows, remove="views")


@pytest.mark.parametrize("name", ["func-mutations", "func-mutations_and_views-make_fx"])
def test_registered_modules_join_it(with_aten, plain, name):
    with plain.register():
        assert faults(STACKS[name], PROGRAMS, inputs) == {}


class Tagged(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        return super().__torch_function__(func, types, args, kwargs or {})


UNUSUAL = {
    "sparse": lambda x: x.to_sparse(),
    "csr": lambda x: x.to_sparse_csr(),
    "subclass": lambda x: x.as_subclass(Tagged),
}


@pytest.mark.parametrize("name", UNUSUAL)
def test_tensors_that_pytorchs_pass_takes_still_work(with_aten, name):
    x = torch.eye(2) * 3
    unusual = UNUSUAL[name](x)
    passed = functionalize(lambda a, b: (a @ b).add_(1))(unusual, x)
    assert passed.tolist() == [[10, 1], [1, 10]]
    if name != "subclass":  # The Python pass refuses that, and cannot see it coming.
        assert torch.equal(functionalize(lambda b: (unusual @ b).add_(1))(x), passed)


def test_a_subclass_gets_the_pass_too(with_aten):
    x = torch.ones(5).as_subclass(Tagged)
    assert functionalize(fill_windows)(x).tolist() == x.tolist() == RIGHT


def test_an_unlisted_operator_keeps_its_authors_kernel(with_aten):
    def kernel(x):
        value = torch._from_functional_tensor(x)
        torch._functionalize_replace(x, torch.ops.unlisted.doubled(value))
        torch._functionalize_commit_update(x)
        return x

    library = torch.library.Library("unlisted", "FRAGMENT")
    library.impl(library.define("doubled(Tensor x) -> Tensor"), lambda x: x * 2, "CPU")
    library.define("double_(Tensor(a!) x) -> Tensor(a!)")
    library.impl("double_", kernel, "Functionalize")
    function = functionalize(lambda x: torch.ops.unlisted.double_(x[1]).add_(1) + x[0])
    x = torch.ones(2)
    assert function(x) == 4 and x.tolist() == [1, 3]
    assert torch.ops.unlisted.doubled.default in targets_in(make_fx(function)(x))
    with pytest.raises(NotImplementedError, match="its gradient would be lost"):
        function(x.requires_grad_() * 1)


@pytest.mark.slow
def test_a_library_of_cpp_alone_still_serves(with_aten, plain, shapes_library):
    def run():
        torch.ops.load_library(shapes_library)
        names = set(PROGRAMS) - {"view_in_place"}
        return faults(STACKS["func-mutations"], {n: PROGRAMS[n] for n in names}, inputs)

    assert isolated(run) == {}


@pytest.mark.slow
def test_compile_and_export_around_it(with_aten):
    def program(x, y):
        return functionalize(lambda x: x[0].add_(1) * 2)(x) + y

    def outside(x, y):
        return x[0].add_(1) * y

    for function in program, functionalize(outside):
        torch.compiler.reset()
        compiled = torch.compile(function, backend="aot_eager")
        assert fault(lambda _, t, f=compiled: f(*t), function, inputs) is None
    exported = torch.export.export(Module(program), inputs()).module()
    assert_close(exported(*inputs()), program(*inputs()))
