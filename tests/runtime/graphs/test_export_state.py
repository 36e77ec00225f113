"""State that a forward assigns, and `lift_state`."""

import io
import types

import pytest
import torch
from torch import nn
from torch.export import Dim

from harness.implementations import MODES
from harness.releases import skip_before
from harness.tensors import difference


def ramp(*shape):
    return torch.arange(1.0, torch.Size(shape).numel() + 1).view(shape).clone()


@pytest.fixture
def remove():
    return "mutations"


def returns_the_old_value(self, x):
    old, self.a = self.a, self.a + x
    return old


def returns_the_new_value(self, x):
    self.a = self.a * x
    return self.a


def shifts(self, x):
    self.a, self.b = x * 1, self.a
    return self.b * 2


def swaps(self, x):
    self.a, self.b = self.b, self.a
    return self.a * x - self.b


def assigns_inside(self, x):
    self.layers[0].keys = self.layers[0].keys + x
    self.rows[1] = self.rows[1] * 2
    return self.layers[0].keys * self.rows[1]


def holder(forward, keep, is_nested):
    model = type("Holder", (nn.Module,), {"forward": forward})()
    keep(model, "a", ramp(3))
    keep(model, "b", -ramp(3))
    model.layers, model.rows = [types.SimpleNamespace(keys=ramp(3))], [None, ramp(3)]
    return nn.Sequential(model) if is_nested else model


@pytest.mark.parametrize(
    "forward",
    [returns_the_old_value, returns_the_new_value, shifts, swaps, assigns_inside],
)
@pytest.mark.parametrize(
    ("keep", "is_nested"),
    [
        (nn.Module.register_buffer, False),
        (nn.Module.register_buffer, True),
        (setattr, True),
    ],
    ids=["buffer", "nested buffer", "attribute"],
)
@pytest.mark.filterwarnings("ignore:The tensor attribute")
def test_an_assignment_is_state(export, forward, keep, is_nested):
    if forward is assigns_inside:
        skip_before("2.10", "torch.export refuses an assignment to a plain attribute")
    model = holder(forward, keep, is_nested)
    run, eager = export(model, (ramp(3),)).module(), holder(forward, keep, is_nested)
    got, want = ([fn(ramp(3) + i) for i in range(3)] for fn in (run, eager))
    assert difference(got, want) is None


@pytest.mark.filterwarnings("ignore:The tensor attribute")
def test_an_attribute_that_grows_is_refused_and_one_that_is_only_stored_is_not(export):
    skip_before("2.10", "torch.export refuses an assignment to a plain attribute")

    def grows(self, x):
        self.a = torch.cat([self.a, x])
        return self.a.sum()

    def stores(self, x):
        self.a = x.repeat(2)
        return x * 2

    model = holder(grows, setattr, False)
    with pytest.raises(NotImplementedError, match=r"'a'.*full size"):
        export(model, (ramp(3),))
    assert model.a.equal(ramp(3))
    program = export(holder(stores, setattr, False), (ramp(3),))
    assert not program.graph_signature.buffers_to_mutate


def test_a_strict_export_keeps_an_assignment(export):
    skip_before("2.10", "strict export refuses an assignment")
    model = holder(returns_the_old_value, nn.Module.register_buffer, False)
    run = export(model, (ramp(3),), strict=True).module()
    assert [run(ramp(3))[0].item() for _ in range(3)] == [1, 2, 3]


def test_one_example_for_two_inputs(export):
    model, x = holder(
        lambda s, x, y: x * 2 + y + s.a, nn.Module.register_buffer, 0
    ), ramp(3)
    for examples in (x, x), (x, model.a):
        assert export(model, examples).module()(x, -x).tolist() == [2, 4, 6]


@pytest.mark.parametrize("remove", MODES)
def test_an_argument_that_is_called_like_a_buffer(aten_module, export):
    def forward(self, a):
        return a.mul_(2) + self.a

    program = export(holder(forward, nn.Module.register_buffer, False), (ramp(3),))
    run, x = program.module(), -ramp(3)
    assert difference([run(x), x, run.a], [-ramp(3), -2 * ramp(3), ramp(3)]) is None
    assert len(aten_module.lift_state(program).module()(x)) == 2


class Stream(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("rows", ramp(2, 3))
        self.register_buffer("scale", ramp(3))
        self.register_buffer("steps", torch.zeros(()), persistent=False)

    def forward(self, input, log, *, shift):
        self.steps += 1
        self.rows[0].add_(input.sum(0))
        log[1] = self.steps
        shift.mul_(2)
        return {"y": input * self.scale + self.rows[0] + shift, "steps": self.steps}


@pytest.mark.parametrize("form", ["ours", "loaded", "captured", "reinplaced"])
def test_lifted_state_is_passed_and_returned(aten_module, form):
    examples = (ramp(4, 3), ramp(2)), {"shift": ramp(3)}
    shapes = {"input": {0: Dim("batch")}, "log": None, "shift": None}
    export = torch.export.export if form == "captured" else aten_module.export
    program = export(Stream(), *examples, dynamic_shapes=shapes)
    program = aten_module.reinplace(program) if form == "reinplaced" else program
    before, lifted = str(program), aten_module.lift_state(program)
    assert str(program) == before
    if form == "loaded":
        torch.export.save(lifted, file := io.BytesIO())
        lifted = torch.export.load(file)
    assert {spec.kind.name for spec in lifted.graph_signature.output_specs} == {
        "USER_OUTPUT"
    }
    assert list(lifted.state_dict) == ["scale"]

    run, eager, state = lifted.module(), Stream(), lifted.example_inputs[0][2:]
    for size in 2, 5:
        x, log, shift = ramp(size, 3), ramp(2), ramp(3)
        given = [tensor.clone() for tensor in (log, shift, *state)]
        result, *new = run(x, log, *state, shift=shift)
        assert difference([log, shift, *state], given) is None
        want = eager(x, log, shift=shift), log, shift, eager.rows, eager.steps
        assert difference((result, *new), want) is None
        state = new[2:]
    with pytest.raises(AssertionError, match="dtype"):
        run(x.double(), log, *state, shift=shift)


def test_a_program_without_state_returns_only_its_result(aten_module):
    lifted = aten_module.lift_state(aten_module.export(nn.ReLU(), (ramp(2),)))
    assert difference(lifted.module()(ramp(2)), (ramp(2),)) is None
    with pytest.raises(TypeError, match="takes an ExportedProgram"):
        aten_module.lift_state(nn.ReLU())
