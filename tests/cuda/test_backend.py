"""The backend on a real GPU: Triton kernels, CUDA graphs and training."""

import copy

import pytest
import torch
from torch.testing import assert_close

from harness.models import ConvNet

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")

if torch.cuda.is_available():
    import triton
    import triton.language as tl

    @triton.jit
    def add_to(target, source, stride, COUNT: tl.constexpr):
        index = tl.arange(0, COUNT)
        place = target + index * stride
        tl.store(place, tl.load(place) + tl.load(source + index))


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch._dynamo.reset()


def ramp(count):
    return torch.arange(float(count), device="cuda")


@pytest.mark.parametrize("name", ["aot_eager", "inductor"])
@pytest.mark.parametrize(
    "view",
    [lambda x: x[:4], lambda x: x.unfold(0, 1, 3)[:, 0]],
    ids=["slice", "unfold"],
)
def test_a_triton_kernel_writes_to_a_view(aten_module, name, view):
    def fn(x, y):
        x.unfold(0, 2, 3).neg_()
        target = view(x)
        add_to[(1,)](target, y, target.stride(0), 4)
        return x * 2

    compiled = torch.compile(fn, backend=aten_module.backend(name), fullgraph=True)
    assert_close(*((run(x := ramp(12), ramp(4)), x) for run in (compiled, fn)))


def test_cuda_graphs_replay_a_mended_step(aten_module):
    def step(state, x):
        state.unfold(0, 2, 3).add_(x.sum())
        return state * 2

    compiled = torch.compile(
        step, backend=aten_module.backend(), mode="reduce-overhead"
    )
    ours, eagers = ramp(12), ramp(12)
    torch._dynamo.mark_static_address(ours)
    torch._dynamo.utils.counters.clear()
    for count in range(4):
        x = ramp(3) + count
        assert_close((compiled(ours, x).clone(), ours), (step(eagers, x), eagers))
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


def test_a_ring_buffer_is_rolled(aten_module):
    def step(ring):
        ring[-1] = 0
        ring.copy_(ring.roll(1, 0))

    ours, eagers = (ramp(1 << 20).view(1024, -1) for _ in range(2))
    torch.compile(step, backend=aten_module.backend())(ours), step(eagers)
    assert_close(ours, eagers)


def test_training_with_cudnn_goes_to_pytorch_untouched(aten_module):
    model, x = (
        ConvNet().cuda().double(),
        torch.randn(4, 3, 8, 8, device="cuda").double(),
    )
    twin = copy.deepcopy(model)
    torch._dynamo.utils.counters.clear()
    for run in torch.compile(model, backend=aten_module.backend("aot_eager")), twin:
        torch.manual_seed(0)
        run(x).sum().backward()
    assert_close(model.state_dict(), twin.state_dict())
    assert_close(*([p.grad for p in each.parameters()] for each in (model, twin)))
    assert set(torch._dynamo.utils.counters["gen_functionalization"]) == {"untouched"}
