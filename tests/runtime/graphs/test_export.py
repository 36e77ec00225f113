"""The ExportedProgram that `export` gives, and what PyTorch can do with it afterwards."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._decomp import get_decompositions
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan
from torch.export import Dim

from harness.command import python
from harness.graph_checks import calls_in, targets_in
from harness.implementations import MODES
from harness.models import AsModule, ConvNet
from harness.releases import skip_before
from harness.tensors import difference

aten = torch.ops.aten


def ramp(*shape):
    return torch.arange(1.0, torch.Size(shape).numel() + 1).view(shape).clone()


class Memory(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("rows", ramp(3, 4), persistent=False)

    def forward(self, x):
        self.rows[1].add_(x.detach().sum(0))
        return x + self.rows[1]


class Everything(nn.Module):
    """Tied parameters, buffers of both kinds, a constant, and arguments of all kinds."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)
        self.second.weight = self.first.weight
        self.memory = Memory()
        self.register_buffer("steps", torch.zeros(()))
        self.scale = ramp(4)

    def forward(self, batch, times, *, add, name="x"):
        self.steps += 1
        add[:, 0].mul_(times)
        hidden = self.memory(self.second(self.first(batch[name]).relu_()))
        result = hidden * self.scale + torch.tensor([1.0, 2, 3, 4]) + add
        return {"result": result, "row": result[0], "size": add.shape[0]}, None, 3


def examples(size=3):
    return ({"x": ramp(size, 4)}, 2), {"add": ramp(size, 4), "name": "x"}


BATCH = Dim("batch", min=2, max=9)
DYNAMIC = {"batch": {"x": {0: BATCH}}, "times": None, "add": {0: BATCH}, "name": None}


def assert_runs_like_everything(module, same_effects, sizes=(3, 3)):
    eager = Everything()
    for size in sizes:
        same_effects(module, eager, *examples(size)[0], **examples(size)[1])
    assert difference(dict(module.named_buffers())["steps"], eager.steps) is None


@pytest.mark.parametrize("remove", MODES)
def test_the_signature_names_state_and_mutations(export, same_effects):
    model = Everything()
    program = export(model, *examples())
    signature = program.graph_signature
    assert model.steps == 0
    assert {"first.bias", "second.weight"} <= set(signature.parameters)
    assert set(signature.buffers_to_mutate.values()) == {"steps", "memory.rows"}
    assert signature.non_persistent_buffers == ("memory.rows",)
    assert "scale" in signature.lifted_tensor_constants
    assert list(signature.user_inputs_to_mutate.values()) == ["add"]
    assert program.dialect == "ATEN"
    assert_runs_like_everything(program.module(), same_effects)


def test_dynamic_shapes(export, same_effects):
    program = export(Everything(), *examples(), dynamic_shapes=DYNAMIC)
    assert [(r.lower, r.upper) for r in program.range_constraints.values()] == [(2, 9)]
    assert_runs_like_everything(program.module(), same_effects, (2, 4, 9))
    with pytest.raises(Exception, match="9"):
        program.module()(*examples(10)[0], **examples(10)[1])


def test_a_convolution_takes_any_batch(export, same_effects):
    model, shapes = ConvNet().eval(), [{0: Dim("batch")}]
    program = export(model, (torch.randn(3, 3, 8, 8),), dynamic_shapes=shapes)
    for size in (1, 40):
        same_effects(program.module(), model, torch.randn(size, 3, 8, 8))


def test_it_loads_without_our_module(export, tmp_path):
    torch.export.save(
        export(Everything(), *examples(), dynamic_shapes=DYNAMIC), tmp_path / "a.pt2"
    )
    torch.save(
        [examples(5), Everything()(*examples(5)[0], **examples(5)[1])],
        tmp_path / "io.pt",
    )
    script = """if True:
        import torch
        (args, kwargs), want = torch.load("io.pt")
        torch.testing.assert_close(torch.export.load("a.pt2").module()(*args, **kwargs), want)
    """
    python("-c", script, cwd=tmp_path)


@pytest.mark.parametrize("form", ["captured", "strict", "decomposed", "loaded", "ours"])
def test_an_exported_program_as_input(export, same_effects, tmp_path, form):
    if form == "strict":
        skip_before("2.10", "strict export refuses `self.buffer += 1`")
    source = torch.export.export(
        Everything(), *examples(), dynamic_shapes=DYNAMIC, strict=form == "strict"
    )
    if form == "loaded":
        torch.export.save(source, tmp_path / "a.pt2")
        source = torch.export.load(tmp_path / "a.pt2")
    source = source.run_decompositions() if form == "decomposed" else source
    source = export(source) if form == "ours" else source
    before = str(source)
    assert_runs_like_everything(export(source).module(), same_effects, (4, 6))
    assert str(source) == before


