"""Under Inductor, a write to a part of a large input does not copy the rest."""

import ast
import importlib
import math
import re

import pytest
import torch
from torch._inductor.utils import run_and_get_code

from harness.graph_checks import calls_in, targets_in
from harness.graph_programs import Trial, features_for, judge, program_for
from harness.reinplacing import decode, ramp
from harness.tensors import difference

pytestmark = pytest.mark.filterwarnings("error:functionalize")


@pytest.fixture
def graphs(aten_module, monkeypatch):
    """Those that Inductor would get, if every input were large. They run as they stand."""
    runtime, graphs = aten_module.runtime, []
    module = importlib.import_module(f"{runtime.__name__}.graphs.direct_writes")

    def compiler(graph, example_inputs):
        graphs.append(graph)
        return graph.forward

    monkeypatch.setattr(module, "LARGE", 1)
    monkeypatch.setattr(runtime.graphs.compilers, "named_compiler", lambda *_: compiler)
    return graphs


def by_index(cache, x):
    keys, values = cache[1]
    keys.index_copy_(1, torch.tensor([2]), x[:, None])
    values[:, torch.tensor([-1])] = -x[:, None]
    return keys + values


def shifted(cache, x):
    old = cache[0, 0, :, 0].clone()
    cache[0, :, :, 1:] = cache[0, :, :, :-1].clone()
    cache[1, 0, 1].mul_(x[0])
    cache[1, 1, 0, 0, 0] = 7
    return old


def at_the_end(cache, x):
    cache[0, 1, :, -2] = x
    return cache[0].sum()


@pytest.mark.parametrize(
    ("fn", "dynamic"),
    [(decode, False), (by_index, False), (shifted, False), (at_the_end, True)],
)
def test_each_write_goes_to_the_input_itself(aten_module, graphs, fn, dynamic):
    compiled = torch.compile(fn, backend=aten_module.backend(), dynamic=dynamic)
    for length in (7, 9) if dynamic else (7,):
        ours, eagers = (ramp(2, 2, 3, length, 5).sin() for _ in range(2))
        got, want = compiled(ours, ramp(3, 5)), fn(eagers, ramp(3, 5))
        assert difference((got, ours), (want, eagers)) is None
    (graph,) = graphs
    assert "aten.index_put.default" in targets_in(graph)
    scatters = [node for node in calls_in(graph) if "scatter" in node.name]
    assert all(node.meta["val"].dim() < ours.dim() for node in scatters)


def test_random_programs(aten_module, graphs):
    trial = Trial(aten_module, "inductor")
    found = [judge(trial, program_for(s, features_for(trial))) for s in range(8)]
    assert {verdict.kind for verdict in found if verdict} == {"right"}
    assert any("aten.flip.default" in targets_in(graph) for graph in graphs)


@pytest.mark.slow
def test_inductor_allocates_no_part_of_the_cache(aten_module):
    def step(cache, x):
        return decode(cache, x), shifted(cache[:, :, :, :8], x)

    ours, eagers = (ramp(2, 2, 3, 2000, 5).sin() for _ in range(2))
    x = ramp(3, 5)
    compiled = torch.compile(
        step, backend=aten_module.backend(), options={"cpp.threads": 1}
    )
    got, (code,) = run_and_get_code(compiled, ours, x)
    assert difference((got, ours), (step(eagers, x), eagers)) is None
    shapes = re.findall(r"empty_strided_cpu\((\(.*?\))", code)
    assert 0 < max(math.prod(ast.literal_eval(shape)) for shape in shapes) < 1000
