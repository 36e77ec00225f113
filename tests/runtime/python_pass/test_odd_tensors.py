"""Collectives, wrapper subclasses, and memory from NumPy or a file."""

import io

import numpy
import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional_collectives
from torch.distributed.tensor import DTensor, Replicate, Shard, init_device_mesh
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.testing._internal.two_tensor import TwoTensor

from harness.tensors import difference

c10d = torch.ops._c10d_functional


def ramp(*shape):
    return torch.arange(1.0, torch.Size(shape).numel() + 1).view(shape).clone()


class LateWork(dist.Work):
    """Does its writes only when it is waited for."""

    def __init__(self, write):
        super().__init__()
        self.write = write

    def wait(self, timeout=None):
        write, self.write = self.write, lambda: None
        write()
        return True


@pytest.fixture(scope="module")
def world():
    """Two ranks that hold the same data, and no socket."""
    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    yield dist.group.WORLD
    dist.destroy_process_group()


COLLECTIVES = {
    "all_reduce": lambda out, x: dist.all_reduce(out[1]),
    "broadcast": lambda out, x: dist.broadcast(out[0], 0),
    "gather_into": lambda out, x: dist.all_gather_into_tensor(out[1], x[:2]),
    "gather_own_part": lambda out, x: dist.all_gather_into_tensor(out[1], out[1, :2]),
    "all_gather": lambda out, x: dist.all_gather(list(out), x),
    "gather": lambda out, x: dist.gather(x, list(out)),
    "scatter": lambda out, x: dist.scatter(out[1], [x, x + 1]),
    "reduce_scatter": lambda out, x: dist.reduce_scatter(out[0], [x, x + 1]),
    "reduce_scatter_tensor": lambda out, x: dist.reduce_scatter_tensor(out[0, :2], x),
    "all_to_all_single": lambda out, x: dist.all_to_all_single(out[1], x),
    "all_to_all": lambda out, x: dist.all_to_all(list(out), [x, x + 1]),
    "async": lambda out, x: [
        work.wait()
        for work in [dist.all_gather_into_tensor(r, x[:2], async_op=True) for r in out]
    ],
    "barrier": lambda out, x: dist.barrier(),
    "objects": lambda out, x: dist.broadcast_object_list([{"a": 1}], 0),
}


@pytest.mark.parametrize("name", COLLECTIVES)
def test_collective_writes_reach_every_alias(agrees, world, name):
    def program(out, x):
        before, column = out * 1, out[:, 1]
        COLLECTIVES[name](out, x)
        own = torch.zeros(2, 4)
        COLLECTIVES[name](own, x)
        return before, column + 0, own

    agrees(program, lambda: (ramp(2, 4) * 10, ramp(4)))


def test_receive_is_written_when_it_is_waited_for(agrees, world):
    pending = []

    def receive(tensors, group, source, tag):
        memory = tensors[0].numpy()
        pending.append(LateWork(lambda: memory.fill(source + tag)))
        return pending[-1].boxed()

    def program(x):
        works = [dist.irecv(row, 1, tag=tag) for tag, row in enumerate(x)]
        for work in works:
            work.wait()
        return x + 0

    with torch.library._scoped_library("c10d", "IMPL") as library:
        library.impl("recv_", receive, "CPU", allow_override=True)
        assert agrees(program, lambda: (ramp(2, 2),)).tolist() == [[1, 1], [2, 2]]


def test_functional_collectives(agrees, world):
    def program(x):
        gathered = functional_collectives.all_gather_tensor(x, 0, world)
        gathered[0].add_(1)
        raw = c10d.all_reduce(x, "sum", world.group_name)
        c10d.wait_tensor(raw).mul_(2)
        c10d.wait_tensor(c10d.all_reduce_(x[1], "sum", world.group_name)).add_(1)
        out = torch.zeros(2, 4)
        c10d.all_gather_into_tensor_out(x[0], 2, world.group_name, out=out[1])
        c10d.wait_tensor(out)
        return gathered * 1, gathered.wait(), raw, out

    agrees(program, lambda: (ramp(2, 2),))


def test_graph_waits_for_a_collective(traces, world):
    def program(x):
        return functional_collectives.all_gather_tensor(x, 0, world).add_(1) * 1

    graph = traces(program, lambda: (ramp(2, 2),), tracing_mode="fake")
    (wait,) = graph.graph.find_nodes(
        op="call_function", target=c10d.wait_tensor.default
    )
    assert wait.users


def test_dtensor(functionalize, world):
    mesh = init_device_mesh("cpu", (2,))

    def program(sharded, weight):
        local = sharded.to_local()
        sharded.mul_(2)[:, 0].add_(1)
        local[0].zero_()
        inside = DTensor.from_local(local * 3, mesh, [Shard(0)]).add_(sharded)
        (inside * weight).sum().backward()
        return inside, inside.redistribute(mesh, [Replicate()]).to_local() + 0

    def observed(fn):
        weight = DTensor.from_local(ramp(2), mesh, [Replicate()]).requires_grad_()
        sharded = DTensor.from_local(ramp(2, 2), mesh, [Shard(0)])
        inside, whole = fn(sharded, weight)
        return [t.to_local().detach() for t in (inside, sharded, weight.grad)], whole

    assert difference(observed(functionalize(program)), observed(program)) is None


