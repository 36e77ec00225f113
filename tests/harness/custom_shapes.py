"""The operators of tests/custom_ops/shapes.yaml, and a program for each way to use them.

An opaque kernel works on memory, as compiled code does, so autograd sees nothing of it.
"""

from __future__ import annotations

import functools
from pathlib import Path

import torch
import yaml

FOLDER = Path(__file__).resolve().parents[1] / "runtime" / "custom_ops"
ops = torch.ops.shapes

# The addresses that opaque kernels have written to, the latest last.
WRITTEN = []


def memory(tensor):
    return tensor.detach().numpy()


def written(tensor):
    WRITTEN.append(tensor.data_ptr())
    return memory(tensor)


def opaque_view(base, view):
    geometry = view.storage_offset(), view.shape, view.stride()
    return base.new_empty(0).set_(base.untyped_storage(), *geometry)


def norm(out, x):
    written(out)[...] = memory(x) / (1 + memory(x) ** 2)


def shift(x, by=1):
    written(x)[...] += by


def scale_(x, factor=2.0):
    return x.mul_(factor)


def accumulate(x, total):
    total.add_(x * x)
    return total * 3


def step_(x, y):
    before = x + y.sin()
    return x.sub_(y), before


def mix(first, weight, second):
    first.add_(second, alpha=weight)
    second.sub_(first)


def observe(x, seen=None, bias=None):
    if seen is not None:
        with torch.no_grad():
            seen.add_(x)
    return x * x if bias is None else x * bias


def add_to_all(targets, x):
    for number, target in enumerate(targets, 1):
        target.add_(x, alpha=number)


def drain(x):
    taken = [x * 2, x.sum(0)]
    x.zero_()
    return taken


def square_out(x, *, out):
    if out.shape != x.shape:
        out.resize_(x.shape)
    return out.copy_(x * x)


def negate_(x):
    written(x)[...] *= -1
    return x


def halve(x):
    written(x)[...] /= 2


def record(state, x, training):
    if training:
        written(state)[...] += memory(x)
    return x + 1


def triple(x):
    x.mul_(3)


def heads(x, count):
    return x.unflatten(1, (count, -1)).transpose(0, 1)


def halves(x):
    return [x[: x.shape[0] // 2], x[x.shape[0] // 2 :]]


def put_row(x, row, index):
    return x.select_scatter(row, 0, index).contiguous()


# Kernels on the CPU and Meta keys. The others are on the CPU key alone.
WITH_META = {
    "scale_": scale_,
    "accumulate": accumulate,
    "step_": step_,
    "observe": observe,
    "drain": drain,
    "square.out": square_out,
    "column": lambda index, x: x.select(1, index),
    "halves": halves,
    "even_odd": lambda x: (x[:, ::2], x[:, 1::2]),
    "windows": lambda x: x.unfold(1, 2, 1),
    "swap_axes_": lambda x: x.t_(),
    "row": lambda x, index: x[index],
    "put_row": put_row,
    "negate": lambda x: -x,
    "halved": lambda x: x / 2,
}
ON_CPU = {
    "norm": norm,
    "shift": shift,
    "mix": mix,
    "add_to_all": add_to_all,
    "negate_": negate_,
    "halve": halve,
    "record": record,
    "triple": triple,
    "skipped": triple,
    "heads": lambda x, count: opaque_view(x, heads(x.detach(), count)),
}
ON_META = {
    "shift": lambda x, by=1: None,
    "negate_": lambda x: x,
    "record": lambda state, x, training: torch.empty_like(x),
    "heads": heads,
}


@functools.cache
def define():
    library = torch.library.Library("shapes", "FRAGMENT")
    for entry in yaml.safe_load((FOLDER / "shapes.yaml").read_text()):
        library.define(entry["func"].removeprefix("shapes::"))
    for name, kernel in (WITH_META | ON_CPU).items():
        library.impl(name, kernel, "CPU")
    for name, kernel in (WITH_META | ON_META).items():
        library.impl(name, kernel, "Meta")
    torch.library.register_autograd("shapes::negate", lambda _, g: -g, lib=library)
    return library


def inputs():
    generator = torch.Generator().manual_seed(0)
    return tuple(torch.randn(4, 6, generator=generator) for _ in range(2))


PROGRAMS = {}


def program(function):
    PROGRAMS[function.__name__] = function
    return function


@program
def returns_nothing(x, y):
    ops.norm(x, y)
    return x


@program
def returns_none(x, y):
    ops.shift(x)
    return x


@program
def returns_itself(x, y):
    return ops.scale_(ops.scale_(x), 3.0)


@program
def returns_fresh(x, y):
    return ops.accumulate(y, x)


@program
def returns_both(x, y):
    same, fresh = ops.step_(x, y)
    ops.scale_(same)
    return fresh


@program
def returns_list(x, y):
    return ops.drain(x)


@program
def several(x, y):
    ops.mix(x, 2, y)
    return x


@program
def optional(x, y):
    return ops.observe(y), ops.observe(y, x), ops.observe(x, None, y)


@program
def in_list(x, y):
    other = y.clone()
    ops.add_to_all([x, other], y)
    return other


@program
def out(x, y):
    return ops.square.out(y, out=x)


@program
def out_resized(x, y):
    return ops.square.out(y, out=x.new_empty(0))


@program
def on_view(x, y):
    ops.norm(x[:, 1], y[:, 2])
    ops.shift(x[1:])
    ops.shift(x[2])
    return x


@program
def shared_base(x, y):
    ops.mix(x[0], 2, x[1])
    ops.mix(x[:, :3], 1, x[:, 3:])
    return x


@program
def declared_variant(x, y):
    ops.halve(ops.negate_(x))
    return x


@program
def hidden_write(x, y):
    return ops.record(x, y, True), ops.record(y, x, False)


@program
def decomposed(x, y):
    ops.triple(x)
    return x


@program
def view(x, y):
    split = ops.heads(x, 2)
    split[1].add_(y[:, :3])
    x.mul_(2)
    return split * 1


@program
def view_of_later_argument(x, y):
    ops.scale_(ops.column(1, x[1:]))
    return x


@program
def view_list(x, y):
    top, bottom = ops.halves(x)
    ops.mix(top, 2, y[:2])
    return bottom


@program
def view_tuple(x, y):
    even, odd = ops.even_odd(x)
    odd.add_(even)
    return x


@program
def view_overlapping(x, y):
    pairs = ops.windows(x)
    ops.scale_(x)
    return pairs.sum(2)


@program
def view_in_place(x, y):
    turned = ops.swap_axes_(x.view_as(x))
    ops.scale_(turned[0])
    return turned * 1


@program
def view_declared_inverse(x, y):
    ops.scale_(ops.row(x, 2))
    return x
