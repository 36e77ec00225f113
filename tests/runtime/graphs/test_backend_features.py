"""What torch.compile does for a graph, it still does for one that has to be mended."""

import copy
import io
import tempfile

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch._dynamo.utils import counters
from torch._inductor.utils import fresh_cache, run_and_get_code
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

from harness.isolation import isolated


def marked(x):
    """PyTorch loses the elements between these windows."""
    y = x * 1
    y.unfold(-1, 2, 3).mul_(0.5)
    return y


class Model(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.first, self.second = nn.Linear(width, width), nn.Linear(width, width)

    def forward(self, x):
        return self.second(marked(self.first(x)).tanh())


@pytest.fixture
def mended(aten_module):
    counters.clear()
    yield lambda fn, name="aot_eager", **settings: torch.compile(
        fn, backend=aten_module.backend(name), **settings
    )
    counters.clear()


def mended_graphs():
    return counters["gen_functionalization"]["mended"]


def leaves(*shapes):
    return [(torch.randn(shape) / 8).requires_grad_() for shape in shapes]


def gradients(fn, *args):
    result = fn(*args)
    return result, torch.autograd.grad(result.square().sum(), args)


def saved_bytes(fn, *args):
    """For the backward pass, the arguments aside."""
    assert mended_graphs()
    kept = {}

    def pack(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        fn(*args)
    return sum(n for at, n in kept.items() if at not in {a.data_ptr() for a in args})


def trains_like_eager(model, wrap, x, full=lambda gradient: gradient):
    twin = copy.deepcopy(model)
    for run in wrap(model), twin:
        run(x).square().sum().backward()
    assert mended_graphs()
    assert_close(
        [full(p.grad) for p in model.parameters()], [p.grad for p in twin.parameters()]
    )


def block(x, w):
    return (x @ w).sigmoid() @ w


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, w: checkpoint(block, marked(x), w, use_reentrant=False),
        lambda x, w: checkpoint(
            lambda x: marked(block(x, w)).sin() @ w, x, use_reentrant=False
        ),
    ],
    ids=["before", "inside"],
)
def test_checkpoints(mended, fn):
    args, compiled = leaves((64, 64), (64, 64)), mended(fn)
    assert_close(gradients(compiled, *args), gradients(fn, *args))
    # At most what enters the checkpoint.
    assert saved_bytes(compiled, *args) <= args[0].nbytes


def test_a_checkpoint_writes_to_a_buffer(mended):
    def body(x):
        seen.unfold(0, 2, 3).fill_(1)
        return x.sin().sin()

    def fn(x):
        return checkpoint(body, x, use_reentrant=False) + seen

    args, seen = leaves(7), torch.zeros(7)
    assert_close(gradients(mended(fn), *args), gradients(fn, *args))


def test_the_partition_computes_pointwise_operators_again(mended):
    def fn(x, w):
        return marked(x @ w).cos().cos().cos().cos().cos()

    args, compiled = leaves((64, 64), (64, 64)), mended(fn)
    assert_close(gradients(compiled, *args), gradients(fn, *args))
    assert saved_bytes(compiled, *args) < 2 * args[0].nbytes


def test_one_graph_serves_all_sizes(mended):
    model = Model()
    compiled = mended(model, dynamic=True)
    for rows in 3, 5, 9:
        (x,) = leaves((rows, 16))
        assert_close(gradients(compiled, x), gradients(model, x))
    assert mended_graphs() == 1


def test_compiled_autograd(mended):
    def wrap(model):
        step = mended(lambda x: model(x).square().sum().backward())
        return lambda x: step(x) or x.clone().requires_grad_()

    with torch._dynamo.config.patch(compiled_autograd=True):
        trains_like_eager(Model(), wrap, torch.randn(4, 16))
    assert counters["compiled_autograd"]["captures"] == 1


def test_compiled_autograd_of_an_eager_forward(aten_module):
    model, x = Model(), torch.randn(4, 16)
    wanted = torch.autograd.grad(model(x).sum(), model.first.weight)
    loss, compiler = model(x).sum(), torch.compile(
        backend=aten_module.backend("aot_eager")
    )
    with torch._dynamo.compiled_autograd._enable(compiler):
        loss.backward()
    assert_close(model.first.weight.grad, wanted[0])


def in_a_group(work):
    """In a child, since a process group leaves threads behind."""

    def child():
        with tempfile.TemporaryDirectory() as folder:
            store = dist.FileStore(f"{folder}/store", 1)
            dist.init_process_group("gloo", store=store, rank=0, world_size=1)
            work(dist.device_mesh.init_device_mesh("cpu", (1,)))
        return "done"

    assert isolated(child) == "done"


