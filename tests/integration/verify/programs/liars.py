"""A library with false schemas, and a program that calls it. Takes the schema file."""

import ctypes
import sys
import threading

import torch
import yaml

NAN = float("nan")


def poke(x, value=7.0):
    """A write that no version counter sees."""
    ctypes.c_float.from_address(x.data_ptr()).value = value
    return torch.zeros(1)


def write_row(x):
    x[0].zero_()
    return x[0]


def previous_(x):
    before = x.clone()
    x.add_(1)
    return before


def put_first_row(x, src):
    return torch.cat([src[None], x[1:]])


class Bump(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, grad):
        ops.in_backward(torch.zeros(2))
        return grad


KERNELS = {
    "raw": poke,
    "strided": poke,
    "listed": lambda xs: poke(xs[1]),
    "optional": lambda x, extra=None: x * 2 if extra is None else poke(extra),
    "to_nan": lambda x: poke(x, NAN),
    "same_values": lambda x: x.mul_(1).sum(),
    "beside": lambda out, x: (out.fill_(5), poke(x[-1]), None)[2],
    "twice_given": lambda a, b: poke(b),
    "rare_flag": lambda x, flag: poke(x) if flag else x.sum(),
    "rare_value": lambda x: x.abs_().sum() if x[0] < 0 else x.sum(),
    "grows": lambda buffer: buffer.resize_(8).fill_(1).sum(),
    "sparse": lambda x: poke(x._values()),
    "in_thread": poke,
    "in_backward": poke,
    "in_inference": poke,
    "composite": poke,
    "autograd_only": poke,
    "late": poke,
    "itself": lambda x: x,
    "second": lambda a, b: (a + b, b),
    "part": lambda x: x[1:],
    "pieces": lambda x: list(x.chunk(2)),
    "sometimes": lambda x: x.contiguous(),
    "either": lambda a, b, first: a if first else b,
    "fill_out": lambda out, x: out.copy_(x),
    "reduce_": lambda xs: [x.mul_(2) for x in xs],
    "write_row": write_row,
    "previous_": previous_,
    "scale_": lambda x: x.mul_(2),
    "scale": lambda x: x * 3,
    "mix_": lambda y, x: y.add_(x.clone()),
    "mix": lambda y, x: y * x,
    "shift.out": lambda x, *, out: out.copy_(x + 1),
    "shift": lambda x: (x + 1).sum(),
    "head": lambda x: x[:1],
    "head_copy": lambda x: x[1:2].clone(),
    "last": lambda x: x[-1],
    "last_scatter": put_first_row,
    "turn_": lambda x: x.t_(),
    "by_address_": lambda x: x.add_(x.storage_offset()),
    "in_order_": lambda y, x: y.add_(1).add_(x.clone()),
    "halve_": lambda x: x.div_(2),
    "idle": lambda x, stats: x + 1,
    "never": lambda x: x + 1,
}
KEYS = {"composite": "CompositeImplicitAutograd", "autograd_only": "Autograd"}

library, ops = torch.library.Library("liars", "DEF"), torch.ops.liars
with open(sys.argv[1]) as file:
    SCHEMAS = [entry["func"].partition("::")[2] for entry in yaml.safe_load(file)]


def define(is_late):
    for schema in SCHEMAS:
        name = schema.partition("(")[0]
        if (name == "late") == is_late:
            library.define(schema)
            library.impl(
                name, KERNELS[name], KEYS.get(name, "CompositeExplicitAutograd")
            )


def x():
    return torch.arange(1.0, 7).view(3, 2)


define(is_late=False)
ops.raw(x())  # The test looks for this line.
ops.strided(x()[1:, 1])
ops.listed([x(), x()])
ops.optional(x())
ops.optional(x(), x())
ops.to_nan(x())
ops.same_values(x())
base = x()
ops.beside(base[:2], base[1:])
base = x()
ops.twice_given(base, base)
ops.twice_given(x(), x())
for step in range(1300):
    ops.rare_flag(x(), step == 1250)
    ops.rare_value(torch.tensor([-1.0 if step == 1250 else 1.0]))
ops.grows(torch.empty(0))
ops.sparse(x().to_sparse())
thread = threading.Thread(target=lambda: ops.in_thread(x()))
thread.start()
thread.join()
Bump.apply(x().requires_grad_()).sum().backward()
with torch.inference_mode():
    ops.in_inference(x())
ops.composite(x())
ops.autograd_only(x())
define(is_late=True)
ops.late(x())

ops.itself(x())
ops.second(x(), x())
ops.part(x())
ops.pieces(x())
ops.sometimes(x().t())
ops.sometimes(x())
ops.either(x(), x(), True)
ops.either(x(), x(), False)
ops.fill_out(x() * 0, x())
ops.reduce_([x(), x()])
ops.write_row(x())
ops.previous_(x())

ops.scale_(x())
ops.scale(x())
base = x()
ops.mix_(base, base)
ops.mix(x(), x())
ops.shift(x())
ops.shift.out(x(), out=x())
ops.head(x())
ops.head_copy(x())
ops.last(x())
ops.last_scatter(x(), x()[0])
ops.turn_(x()[:2])
ops.by_address_(x()[1:])
base = x()
ops.in_order_(base, base)
ops.halve_(x())
ops.idle(x(), x())
