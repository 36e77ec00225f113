"""`reinplace` on an ExportedProgram."""

import copy

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention.flex_attention import flex_attention

from harness.reinplacing import (
    assert_same,
    calls,
    copies_in,
    decode,
    decode_inputs,
    ramp,
    reasons,
    reloaded,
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


def scaled_sum(x, y):
    return x * 2 + y


def test_dtypes_that_would_change_a_result_are_refused(aten_module):
    half = ramp(2).half()
    program = functional(Function(scaled_sum), half, half.clone())
    module = reloaded(aten_module.reinplace(program)).module()
    with pytest.raises(AssertionError, match="one dtype"):
        module(half, ramp(2) * 1e6)
    assert_same(module, scaled_sum, (ramp(2), ramp(2) * 1e6))


@pytest.mark.parametrize(
    ("function", "traced", "given"),
    [
        (lambda x, y: torch.ones(2) + x + y, "ff", "dd"),
        (scaled_sum, "ii", "il"),
        (scaled_sum, "fl", "fd"),
    ],
)
def test_other_dtypes_are_refused(aten_module, function, traced, given):
    def inputs(codes):
        dtypes = {"f": torch.float, "d": torch.double, "i": torch.int, "l": torch.long}
        return [ramp(2).to(dtypes[code]) for code in codes]

    result = aten_module.reinplace(functional(Function(function), *inputs(traced)))
    with pytest.raises(AssertionError, match="like the example"):
        result.module()(*inputs(given))


def test_autocast_is_refused_where_it_matters(aten_module):
    def module_of(function):
        program = functional(Function(function), ramp(2, 2), ramp(2, 2))
        return reloaded(aten_module.reinplace(program)).module()

    product, plain = module_of(lambda x, y: x @ x + y), module_of(scaled_sum)
    with torch.autocast("cpu"):
        assert_same(plain, scaled_sum, (ramp(2, 2), ramp(2, 2)))
        with pytest.raises(AssertionError, match="autocast"):
            product(ramp(2, 2), ramp(2, 2))


def test_input_that_overlaps_a_buffer_is_refused(aten_module):
    class Counter(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("state", ramp(3))

        def forward(self, x):
            new, result = self.state + 1, x * 2
            self.state.copy_(new)
            return result

    module = reloaded(aten_module.reinplace(functional(Counter(), ramp(3)))).module()
    with pytest.raises(AssertionError, match="must not overlap"):
        module(module.state)
    assert torch.equal(module.state, ramp(3))
    assert torch.equal(module(ramp(3)), 2 * ramp(3))


def test_write_through_detach_is_refused_if_it_would_have_a_gradient(aten_module):
    def function(x, y):
        t = x * 2
        return torch.select_scatter(t, t[0].detach() + y, 0, 0)

    graph = make_fx(function)(ramp(2, 2), ramp(2))
    module = aten_module.reinplace(
        torch.export.export(graph, (ramp(2, 2), ramp(2)))
    ).module()
    with pytest.raises(AssertionError, match="requires grad"):
        module(ramp(2, 2).requires_grad_(), ramp(2))


def test_donation_counts_only_the_users_inputs(aten_module):
    model, x = Decoder(), decode_inputs()[1]
    lifted = aten_module.lift_state(aten_module.export(model, (x,)))
    with torch.no_grad():
        result = aten_module.reinplace(lifted, donate=[1])
        assert not copies_in(result)
        cache = decode_inputs()[0]
        got, new = result.module()(x, cache)
        assert new.data_ptr() == cache.data_ptr()
        torch.testing.assert_close((got, new), (model(x), model.cache))


def test_inputs_that_shared_a_storage_in_the_export_are_checked_too(aten_module):
    def function(x, y):
        x.add_(1)
        return y * 2

    base = ramp(8)
    module = aten_module.reinplace(
        functional(Function(function), *ramp(8).chunk(2))
    ).module()
    assert_same(module, function, base.chunk(2))
    with pytest.raises(AssertionError, match="must not overlap"):
        module(base[:4], base[2:6])
