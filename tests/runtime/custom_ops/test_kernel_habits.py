"""Kernels that depend on strides, autocast or autograd in ways that no schema shows."""

import functools

import pytest
import torch
import yaml
from torch.autograd import forward_ad
from torch.func import functionalize
from torch.testing import assert_close

from harness.custom_shapes import FOLDER, inputs
from harness.custom_stacks import STACKS, fault, traced
from harness.isolation import isolated, warm_up
from harness.tensors import difference

SCHEMAS = FOLDER / "habits.yaml"
ops = torch.ops.habits
slow = pytest.mark.slow


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        with torch._C._AutoDispatchBelowAutograd():
            return ops.reversed_(x)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * -7


def average(x, mean):
    with torch.no_grad():
        mean.add_(x.mean())
    return x * 2


def train(x, state, training):
    if training:
        state.add_(x)
    return x * 2


def append(cache, row):
    cache[0] = row
    return cache[:1]


def by_columns(out, x):
    assert x.stride(0) == 1
    out.add_(x.sum())


def square(calls, x):
    calls.add_(1)
    return x @ x.t()


def nested(x, pair, named):
    x.add_(pair[0] * pair[1] + named["other"])


KERNELS = {
    "reversed_": lambda x: x.mul_(2),
    "scale_": lambda x: x.mul_(2),
    "_private": lambda x: x.mul_(2),
    "average": average,
    "train": train,
    "append": append,
    "by_columns": by_columns,
    "square": square,
    "nested": nested,
    "frozen": torch.detach,
    "bits": lambda x: x.view(torch.int32),
    "itself": lambda x: x,
    "flat": lambda x: x.reshape(-1),
    "corner": lambda x: x.as_strided((2,), (x.stride(0) + x.stride(1),)),
    "negated": torch._neg_view,
    "rows": lambda x: list(x.unbind()),
    "turn_": lambda x: x.t_(),
}


@pytest.fixture(scope="module")
def module(generated):
    library = torch.library.Library("habits", "FRAGMENT")
    for entry in yaml.safe_load(SCHEMAS.read_text()):
        name = library.define(entry["func"].removeprefix("habits::"))
        library.impl(name, KERNELS[name], "CompositeExplicitAutograd")
    library.impl("reversed_", Reversed.apply, "Autograd")
    yield generated("Habits", [SCHEMAS])


@pytest.fixture(params=["register", pytest.param("cpp", marks=slow)])
def served(request, module):
    """Calls `work` in a process that has the kernels of one language."""
    warm_up()
    install = module.register
    if request.param == "cpp":
        library = request.getfixturevalue("shapes_library")
        install = functools.partial(torch.ops.load_library, library)
    return lambda work: isolated(lambda: (install(), work())[1])


@pytest.fixture
def our_pass(aten_module, module):
    return functools.partial(aten_module.functionalize, libraries=[module])


def gradient(program, run=lambda program, tensors: program(*tensors)):
    """Of a program on a tensor with a history, counting what it leaves in that tensor."""
    leaf = inputs()[0].requires_grad_()
    x = leaf * 1
    result = run(program, [x])
    weights = torch.arange(result.numel()).view(result.shape)
    return torch.autograd.grad((result * weights).sum() + x.sum(), leaf)[0]


def eager_facts():
    with forward_ad.dual_level():
        mean = torch.zeros(2)
        ops.average(forward_ad.make_dual(torch.ones(2), torch.ones(2)), mean)
        tangent = forward_ad.unpack_dual(mean).tangent
    return [
        tangent,
        torch.tensor(ops.bits(torch.ones(2, requires_grad=True)).requires_grad),
        gradient(lambda x: ops.frozen(x) * x),
        gradient(lambda x: ops.train(x * 2, x, False)),
    ]


def test_eager_autograd_is_unchanged(served):
    wanted = eager_facts()
    assert served(lambda: difference(eager_facts(), wanted)) is None


def test_the_gradient_of_a_view_that_copies(served):
    def loss(flat, x):
        x = x.clone()
        copied = flat(x.t())
        x.mul_(3)
        return (copied * torch.arange(24)).sum()

    def found(flat):
        return torch.func.grad(functools.partial(loss, flat))(inputs()[0])

    assert served(lambda: difference(found(ops.flat), found(torch.flatten))) is None


