"""Inputs that share memory, or lie in a larger storage: eager's result, or a refusal."""

import numpy
import pytest
import torch
from torch.func import functionalize, grad, vmap
from torch.fx.experimental.proxy_tensor import make_fx

from harness.faults import impurities
from harness.tensors import difference

pytestmark = pytest.mark.slow


def ramp(*shape):
    return torch.arange(1.0, torch.Size(shape).numel() + 1).reshape(shape).clone()


def in_turns(a, b):
    early = b[0]
    a.add_(1)
    seen = b * 1
    b[-1].mul_(3)
    a[0].neg_()
    return early, seen, a * 1, a, b


PAIRS = {
    "the same": lambda x: (x, x),
    "a slice": lambda x: (x, x[1:]),
    "its base": lambda x: (x[1:], x),
    "shifted": lambda x: (x[:-1], x[1:]),
    "a row and a column": lambda x: (x[1], x[:, 1]),
    "transposed": lambda x: (x.t(), x[::2]),
    "interleaved": lambda x: (x[:, ::2], x[:, 1::2]),
    "detached": lambda x: (x, x.detach()[1:]),
}
WITHOUT_GRADIENTS = {
    "another dtype": lambda x: (x.view(torch.int16), x.view(torch.int32)[1:]),
    "complex": lambda x: (torch.view_as_complex(x.view(4, 2, 2)).conj(), x),
    "through NumPy": lambda x: (torch.from_numpy(numpy.asarray(x)[1:]), x),
}


def on(pair, fn):
    def run(x):
        x = x * 1
        return *fn(*pair(x)), x

    return run


def faults(cases, observe, remove):
    found = {
        name: difference(
            observe(on(pair, functionalize(in_turns, remove=remove))),
            observe(on(pair, in_turns)),
        )
        for name, pair in cases.items()
    }
    return {name: fault for name, fault in found.items() if fault}


def test_values(loaded, remove):
    cases = PAIRS | WITHOUT_GRADIENTS
    assert loaded(lambda: faults(cases, lambda f: f(ramp(4, 4)), remove)) == {}


def test_under_transforms(loaded, remove):
    def observe(fn):
        def loss(x):
            return sum((i + 1) * t.sum() for i, t in enumerate(fn(x)))

        x = ramp(4, 4).requires_grad_()
        gradient = torch.autograd.grad(loss(x), x)
        return gradient, grad(loss)(ramp(4, 4)), vmap(fn)(ramp(2, 4, 4))

    assert loaded(lambda: faults(PAIRS, observe, remove)) == {}


@pytest.mark.parametrize("tracing", ["real", "symbolic"])
def test_a_traced_graph_is_pure_and_right(loaded, remove, tracing):
    def work():
        pair = PAIRS["shifted"]
        pure = functionalize(in_turns, remove=remove)
        graph = make_fx(pure, tracing_mode=tracing)(*pair(ramp(4, 4) * 5))
        got, want = (on(pair, fn)(ramp(4, 4)) for fn in (graph, in_turns))
        return difference(got, want), impurities(graph, remove)

    assert loaded(work) == (None, [])


def test_inputs_that_lie_apart_give_the_usual_graph(loaded, remove):
    def work():
        trace = make_fx(functionalize(in_turns, remove=remove))
        apart = trace(*ramp(8, 4).split(4)).code
        return apart == trace(ramp(8, 4)[:4], ramp(8, 4)[4:]).code

    assert loaded(work)


def read_captured(run):
    x = ramp(4)
    tail = x[1:]
    return run(lambda x: (x.add_(1), tail[1:] * 2, tail.sum().item()))(x), x


def write_captured(run):
    x = ramp(4)
    return run(lambda a: (view := a[1:], x.add_(1), view * 1)[2])(x), x


def read_expanded(run):
    x = ramp(3)
    return run(lambda a, b: (a.add_(1), b * 1))(x, x.expand(2, 3)), x


def write_one_window(run):
    x = ramp(4)
    return run(lambda windows: (windows[0].neg_(), windows * 1))(x.unfold(0, 2, 1)), x


def foreach(run):
    x = ramp(4)
    run(lambda a, b: torch._foreach_add_([a, b], 1))(x, x[1:])
    return x


def after_an_error(run):
    def fail(a):
        a.add_(1)
        raise KeyError(a)

    x = ramp(3)
    with pytest.raises(KeyError) as _kept:
        functionalize(fail)(x)
    return run(lambda a, b: (a[0].neg_(), b * 1))(x, x[1:])


def set_to_another(run):
    a, b = ramp(3), ramp(4)
    run(lambda a, b: a.set_(b[1:]).add_(1))(a, b)
    return a, b.add_(1)


def swap(run):
    def fn(a, b):
        old = a[...]
        a.set_(b).add_(1)
        b.set_(old).neg_()

    a, b = ramp(3), ramp(4)
    aliases = a[...], b[...]
    run(fn)(a, b)
    return a.mul_(2), b.mul_(3), aliases


def grow_a_slice(run):
    x = ramp(6)
    return run(lambda x: (x.resize_(3), x.resize_(8)[:5] * 1)[1])(x[1:3])


def grow_write_and_shrink(run):
    x = ramp(6)
    run(lambda x: x.resize_(4).neg_().resize_(2))(x[1:3])
    return x


@pytest.mark.parametrize(
    "case",
    [
        read_captured,
        write_captured,
        read_expanded,
        write_one_window,
        foreach,
        after_an_error,
        set_to_another,
        swap,
        grow_a_slice,
        grow_write_and_shrink,
    ],
)
def test_case(loaded, remove, case):
    def work():
        got = case(lambda fn: functionalize(fn, remove=remove))
        return difference(got, case(lambda fn: fn))

    assert loaded(work) is None


def test_a_write_by_anothers_kernel(loaded, remove):
    def doubled(x):
        torch._sync(x)
        with torch._C._ExcludeDispatchKeyGuard(
            torch._C.DispatchKeySet(torch._C.DispatchKey.Functionalize)
        ):
            torch._functionalize_replace(x, torch._from_functional_tensor(x) * 2)
        torch._functionalize_commit_update(x)
        torch._sync(x)

    def work():
        library = torch.library.Library("others", "DEF")
        library.impl(
            library.define("double(Tensor(a!) x) -> ()"), doubled, "Functionalize"
        )

        def fn(a, b):
            torch.ops.others.double(a[1])
            return b

        x = ramp(2, 2)
        functionalize(fn, remove=remove)(x, x[1])
        return x.tolist()

    assert loaded(work) == [[1, 2], [6, 8]]


def test_refusals(loaded):
    x = ramp(4, 4)
    cases = {
        "passed in twice": lambda: functionalize(lambda a, b: (a.t_(), b * 1))(x, x),
        "Pass it in as an input too": lambda: functionalize(
            lambda a: (a.add_(1), x.neg_())
        )(x[0]),
        "another example": lambda: vmap(functionalize(in_turns))(x[1:], x[:-1]),
        "from one input into another": lambda: functionalize(
            lambda a, b: (b.neg_(), a.resize_(8))
        )(x[0], x[1]),
        "single memory location": lambda: functionalize(torch.Tensor.add_)(
            x[1:], x[:-1]
        ),
    }

    def work():
        for message, case in cases.items():
            try:
                case()
            except RuntimeError as error:
                assert message in str(error)
            else:
                return message

    assert loaded(work) is None
