"""Aliases across the edge of a compiled graph."""

import pytest
import torch

from harness.tensors import storage_id


def ramp(*shape):
    return torch.arange(1.0, torch.Size(shape).numel() + 1).view(shape).clone()


def update(a, b):
    a.mul_(2)
    return b + 1


def test_inputs_may_alias_otherwise_in_each_call(agrees, compiler):
    def use(fn):
        x, y = ramp(12), ramp(12)
        pairs = [(x[:4], y[:4]), (x[:4], x[2:6]), (x[5:9], x[4:8]), (x[:4], x[:4])]
        pairs += [(y[6:10], y[8:]), (x[:4], x[8:])]
        return [fn(*pair) for pair in pairs], x, y

    agrees(update, use)
    # A pattern is the same at any offset, and inputs that lie apart are the usual call.
    assert len(compiler.graphs) == 4


@pytest.mark.parametrize(
    "pair",
    [
        lambda x: (x, x),
        lambda x: (x, x.t()),
        lambda x: (x[:, 1], x[2]),
        lambda x: (x[1:], x[0].expand(3, 4)[:, 1:]),
        lambda x: (x[1], x.view(torch.int32)),
        lambda x: (x.view(torch.int16)[1, 1::2], x.view(torch.int64)),
        lambda x: (torch.view_as_complex(x.view(2, 4, 2)).data.conj(), x),
        lambda x: (x.data, x[1]),
    ],
)
def test_inputs_alias(agrees, pair):
    def use(fn):
        x = ramp(4, 4)
        return fn(*pair(x)), x

    agrees(update, use)


def test_inputs_on_one_array_in_a_later_call(agrees):
    def use(fn):
        array = ramp(4).numpy()
        first = fn(ramp(3), ramp(3))
        return first, fn(torch.from_numpy(array[:3]), torch.from_numpy(array[1:]))

    agrees(update, use)


def test_a_buffer_is_also_an_argument(agrees):
    total = ramp(4)

    def fn(x):
        total.add_(1)
        return x * 2

    agrees(fn, lambda fn: [total.fill_(1), fn(ramp(3)), fn(total[1:])][1:])


@pytest.mark.parametrize("dynamic", [False, True])
def test_aliased_inputs_of_many_sizes(agrees, dynamic):
    def use(fn):
        bases = [ramp(size) for size in (5, 7, 9)]
        return [fn(x[1:], x[:-1]) for x in bases], fn(ramp(3), ramp(3)), bases

    agrees(update, use, dynamic=dynamic)


def test_past_the_limit_on_patterns_the_call_runs_in_eager(agrees, compiler):
    def use(fn):
        x = ramp(20)
        return [fn(x[:10], x[start : start + 10]) for start in range(1, 8)], x

    with (
        torch._dynamo.config.patch(recompile_limit=1),
        pytest.warns(UserWarning, match="run in eager"),
    ):
        agrees(update, use)
    assert len(compiler.graphs) == 4


@pytest.mark.parametrize("dynamic", [False, True])
def test_results_alias_as_in_eager(agrees, dynamic):
    def fn(x):
        y = x.t() * 2
        x.add_(1)
        return x[1:].t(), y[0], y.t()[1:], y.detach(), x.view(torch.int32), y.clone()

    def use(fn):
        seen = []
        for base in (ramp(4, 3), ramp(6, 5)):
            results = [base, *fn(base[1:])]
            storages = [storage_id(each) for each in results]
            seen += [results, [storages.index(each) for each in storages]]
            seen += [(each.stride(), each.storage_offset()) for each in results]
        return seen

    agrees(fn, use, dynamic=dynamic)


def test_a_complex_view_lives_across_a_graph_break(agrees):
    def fn(x):
        pairs = x.view(torch.complex64)
        torch._dynamo.graph_break()
        return pairs.mul_(2)

    agrees(fn, lambda fn: (fn(x := ramp(4, 4)), x))


def test_as_strided_of_a_scatter_follows_the_offset_of_its_base(agrees, compile):
    def fn(x):
        return x.slice_scatter(x[:-1], 0, 1).as_strided((2,), (1,), 2) * 1

    agrees(fn, lambda fn: (fn(ramp(4)), fn(ramp(8)[1:5])))
    with pytest.raises(NotImplementedError, match="outside the result of a scatter"):
        compile(fn)(ramp(8)[4:])


def test_results_alias_whatever_strides_the_compiler_gives(aten_module):
    def transposing(graph, inputs):
        return lambda *args: [t.t().contiguous().t() for t in graph(*args)]

    def fn(x):
        y = x * 2
        return y[0], y[:, 1]

    row, column = torch.compile(fn, backend=aten_module.backend(transposing))(
        ramp(2, 3)
    )
    row.zero_()
    assert column.tolist() == [0, 10]


def test_as_strided_follows_the_offset_of_each_call(agrees):
    def fn(x):
        x.as_strided((2,), (1,), 1).add_(100)
        return x.as_strided((2,), (4,)) * 1

    def use(fn):
        x = ramp(12)
        return fn(x[:6]), fn(x[3:9]), fn(x[:2]), x

    agrees(fn, use)


def test_a_fill_of_an_expanded_input(agrees):
    def use(fn):
        x = ramp(2, 3)
        return fn(x[1].expand(2, 3)), x

    agrees(lambda x: x.fill_(7).sum(), use)


@pytest.mark.parametrize(
    "change",
    [
        lambda x, y: x.add_(1).t_(),
        lambda x, y: torch.ops.aten.t_(x).mul_(2),
        lambda x, y: x.set_(y).add_(1),
        lambda x, y: x.set_(y * 2),
        lambda x, y: x.add_(1).resize_(9).fill_(3),
    ],
)
def test_inputs_change_in_place(agrees, change):
    def use(fn):
        x, y = ramp(2, 3), ramp(2, 3) * 10
        old = x.detach()
        return fn(x, y), x, x.stride(), old, y, storage_id(x) == storage_id(y)

    agrees(lambda x, y: change(x, y) + 1, use)


def test_inference_mode(agrees):
    def fn(a, b):
        a[0].add_(b[-1])
        return a[1], b * 2

    def use(fn):
        with torch.inference_mode():
            x = ramp(3, 2)
            results = fn(x, ramp(2, 2)), fn(x, x[:2])
            results[1][0].zero_()
        return results, x

    agrees(fn, use)


def test_eagers_refusal_of_an_overlap_holds_in_a_later_call(compile):
    compiled, x = compile(lambda a, b: a.add_(b)), ramp(4)
    compiled(ramp(3), ramp(3))
    with pytest.raises(RuntimeError, match="single memory location"):
        compiled(x[1:], x[:-1])


@pytest.mark.slow
def test_constant_results_stay_apart_and_keep_their_dtype_under_inductor(aten_module):
    def program(x):
        total = x.sum()
        first = total.clone()
        first.add_(total.fill_(-1))
        counts = x.int().resize_(3).fill_(-1).cumsum_(-1)
        return first, first.clone(), counts.clone()

    compiled = torch.compile(program, backend=aten_module.backend("inductor"))
    for _ in range(2):
        first, second, counts = compiled(ramp(3, 1))
        assert (first.add_(1).item(), second.item()) == (6, 5)
        assert (counts.dtype, counts.tolist()) == (torch.int32, [-1, -2, -3])
