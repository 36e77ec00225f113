"""What works without the aten library is the same with it."""

import itertools

import pytest
import torch
import torch._lazy.metrics
from torch._dynamo.backends.common import aot_autograd
from torch.func import functionalize
from torch.fx.experimental.proxy_tensor import make_fx

from harness.custom_stacks import start_lazy
from harness.isolation import isolated
from harness.tensors import difference

pytestmark = pytest.mark.slow


def ramp(*shape):
    return torch.arange(1.0, torch.Size(shape).numel() + 1).view(shape).clone()


@pytest.fixture
def both(loaded):
    """What a probe observes with the library, and without."""
    return lambda probe: (loaded(probe), isolated(probe))


def test_views_are_replayed_as_views(both):
    def probe():
        def fn(x, y):
            return x.view(-1, 2).t(), x.unfold(0, 2, 1), *y.unbind(), y.view(-1)

        leaf = ramp(4, 4).requires_grad_()
        outputs = torch.compile(fn, backend="aot_eager")(leaf, leaf[:2] * 1)
        with pytest.raises(RuntimeError, match="multiple views"):
            outputs[2].mul_(2)
        return [output.grad_fn.name() for output in outputs]

    ours, stock = both(probe)
    assert ours == stock
    assert ours[0] == "TBackward0"


def test_a_graph_that_returns_views_of_a_written_input_is_cached(loaded):
    def step(cache, key):
        cache[2] = key
        return cache[:3], cache.view(-1), cache.as_strided((2,), (4,))

    def hits():
        # The tests' environment turned it off when PyTorch was imported.
        torch._functorch.config._config["enable_autograd_cache"].env_value_force = True
        for _ in range(2):
            torch.compiler.reset()
            cache = torch.zeros(8, 4)
            outputs = torch.compile(step)(cache, torch.ones(4))
            assert all(output._base is cache for output in outputs)
            assert [output.sum() for output in outputs] == [4, 4, 0]
        return torch._dynamo.utils.counters["aot_autograd"]["autograd_cache_hit"]

    assert loaded(hits) > 0


def test_a_replayed_view_may_need_strides_that_the_new_value_lacks(loaded):
    def fn(x):
        flat = x.t().view(-1)
        x.masked_fill_(x > 3, 0)
        return flat * 1

    def probe():
        got = torch.compile(fn, backend="aot_eager")(ramp(2, 3).t())
        return difference(got, fn(ramp(2, 3).t()))

    assert loaded(probe) is None


def test_a_lazy_device_syncs_no_more_tensors(both):
    def probe():
        start_lazy()
        layers = [torch.nn.Linear(3, 2, bias=False, device="lazy") for _ in range(10)]
        torch._lazy.mark_step()
        return len(layers), torch._lazy.metrics.counter_value("SyncedTensorsWithIR")

    ours, stock = both(probe)
    assert ours == stock


def under_no_grad(x):
    y = x * 2
    with torch.no_grad():
        y.add_(1)
        y[0].mul_(2)
    return y * 1


def into_outs(x):
    x = x.detach()
    outs = [x.new_empty(size) for size in (0, 1, 6, 9, (2, 3))]
    return [torch.add(x, 1, out=out) for out in outs]


def through_views(x):
    y = x * 1
    y.unsqueeze(0).squeeze(0).t()[1:].add_(1)
    return y.view(-1)


def traced_nodes(fn):
    return len(make_fx(functionalize(fn))(ramp(2, 3).requires_grad_()).graph.nodes)


def lazy_calls(fn):
    start_lazy()
    x = ramp(2, 3).to("lazy").requires_grad_()
    torch._lazy.metrics.reset()
    torch.utils._pytree.tree_map(torch.Tensor.cpu, fn(x))
    return torch._lazy.metrics.counter_value("CreateLtcTensor")


# A graph of `under_no_grad` is longer than PyTorch's, whose gradient is wrong.
@pytest.mark.parametrize(
    ("count", "fn"),
    [
        (lazy_calls, under_no_grad),
        *itertools.product([traced_nodes, lazy_calls], [into_outs, through_views]),
    ],
)
def test_no_more_operators_run(both, count, fn):
    ours, stock = both(lambda: count(fn))
    assert ours <= stock


def test_a_compiler_gets_the_same_graph(both):
    def probe():
        graphs = []

        def record(module, _):
            # A dead node that has been removed still shows in the others' names.
            for number, node in enumerate(module.graph.nodes):
                node.name = f"node_{number}"
            graphs.append(str(module.graph))
            module.recompile()
            return module

        backend = aot_autograd(fw_compiler=record)

        def fn(x):
            return under_no_grad(x), torch.add(x, 1, out=x * 2), through_views(x)

        torch.compile(fn, backend=backend, fullgraph=True)(ramp(2, 3))
        return graphs

    ours, stock = both(probe)
    assert ours == stock


def test_anothers_kernel_for_an_aten_operator_is_kept(aten_library):
    def probe():
        library = torch.library.Library("aten", "IMPL")
        library.impl("neg_", lambda x: x.fill_(7), "Functionalize")
        torch.ops.load_library(aten_library)
        return functionalize(torch.neg_)(torch.ones(1)).item()

    assert isolated(probe) == 7
