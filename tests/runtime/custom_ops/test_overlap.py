"""Arguments of one call that overlap, and inputs of one function that do."""

import functools

import pytest
import torch
from torch.func import functionalize
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from harness.custom_shapes import inputs
from harness.custom_stacks import (
    STACKS,
    faults,
    faults_in_one_graph,
    function_stacks,
    targets_in,
)
from harness.isolation import isolated

ops = torch.ops.overlap


def add_twice(out, x):
    out.add_(x.clone()).add_(x.clone())


def scale(a, b):
    a.mul_(2)
    b.mul_(3)


def counted_(x, others, by=1):
    x.add_(by)
    return x, sum(other.sum() for other in others)


def narrow(out, x):
    out.copy_(x.clamp(-5, 5).to(out.dtype))


KERNELS = {
    "add_twice(Tensor(a!) out, Tensor x) -> ()": add_twice,
    "scale(Tensor(a!) a, Tensor(b!) b) -> ()": scale,
    "counted_(Tensor(a!) x, Tensor[] others, *, int by=1) -> (Tensor(a!), Tensor)": counted_,
    "narrow(Tensor(a!) out, Tensor x) -> ()": narrow,
}


@pytest.fixture(scope="module")
def module(generated):
    library = torch.library.Library("overlap", "FRAGMENT")
    for schema, kernel in KERNELS.items():
        library.impl(library.define(schema), kernel, "CompositeExplicitAutograd")
    yield generated("Overlap", "".join(f"- overlap::{s}\n" for s in KERNELS))


@pytest.fixture
def registered(module):
    with module.register():
        yield


def after_a_write(x, y):
    x.mul_(2)
    ops.add_twice(x[1:], x[:-1])


CALLS = {
    "same": lambda x, y: ops.add_twice(x, x),
    "shifted": lambda x, y: ops.add_twice(x[:, 1:], x[:, :-1]),
    "turned": lambda x, y: ops.add_twice(x[:, :4], x[:, :4].t()),
    "one row twice": lambda x, y: ops.add_twice(x[3], x[-1]),
    "apart": lambda x, y: ops.add_twice(x[0], x[-1]),
    "expanded": lambda x, y: ops.add_twice(x, x[1].expand(4, 6)),
    "after a write": after_a_write,
    "both written": lambda x, y: ops.scale(x[:2], x[1:]),
    "in a list": lambda x, y: ops.counted_(x[1], [y, x, x[:, 0]], by=2)[1],
}
RETYPED = {"retyped": lambda x, y: ops.narrow(x.view(torch.int32), x)}


@pytest.mark.parametrize("name", function_stacks(None, "func"))
def test_after_register(registered, name):
    assert faults(STACKS[name], CALLS | RETYPED, inputs) == {}


@pytest.mark.parametrize("name", function_stacks(None, "pass"))
def test_in_the_pass(aten_module, module, name):
    ours = functools.partial(aten_module.functionalize, libraries=[module])
    assert faults(function_stacks(ours, "pass")[name], CALLS | RETYPED, inputs) == {}


def test_on_a_lazy_device(registered):
    assert isolated(lambda: faults(STACKS["lazy"], CALLS, inputs)) == {}


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    ["aot_eager", "export", pytest.param("inductor-dynamic", marks=pytest.mark.long)],
)
def test_under_a_compiler(registered, name):
    stack = STACKS[name]
    stack = functools.partial(stack, variants=False) if name == "export" else stack
    assert faults_in_one_graph(stack, CALLS, inputs) == {}


def test_only_a_call_that_overlaps_changes_its_operator(registered, remove):
    def called(name):
        graph = make_fx(functionalize(CALLS[name], remove=remove))(*inputs())
        return [op.name() for op in targets_in(graph) if op.namespace == "overlap"]

    assert called("apart") == ["overlap::add_twice_functional"]
    assert called("same") == ["overlap::_generated_add_twice_with_layout"]


def test_a_rule_keeps_the_plain_form(generated):
    schema = "copy_to(Tensor(a!) out, Tensor x) -> ()"
    library = torch.library.Library("ruled", "FRAGMENT")
    library.impl(library.define(schema), lambda out, x: (out.copy_(x), None)[1], "CPU")
    entry = f"- func: ruled::{schema}\n  functionalize: {{overlap: elementwise}}"
    with generated("Ruled", entry).register():
        function = functionalize(lambda x: torch.ops.ruled.copy_to(x, x))
        assert "copy_to_functional" in make_fx(function)(torch.ones(2)).code


@pytest.mark.parametrize("name", CALLS)
def test_gradients(aten_module, module, registered, name):
    def loss(x):
        x = x * 1
        result = CALLS[name](x, x * 2)
        return (x * x).sum() + (0 if result is None else result)

    def backward(function):
        x = inputs()[0].requires_grad_()
        return torch.autograd.grad(function(x), x)[0]

    wanted = backward(loss)
    assert_close(torch.func.grad(loss)(inputs()[0]), wanted)
    assert_close(backward(functionalize(loss)), wanted)
    assert_close(backward(aten_module.functionalize(loss, libraries=[module])), wanted)


def read_after_a_write(whole, tail, head):
    ops.add_twice(whole[1:3], whole[:2] * 1)
    return tail * 1, head[0]


def writes_in_turn(whole, tail, head):
    row = tail[0]
    ops.scale(head[0], head[1])
    tail.add_(1)
    ops.add_twice(whole, whole * 0.5)
    return row * 1


def one_call(whole, tail, head):
    ops.scale(tail, head)


def unused(whole, tail, head):
    before = tail * 1
    ops.scale(whole[0], whole[1])
    whole.add_(1)
    return before


@pytest.mark.parametrize(
    "program", [read_after_a_write, writes_in_turn, one_call, unused]
)
def test_inputs_that_share_memory(registered, remove, program):
    def results(function):
        leaf = inputs()[0].requires_grad_()
        x = leaf * 1
        result = function(x, x[1:], x[:2])
        first = result[0] if isinstance(result, tuple) else result
        loss = (x * x).sum() + (0 if first is None else first.sum())
        return result, x, torch.autograd.grad(loss, leaf)

    assert_close(results(functionalize(program, remove=remove)), results(program))


def test_what_cannot_be_passed_between_inputs_is_refused(registered):
    def retyped(x, bits):
        ops.scale(x[0], x[1])
        return bits + 1

    def in_one_call(x, same):
        x.add_(1)
        ops.add_twice(x, same)

    x = inputs()[0]
    for program, other in (retyped, x.view(torch.int32)), (in_one_call, x[:]):
        with pytest.raises(NotImplementedError, match="inputs that share memory"):
            functionalize(program)(x, other)
