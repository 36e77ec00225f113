"""The one geometry and the one test for overlap, against a list of every byte."""

import itertools
import random

import numpy
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from gen_functionalization.runtime.python.core.geometry import geometry_of
from gen_functionalization.runtime.python.core.overlap import (
    overlapping_tensors,
    storage_groups,
)


def addresses(tensor):
    steps = itertools.product(*map(range, tensor.shape))
    firsts = [
        sum(i * s for i, s in zip(at, tensor.stride(), strict=True)) for at in steps
    ]
    width = tensor.dtype.itemsize
    return [tensor.data_ptr() + i * width + b for i in firsts for b in range(width)]


def random_view(rng, array):
    dtype = rng.choice([torch.uint8, torch.int16, torch.float32])
    flat = torch.from_numpy(array[rng.choice([0, 0, 4, 8]) :]).view(dtype)
    size = [rng.randint(0, 3) for _ in range(rng.randint(0, 3))]
    return flat.as_strided(size, [rng.randint(0, 5) for _ in size], rng.randint(0, 6))


def test_overlap_is_exact_across_dtypes_and_storages_of_one_array():
    rng = random.Random(0)
    arrays = [numpy.zeros(256, dtype="uint8") for _ in range(2)]
    for _ in range(150):
        tensors = [random_view(rng, rng.choice(arrays)) for _ in range(5)]
        cells = [*map(addresses, tensors)]
        pairs = itertools.combinations(range(5), 2)
        want = {(i, j) for i, j in pairs if set(cells[i]) & set(cells[j])}
        assert set(overlapping_tensors(tensors)) == want
        for tensor, own in zip(tensors, cells, strict=True):
            assert geometry_of(tensor).overlaps_itself == (len(set(own)) < len(own))


def test_a_tensor_can_count_as_its_whole_storage():
    x = torch.zeros(4)
    tensors = [
        x[:2],
        3,
        x[2:],
        torch.zeros(0),
        torch.zeros(0),
        torch.eye(2).to_sparse(),
    ]
    assert storage_groups(tensors) == [[0, 2]]
    assert not list(overlapping_tensors(tensors))
    assert list(overlapping_tensors(tensors, whole_storage=[2])) == [(0, 2)]


def test_without_guards_only_what_holds_for_all_sizes_is_true():
    env = ShapeEnv()
    x = FakeTensorMode(shape_env=env).from_tensor(torch.zeros(4, 6))
    tensors = [x[0], x[1], x.t(), x[:, 1], x[:, 1:]]
    guards = len(env.guards)
    first, second, turned, column, most = (geometry_of(t, False) for t in tensors)
    assert turned.dense and not turned.contiguous and turned.holds(first)
    assert not first.shares_elements(second) and first.same_layout(second)
    assert column.shares_elements(first) and not most.holds(second)
    assert (0, 1) not in set(overlapping_tensors(tensors, guards=False))
    assert len(env.guards) == guards


def test_a_geometry_is_taken_from_any_tensor_on_the_storage():
    whole = torch.randn(3, 4, dtype=torch.complex64)
    views = [whole[1:].t().conj(), whole.imag[:, 1], whole.view(torch.int16)[2]]
    for source, view in itertools.product(views, repeat=2):
        assert torch.equal(geometry_of(view).view_of(source), view)
