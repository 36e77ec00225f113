"""`find_hazards` names what PyTorch may miscompile, and nothing in an ordinary program."""

import logging

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.utils import counters

from harness.models import ConvNet
from harness.releases import skip_before
from harness.scenarios import ramp


def windows(x):
    x.unfold(0, 2, 3).fill_(7)
    return x * 2


def after_a_break(x):
    y = x * 2
    torch._dynamo.graph_break()
    return windows(y)


def ring(x):
    x[-1] = 0
    x.copy_(x.roll(1, 0))


def scaled(x):
    weight = torch.ones(7, requires_grad=True)
    y = (weight * x.sqrt()).sin()
    x.mul_(0.5)
    return y


@pytest.mark.parametrize(
    ("fn", "kind", "line"),
    [
        (windows, "view", "fill_(7)"),
        (after_a_break, "view", "fill_(7)"),
        (lambda x: x.sin().unsqueeze_(1), "metadata", "unsqueeze_"),
        (lambda x: x.as_strided((2,), (1,), 1) * 2, "position", "as_strided"),
        (lambda x: ((y := x * 2), y[1:]), "result", "y[1:]"),
        (lambda x: F.dropout(x, 0.5, training=False).add_(1), "identity", "dropout"),
        (lambda x: x + torch.zeros_like(x), "folding", "zeros_like"),
        (ring, "reads target", "x[-1] = 0|roll"),
    ],
)
def test_a_hazard_has_its_kind_and_line(aten_module, fn, kind, line):
    if kind == "folding":
        skip_before("2.10", "Inductor does not fold this")
    x = ramp(7)
    hazards = aten_module.find_hazards(fn, (x,))
    traces = [each.stack_trace for each in hazards if each.kind == kind]
    assert any(text in trace for trace in traces for text in line.split("|")), hazards
    assert all(each.message.endswith(".") for each in hazards)
    assert x.tolist() == ramp(7).tolist()


def test_inputs_that_share_memory_are_one(aten_module):
    def fn(a, *, b):
        return a.add_(1) * b

    x = ramp(4)
    assert aten_module.find_hazards(fn, (x[:3],), {"b": ramp(3)}) == []
    (hazard,) = aten_module.find_hazards(fn, (x[:3],), {"b": x[1:]})
    assert hazard.kind == "inputs"


def test_an_argument_may_alias_a_captured_tensor_and_keeps_its_history(aten_module):
    leaf = ramp(4).requires_grad_()
    whole = leaf * 1
    tail = whole[1:]
    hazards = aten_module.find_hazards(lambda y: y.mul_(3).sum() + whole, (tail,))
    assert "inputs" in {hazard.kind for hazard in hazards}
    tail.sum().backward()
    assert (whole.tolist(), leaf.grad.tolist()) == ([1, 2, 3, 4], [0, 1, 1, 1])


def test_ordinary_programs_have_none_and_keep_their_state(aten_module):
    model, x = ConvNet(), torch.randn(4, 3, 8, 8)
    model(x).sum().backward()
    optimizer = torch.optim.AdamW(model.parameters())
    optimizer.step()
    before = {name: each.clone() for name, each in model.state_dict().items()}
    mobile = nn.Sequential(nn.Conv2d(3, 4, 1), nn.Hardswish(inplace=True))
    assert not aten_module.find_hazards(
        mobile, (x.to(memory_format=torch.channels_last),)
    )
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    for fn, args in (model, (x,)), (optimizer.step, ()), (layer, (x[0],)):
        assert aten_module.find_hazards(fn, args) == []
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_it_can_be_called_again_and_again(aten_module):
    with torch._dynamo.config.patch(recompile_limit=1):
        for size in 5, 6, 7:
            assert aten_module.find_hazards(windows, (ramp(size),))
        counters.clear()
        torch.compile(windows, backend="eager")(ramp(8))
    assert counters["stats"]["unique_graphs"] == 1


def test_the_backend_logs_the_same_text(aten_module, monkeypatch):
    records, logger = [], logging.getLogger("gen_functionalization")
    monkeypatch.setattr(logger, "handle", records.append)
    monkeypatch.setattr(logger, "isEnabledFor", lambda level: level >= logging.INFO)
    (hazard,) = aten_module.find_hazards(windows, (ramp(7),))
    torch.compile(windows, backend=aten_module.backend("aot_eager"))(ramp(7))
    assert [record.getMessage() for record in records] == [f"Mended: {hazard}"]


def test_a_graph_without_one_goes_to_pytorch_as_it_is(aten_module, monkeypatch):
    def stock(graph, inputs):
        seen.extend([graph, graph.forward])
        return seen[-1]

    def spy(graph, inputs):
        result = aten_module.backend("aot_spy")(graph, inputs)
        assert seen == [graph, result]
        return result

    seen = []
    monkeypatch.setitem(torch._dynamo.backends.registry._COMPILER_FNS, "aot_spy", stock)
    monkeypatch.setitem(torch._dynamo.backends.registry._BACKENDS, "aot_spy", None)
    compiled = torch.compile(lambda x, y: (x @ y).relu_()[1:], backend=spy)
    assert compiled(ramp(2, 2), ramp(2, 2)).tolist() == [[15, 22]]
    assert seen
