"""No size that comes from data or from an example is frozen into a graph."""

import pytest
import torch
import torch.nn.functional as F

from harness.releases import refused_before, skip_before


def signs(rows):
    """As many positive rows and columns."""
    x = -torch.arange(1.0, 17).view(4, 4)
    x[:rows, :rows] *= -1
    return (x,)


def count(x):
    return (x[0] > 0).sum().item()


def kept(x):
    return x[x > 0]


def rows(x):
    return x[x[:, 0] > 0]


def written(make, view):
    def program(x):
        made = make(x)
        view(made).add_(1)
        return made

    return program


# Real tensors can trace these too.
MASKED = {
    "unsqueeze": written(kept, lambda k: k.unsqueeze(0)),
    "squeeze": written(kept, lambda k: k[:, None].squeeze(1)),
    "view": written(kept, lambda k: k.view(-1, 1)),
    "flatten": written(rows, lambda k: k.view(-1)),
    "tail": written(kept, lambda k: k[1:]),
    "column": written(lambda x: (x > 0).nonzero(), lambda k: k[:, 0]),
    "row": written(lambda x: x[:, x[0] > 0], lambda k: k[0]),
    "piece": written(rows, lambda k: k.unbind(1)[1]),
    "indices": written(lambda x: (x > 0).nonzero(), lambda k: k),
    "transpose": written(rows, lambda k: k.t_()),
    "dtype": written(kept, lambda k: k.view(torch.int32)),
}
BOUNDED = {
    "prefix": written(torch.clone, lambda y: y[: count(y)]),
    "suffix": written(torch.clone, lambda y: y[:, count(y) :]),
    "from_the_end": written(torch.clone, lambda y: y[count(y) - 3 :]),
    "narrow": written(torch.clone, lambda y: y.narrow(0, 0, count(y))),
    "zeros": written(lambda x: torch.zeros(count(x), 3), lambda y: y[:, 1]),
    "index": written(torch.clone, lambda y: y.select(1, count(y) - 4)),
    "first_index": written(lambda x: (x > 0).nonzero(), lambda k: k[0]),
    "out": lambda x: torch.nonzero(x > 0, out=torch.empty(0).long()) + 0,
    "branch": lambda x: torch.cond(x.sum() < 0, BOUNDED["prefix"], torch.neg, (x,)),
    "twice": lambda x: x[: count(x)].mul_(x[: count(x)]),
}


@pytest.mark.parametrize("traced", [0, 1, 2])
@pytest.mark.parametrize("name", MASKED)
def test_a_real_trace_holds_for_other_masks(traces, name, traced):
    traces(MASKED[name], lambda: signs(traced), lambda: signs(3))


def test_views_that_are_written_in_turn_name_no_positions(traces):
    def program(x):
        made = rows(x)
        right, left = made[:, 1:][:, :2], made[:, :3][:, :2]
        for _ in range(3):
            right.add_(1)
            left.mul_(2)
        return made

    traces(program, lambda: signs(2), lambda: signs(3))


@pytest.mark.parametrize("tracing_mode", ["real", "symbolic"])
def test_a_window_follows_the_offset_of_an_input(traces, tracing_mode):
    def program(x):
        return x.as_strided((x.size(1),), (1,)).add_(1) * 2

    columns = [lambda i=i: (torch.arange(24.0).view(2, 3, 4)[..., i],) for i in (1, 3)]
    traces(program, *columns, tracing_mode=tracing_mode)


@pytest.mark.parametrize("name", [*MASKED, *BOUNDED])
def test_a_symbolic_trace_holds_for_other_data(traces, name):
    if name == "branch":
        skip_before("2.10", "eager's cond refuses a slice that depends on data")
    program = (MASKED | BOUNDED)[name]
    traces(program, lambda: signs(1), lambda: signs(2), tracing_mode="symbolic")


def test_a_step_through_a_size_from_data(traces, remove):
    program = written(torch.clone, lambda y: y[: count(y) + 2][2::2].mul_(2))
    is_old = torch.__version__ < "2.10"
    needed = "2.10" if is_old else "2.12"
    with refused_before(needed, applies=is_old or remove == "mutations"):
        traces(program, lambda: signs(1), lambda: signs(2), tracing_mode="symbolic")


def test_the_last_piece_of_a_split_may_grow(traces):
    program = written(kept, lambda k: k.split(3)[1])
    shorter, longer = torch.arange(-3.0, 5), torch.arange(-1.0, 7)
    traces(program, lambda: (shorter,), lambda: (longer,))


def test_a_window_of_one_element_may_grow(traces):
    def program(x):
        x.as_strided((x.size(0) // 2,), (2,)).unfold(0, 1, 3)[:, 0] = -2

    examples = [lambda n=n: (torch.ones(n),) for n in (6, 8)]
    traces(program, *examples, tracing_mode="symbolic")


@pytest.mark.parametrize(
    "operator",
    [
        lambda x: F.conv2d(x, torch.ones(3, x.size(1), 1, 1)),
        lambda x: F.max_pool2d(x, 2),
        lambda x: F.group_norm(x, 1),
        lambda x: F.interpolate(x, scale_factor=2),
        lambda x: torch.cat([x, x], 1),
    ],
)
@pytest.mark.parametrize("channels", [slice(None), slice(1), slice(1, 3)])
def test_a_memory_format_outlasts_a_write(agrees, operator, channels):
    def program(x):
        y = operator(x.masked_fill_(x > 50, 0)[:, channels])
        y.flatten(1).zero_()
        return y.sum(), y.is_contiguous()

    images = torch.arange(128.0).view(2, 4, 4, 4)
    agrees(program, lambda: (images.clone(memory_format=torch.channels_last),))
