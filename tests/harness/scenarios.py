"""Programs in which two features meet. Each was once wrong, most of them in silence.

A scenario takes `run` and returns what it observed. `run(fn, make_inputs)` gives `fn` as
the stack runs it, and a stack that traces calls `make_inputs` for its examples.
"""

import io
from collections.abc import Callable
from typing import NamedTuple

import numpy
import torch
import torch.distributed as dist
import torch.nn.functional as F

from .implementations import MODES


class Scenario(NamedTuple):
    fn: Callable
    stacks: tuple[str, ...]  # a mode of the pass, or a tracing mode of make_fx
    wrapper: bool  # a kernel on PyTorch's wrapper can reach it
    may_refuse: bool  # a NotImplementedError of ours also passes


SCENARIOS: dict[str, Scenario] = {}


def scenario(*stacks, wrapper=False, may_refuse=False):
    def add(fn):
        SCENARIOS[fn.__name__] = Scenario(fn, stacks or MODES, wrapper, may_refuse)

    return add


def ramp(*shape, dtype=torch.float32):
    return torch.arange(1, torch.Size(shape).numel() + 1).to(dtype).view(shape).clone()


def gradient(fn, x):
    """The result, and the gradient of its sum, for an input that may be written."""
    x.requires_grad_()
    result = fn(x * 1)
    return result, torch.autograd.grad(result.real.sum(), x)


def fake_process_group():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group(
        "fake", rank=0, world_size=2, store=FakeStore()
    )  # no sockets


# Gradients.


@scenario()
def nested_under_grad(run):
    return torch.func.grad(run(run(lambda x: (x * x).sum())))(ramp(2))


@scenario(wrapper=True)
def foreach_on_a_view(run):
    def f(x):
        column = x.view(2, 1)
        torch._foreach_mul_([column], 3.0)
        return column * 1

    return gradient(run(f), ramp(2))


@scenario()
def in_place_view_of_a_conjugate(run):
    return gradient(
        run(lambda x: x.conj().t_()), ramp(2, 2, dtype=torch.cfloat) * (1 + 2j)
    )


@scenario(wrapper=True)
def write_through_an_integer_view(run):
    def f(x):
        y = x * 5
        y.view(torch.int32).bitwise_and_(-2)
        return y + x

    return gradient(run(f), ramp(2))


@scenario(wrapper=True)
def no_grad_write_over_infinity(run):
    def f(x):
        y = x * 1
        with torch.no_grad():
            y.fill_(2)
        return y

    return gradient(run(f), torch.tensor([float("inf"), 1.0]))


@scenario(wrapper=True)
def complex_assignment(run):
    def f(x):
        y = x * 1
        y[0] = 2
        return y

    return gradient(run(f), ramp(2, dtype=torch.cfloat))


@scenario(wrapper=True)
def in_place_view_of_an_input_then_saved(run):
    return gradient(run(lambda x: x.unsqueeze_(0) * x), ramp(2))


@scenario("real")
def graph_with_detach(run):
    def leaf():
        return (ramp(2).requires_grad_(),)

    (x,) = leaf()
    return torch.autograd.grad(run(lambda x: x.exp().detach() * x, leaf)(x).sum(), x)


@scenario()
def transpose_of_an_input_under_vmap(run):
    return torch.vmap(run(lambda x: x.transpose_(0, 1) + 0))(ramp(2, 2, 3))


# Eager's layout decides whether a later reshape aliases.


@scenario(wrapper=True)
def channels_last_after_a_write(run):
    def f(x):
        x.masked_fill_(x > 50, 0)
        y = F.conv2d(x, torch.ones(2, 2, 1, 1))
        y.flatten(1).zero_()
        return y.sum(), y.stride()

    return run(f)(ramp(2, 2, 2, 4).contiguous(memory_format=torch.channels_last))


# out=.


@scenario(wrapper=True)
def out_whose_functional_form_returns_its_input(run):
    def f(x):
        y = torch.conj_physical(x, out=torch.empty(2))
        x.add_(1)
        return y

    return run(f)(ramp(2))


@scenario(wrapper=True)
def factory_keeps_the_shape_of_out(run):
    return run(lambda x: torch.arange(6, out=x) + 0)(ramp(2, 3))


@scenario(wrapper=True)
def dtype_comes_from_out(run):
    a = torch.full((16, 16), 1.125).to(torch.float8_e4m3fn)

    def f(a, scale, out):
        return torch._scaled_mm(a, a.t(), scale, scale, out=out)[0]

    return run(f)(a, torch.tensor(1.1), torch.empty(16, 16, dtype=torch.bfloat16))


# Writes that no schema declares, and tensors inside other tensors.


@scenario()
def collective_into_a_row(run):
    def f(x):
        gathered = torch.zeros(2, 4)
        dist.all_gather_into_tensor(gathered[1], x)
        return gathered

    fake_process_group()
    return run(f)(ramp(2))


@scenario(may_refuse=True)
def local_part_of_a_written_dtensor(run):
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh

    fake_process_group()
    sharded = DTensor.from_local(ramp(2), init_device_mesh("cpu", (2,)), [Shard(0)])
    return run(lambda d: d.mul_(2).to_local() + 0)(sharded)


# Sizes that come from data must not be frozen into a graph.


@scenario("symbolic", wrapper=True)
def slice_bound_traced_at_one(run):
    graph = run(lambda x, n: x[: n.item()] * 2, lambda: (ramp(5), torch.tensor(1)))
    return graph(ramp(5), torch.tensor(4))


@scenario("real", wrapper=True)
def inverse_of_unsqueeze(run):
    def f(x):
        kept = x[x > 0]
        kept.unsqueeze(0).add_(1)
        return kept.sum()

    return run(f, lambda: (torch.tensor([1.0, 1, -1]),))(torch.tensor([1.0, -1, -1]))


# Ordinary programs that raise.


@scenario()
def dtype_view_of_numpy_memory(run):
    return run(
        lambda: torch.from_numpy(numpy.ones(2, numpy.float32)).view(torch.int32) + 0
    )()


@scenario()
def load_inside(run):
    saved = io.BytesIO()
    torch.save(ramp(2), saved)
    saved.seek(0)
    return run(lambda x: x + torch.load(saved))(ramp(2))


# Aliases.


@scenario()
def detach_of_a_base_leaves_its_views(run):
    def f(x):
        view = x.squeeze()
        x.detach_()
        return view

    return run(f)(ramp(2).requires_grad_() * 1).requires_grad


@scenario(wrapper=True)
def data_keeps_its_own_strides(run):
    def f(x):
        data = x.data
        x.t_()
        return data

    return run(f)(ramp(2, 2))
