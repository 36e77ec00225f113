"""Programs whose cost under a pass could grow faster than their size."""

import torch

ROUNDS = 24


def _add_to_each(*tensors):
    for tensor in tensors:
        tensor.add_(1)


def chain_of_views(n):
    def program(x):
        y = x
        for i in range(n):
            y = y.t() if i % 2 else y.view(y.shape)
        y[1].add_(1)
        return x + 0

    return program, [torch.zeros(4, 4)]


def chain_of_live_slices(n):
    def program(x):
        views = [x]
        for _ in range(n):
            views.append(views[-1][1:])
        views[-1].add_(1)
        return views[n // 2] + 0

    return program, [torch.zeros(n + 4)]


def reshapes_and_writes(n, shape=(4, 4)):
    def program(x):
        y = x.clone()
        for i in range(n):
            y = y.reshape(shape if i % 2 else -1)
            y.add_(1)
        return y

    return program, [torch.zeros(shape)]


def slices_as_inputs(n):
    return _add_to_each, torch.zeros(n * 4).split(4)


def columns_as_inputs(n):
    return _add_to_each, torch.zeros(4, n).unbind(1)


def slices_and_their_base_as_inputs(n):
    base = torch.zeros(n * 4)
    return _add_to_each, [base, *base.split(4)]


def foreach_on_columns(n):
    return lambda x: torch._foreach_add_(x.unbind(1), 1), [torch.zeros(4, n)]


def live_rows(n):
    return lambda x: _add_to_each(*x.unbind()), [torch.zeros(n, 64)]


# Each takes a size, and gives a program with its inputs.
GROWING = [
    chain_of_views,
    chain_of_live_slices,
    reshapes_and_writes,
    slices_as_inputs,
    columns_as_inputs,
    slices_and_their_base_as_inputs,
    foreach_on_columns,
    live_rows,
]


def fills_of_one_window(x):
    window = x.unfold(0, 3, 1)
    for i in range(ROUNDS):
        window.fill_(i)


def fills_of_new_windows(x):
    for i in range(ROUNDS):
        x[i % 4].unfold(1, 3, 1).fill_(i)


def fills_of_an_expanded_row(x):
    for i in range(ROUNDS):
        x[0].expand(3, 8, 8).fill_(i)
        x.add_(1)


def fills_of_each_window(x):
    windows = x.unfold(1, 3, 1)
    for i in range(ROUNDS):
        windows[:, i % 6].fill_(i)


def fills_of_a_sliding_window(x):
    for i in range(ROUNDS):
        x.as_strided((4, 3), (1, 1), i).fill_(i)


def masked_fills_of_windows(x):
    windows = x.unfold(1, 3, 1)
    mask = windows > 100
    for i in range(ROUNDS):
        windows.masked_fill_(mask, i)


def writes_to_expanded_rows(x):
    rows = x[0].expand(3, 8, 8)
    for i in range(ROUNDS):
        rows[i % 3].add_(1)


def _in_turn(first, second):
    for _ in range(ROUNDS):
        first.add_(1)
        second.mul_(2)


def deep_siblings(x):
    _in_turn(x[0][1:].t()[2], x[1][:, 1:][2])


def siblings_of_equal_views(x):
    _in_turn(x.view(8, 64).t()[0][1:], x.view(8, 64).t()[1][1:])


def even_and_odd_siblings(x):
    _in_turn(x[::2][1].t(), x[1::2][1].t())


def foreach_on_rows(x):
    torch._foreach_add_(x.view(16, 32).unbind(), 1)


def repeated_foreach(x):
    rows = [x[i] for i in range(8)]
    for _ in range(ROUNDS):
        torch._foreach_mul_(rows, 0.5)
        torch._foreach_add_(rows[:4], rows[4:])


def foreach_on_a_flat_buffer(x):
    torch._foreach_add_([part.view(4, 8) for part in x.view(-1).split(32)], 1)


def cube():
    return torch.arange(512.0).view(8, 8, 8).clone()


# Each takes `cube()`. Their graphs have at most three times the nodes of eager's.
REPETITIVE = [
    fills_of_one_window,
    fills_of_new_windows,
    fills_of_an_expanded_row,
    fills_of_each_window,
    fills_of_a_sliding_window,
    masked_fills_of_windows,
    writes_to_expanded_rows,
    deep_siblings,
    siblings_of_equal_views,
    even_and_odd_siblings,
    foreach_on_rows,
    repeated_foreach,
    foreach_on_a_flat_buffer,
]