@pytest.mark.parametrize(
    "afterwards",
    [lambda p: p.run_decompositions().module(), torch.export.unflatten],
    ids=["run_decompositions", "unflatten"],
)
def test_pytorch_takes_it_further(export, same_effects, afterwards):
    program = export(Everything(), *examples(), dynamic_shapes=DYNAMIC)
    assert_runs_like_everything(afterwards(program), same_effects, (3, 5))


def test_a_preserved_call_signature_survives(export):
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True), nn.Linear(4, 2))
    source = torch.export.export(
        model, (ramp(2, 4),), preserve_module_call_signature=("2",)
    )
    last = torch.export.unflatten(export(source)).get_submodule("2")
    torch.testing.assert_close(last(ramp(2, 4)), model[2](ramp(2, 4)))


def test_nodes_point_at_the_users_lines(export):
    nodes = list(calls_in(export(Everything(), *examples()).graph_module))
    for node in nodes:
        assert "test_export.py" in node.stack_trace, node
        assert "_runtime" not in node.stack_trace
    scatters = [node for node in nodes if "scatter" in node.name]
    assert "add[:, 0].mul_" in scatters[0].stack_trace
    assert "self.rows[1].add_" in scatters[-1].stack_trace
    assert [path for path, _ in scatters[-1].meta["nn_module_stack"].values()] == [
        "",
        "memory",
    ]


@pytest.mark.parametrize("remove", MODES)
def test_one_row_of_many_leaves_no_dead_node(export):
    program = export(lambda x: x.unbind()[5] * 2, (ramp(64, 2),))
    assert len(targets_in(program.graph_module)) <= 3


class Smoothed(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(ramp(3))
        self.register_buffer("mean", torch.zeros(3))
        self.register_buffer("table", ramp(2, 3))
        self.register_buffer("row", self.table[1])
        self.count = torch.zeros(())

    def forward(self, x):
        with torch.no_grad():
            target = self.weight * 2
            self.table.add_(target)
        self.mean.data = self.mean.data * 0.5 + x.data
        self.count.add_(1)
        y = x * self.weight
        y[0].copy_(self.weight[1])
        return y * target + self.mean + self.row + self.count + self.weight.detach()


@pytest.mark.parametrize(
    ("make", "shape"),
    [(Smoothed, (3,)), (ConvNet, (4, 3, 8, 8))],
    ids=["", "batch norm"],
)
@pytest.mark.parametrize("remove", MODES)
def test_it_trains_like_eager(export, make, shape):
    seen = []
    for prepare in (lambda m, x: m, lambda m, x: export(m, (x,)).module()):
        torch.manual_seed(0)
        model, x = make(), torch.randn(shape)
        run = prepare(model, x)
        for _ in range(2):
            (result := run(x)).square().sum().backward()
        seen.append([result, [p.grad for p in model.parameters()], model.state_dict()])
    assert difference(*seen) is None


@pytest.mark.parametrize(
    "write",
    [
        lambda count: count.add_(1),
        lambda count: count.data.add_(1),
        lambda count: aten.add_.Tensor(count, 1),
        lambda count: torch.add(count, 1, out=count),
    ],
)
def test_a_plain_attribute_is_written_by_calls_and_not_by_export(aten_module, write):
    model = nn.Identity()
    model.count, model.forward = torch.zeros(()), lambda x: write(model.count) * x
    run = aten_module.export(model, (ramp(1),)).module()
    assert model.count == 0
    assert [run(ramp(1)).item() for _ in range(2)] == [1, 2]


@pytest.mark.parametrize("keep", [setattr, nn.Module.register_buffer])
def test_a_number_that_the_capture_fixed_is_refused(aten_module, keep):
    model, count = nn.Identity(), torch.tensor(1)
    keep(model, "count", count)
    model.forward = lambda x: (torch.ones(2, count + 1), count.add_(1))
    with pytest.raises(NotImplementedError, match="reads a number from it"):
        aten_module.export(model, (ramp(1),))


def test_a_cast_leaves_sizes_dynamic(export, same_effects):
    program = export(torch.Tensor.double, (ramp(3),), dynamic_shapes=[({0: BATCH},)])
    same_effects(program.module(), torch.Tensor.double, ramp(5))


@pytest.mark.parametrize("remove", MODES)
def test_decomposed_running_statistics_get_no_history(export):
    table = get_decompositions(
        [aten._native_batch_norm_legit_functional, aten.native_batch_norm]
    )
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    program = export(model, (ramp(3, 2),), decompositions=table)
    assert "batch_norm" not in str(targets_in(program.graph_module))
    program.module()(ramp(3, 2))
    assert model[1].running_mean.any() and not model[1].running_mean.requires_grad


def bumped(x):
    y = x.clone()
    y[0].add_(1)
    return y


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: map_rows(bumped, x),
        lambda x: scan(lambda c, row: (bumped(c) + row, row * c), x[0].clone(), x),
        lambda x: torch.vmap(bumped)(x),
    ],
    ids=["map", "scan", "vmap"],
)
def test_bodies_are_saved_and_loaded(export, same_effects, fn):
    file = io.BytesIO()
    torch.export.save(export(fn, (ramp(3, 2),)), file)
    same_effects(torch.export.load(file).module(), fn, -ramp(3, 2))


