"""The `returns` rule, under the Python pass, register() and the C++."""

import functools
from pathlib import Path

import pytest
import torch
import yaml

from harness.custom_stacks import (
    STACKS,
    Module,
    compiled,
    faults,
    faults_in_one_graph,
    function_stacks,
    targets_in,
)
from harness.isolation import isolated, warm_up

SCHEMAS = Path(__file__).with_name("results.yaml")
ops = torch.ops.results


def lookup(x, out=None):
    return x + 1 if out is None else out.copy_(x + 1)


def previous_(x):
    before = x.clone()
    x.add_(1)
    return before


KERNELS = {
    "checked": lambda x: x,
    "with_sum": lambda y, x: (x + y, x),
    "double_out": lambda out, x: out.copy_(x * 2),
    "lookup": lookup,
    "count": lambda calls, x: (calls.add_(1), x)[1],
    "reduce_": lambda tensors: [tensor.mul_(2) for tensor in tensors],
    "previous_": previous_,
    "first_row": lambda x: x[0],
    "last_row": lambda x: x[-1],
    "halves": lambda x: [x[:1], x[1:]],
    "flat": lambda x: x.reshape(-1),
}


def written_both_ways(call):
    """A write through either name of a tensor must show through the other."""

    def program(x, y):
        x, y = x * 1, y * 1
        result = call(x, y)
        result.add_(10)
        x.mul_(3)
        y.mul_(5)
        return x, y, result + 0

    return program


CALLS = {
    "checked": lambda x, y: ops.checked(x),
    "checked view": lambda x, y: ops.checked(x[1]),
    "with_sum": lambda x, y: ops.with_sum(y, x)[1],
    "with_sum new": lambda x, y: ops.with_sum(y, x)[0],
    "double_out": lambda x, y: ops.double_out(x, y),
    "lookup": lambda x, y: ops.lookup(x, y),
    "lookup absent": lambda x, y: ops.lookup(x),
    "count": lambda x, y: ops.count(x, y),
    "reduce_": lambda x, y: ops.reduce_([x, y])[1],
    "previous_": lambda x, y: ops.previous_(x),
    "first_row": lambda x, y: ops.first_row(x),
    "last_row": lambda x, y: ops.last_row(x),
    "halves": lambda x, y: ops.halves(x)[1],
    "flat": lambda x, y: ops.flat(x),
}
PROGRAMS = {name: written_both_ways(call) for name, call in CALLS.items()}
# Their tracers put the argument in place of a result marked `(a!)`, above any kernel.
BELIEVED_BY_COMPILERS = {"previous_"}
UNDECOMPOSED = {"last_row", "halves", "flat"}

VIEWS = {name: PROGRAMS[name] for name in sorted(UNDECOMPOSED)} | {
    "flat copy": written_both_ways(lambda x, y: ops.flat(x.t())),
    "base is free": lambda x, y: ops.last_row(x * 2) + torch.mm(y.t()[:2], y),
    "of an input": lambda x, y: (ops.halves(x)[1].add_(1), x + 0),
}


def undeclared_views_in(graph):
    """Their schemas promise new memory, so a compiler would reuse that of the base."""
    views = ops.first_row, ops.last_row, ops.halves, ops.flat
    return [op for op in targets_in(graph) if op.overloadpacket in views]


def inputs():
    return [torch.arange(6.0).view(2, 3), torch.arange(6.0, 12).view(2, 3)]


@functools.cache
def define():
    library = torch.library.Library("results", "DEF")
    for entry in yaml.safe_load(SCHEMAS.read_text()):
        name = library.define(entry["func"].removeprefix("results::"))
        for key in ("CPU", "Meta"):
            library.impl(name, KERNELS[name], key)
    return library


@pytest.fixture(scope="module")
def module(generated):
    define()
    return generated("Results", [SCHEMAS])


def test_the_python_pass(module, aten_module):
    functionalize = functools.partial(aten_module.functionalize, libraries=[module])
    for name, stack in function_stacks(functionalize, "pass").items():
        assert faults(stack, PROGRAMS, inputs) == {}, name


def test_the_result_is_the_argument_itself_and_keeps_its_gradient(module, aten_module):
    def program(x):
        assert ops.checked(x) is x
        return ops.checked(x * 2).sum()

    x = torch.ones(3, requires_grad=True)
    aten_module.functionalize(program, libraries=[module])(x).backward()
    assert x.grad.tolist() == [2, 2, 2]


def test_whole_graphs_hold_no_undeclared_view(module, aten_module, remove):
    options = {"remove": remove, "libraries": [module]}

    def compiler(graph, _):
        assert undeclared_views_in(graph) == []
        return graph

    def reinplaced(program, inputs):
        exported = aten_module.export(Module(program), tuple(inputs), **options)
        result = aten_module.reinplace(exported, libraries=[module])
        assert undeclared_views_in(exported) == undeclared_views_in(result) == []
        return result.module()(*inputs)

    backend = aten_module.backend(compiler, **options)
    for stack in functools.partial(compiled, backend, False), reinplaced:
        assert faults_in_one_graph(stack, VIEWS, inputs) == {}


def test_a_returned_view_still_aliases_the_input(module, aten_module):
    x = torch.zeros(2, 3)
    aten_module.functionalize(ops.last_row, libraries=[module])(x).add_(1)
    assert x.tolist() == [[0, 0, 0], [1, 1, 1]]


@pytest.mark.parametrize("stack", ["func-mutations", "aot_eager", "export"])
def test_register(module, stack):
    # As for any custom view, register() needs a decomposition.
    programs = {name: f for name, f in PROGRAMS.items() if name not in UNDECOMPOSED}
    with module.register():
        assert faults_in_one_graph(STACKS[stack], programs, inputs) == {}


@pytest.mark.slow
def test_the_cpp(shapes_library):
    define()
    warm_up()

    def run():
        torch.ops.load_library(shapes_library)
        stacks = "func-mutations", "func-mutations_and_views-make_fx"
        found = [faults(STACKS[name], PROGRAMS, inputs) for name in stacks]
        programs = {n: p for n, p in PROGRAMS.items() if n not in BELIEVED_BY_COMPILERS}
        return [*found, faults_in_one_graph(STACKS["aot_eager"], programs, inputs)]

    assert isolated(run) == [{}, {}, {}]


@pytest.mark.slow
def test_the_cpp_declares_its_views_to_compilers(shapes_library):
    define()
    warm_up()

    def run():
        torch.ops.load_library(shapes_library)
        assert faults_in_one_graph(STACKS["inductor"], VIEWS, inputs) == {}

        program = Module(lambda x, y: ops.last_row(x) * y)
        exported = torch.export.export(program, tuple(inputs())).run_decompositions()
        assert undeclared_views_in(exported) == []
        # The graph fits another layout, has a gradient, and can be compiled again.
        loaded = exported.module()
        for function in loaded, torch.compile(loaded, backend="aot_eager"):
            x = torch.arange(9.0).view(3, 3).requires_grad_()
            result = function(x.t()[1:], torch.ones(2, 3))
            result.sum().backward()
            assert result.tolist() == [[2, 5, 8]] * 2
            assert x.grad.tolist() == [[0, 0, 2]] * 3

    isolated(run)