def test_inner_tensors_of_a_wrapper_stay_current(functionalize):
    def program(pair):
        pair[0].mul_(2)
        pair.b.add_(1)
        return pair + 0, pair.a + 0

    def observed(fn):
        pair = TwoTensor(ramp(2, 2), -ramp(2, 2))
        whole, part = fn(pair)
        return whole.a, whole.b, part, pair.a, pair.b

    assert difference(observed(functionalize(program)), observed(program)) is None
    with pytest.raises(NotImplementedError, match="TwoTensor and its inner tensor"):
        make_fx(functionalize(program))(TwoTensor(ramp(2, 2), ramp(2, 2)))


def test_numpy_memory_is_shared_both_ways(agrees):
    def program():
        array = numpy.arange(6, dtype=numpy.float32).reshape(2, 3)
        tensor, column = torch.from_numpy(array), torch.from_numpy(array[:, 1])
        row, bits = tensor[1], tensor.view(torch.int32)
        row.add_(10)
        seen = torch.tensor(array.tolist())
        array[1, 1] = -1
        column.mul_(2)
        return seen, row + 0, bits + 0, tensor + 0

    agrees(program, tuple)


@pytest.mark.parametrize(
    "on", [torch.from_dlpack, lambda a: torch.frombuffer(a, dtype=torch.float32)]
)
def test_other_foreign_memory_is_shared_both_ways(agrees, on):
    def program():
        array = numpy.zeros(3, dtype=numpy.float32)
        tail = on(array)[1:].add_(1)
        array[2] += 4
        return tail + 0, array.tolist()

    agrees(program, tuple)


def test_load_keeps_bits_and_parameters(agrees):
    conjugate, saved = (ramp(2) * 1j).conj(), io.BytesIO()
    torch.save([conjugate, conjugate.imag.clone(), torch.nn.Parameter(ramp(2))], saved)

    def program():
        first, second, parameter = torch.load(io.BytesIO(saved.getvalue()))
        return first + second, first, parameter

    agrees(program, tuple)


@pytest.mark.parametrize("zipped", [True, False])
def test_load_inside(agrees, zipped):
    base, saved = ramp(2, 3), io.BytesIO()
    contents = {"base": base, "row": base[1], "counts": torch.arange(3)}
    torch.save(contents, saved, _use_new_zipfile_serialization=zipped)

    def program(x):
        loaded = torch.load(io.BytesIO(saved.getvalue()), weights_only=zipped)
        loaded["row"].add_(x)
        return loaded["base"] * loaded["counts"]

    agrees(program, lambda: (ramp(3),))


def test_save_and_load_inside(agrees):
    def program(x):
        saved = io.BytesIO()
        torch.save(x.mul_(2)[1], saved)
        saved.seek(0)
        return torch.load(saved).add_(1)

    agrees(program, lambda: (ramp(2, 3),))


def test_memory_mapped_file(agrees, tmp_path):
    torch.save(ramp(2, 3), tmp_path / "saved.pt")
    load = lambda: torch.load(tmp_path / "saved.pt", mmap=True)  # noqa: E731
    agrees(lambda: load()[1].add_(1).view(torch.int32) + 0, tuple)


SPARSE_READS = {
    "product": lambda s, x: torch.sparse.mm(s, x.add_(1)),
    "compressed": lambda s, x: s.to_sparse_csr() @ x.t(),
    "made inside": lambda s, x: (x.t().to_sparse() + s).to_dense().mul_(2),
    "from parts": lambda s, x: torch.sparse_coo_tensor(x.long() % 2, x[0]).to_dense(),
    "nested": lambda s, x: torch.nested.nested_tensor(
        [x[0], x[1, :1]]
    ).to_padded_tensor(0),
}


@pytest.mark.parametrize("name", SPARSE_READS)
def test_sparse_and_nested_tensors_can_be_read(agrees, name):
    sparse = torch.eye(2).to_sparse()
    agrees(lambda x: SPARSE_READS[name](sparse, x), lambda: (ramp(2, 2),))


def test_views_of_sparse_tensors_can_be_read(aten_module):
    def program(x):
        embedding = torch.nn.Embedding.from_pretrained(x, freeze=False, sparse=True)
        embedding(torch.tensor([1, 1])).sum().backward()
        return embedding.weight.grad.coalesce().values() * 2

    assert torch.equal(
        aten_module.functionalize(program)(ramp(2, 2)), program(ramp(2, 2))
    )


@pytest.mark.parametrize(
    "write",
    [
        lambda x: x.to_sparse().mul_(2),
        lambda x: x.to_sparse().values().neg_(),
        lambda x: (torch.sparse_coo_tensor([[0, 1]], y := x * 2), y.neg_()),
    ],
)
def test_writes_to_sparse_tensors_are_refused(functionalize, write):
    with pytest.raises(NotImplementedError, match="sparse"):
        functionalize(write)(ramp(2))