def test_a_write_to_a_parameter(export):
    model = nn.Linear(2, 2, bias=False)
    model.forward = lambda x: x @ model.weight.data.fill_(2)
    program = export(model, (ramp(2),))
    assert list(program.graph_signature.parameters_to_mutate.values()) == ["weight"]
    with torch.no_grad():
        assert program.module()(ramp(2)).tolist() == [6, 6]
    assert model.weight.tolist() == [[2, 2], [2, 2]]


@pytest.mark.parametrize("remove", MODES)
def test_a_write_that_saves_its_input_can_be_differentiated(export):
    weight = ramp(3).requires_grad_()
    program = export(lambda x, w: x[1].mul_(w).sum(), (ramp(2, 3), weight))
    program.module()(ramp(2, 3), weight).backward()
    assert weight.grad.tolist() == [4, 5, 6]


def test_preserve_and_decompositions(export, same_effects):
    def fn(x, w):
        heads = F.linear(x, w).view(1, 2, 2, 4)
        return F.scaled_dot_product_attention(heads, heads, heads).softmax(-1).square()

    kept = [aten.linear, aten.scaled_dot_product_attention.default]
    table = {
        aten.square.default: lambda x: x.clone().mul_(x).mul_(torch.tensor([1.0] * 4))
    }
    inputs = ramp(4, 4) / 9, ramp(4, 4) / 9
    program = export(fn, inputs, preserve=kept, decompositions=table)
    targets = targets_in(program.graph_module)
    assert {"aten.linear.default", str(kept[1]), "aten._softmax.default"} <= set(
        targets
    )
    assert len(program.graph_signature.lifted_tensor_constants) == 1
    same_effects(program.module(), fn, *inputs)


@pytest.mark.parametrize("remove", MODES)
def test_custom_operators_that_write_and_alias(export, same_effects, whole_library):
    def fn(cache, row):
        halves = torch.ops.whole.halves(cache)
        torch.ops.whole.store(cache, row, 1)
        return torch.ops.whole.scale_(halves[0], 2.0) + 1

    program = export(fn, (ramp(4, 2), ramp(2)), libraries=[whole_library])
    same_effects(program.module(), fn, ramp(4, 2), -ramp(2))


def test_a_model_is_left_as_it_was(export):
    model = ConvNet()
    before = copy.deepcopy(model.state_dict())
    with torch.inference_mode():
        export(model, (torch.randn(2, 3, 8, 8),))
    assert difference(model.state_dict(), before) is None


@pytest.mark.parametrize(
    ("fn", "inputs", "message"),
    [
        (lambda a, b: a.add_(1) + b, lambda x: (x[1:], x[:-1]), "shares with"),
        (lambda a, b: a.add_(1) + b, lambda x: (x, x), "shares with"),
        (lambda a: a.unsqueeze_(0) * 2, lambda x: (x,), "changes its shape"),
        (
            lambda a: a.as_strided((2,), (1,)) * 2,
            lambda x: (x[::2],),
            "memory around it",
        ),
        (lambda a: a.fill_(1), lambda x: (x.expand(2, 4),), "elements overlap"),
    ],
)
def test_what_a_signature_cannot_say_is_refused(export, fn, inputs, message):
    with pytest.raises(NotImplementedError, match=message):
        export(fn, inputs(ramp(4)))


def test_bad_arguments(aten_module):
    with pytest.raises(TypeError, match="or an ExportedProgram"):
        aten_module.export(torch.sin, (ramp(2),))
    with pytest.raises(TypeError, match="needs example inputs"):
        aten_module.export(AsModule(torch.sin))
