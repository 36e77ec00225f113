"""The Python pass on a real GPU. Each program is compared with eager."""

import contextlib
import functools

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

# Triton looks the names in a kernel up among the globals.
with contextlib.suppress(ImportError):
    import triton.language as tl

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")

LONG_WAIT = 200_000_000  # cycles


class Watching(TorchDispatchMode):
    """With a mode below it, the pass writes to its inputs only at the end."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return op(*args, **(kwargs or {}))


@pytest.fixture
def functionalize(aten_module, remove):
    return functools.partial(aten_module.functionalize, remove=remove)


@pytest.fixture(params=[False, True], ids=["plain", "watched"])
def agrees(request, functionalize):
    def check(fn, make_inputs, **tolerances):
        def run(candidate):
            torch.manual_seed(0)
            inputs = make_inputs()
            return candidate(*inputs), inputs

        def watched(*inputs):
            with Watching():
                return functionalize(fn)(*inputs)

        want = run(fn)
        got = run(watched if request.param else functionalize(fn))
        torch.testing.assert_close(got, want, **tolerances)

    return check


def random(*shape, dtype=torch.float32):
    return torch.randn(shape, device="cuda").to(dtype)


def test_token_ids_after_a_transfer_that_does_not_block(agrees):
    def program(logits):
        torch.cuda._sleep(LONG_WAIT)
        ids = logits.argmax(1).to("cpu", non_blocking=True)
        last = ids[-1]
        torch.cuda.synchronize()
        return ids.tolist(), ids + 1, last.item()

    agrees(program, lambda: (random(8, 1000),))


@pytest.mark.parametrize("waits_inside", [False, True])
def test_a_write_on_a_side_stream(agrees, waits_inside):
    side = torch.cuda.Stream()

    def program(x):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.cuda._sleep(LONG_WAIT)
            x[0].add_(1)
        other = x[1] * 2
        if waits_inside:
            torch.cuda.current_stream().wait_stream(side)
        return other

    def inputs():
        torch.cuda.synchronize()
        return (random(2, 1000),)

    def synchronized(x):
        result = program(x)
        side.synchronize()
        return result

    agrees(program if waits_inside else synchronized, inputs)


def test_a_write_that_the_caller_waits_for(functionalize):
    side, x = torch.cuda.Stream(), torch.zeros(2, 1000, device="cuda")

    def program(x):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.cuda._sleep(LONG_WAIT)
            x[0].add_(1)

    with Watching():
        functionalize(program)(x)
    with torch.cuda.stream(side):
        assert x.sum(1).tolist() == [1000, 0]


def test_scaled_mm_of_a_transposed_weight(agrees):
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs float8")

    def program(a, w):
        one = torch.ones((), device="cuda")
        a, w = a.to(torch.float8_e4m3fn), w.to(torch.float8_e4m3fn)
        return torch._scaled_mm(a, w.t(), one, one, out_dtype=torch.bfloat16)

    agrees(program, lambda: (random(16, 32), random(48, 32)))


def test_attention_with_a_padded_bias(agrees):
    def program(q, padded, mask):
        q = q.detach().requires_grad_()
        with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
            bias = padded[..., :5].add_(mask)
            out = functional.scaled_dot_product_attention(q, q, q, bias)
        return out.detach(), torch.autograd.grad(out.sum(), q)

    shapes = (2, 3, 5, 8), (2, 1, 5, 8), (5, 5)
    agrees(program, lambda: [random(*s, dtype=torch.float16) for s in shapes])


def test_a_cpu_scalar_fills_an_expanded_tensor(agrees):
    agrees(lambda x: x.expand(2, 3).fill_(torch.tensor(3.0)) + 0, lambda: (random(3),))


def test_a_training_step(agrees):
    def step(x):
        model = torch.nn.Sequential(
            torch.nn.Conv2d(3, 4, 3, bias=False, device="cuda"),
            torch.nn.BatchNorm2d(4, device="cuda"),
            torch.nn.ReLU(True),
            torch.nn.Dropout(),
        )
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        for _ in range(2):
            model(x.permute(0, 3, 1, 2)).square().mean().backward()
            optimizer.step()
        return dict(model.state_dict())

    agrees(step, lambda: (random(2, 8, 8, 3),), atol=1e-3, rtol=1e-3)


def test_a_graph_passes_the_gradient_over_what_is_not_finite(functionalize):
    def program(x):
        (y := x * 1).detach().nan_to_num_(1, 2, 3)
        return y * 2

    x = torch.tensor([torch.inf, torch.nan, 1], device="cuda").repeat(1 << 18)
    graph = make_fx(functionalize(program))(x.requires_grad_())
    assert torch.equal(graph(x), program(x))
    assert torch.autograd.grad(graph(x).sum(), x)[0].eq(2).all()


def test_a_triton_kernel_that_writes_to_a_view(agrees, functionalize):
    triton = pytest.importorskip("triton")

    @triton.jit
    def add_into(out, source):
        at = tl.arange(0, 8)
        tl.store(out + 2 * at, tl.load(out + 2 * at) + tl.load(source + at))

    def program(x, y):
        torch.library.wrap_triton(add_into)[(1,)](x[1, ::2], y)
        return x * 2

    agrees(program, lambda: (random(2, 16), random(8)))
    graph = make_fx(functionalize(program))(random(2, 16), random(8))
    assert "triton_kernel_wrapper_functional" in graph.code
    x, y = random(2, 16), random(8)
    assert torch.equal(graph(x.clone(), y), program(x, y))
