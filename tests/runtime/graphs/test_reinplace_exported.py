"""`reinplace` on an ExportedProgram."""

import copy
import io

import pytest
import torch
from torch.nn.attention.flex_attention import flex_attention

from harness.reinplacing import (
    assert_same,
    calls,
    copies_in,
    decode,
    decode_inputs,
    ramp,
    reasons,
)
from harness.releases import skip_before


@torch.library.custom_op("reinplace_tests::store", mutates_args=("rows",))
def store(rows: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    rows.add_(x)
    return rows.sum()


store.register_fake(lambda rows, x: rows.new_empty(()))


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, y):
        return self.function(x, y)


class Decoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.project = torch.nn.Linear(5, 5)
        self.register_buffer("cache", decode_inputs()[0])

    def forward(self, x):
        return decode(self.cache, self.project(x))


def functional(module, *inputs, table=None, **options):
    return torch.export.export(module, inputs, **options).run_decompositions(
        table or {}
    )


def reloaded(program):
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    return torch.export.load(file)


@pytest.mark.parametrize("core_aten", [False, True])
def test_buffer_is_written_in_place(aten_module, core_aten):
    model, x = Decoder(), decode_inputs()[1]
    eager = copy.deepcopy(model)
    program = functional(
        model, x, table=core_aten and torch.export.default_decompositions()
    )
    before = str(program)
    result = aten_module.reinplace(program)
    assert type(result) is torch.export.ExportedProgram
    assert str(program) == before
    assert not copies_in(result)
    assert calls(result.module())["copy_"] == 4
    module = reloaded(result).module()
    with torch.no_grad():
        for _ in range(2):
            torch.testing.assert_close(
                (module(x), module.cache), (eager(x), eager.cache)
            )
    assert list(
        result.run_decompositions({}).graph_signature.buffers_to_mutate.values()
    ) == ["cache"]


def test_module_of_a_program(aten_module):
    program = functional(Function(decode), *decode_inputs())
    result = aten_module.reinplace(program.module())
    assert not copies_in(result)
    assert_same(result, decode, decode_inputs())


def test_cache_that_flex_attention_reads(aten_module):
    def function(cache, query):
        cache[0, :, :, 3] = query[:, :, 0]
        return flex_attention(query, cache[0], cache[1])

    inputs = ramp(2, 1, 2, 8, 16).sin(), ramp(1, 2, 1, 16).cos()
    result = aten_module.reinplace(functional(Function(function), *inputs))
    assert not [name for name in copies_in(result) if name.endswith("scatter")]
    assert_same(result.module(), function, inputs)


def test_dynamic_sizes_and_a_position_from_data(aten_module):
    def function(cache, position):
        at = position.item()
        torch._check(at >= 0)
        torch._check(at < cache.shape[2])
        cache[1].select(1, at).fill_(7)
        return cache[1].sum()

    shapes = {"x": {2: torch.export.Dim("length")}, "y": None}
    inputs = ramp(2, 3, 6), torch.tensor(2)
    result = aten_module.reinplace(
        functional(Function(function), *inputs, dynamic_shapes=shapes)
    )
    assert not [name for name in copies_in(result) if name != "lift_fresh_copy"]
    assert_same(reloaded(result).module(), function, (ramp(2, 3, 9), torch.tensor(8)))


@pytest.mark.parametrize("version_2", [False, True])
def test_auto_functionalized(aten_module, version_2):
    def function(x, y):
        return store(x[1, :, 2], y) + x.sum()

    skip_before("2.10", "export has no setting for the version")
    with torch._export.config.patch(enable_auto_functionalized_v2_for_export=version_2):
        program = functional(Function(function), ramp(2, 3, 4), ramp(3))
    result = aten_module.reinplace(program)
    assert set(calls(result)) <= {"store", "select", "as_strided", "sum", "add_"}
    assert_same(result.module(), function, (ramp(2, 3, 4), ramp(3)))


def test_inputs_that_overlap_only_at_the_call_are_refused(aten_module):
    def function(x, y):
        x.add_(1)
        return x, y * 2

    result = aten_module.reinplace(functional(Function(function), ramp(4), ramp(4)))
    assert calls(result) == {"add_": 1, "mul": 1}
    module, base = reloaded(result).module(), ramp(8)
    with pytest.raises(AssertionError, match="must not overlap"):
        module(base[:4], base[2:6])
    assert torch.equal(base, ramp(8))
    assert_same(module, function, base.chunk(2))
    assert_same(
        torch.compile(module, backend="eager", fullgraph=True),
        function,
        (ramp(4), ramp(4)),
    )


def test_buffers_that_overlap_keep_their_copy(aten_module):
    class Tied(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("first", ramp(4))
            self.register_buffer("second", ramp(4))

        def forward(self, x):
            self.first.add_(1)
            return self.second * x

    program = functional(Tied(), ramp(4))
    program.state_dict["second"] = program.state_dict["first"].view(4)
    result = aten_module.reinplace(program)
    assert "overlap" in reasons(result)["add"]
    assert torch.equal(result.module()(ramp(4)), ramp(4) ** 2)


def test_input_that_requires_grad(aten_module):
    def function(cache, x):
        for layer in range(2):
            cache[layer, 0, :, 3] += x
            x = (cache[layer, 0, :, :4].clone() * x[:, None]).sum(1)
        return x

    cache, x = decode_inputs()
    program = functional(Function(function), cache, x.requires_grad_())
    result = aten_module.reinplace(program)
    assert any("backward" in reason for reason in reasons(result).values())
    got, want = (
        torch.autograd.grad(each(cache.clone(), x).sum(), x)
        for each in (result.module(), function)
    )
    torch.testing.assert_close(got, want)


def test_effects_keep_their_order(aten_module, capfd):
    def function(x, y):
        torch.ops.aten._print("first")
        x.add_(y)
        torch.ops.aten._print("second")
        return x * 2

    program = functional(Function(function), ramp(2), ramp(2))
    module = aten_module.reinplace(program).module()
    capfd.readouterr()
    assert torch.equal(module(ramp(2), ramp(2)), 4 * ramp(2))
    assert capfd.readouterr().out.split() == ["first", "second"]
    assert program.graph_signature.input_tokens