def test_ddp_with_several_buckets(mended, monkeypatch):
    class Two(nn.Sequential):
        def forward(self, x):
            return self[1](self[0](x))

    def wrap(model):
        return mended(nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1))

    def work(mesh):
        trains_like_eager(Two(Model(512), Model(512)), wrap, torch.randn(4, 512))
        assert mended_graphs() > 1

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    in_a_group(work)


def test_dtensor(mended, monkeypatch):
    from torch.distributed.tensor import parallel

    def work(mesh):
        def wrap(model):
            plan = {
                "first": parallel.ColwiseParallel(),
                "second": parallel.RowwiseParallel(),
            }
            return mended(
                parallel.parallelize_module(model, mesh, plan), fullgraph=True
            )

        trains_like_eager(Direct(), wrap, torch.randn(4, 16), lambda g: g.full_tensor())

    class Direct(Model):
        def forward(self, x):
            y = self.first(x).sin()
            y.unfold(-1, 2, 3).fill_(1)
            return marked(self.second(y))

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    in_a_group(work)


def test_a_write_to_a_wrapper_subclass(mended):
    def fn(x):
        x.unfold(0, 2, 3).fill_(7)
        return marked(x)

    x, twin = (TwoTensor(torch.arange(7.0), -torch.arange(7.0)) for _ in range(2))
    got, wanted = mended(fn, fullgraph=True)(x), fn(twin)
    assert_close([got.a, got.b, x.a, x.b], [wanted.a, wanted.b, twin.a, twin.b])


class Int8(torch.Tensor):
    """A quantized weight, whose linear also rounds the activations."""

    def __new__(cls, data, scale):
        return torch.Tensor._make_wrapper_subclass(cls, data.shape, dtype=scale.dtype)

    def __init__(self, data, scale):
        self.q, self.scale = data, scale

    def __repr__(self):
        return "Int8"

    def __tensor_flatten__(self):
        return ["q", "scale"], None

    @staticmethod
    def __tensor_unflatten__(inner, context, size, stride):
        return Int8(inner["q"], inner["scale"])

    @classmethod
    def __torch_function__(cls, f, types, args=(), kwargs=None):
        if f is F.linear:
            return F.linear(args[0].round(), args[1].q.float()) * args[1].scale
        with torch._C.DisableTorchFunctionSubclass():
            return f(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, f, types, args=(), kwargs=None):
        assert f.overloadpacket.__name__ in ("detach", "clone", "alias"), f
        return Int8(f(args[0].q), f(args[0].scale))


def test_quantized_weights(mended):
    def fn(x, weight):
        y = F.linear(marked(x), weight)
        y.unfold(-1, 2, 3).neg_()
        return y

    weight = Int8(torch.randint(-9, 9, (8, 8), dtype=torch.int8), torch.rand(8))
    x = torch.randn(2, 8) * 4
    assert_close(mended(fn, fullgraph=True)(x, weight), fn(x, weight))
    assert mended_graphs()


def test_jagged_and_sparse_tensors(mended):
    def fn(jagged, x, table):
        rows = F.embedding(torch.tensor([0, 2]), table, sparse=True)
        return (jagged * marked(x)).values().sum(0) + marked(rows)

    parts = [torch.randn(2, 7), torch.randn(5, 7)]
    args = torch.nested.nested_tensor(parts, layout=torch.jagged), *leaves(7, (4, 7))
    results = [run(*args) for run in (mended(fn, fullgraph=True), fn)]
    assert_close(*results)
    assert_close(*(torch.autograd.grad(r.sum(), args[1:]) for r in results))


def test_transforms_inside(mended):
    def loss(w, x):
        return marked(x @ w).tanh().sum()

    fn = torch.func.vmap(torch.func.grad(loss), (None, 0))
    args = torch.randn(4, 7), torch.randn(5, 4)
    assert_close(mended(fn, fullgraph=True)(*args), fn(*args))


def test_a_region_that_is_compiled_once(mended):
    region = torch.compiler.nested_compile_region(lambda x, w: marked(x @ w).sin())

    def fn(x, w):
        return region(marked(region(x, w)), w)

    args = leaves((8, 8), (8, 8))
    assert_close(gradients(mended(fn, fullgraph=True), *args), gradients(fn, *args))


