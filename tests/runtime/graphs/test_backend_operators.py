"""Whatever PyTorch compiles, the backend compiles: also on a storage that it mends."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from harness.releases import skip_before
from harness.scenarios import ramp
from harness.tensors import difference

library = torch.library.Library("unlisted", "DEF")


def define(schema, kernel, **options):
    name = library.define(schema, **options)
    library.impl(name, kernel, "CompositeExplicitAutograd")
    return getattr(torch.ops.unlisted, name)


bump = define("bump(Tensor(a!) x) -> ()", lambda x: (x.add_(1), None)[1])
add_twice = define(
    "add_twice(Tensor(a!) out, Tensor? x) -> ()",
    lambda out, x: (out.add_(x).add_(x), None)[1],
)
scale_all = define(
    "scale_all(Tensor(a!)[] xs, *, float by) -> Tensor",
    lambda xs, by: sum(x.mul_(by).sum() for x in xs),
)


@torch.compiler.allow_in_graph
def unseen(x):
    bump(x)
    return x * 2


class Masked(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mask = x > 1
        y = x * ctx.mask
        y.unfold(0, 1, 2).mul_(3)
        return y

    @staticmethod
    def backward(ctx, grad):
        grad = grad * ctx.mask
        grad.unfold(0, 1, 2).mul_(3)
        return grad


class Watch(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, peak):
        ctx.peak = peak
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        ctx.peak.copy_(grad.abs().max())
        return grad, None


@pytest.fixture
def agrees(aten_module):
    def check(fn, use, name="aot_eager", **settings):
        backend = aten_module.backend(name)
        compiled = torch.compile(fn, backend=backend, fullgraph=True, **settings)
        assert difference(use(compiled), use(fn)) is None

    return check


CALLS = {
    "packet": lambda x: bump(x[1]),
    "overload": lambda x: bump.default(x=x[:, 1]),
    "through unfold": lambda x: bump(x.unfold(1, 1, 2)),
    "list": lambda x: scale_all([x[0], x[2]], by=2.0),
    "in a function": lambda x: unseen(x[1]),
    "reads its target": lambda x: add_twice(x, x),
    "reads a neighbour": lambda x: add_twice(x[0], x[1]),
    "writes twice": lambda x: scale_all([x[:2], x[1:]], by=2.0),
    "in a branch": lambda x: torch.cond(
        x.sum() > 0, lambda x: (bump(x), x.sum())[1], lambda x: x.sum(), (x,)
    ),
}


@pytest.mark.parametrize("is_mended", [False, True])
@pytest.mark.parametrize("name", CALLS)
def test_a_custom_write_needs_no_library(agrees, name, is_mended):
    def fn(x):
        if is_mended:
            x.unfold(0, 1, 2).neg_()
        return CALLS[name](x), x * 1

    agrees(fn, torch.no_grad()(lambda fn: (fn(x := ramp(3, 3) - 9), x)))


@torch._dynamo.nonstrict_trace
def write_in_a_traced_function(x):
    y = x * 2
    y.unfold(0, 1, 2).neg_()
    return x.unfold(0, 1, 2).mul_(3).sum() + y


def write_in_a_branch(x):
    return torch.cond(
        x.sum() > 0, lambda x: x.unfold(0, 1, 2).add_(1).sum(), torch.sum, (x,)
    )


def write_in_a_loop(x):
    def body(i, total):
        x.unfold(0, 1, 2).mul_(2)
        return i + 1, total + x.sum()

    return torch.while_loop(
        lambda i, _: i < 3, body, (torch.tensor(0), torch.tensor(0.0))
    )


def write_in_a_scan(x):
    def body(carry, row):
        carry = carry.clone()
        carry.unfold(0, 1, 2).add_(row.sum())
        return carry, carry * 2

    return torch._higher_order_ops.scan(body, x[0].clone(), x)


def statistics_in_the_input(x):
    x.unfold(0, 1, 2).neg_()
    return F.batch_norm(x[1:] * 1, x[0], torch.ones(3), training=True)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: write_in_a_traced_function(x),
        write_in_a_branch,
        write_in_a_loop,
        write_in_a_scan,
        statistics_in_the_input,
    ],
)
def test_writes_inside_an_operator(agrees, fn):
    if fn in (write_in_a_branch, write_in_a_loop):
        skip_before("2.13", "Dynamo refuses a body that writes to its operand")
    agrees(fn, torch.no_grad()(lambda fn: (fn(x := ramp(3, 3)), x)))


def test_a_custom_write_to_inputs_at_any_offset(agrees):
    def use(fn):
        x = ramp(5, 2, 2)
        return fn(x[0], x[4]), fn(x[1], x[4]), fn(x[2], x[2]), x

    agrees(lambda a, b: (bump(a[1]), add_twice(a[0], b[0]), a + b), use)


def test_a_function_keeps_tensors_on_its_context(agrees):
    def use(fn):
        x = ramp(5).requires_grad_()
        return fn(x), torch.autograd.grad(fn(x).sum(), x)

    agrees(lambda x: Masked.apply(x * 2) * 2, use)


def test_a_backward_pass_writes_to_a_buffer(agrees):
    def fn(x, peak):
        y = x * 1
        y.unfold(0, 1, 2).mul_(3)
        return Watch.apply(y, peak).square()

    def use(fn):
        x, peak = ramp(3).requires_grad_(), torch.zeros(())
        return torch.autograd.grad(fn(x, peak).sum(), x), peak

    agrees(fn, use)


def test_both_passes_write_to_one_buffer(agrees):
    def fn(x, peaks):
        peaks.copy_(x.detach().amax())
        return Watch.apply(x, peaks) * 2

    def use(fn):
        x, peaks = ramp(3).requires_grad_(), torch.zeros(())
        return fn(x, peaks).sum().backward(), peaks

    agrees(fn, use)


def test_a_write_to_the_values_of_a_jagged_tensor(agrees):
    def fn(jagged):
        values = jagged.values()
        torch.add(values, 1, out=values)
        return (jagged * 2).values()

    def use(fn):
        values, offsets = ramp(3, 2), torch.tensor([0, 1, 3])
        return fn(torch.nested.nested_tensor_from_jagged(values, offsets)), values

    agrees(fn, use)


@pytest.mark.parametrize(
    "write",
    [
        lambda x, i, j: torch._foreach_add_([x[i], x[j]], 1.0),
        lambda x, i, j: add_twice(x[i], x[j]),
    ],
)
def test_an_overlap_that_comes_with_other_integers(agrees, write):
    def use(fn):
        pairs = (2, 3), (3, 5), (4, 4)
        return [(fn(x := ramp(6, 2), *pair), x) for pair in pairs]

    agrees(write, use, dynamic=True)


def test_a_backward_pass_that_writes_to_a_result_is_refused(aten_module):
    def fn(x):
        peak = x.detach().sum()
        return Watch.apply(x, peak), peak

    compiled = torch.compile(fn, backend=aten_module.backend("aot_eager"))
    with pytest.raises(Exception, match=r"torch\.compiler\.disable"):
        compiled(ramp(3).requires_grad_())


def test_a_script_object(agrees):
    from torch.testing._internal.torchbind_impls import init_torchbind_implementations

    try:
        init_torchbind_implementations()
    except Exception:
        pytest.skip("this build of PyTorch has no library of test classes")

    def fn(queue, x):
        x.unfold(0, 1, 2).neg_()
        queue.push(x * 2)
        return queue.pop() + queue.size()

    def use(fn):
        queue = torch.classes._TorchScriptTesting._TensorQueue(torch.empty(0))
        return fn(queue, x := ramp(3)), x

    agrees(fn, use)


def test_a_leaf_function(agrees):
    decorators = pytest.importorskip("torch._dynamo.decorators")
    if not hasattr(decorators, "leaf_function"):
        pytest.skip("this release has no leaf_function")

    @decorators.leaf_function(mutates_args={"x"})
    def double(x):
        return (x.mul_(2).sum(),)

    double.register_fake(lambda x: (x.sum(),))

    def fn(x):
        return double(x.unfold(0, 1, 2))[0], x * 1

    agrees(fn, lambda fn: (fn(x := ramp(3)), x))


@pytest.mark.parametrize("is_mended", [False, True])
def test_a_checkpoint_does_not_draw_again_in_a_branch(aten_module, is_mended):
    def region(x, flag):
        noise = torch.cond(flag, torch.rand_like, torch.ones_like, (x.detach(),))
        return (x * noise) * x

    def fn(x, flag):
        y = x * 1
        if is_mended:
            y.unfold(0, 1, 2).mul_(1)
        return checkpoint(region, y, flag, use_reentrant=False)

    x = torch.ones(64, requires_grad=True)
    y = torch.compile(fn, backend=aten_module.backend("aot_eager"))(
        x, torch.tensor(True)
    )
    y.sum().backward()
    assert torch.allclose(x.grad, 2 * y)


@pytest.mark.parametrize("dropout", [F.dropout, F.dropout1d, F.alpha_dropout])
def test_dropout_that_is_off_returns_its_argument(agrees, dropout):
    def fn(x):
        dropout(x, 0.1, training=False).sub_(2)
        return x.sum(), dropout(x, 0.0, training=True)

    def use(fn):
        total, same = fn(x := ramp(2, 3))
        return total, same.mul_(2), x

    agrees(fn, use)
