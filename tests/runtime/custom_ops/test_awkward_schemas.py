"""Schemas at the edges of the dialect, which the compiler's own route gets wrong or refuses."""

import pytest
import torch

from harness.custom_shapes import inputs
from harness.custom_stacks import STACKS, faults, faults_in_one_graph

ops = torch.ops.awkward


def add_to(tensors, amount):
    for tensor in tensors or []:
        if tensor is not None:
            tensor.add_(amount)


def second_list(first, second):
    add_to(first, 1)
    add_to(second, 2)
    return second


def keywords(x, start, dtype, *, sizes=()):
    add_to([x], start + len(sizes) + (dtype == torch.int8))


KERNELS = {
    "second_list(Tensor(a!)[] first, Tensor(b!)[] second) -> Tensor(b!)[]": second_list,
    "with_holes(Tensor(a!)?[] targets, int amount) -> ()": add_to,
    "maybe_list(Tensor(a!)[]? targets, int amount) -> ()": add_to,
    "maybe_(Tensor(a!)? x) -> Tensor(a!)?": lambda x: x if x is None else x.add_(1),
    "lookup(Tensor x, Tensor(b!)? out=None) -> Tensor(b!)": (
        lambda x, out=None: x * 2 if out is None else out.copy_(x * 2)
    ),
    "counted(Tensor! x) -> (Tensor, int)": lambda x: (x.add_(1) * 2, 3),
    "bounds(Tensor x, *, Tensor(a!) low, Tensor(b!) high) -> (Tensor(b!), Tensor(a!))": (
        lambda x, *, low, high: (high.copy_(x + 1), low.copy_(x - 1))
    ),
    "keywords(Tensor! self, int from, ScalarType dtype, *, SymInt[] sizes=[]) -> ()": keywords,
    "named(Tensor! x, str mode='up') -> ()": lambda x, mode="up": add_to(
        [x], len(mode)
    ),
    "marked_int(Tensor(a!) x, int(b!) amount) -> ()": lambda x, n: add_to([x], n),
}
PROGRAMS = {
    "second_list": lambda x, y: ops.second_list([x[0], x[1]], [y])[0].add_(1),
    "with_holes": lambda x, y: ops.with_holes([x, None, y], 1),
    "maybe_list": lambda x, y: (ops.maybe_list(None, 1), ops.maybe_list([x], 1)),
    "maybe_": lambda x, y: (ops.maybe_(x), ops.maybe_(None)),
    "lookup": lambda x, y: (ops.lookup(x).add_(1), ops.lookup(x, y)),
    "counted": lambda x, y: ops.counted(x)[0],
    "bounds": lambda x, y: ops.bounds(x * 2, low=x, high=y)[0].add_(1),
    "keywords": lambda x, y: ops.keywords(x, 2, torch.int8, sizes=[x.shape[0]]),
    "named": lambda x, y: ops.named(x),
    "marked_int": lambda x, y: ops.marked_int(x, 2),
}


@pytest.fixture(scope="module")
def module(generated):
    library = torch.library.Library("awkward", "FRAGMENT")
    for schema, kernel in KERNELS.items():
        library.impl(library.define(schema), kernel, "CompositeExplicitAutograd")
    module = generated("Awkward", "".join(f"- awkward::{s}\n" for s in KERNELS))
    with module.register(export_variants=True):
        yield module


def test_functionalize(module, remove):
    assert faults(STACKS[f"func-{remove}-make_fx"], PROGRAMS, inputs) == {}


def test_our_pass(module, aten_module):
    def stack(program, tensors):
        return aten_module.functionalize(program, libraries=[module])(*tensors)

    assert faults(stack, PROGRAMS, inputs) == {}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["inductor", "export"])
def test_compilers(module, name):
    assert faults_in_one_graph(STACKS[name], PROGRAMS, inputs) == {}