@slow
def test_an_authors_gradient_of_a_write_to_a_compiled_input(served):
    def program(x):
        return ops.reversed_(x) * 1

    wanted = gradient(program)
    found = served(lambda: difference(gradient(program, STACKS["aot_eager"]), wanted))
    assert found is None


def test_a_write_under_no_grad_keeps_the_history(served):
    def program(x):
        x = x.clone()
        with torch.no_grad():
            ops.scale_(x)
        return x * 3

    wanted = gradient(program)
    assert served(lambda: difference(gradient(functionalize(program)), wanted)) is None


def test_the_gradient_of_a_write_to_one_of_several_views(served):
    def scattered(scatter):
        return gradient(lambda x: scatter(x, x[0] * 3))

    wanted = scattered(lambda x, row: x.select_scatter(row, 0, 1))
    found = functools.partial(
        scattered, lambda *pair: ops.rows_scatter(*pair, output=1)
    )
    assert served(lambda: difference(found(), wanted)) is None


def test_the_gradient_of_a_write_through_a_negating_view(served):
    found = functools.partial(gradient, lambda x: ops.negated_scatter(x, x * 3))
    assert served(lambda: difference(found(), gradient(lambda x: x * -3))) is None


@pytest.mark.parametrize("needs_grad_first", [True, False])
def test_the_gradient_through_a_turned_slice_in_our_pass(our_pass, needs_grad_first):
    def program(x):
        base = x.clone() if needs_grad_first else torch.zeros_like(x)
        turned = ops.turn_(base[1:])
        turned[0].add_(x[0, :3])
        return turned * 1

    found = gradient(our_pass(program))
    assert_close(found, gradient(program))


def cast_inside(x, y):
    with torch.autocast("cpu"):
        return ops.square(x, y)


def in_containers(x, y):
    y.add_(1)
    ops.nested(x, (y, 2), {"other": y})


def written_corner(x, y):
    ops.corner(x[1:, 1:]).add_(1)


def copied_by_a_view(x, y):
    copied = ops.flat(x.t())
    x.add_(100)
    return copied


def test_autocast_inside_a_kernel(served):
    assert served(lambda: fault(STACKS["func-mutations"], cast_inside, inputs)) is None


def test_autocast_inside_a_kernel_in_our_pass(our_pass):
    assert_close(our_pass(cast_inside)(*inputs()), cast_inside(*inputs()))


@slow
@pytest.mark.parametrize(
    "program",
    [lambda x, y: ops.by_columns(x, y.t()), written_corner, copied_by_a_view],
    ids=["by_columns", "written_corner", "copied_by_a_view"],
)
def test_eagers_strides_without_views(served, aten_library, program):
    def run():
        torch.ops.load_library(aten_library)
        stack = functools.partial(
            traced, functionalize, "mutations_and_views", "symbolic"
        )
        return fault(stack, program, inputs)

    assert served(run) is None


@slow
@pytest.mark.parametrize(
    ("stack", "program"),
    [
        ("aot_eager", lambda x, y: ops.turn_(x) + 0),
        ("aot_eager", lambda x, y: ops.itself(x).add_(1) + 0),
        ("aot_eager", in_containers),
        ("inductor", lambda x, y: ops._private(x) + 0),
    ],
    ids=["turned_input", "view_that_is_its_base", "containers", "leading_underscore"],
)
def test_compiled(served, stack, program):
    assert served(lambda: fault(STACKS[stack], program, inputs)) is None


def appended(x, y):
    return ops.append(x, y[0]) + 0


@pytest.mark.parametrize(
    "stack", ["func-mutations", pytest.param("aot_eager", marks=slow)]
)
def test_a_mutation_that_returns_a_part_is_refused(served, stack):
    found = served(lambda: fault(STACKS[stack], appended, inputs))
    assert "habits::append returns another view" in found


def test_a_mutation_that_returns_a_part_is_refused_in_our_pass(our_pass):
    with pytest.raises(NotImplementedError, match="habits::append returns another"):
        our_pass(appended)(*inputs())
