"""A gradient is right. For a kernel that works on memory it is eager's, or it raises."""

import functools

import pytest
import torch
from torch.func import functionalize
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from harness.custom_shapes import PROGRAMS, inputs, ops
from harness.custom_stacks import STACKS, start_lazy
from harness.isolation import isolated
from harness.tensors import describe, difference, tensors_in

# These use a kernel that works on memory, and that has no formula.
ONLY_ON_MEMORY = {"returns_nothing", "returns_none", "on_view"}
OPAQUE = ONLY_ON_MEMORY | {"hidden_write"}
LEFT_OUT = {
    "declared_variant",  # torch.func refuses the formula of register_autograd; see below
    "optional",  # its kernel keeps a buffer out of autograd; see below
    "out_resized",  # Dynamo refuses it
    "view_in_place",  # where views are replayed, autograd fails on t_() of a view too
}
DIFFERENTIABLE = set(PROGRAMS) - OPAQUE - LEFT_OUT


def loss_of(*names):
    def loss(x, y):
        total = 0
        for name in names:
            a, b = x * 1, y * 1
            total += sum(
                (t * t).sum() for t in tensors_in((PROGRAMS[name](a, b), a, b))
            )
        return total

    return loss


def by_differences(loss, step=1e-6):
    tensors = [tensor.double() for tensor in inputs()]

    def slope(flat, index):
        flat[index] += step
        above = loss(*tensors)
        flat[index] -= 2 * step
        below = loss(*tensors)
        flat[index] += step
        return (above - below) / (2 * step)

    slopes = [[slope(t.view(-1), i) for i in range(t.numel())] for t in tensors]
    return [torch.stack(each).view(4, 6).float() for each in slopes]


@functools.cache
def wanted(name):
    return by_differences(loss_of(name))


def backward(run):
    def gradients(loss):
        tensors = [tensor.requires_grad_() for tensor in inputs()]
        return torch.autograd.grad(run(loss, tensors), tensors)

    return gradients


def transformed(transform):
    return lambda loss: transform(loss)(*inputs())


def on_lazy(loss):
    start_lazy()
    tensors = [tensor.to("lazy").requires_grad_() for tensor in inputs()]
    return [g.cpu() for g in torch.autograd.grad(loss(*tensors), tensors)]


def counting_flops(loss, tensors):
    with FlopCounterMode(display=False):
        return loss(*tensors)


grad = functools.partial(torch.func.grad, argnums=(0, 1))
WAYS = {
    "eager": backward(lambda loss, tensors: loss(*tensors)),
    "func": backward(STACKS["func-mutations"]),
    "func-copies": backward(STACKS["func-mutations_and_views"]),
    "grad": transformed(grad),
    "grad-of-func": transformed(lambda f: grad(functionalize(f))),
    "func-of-grad": transformed(lambda f: functionalize(grad(f))),
    "under-a-mode": backward(counting_flops),
    "jacfwd": transformed(lambda f: torch.func.jacfwd(f, (0, 1))),
}


def wrong_gradients(way, names=DIFFERENTIABLE | OPAQUE):
    found = {}
    for name in sorted(names):
        try:
            gradients = way(loss_of(name))
            why = difference(gradients, wanted(name), tolerance=1e-3)
        except Exception as error:
            is_refusal = "the derivative for 'shapes::" in str(error)
            why = None if is_refusal and name in OPAQUE else describe(error)
        if why:
            found[name] = why
    return found


@pytest.mark.parametrize("name", ["func", "func-copies", "grad-of-func"])
def test_through_the_variants(registered, name):
    assert wrong_gradients(WAYS[name]) == {}


@pytest.mark.parametrize("name", ["grad", "func-of-grad", "jacfwd", "under-a-mode"])
def test_above_the_kernel(registered, name):
    assert wrong_gradients(WAYS[name], DIFFERENTIABLE) == {}
    for loss in map(loss_of, sorted(ONLY_ON_MEMORY)):
        assert_close(WAYS[name](loss), WAYS["eager"](loss))


def test_on_the_lazy_backend(registered):
    assert isolated(lambda: wrong_gradients(on_lazy)) == {}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["aot_eager", "export"])
def test_under_a_compiler(registered, name):
    way, names = backward(STACKS[name]), sorted(DIFFERENTIABLE)
    totals = [sum(each) for each in zip(*map(wanted, names), strict=True)]
    assert_close(list(way(loss_of(*names))), totals, atol=1e-2, rtol=1e-3)
    if name == "export":
        assert wrong_gradients(way, {"returns_nothing"}) == {}
    else:
        loss = loss_of(*ONLY_ON_MEMORY)
        assert_close(way(loss), WAYS["eager"](loss))
    assert wrong_gradients(way, {"hidden_write"}) == {}


