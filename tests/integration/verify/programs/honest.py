"""A library with true schemas and awkward habits. The program prints all that it computes."""

import ctypes
import os
import random
import sys
import tempfile
import threading

import torch
import torch.distributed as dist
import yaml
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

calls = []
tally = torch.zeros(1).share_memory_()
own_stream = torch.Generator().manual_seed(3)
log = tempfile.NamedTemporaryFile("r")  # noqa: SIM115


def counted_(x):
    calls.append(1)
    print("from the kernel")
    return x.add_(len(calls))


def logged_(x):
    with open(log.name, "a") as file:
        file.write("call;")
    return x.add_(1)


def summed_(x):
    dist.all_reduce(x)
    return x.add_(1)


def half_filled(out, x):
    out.resize_(2 * x.numel())[: x.numel()] = x.flatten()


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * 5


KERNELS = {
    "pure": lambda x: x + 1,
    "axpy_": lambda y, x: y.add_(x.clone()),
    "noise_": lambda x: x.add_(torch.rand(x.shape)),
    "noise": lambda x: x + torch.rand(x.shape[::-1]).t(),
    "drawn_": lambda x, generator: x.normal_(generator=generator),
    "dice_": lambda x: x.add_(random.random() + torch.rand((), generator=own_stream)),
    "dice": lambda x: x + torch.rand((), generator=own_stream) * random.random(),
    "counted_": counted_,
    "logged_": logged_,
    "tallied_": lambda x: x.add_(tally.add_(1)),
    "summed_": summed_,
    "half_filled": half_filled,
    "third_": lambda x: x.div_(3).add_(1),
    "third": lambda x: (x + 3) * (1 / 3),
    "row": lambda x, index: x[index],
    "windows": lambda x: x.unfold(0, 2, 1),
    "flat": lambda x: x.reshape(-1),
    "flagged": lambda state, training: (
        state.add_(int(training)).sum() if training else state.sum()
    ),
    "lookup": lambda x, out=None: x + 1 if out is None else out.copy_(x + 1),
    "make": lambda n: torch.ones(n),
    "if_empty": lambda x: x + 1 if x.numel() else x,
    "doubled": lambda x: x * 2,
    "composed": lambda x: x.sin(),
}

library, ops = torch.library.Library("honest", "DEF"), torch.ops.honest
with open(os.path.join(os.path.dirname(__file__), "honest.yaml")) as file:
    for entry in yaml.safe_load(file):
        name = library.define(entry["func"].partition("::")[2])
        key = next(iter(entry.get("dispatch", ["CompositeExplicitAutograd"])))
        library.impl(name, KERNELS[name], key)


class Seen(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        print("mode:", op)
        return op(*args, **(kwargs or {}))


def x():
    return torch.arange(1.0, 7).view(3, 2)


def gradient(op):
    leaf = x().requires_grad_()
    op(leaf).sum().backward()
    return leaf.grad


torch.manual_seed(0)
random.seed(0)
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
print(__name__, sys.argv[1:], sys.path[0], sys.stdin.read())

nans, same = torch.full((2,), float("nan")), x()
print(
    ops.pure(nans), ops.pure(torch.ones(1).expand(3)), ops.pure(x().to(torch.bfloat16))
)
print(
    ops.axpy_(same, same),
    ops.axpy_(same[:2], same[1:]),
    ops.axpy_(same[:, 0], same[:, 1]),
)
print(ops.axpy_(nans, nans), same._version)
for _ in range(2):
    print(ops.noise_(x()), ops.noise(x()), ops.drawn_(x(), own_stream))
    print(ops.dice_(x()), ops.dice(x()), ops.counted_(x()), ops.logged_(x()))
    print(ops.tallied_(x()), ops.summed_(x()), ops.third_(x()), ops.third(x()))
ops.half_filled(torch.empty(0), x())
print(ops.row(x(), 1), ops.windows(x()), ops.flat(x()), ops.flat(x().t()), ops.make(2))
print(
    ops.flagged(x(), False),
    ops.flagged(x(), True),
    ops.lookup(x()),
    ops.lookup(x(), x()),
)
print(ops.if_empty(torch.empty(0)), ops.if_empty(x()), gradient(ops.composed))

# Kernels that come after an operator's first call take effect.
print(ops.doubled(x()))
library.impl("doubled", Doubled.apply, "Autograd")
print(gradient(ops.doubled))
library.impl("doubled", lambda x: Doubled.apply(x) + 1, "AutogradCPU")
with Seen():
    print(
        ops.doubled(same).tolist(), ops.composed(same).tolist(), ops.pure(same).tolist()
    )

print(ops.axpy_(x().to("meta"), x().to("meta")), torch.vmap(ops.composed)(x()))
with FakeTensorMode():
    print(ops.axpy_(x(), x()).shape, ops.composed(x()).shape)
with torch.inference_mode():
    print(ops.axpy_(x(), x()), ops.composed(x()), ops.row(x(), 0))
thread = threading.Thread(target=lambda: print(ops.third_(x().double())))
thread.start()
thread.join()
try:
    ops.row(x(), 9)
except IndexError as error:
    print(error)

print(torch.rand(1), random.random(), len(calls), tally, log.read(), flush=True)
print(
    hasattr(ops, "axpy_functional"),
    torch.are_deterministic_algorithms_enabled(),
    flush=True,
)
os.write(1, b"from a descriptor\n")
ctypes.CDLL(None).puts(b"from C")