def test_autocast_inside(mended):
    def fn(x, w):
        with torch.autocast("cpu"):
            y = (x @ w).to(torch.bfloat16)
            y.unfold(-1, 2, 3).neg_()
            return (y @ w).float()

    args = leaves((4, 8), (8, 8))
    got, wanted = gradients(mended(fn), *args), gradients(fn, *args)
    # Eager casts `w` once, and so adds its two gradients in bfloat16.
    assert_close(got, wanted, rtol=1e-2, atol=1e-3)


@pytest.mark.slow
def test_freezing(mended):
    class Frozen(nn.Sequential):
        def forward(self, x):
            self.count.unfold(0, 1, 2).add_(1)
            return marked(self[1](self[0](x)))

    model = Frozen(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8)).eval()
    model.register_buffer("count", torch.ones(3))
    x = torch.randn(1, 3, 8, 8)
    with torch.no_grad(), torch._inductor.config.patch(freezing=True):
        got, (code,) = run_and_get_code(mended(model, "inductor"), x)
        assert model.count.tolist() == [2, 1, 2]
        assert_close(got, model(x), rtol=1e-4, atol=1e-4)
    assert "_frozen_param" in code and "sqrt" not in code


@pytest.mark.slow
def test_a_warm_cache_serves_the_graph_and_its_aliases(mended, monkeypatch):
    def fn(x, state):
        state.unfold(0, 2, 3).add_(1)
        y = marked(x)
        return y, y[1:]

    # The tests turn it off for good, through the environment.
    switch = "torch._functorch.aot_autograd.should_use_local_autograd_cache"
    monkeypatch.setattr(switch, lambda: True)
    with fresh_cache():
        for _ in range(2):
            torch._dynamo.reset(), counters.clear()
            (x,), state = leaves(7), torch.zeros(7)
            whole, tail = mended(fn, "inductor")(x, state)
            tail.mul_(2)
            whole.sum().backward()
            assert state.tolist() == [1, 1, 0, 1, 1, 0, 0]
            assert x.grad.tolist() == [0.5, 1, 2, 1, 1, 2, 2]
    assert counters["aot_autograd"]["autograd_cache_hit"] == 1


# The backend as an object.


def test_equal_arguments_give_equal_backends(aten_module, mended):
    backend = aten_module.backend
    assert backend("aot_eager") == backend("aot_eager") != backend("eager")
    assert backend(preserve=[torch.ops.aten.linear]) == backend(
        preserve=torch.ops.aten.linear
    )
    assert len({backend(), backend(), backend(keep_input_mutations=True)}) == 2
    for _ in range(3):
        mended(marked)(torch.ones(7))
    assert mended_graphs() == 1


def test_a_compiled_model_can_be_pickled(aten_module):
    backend = aten_module.backend("aot_eager", preserve=[torch.ops.aten.silu])
    model, file = torch.compile(nn.Linear(4, 4), backend=backend), io.BytesIO()
    torch.save((model, backend), file)
    loaded, twin = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert twin == backend == copy.deepcopy(backend)
    assert_close(loaded(torch.ones(4)), model(torch.ones(4)))


def test_a_compiler_gets_reset_and_its_settings_and_may_be_boxed(aten_module):
    class Compiler(list):
        def __call__(self, graph, inputs, **settings):
            self.append(settings)
            run = lambda arguments: graph(*arguments)  # noqa: E731
            run._boxed_call = True
            return run

        def reset(self):
            self.append("reset")

    compiler = Compiler()
    backend = aten_module.backend(compiler)
    compiled = torch.compile(marked, backend=backend, options={"level": 2})
    assert_close(compiled(torch.ones(7)), marked(torch.ones(7)))
    torch._dynamo.reset()
    assert compiler == [{"options": {"level": 2}}, "reset"]


@pytest.mark.parametrize("keeps", [False, True])
@pytest.mark.parametrize("view", [lambda x: x[0], lambda x: x.unfold(0, 1, 2)])
def test_a_compiler_may_ask_for_the_final_writes(aten_module, keeps, view):
    def compiler(graph, inputs):
        graph(*inputs)
        writes.extend(
            n for n in graph.graph.nodes if n.target is torch.ops.aten.copy_.default
        )
        return graph

    writes, x, twin = [], torch.zeros(3), torch.zeros(3)
    backend = aten_module.backend(compiler, keep_input_mutations=keeps)
    torch.compile(lambda x: view(x).add_(1).sum(), backend=backend)(x)
    view(twin).add_(1)
    assert x.tolist() == twin.tolist()
    assert [write.args[0].op for write in writes] == ["placeholder"] * keeps