@pytest.mark.parametrize("order", ["backward", "grad-of-pass", "pass-of-grad"])
def test_in_our_pass_without_register(aten_module, plain, remove, order):
    ours = functools.partial(
        aten_module.functionalize, libraries=[plain], remove=remove
    )
    ways = {
        "backward": backward(lambda loss, tensors: ours(loss)(*tensors)),
        "grad-of-pass": transformed(lambda f: grad(ours(f))),
        "pass-of-grad": transformed(lambda f: ours(grad(f))),
    }
    assert wrong_gradients(ways[order]) == {}


@pytest.mark.slow
@pytest.mark.parametrize("first", ["load", "register"])
def test_with_the_cpp_and_register(plain, shapes_library, first):
    def run():
        steps = [lambda: torch.ops.load_library(shapes_library), plain.register]
        for step in steps if first == "load" else steps[::-1]:
            step()
        found = [wrong_gradients(way) for way in (WAYS["func"], on_lazy)]
        return [*found, wrong_gradients(WAYS["grad"], DIFFERENTIABLE)]

    assert isolated(run) == [{}, {}, {}]


@pytest.mark.slow
def test_with_the_cpp_alone(plain, shapes_library):
    """Where autograd runs above the pass, it has a gradient for views only."""
    views = {"view", "view_tuple"}

    def run():
        torch.ops.load_library(shapes_library)
        with pytest.raises(NotImplementedError, match="derivative for 'shapes::scale_"):
            backward(STACKS["aot_eager"])(loss_of("returns_itself"))
        return [wrong_gradients(WAYS["func"]), wrong_gradients(on_lazy, views)]

    assert isolated(run) == [{}, {}]


def test_second_derivatives(registered):
    x, y = (tensor[:2, :2].double().requires_grad_() for tensor in inputs())
    for op in ops.accumulate_functional, ops.step_functional:
        assert torch.autograd.gradcheck(op, (x, y), check_forward_ad=True)
        assert torch.autograd.gradgradcheck(op, (x, y))


def test_an_in_place_view(registered):
    def loss(x, y):
        turned = ops.swap_axes_(x * 1)
        ops.scale_(turned[0])
        return (turned * y.t()).sum()

    for name in "eager", "func", "grad":
        assert_close(list(WAYS[name](loss)), by_differences(loss), atol=1e-3, rtol=1e-3)


@pytest.mark.slow
def test_a_buffer_that_the_kernel_keeps_out_of_autograd_stays_out(
    registered, aten_module, plain
):
    x, seen = torch.ones(2, requires_grad=True), torch.zeros(2)
    compiled = torch.compile(lambda *a: ops.observe(*a), backend="aot_eager")
    for observe in compiled, aten_module.functionalize(ops.observe, libraries=[plain]):
        observe(x, seen).sum().backward()
    assert not seen.requires_grad
    assert_close(x.grad, torch.full((2,), 4.0))


def test_the_formula_of_a_declared_variant_serves_an_opaque_mutation(registered):
    def loss(x, y):
        return (ops.negate_(x * 1) * y).sum()

    x, y = inputs()
    assert_close(WAYS["func"](loss), (-y, -x))
    assert isolated(lambda: difference(on_lazy(loss), [-y, -x])) is None


def test_the_pass_notices_an_opaque_write_to_a_saved_tensor(aten_module, plain):
    def program(weight, x):
        product = (weight * x).sum()
        ops.shift(x)
        product.backward()

    functional = aten_module.functionalize(program, libraries=[plain])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        functional(torch.ones(2, requires_grad=True), torch.ones(2))


def test_a_write_through_an_opaque_view_reaches_the_base(registered):
    def loss(weight):
        base = torch.ones(2, 4)
        ops.heads(base, 2)[0].mul_(weight)
        return base.sum()

    assert torch.func.grad(functionalize(loss))(torch.tensor(3.0)) == 4


def test_a_declared_write_that_is_not_made_lets_the_gradient_through(registered):
    x = torch.ones(2, requires_grad=True)
    ops.shift_functional(x * 3, 0)[1].sum().backward()
    assert x.grad.tolist() == [3, 3]


def test_random_kernels_are_not_run_again(generated):
    schema = "drop_(Tensor(a!) x) -> Tensor(a!)"
    module = generated("Drawing", f"- func: drawing::{schema}")
    library = torch.library.Library("drawing", "FRAGMENT")
    library.impl(library.define(schema), lambda x: x.mul_(torch.rand_like(x)), "CPU")
    with module.register():
        result = torch.ops.drawing.drop_functional(torch.ones(3, requires_grad=True))
        with pytest.raises(
            NotImplementedError, match=r"drawing::drop_.*random numbers"
        ):
            result.sum().backward()


def test_a_view_that_detaches_still_does(generated):
    schema = "frozen(Tensor(a) x) -> Tensor(a)"
    module = generated("Frozen", f"- func: frozen::{schema}")
    library = torch.library.Library("frozen", "FRAGMENT")
    library.impl(library.define(schema), torch.detach, "CPU")
    x = torch.ones(2, requires_grad=True)
    with module.register():
        assert not torch.ops.frozen.frozen_copy(x).sum().backward()
    assert x._version == 0 and not x.grad.any()
