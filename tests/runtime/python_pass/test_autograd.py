"""Gradients inside and outside the pass, plain and under functorch."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.func import grad, hessian, jacfwd, jacrev, jvp, vmap


class Reversed(torch.autograd.Function):
    """Its derivatives are not those of its forward, so ignoring them shows."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return x.clone().mul_(2)

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, gradient):
        return -gradient

    @staticmethod
    def jvp(ctx, tangent):
        return tangent * 7


class Increment(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x.add_(1)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.mark_dirty(inputs[0])

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 3


def assign_slice(x):
    y = x.clone()
    y[1:] = x[:-1] ** 2
    return y


def assign_into_constant(x):
    y = torch.zeros(4)
    y[1:] = x[1:].sin()
    return y


def write_pieces(x):
    y = x * 2
    y.view(2, 2)[0].mul_(x[:2])
    y.view(2, 2).t().diagonal().sin_()
    first, second = y.split(2)
    return torch.cat([second, first])


def rewrite_expanded_with_itself(x):
    y = x.clone()
    y.expand(3, 4)[1].mul_(x / x.detach())
    return y


def write_window(x):
    y = x.clone()
    y.unfold(0, 1, 2).mul_(x[:2, None])
    y.as_strided((2,), (2,), 1).exp_()
    return y


def write_without_grad(x):
    y = x * 3
    with torch.no_grad():
        y[1:].mul_(5)
    return y * x


def write_detached(x):
    y = x * 3
    y.detach()[:2].mul_(5)
    return y * y.detach() * x


def view_without_grad(x):
    with torch.no_grad():
        head = x[:2]
    return head * x[2:]


def transpose_a_view_in_place(x):
    y = x * x
    square = y.view(2, 2)
    row = square[0]
    square.t_().unsqueeze_(0)
    y.mul_(x)
    return square[0, 0] * row


def detach_in_place(x):
    y = x * x
    y.detach_()
    return y * x


def write_as_integers(x):
    y = x * x
    y.view(torch.int32).bitwise_or_(1 << 22)
    return y * x


def write_as_the_same_dtype(x):
    y = x * x
    return y.view(y.dtype).add_(x) * y


def complex_views(x):
    z = torch.fft.fft(x * 1j)
    z[0] = 0
    z[1:].conj().mul_(x[1:])
    return z[1:].abs() + z.real[:3]


def detached_alias_with_a_history(x):
    return (x * 2).detach().mul_(x)


def parts_of_complex_numbers(x):
    y = x * x
    z = torch.view_as_complex(y.view(2, 2)).mul_(1j)
    z.conj().imag[0].mul_(x[0])
    return y * z.split(1)[1].abs()


def custom_function(x):
    return Reversed.apply(x * x)[1:].mul(3)


PROGRAMS = [
    assign_slice,
    write_pieces,
    rewrite_expanded_with_itself,
    write_window,
    write_without_grad,
    write_detached,
    view_without_grad,
    transpose_a_view_in_place,
    custom_function,
]


def vector():
    return (torch.tensor([0.5, -1.0, 2.0, 1.5]),)


def total(fn):
    return lambda x: (fn(x) ** 2).sum()


def backward(fn):
    def run(x):
        total(fn)(x.requires_grad_()).backward()
        return x.grad

    return run


def double_backward(fn):
    def run(x):
        (first,) = torch.autograd.grad(
            total(fn)(x.requires_grad_()), x, create_graph=True
        )
        return torch.autograd.grad(first.sum(), x)

    return run


def dual(fn):
    def run(x):
        with forward_ad.dual_level():
            return tuple(forward_ad.unpack_dual(fn(forward_ad.make_dual(x, x + 1))))

    return run


TRANSFORMS = {
    "backward": backward,
    "double_backward": double_backward,
    "forward_ad": dual,
    "grad": lambda fn: grad(total(fn)),
    "jvp": lambda fn: lambda x: jvp(fn, (x,), (x + 1,)),
    "vmap": lambda fn: lambda x: vmap(fn)(torch.stack([x, x * 2])),
    "vmap_last": lambda fn: lambda x: vmap(fn, 1)(torch.stack([x, x * 2], 1)),
    "vmap_grad": lambda fn: lambda x: vmap(grad(total(fn)))(torch.stack([x, x * 2])),
    "grad_vmap": lambda fn: lambda x: grad(total(vmap(fn)))(torch.stack([x, x * 2])),
    "jacrev": jacrev,
    "jacfwd": jacfwd,
    "hessian": lambda fn: hessian(total(fn)),
}
CASES = [
    pytest.param(program, transform, id=f"{program.__name__}-{name}")
    for program in PROGRAMS
    for name, transform in TRANSFORMS.items()
    # Eager's own as_strided refuses a batch dimension that is not the outermost.
    if (program, name) != (write_window, "vmap_last")
]


@pytest.mark.parametrize(("program", "transform"), CASES)
def test_transform_outside(agrees, program, transform):
    agrees(program, vector, around=transform)


@pytest.mark.parametrize(("program", "transform"), CASES)
def test_transform_inside(agrees, program, transform):
    agrees(transform(program), vector)


@pytest.mark.parametrize("name", ["grad", "jvp", "vmap", "jacrev"])
@pytest.mark.parametrize("program", [assign_slice, write_pieces, custom_function])
def test_transform_inside_traces_to_a_pure_graph(traces, program, name):
    traces(TRANSFORMS[name](program), vector)


@pytest.mark.parametrize("program", [assign_slice, write_pieces, custom_function])
def test_transforms_on_both_sides(agrees, program):
    agrees(grad(total(program)), vector, around=TRANSFORMS["vmap"])
    agrees(grad(total(program)), vector, around=TRANSFORMS["grad"])


@pytest.mark.parametrize("name", ["backward", "grad", "jvp"])
@pytest.mark.parametrize(
    "program",
    [detach_in_place, write_as_integers, write_as_the_same_dtype, complex_views],
)
def test_what_cuts_or_bends_the_gradient(agrees, program, name):
    agrees(program, vector, around=TRANSFORMS[name])
    agrees(TRANSFORMS[name](program), vector)


@pytest.mark.parametrize("second", ["view", "captured"])
def test_gradient_reaches_an_alias_of_a_written_input(functionalize, second):
    weight, buffer = torch.ones(4, requires_grad=True), torch.zeros(4)

    def program(target, alias=None):
        target.add_(weight * 2)
        return (buffer[1:3] if alias is None else alias).square().sum()

    functionalize(program)(buffer, *[buffer[1:3]] * (second == "view")).backward()
    assert weight.grad.tolist() == [0, 8, 8, 0]


def test_outputs_that_are_views_stay_tied_to_their_base(agrees):
    def around(fn):
        def outer(x):
            y = x * 2
            of_input, whole, part = fn(y)
            of_input.relu_()
            whole.mul_(x)
            return y + part.sum()

        return backward(outer)

    agrees(lambda y: (y.view(2, 2), (z := y * 3 + 1), z[1:]), vector, around=around)


def test_outputs_that_are_views_of_a_dual_input(agrees):
    def around(fn):
        def outer(x):
            y = x * 2
            tail, pieces, data = fn(y)
            read = pieces[0] * data[0]
            tail.mul_(x[1:])
            return y * read

        return dual(outer)

    agrees(lambda y: (y[1:].sin_(), y.unbind(), y.data[1:]), vector, around=around)


def test_plain_output_stays_a_view_of_its_input(functionalize):
    weight, x = torch.ones(4, requires_grad=True), torch.zeros(4)
    view = functionalize(lambda x: x.view(2, 2))(x)
    x.add_(weight)
    assert torch.autograd.grad(view[0].sum(), weight)[0].tolist() == [1, 1, 0, 0]


def test_retained_gradient_of_an_output(functionalize):
    def program(x):
        hidden = x * 2
        hidden.retain_grad()
        return hidden, hidden.square().sum()

    hidden, loss = functionalize(program)(torch.ones(2, requires_grad=True))
    (loss + hidden.sum()).backward()
    assert hidden.grad.tolist() == [5, 5]


def test_function_that_the_pass_cannot_meet_is_refused(functionalize):
    built_in_apply = vars(torch._C._FunctionBase)["apply"].__get__(None, Reversed)
    with pytest.raises(NotImplementedError, match="custom autograd Function"):
        grad(total(functionalize(built_in_apply)))(*vector())


def test_vmap_may_write_a_batch_into_a_constant(functionalize):
    batch = torch.randn(3, 4)
    want = torch.stack([assign_into_constant(row) for row in batch])
    torch.testing.assert_close(vmap(functionalize(assign_into_constant))(batch), want)


@pytest.mark.parametrize("name", ["backward", "grad"])
def test_function_that_marks_its_input_dirty(agrees, name):
    def program(x):
        y = x * x
        Increment.apply(y)
        return y

    agrees(program, vector, around=TRANSFORMS[name])


@pytest.mark.parametrize("name", ["backward", "grad", "jvp", "vmap"])
def test_written_input_under_a_transform(agrees, name):
    def around(fn):
        def outer(x):
            y = x * 2
            return fn(y) + y

        return TRANSFORMS[name](outer)

    agrees(lambda y: y[1:].sin_().sum(), vector, around=around)


@pytest.mark.parametrize("name", ["backward", "grad", "vmap"])
def test_captured_tensor_of_the_outer_transform(functionalize, name):
    def outer(wrap):
        return lambda w: wrap(lambda x: (x * w)[1:].mul_(w[:3]))(torch.ones(4))

    got = TRANSFORMS[name](outer(functionalize))(*vector())
    torch.testing.assert_close(got, TRANSFORMS[name](outer(lambda fn: fn))(*vector()))


@pytest.mark.parametrize("name", ["backward", "grad"])
def test_hooks_fire_in_a_backward_outside(agrees, functionalize, name):
    def program(x):
        y = x * 2
        head = y[:2].mul_(3)
        if y.requires_grad:
            y.register_hook(lambda gradient: gradient * 10)
        return y.sin() * head.sum()

    want = agrees(program, vector, around=TRANSFORMS[name])
    nested = TRANSFORMS[name](functionalize(functionalize(program)))
    torch.testing.assert_close(nested(*vector()), want)


def test_input_that_is_saved_after_an_in_place_view(agrees):
    def around(fn):
        return grad(total(lambda x: fn(x.view(2, 2) * 1)))

    agrees(lambda x: x.t_() * x[0], vector, around=around)


def test_in_place_view_of_an_input_of_nested_passes(agrees, functionalize):
    def around(fn):
        def outer(x):
            y = x.clone().t()
            fn(y)
            return y

        return vmap(outer)

    nested = functionalize(lambda y: y.unsqueeze_(1))
    assert agrees(nested, lambda: (torch.ones(2, 3, 4),), around).shape == (2, 4, 1, 3)


def test_assigning_data_under_a_gradient_transform_is_refused(functionalize):
    def program(x):
        x.data = torch.ones(4)

    with pytest.raises(NotImplementedError, match="Use copy_"):
        grad(functionalize(program))(*vector())


def test_plain_input_joins_the_graph(functionalize):
    weight, buffer = torch.ones(3, requires_grad=True), torch.zeros(3)
    functionalize(lambda b: b.add_(weight * 2))(buffer)
    buffer.sum().backward()
    assert weight.grad.tolist() == [2, 2, 2]


def test_leaf_cannot_be_written_in_grad_mode(functionalize):
    with pytest.raises(RuntimeError, match="leaf Variable"):
        functionalize(torch.Tensor.neg_)(torch.ones(2, requires_grad=True))


def test_output_can_be_written_before_backward(agrees):
    def around(fn):
        return backward(lambda x: fn(x).mul_(x))

    agrees(lambda x: (x * 2).view(2, 2).t().reshape(4), vector, around=around)


@pytest.mark.parametrize("spoiled", ["output", "input"])
def test_spoiling_a_saved_tensor_afterwards_is_an_error(functionalize, spoiled):
    weight, x = torch.ones(3, requires_grad=True), torch.ones(3)
    output = functionalize(lambda x: (x * weight).exp())(x)
    (output if spoiled == "output" else x).add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


@pytest.mark.parametrize(
    "program",
    [
        assign_slice,
        write_pieces,
        write_window,
        write_without_grad,
        write_detached,
        write_as_integers,
        write_as_the_same_dtype,
        detached_alias_with_a_history,
        complex_views,
        parts_of_complex_numbers,
    ],
)
def test_traced_graph_can_be_differentiated(traces, program):
    graph = traces(program, lambda: (vector()[0].requires_grad_(),))
    torch.testing.assert_close(backward(graph)(*vector()), backward(program)(*vector()))
