"""Memory that is also reached past the pass, and copies that have to keep aliases."""

import copy
import io
import pickle
import threading

import numpy
import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

from harness.purity import QuietMode


def ramp(*shape):
    return torch.arange(1.0, torch.Size(shape).numel() + 1).view(shape).clone()


class Watching(QuietMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return op(*args, **(kwargs or {}))


def watched(fn):
    def run(*args):
        with Watching():
            return fn(*args)

    return run


def in_a_thread(work):
    results = []
    thread = threading.Thread(target=lambda: results.append(work()))
    thread.start()
    thread.join()
    return results[0]


@pytest.mark.parametrize("held_as", [torch.clone, nn.Parameter, torch.t])
def test_a_thread_shares_a_captured_tensor(agrees, held_as):
    def program(box):
        x = box["x"]
        row = x[1]
        before = row + 0
        x[0].add_(1)
        seen = in_a_thread(x.tolist)
        in_a_thread(lambda: x.mul_(2))
        x.expand(2, *x.shape)[:, 0].fill_(5)
        return before, seen, row + 0, in_a_thread(x.clone)

    agrees(program, lambda: ({"x": held_as(ramp(2, 3)).requires_grad_(False)},))


def test_writes_on_both_sides_of_growing_an_input(agrees):
    def program(x):
        row = x[1].add_(1)
        x.resize_(3, 3)[2].fill_(7)
        return row.mul_(2) + x[0]

    agrees(program, lambda: (ramp(2, 3),))


@pytest.mark.parametrize("around", [lambda fn: fn, watched, make_fx])
def test_a_write_reaches_a_mapped_file(functionalize, tmp_path, around):
    path = str(tmp_path / "numbers")
    ramp(3).numpy().tofile(path)
    around(functionalize(lambda: torch.from_file(path, True, 3)[1:].add_(1)))()
    assert numpy.fromfile(path, dtype="float32").tolist() == [1, 3, 4]


@pytest.mark.parametrize("transform", [torch.vmap, torch.func.grad])
def test_a_write_reaches_an_array_under_a_transform(functionalize, transform):
    def program(x):
        return (x * torch.from_numpy(array).add_(1)).sum()

    array = numpy.ones(3, dtype="float32")
    got = transform(functionalize(program))(ramp(2, 3))
    assert array.tolist() == [2, 2, 2]
    array -= 1
    assert torch.equal(got, transform(program)(ramp(2, 3)))


def saved_and_loaded(tensors):
    torch.save(tensors, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("around", [lambda fn: fn, watched], ids=["plain", "watched"])
@pytest.mark.parametrize(
    "duplicate",
    [copy.deepcopy, saved_and_loaded, lambda x: pickle.loads(pickle.dumps(x))],
    ids=["deepcopy", "save", "pickle"],
)
@pytest.mark.parametrize("kind", ["input", "view", "written", "intermediate"])
def test_copies_of_aliases_are_eagers(agrees, kind, duplicate, around):
    def program(x):
        x = x * 2 if kind == "intermediate" else x.add_(1) if kind == "written" else x
        column, whole, row = duplicate((x[:, 1], x, x[1]))
        column.add_(10)
        return whole + 0, row + 0, column.stride(), row.storage_offset(), x + 0

    agrees(program, lambda: (ramp(3, 3)[1:] if kind == "view" else ramp(2, 3),), around)


def test_deepcopy_of_aliases_in_a_graph(traces):
    def program(x):
        tail, whole = copy.deepcopy((x[1:], x))
        return whole.add_(1).sum() + tail

    traces(program, lambda: (ramp(3),))


def test_deepcopy_of_a_module_made_inside(agrees):
    def program(x):
        twin = copy.deepcopy(nn.Linear(3, 2))
        return twin(x), isinstance(twin.weight, nn.Parameter)

    agrees(program, lambda: (ramp(3),))
