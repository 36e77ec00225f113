"""The operators that are derived where an author has declared none."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from harness.custom_shapes import PROGRAMS, inputs, ops
from harness.custom_stacks import STACKS, faults, targets_in
from harness.custom_variants import SAMPLES, opcheck
from harness.isolation import isolated
from harness.purity import QuietMode
from harness.tensors import tensors_in

# Under a compiler, the C++ alone has no gradient for a mutation or an in-place view.
CPP_WITHOUT_GRADIENTS = [n for n in SAMPLES if "functional" in n or "swap_axes" in n]


def test_every_variant_has_a_sample(decomposed):
    assert {f"shapes::{name}" for name in SAMPLES} == set(decomposed.library.variants)


@pytest.mark.slow
@pytest.mark.parametrize("name", SAMPLES)
def test_opcheck(registered, name):
    opcheck(name)


@pytest.mark.slow
def test_opcheck_of_the_cpp(plain, shapes_library):
    def run():
        torch.ops.load_library(shapes_library)
        return [opcheck(name, name not in CPP_WITHOUT_GRADIENTS) for name in SAMPLES]

    assert len(isolated(run)) == len(SAMPLES)


def test_only_what_is_mutated_is_cloned_and_keeps_its_strides(generated):
    seen = []
    module = generated("Strides", "- func: strides::put(Tensor! out, Tensor x) -> ()")
    library = torch.library.Library("strides", "FRAGMENT")
    library.define("put(Tensor! out, Tensor x) -> ()")
    library.impl("put", lambda out, x: seen.extend([out.copy_(x), x]), "CPU")
    out, x = torch.zeros(6, 8).t()[::2, :3], torch.ones(4, 3)
    with module.register():
        result = torch.ops.strides.put_functional(out, x)
    assert seen[1] is x and seen[0].stride() == out.stride()
    assert_close((result, out), (x, torch.zeros(4, 3)))


def test_a_fake_result_needs_no_meta_kernel(registered):
    with FakeTensorMode():
        first, second = ops.mix_functional(torch.empty(3, 2).t(), 1, torch.empty(5))
    assert (first.shape, first.stride(), second.shape) == ((2, 3), (1, 2), (5,))
    meta = torch.empty(2, 3, device="meta")
    assert ops.norm_functional(meta, meta).shape == (2, 3)


def test_a_result_may_have_a_shape_that_depends_on_data(generated):
    module = generated("Sized", "- func: sized::take(Tensor! x) -> Tensor")

    @torch.library.custom_op("sized::take", mutates_args=["x"])
    def take(x: torch.Tensor) -> torch.Tensor:
        taken = x[x > 0]
        x.clamp_(max=0)
        return taken

    take.register_fake(
        lambda x: x.new_empty(torch.library.get_ctx().new_dynamic_size())
    )
    with module.register():
        function = torch.func.functionalize(lambda x: take(x))
        graph = make_fx(function, tracing_mode="symbolic")(torch.ones(3))
        x = torch.tensor([1.0, -2, 3, 4])
        assert_close(
            (graph(x), x), (torch.tensor([1.0, 3, 4]), torch.tensor([0.0, -2, 0, 0]))
        )


@pytest.mark.parametrize("name", SAMPLES)
def test_vmap_matches_a_loop(registered, name):
    op, arguments = SAMPLES[name]()
    at = next(i for i, a in enumerate(arguments) if isinstance(a, torch.Tensor))

    def call(tensor):
        return tensors_in(op(*arguments[:at], tensor, *arguments[at + 1 :]))

    batch = torch.stack([arguments[at] * factor for factor in (1, 2, -1)], dim=1)
    got = torch.vmap(call, in_dims=1)(batch)
    rows = [call(sample.contiguous()) for sample in batch.unbind(1)]
    assert_close(got, [torch.stack(column) for column in zip(*rows, strict=True)])


def test_vmap_over_functionalize(registered, remove):
    def program(x, y):
        ops.add_to_all([x[0], x[1]], y)
        return ops.scale_(x)

    xs, ys = torch.randn(3, 2, 4), torch.randn(3, 4)
    wanted = torch.stack([program(x.clone(), y) for x, y in zip(xs, ys, strict=True)])
    functional = torch.func.functionalize(program, remove=remove)
    assert_close((torch.vmap(functional)(xs, ys), xs), (wanted, wanted))


def test_a_mode_sees_one_operator_also_when_gradients_are_needed(registered):
    class Listing(QuietMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(op)
            return op(*args, **(kwargs or {}))

    seen = []
    x = torch.ones(2, requires_grad=True)
    with Listing():
        ops.scale_functional(x)
    assert seen == [ops.scale_functional.default]


def test_scatter_refuses_what_it_cannot_put_back(registered):
    x, _ = inputs()
    with pytest.raises(RuntimeError, match=r"shapes::windows, whose elements overlap"):
        ops.windows_scatter(x, torch.ones(4, 5, 2))
    with pytest.raises(RuntimeError, match=r"size of the view shapes::column, \[4\]"):
        ops.column_scatter(x, torch.ones(1), 0)
    with pytest.raises(IndexError, match="shapes::halves has no output number 2"):
        ops.halves_scatter(x, x[:2], output=2)
    # With two columns there is one window, so nothing overlaps.
    assert_close(ops.windows_scatter(x[:, :2], torch.ones(4, 1, 2)), torch.ones(4, 2))


def test_an_unlisted_operator_with_the_name_of_a_variant_is_an_error(generated):
    module = generated("Taken", "- func: taken::f_(Tensor! x) -> ()")
    library = torch.library.Library("taken", "FRAGMENT")
    library.define("f_(Tensor! x) -> ()")
    library.define("f_functional(int n) -> int")
    with pytest.raises(
        RuntimeError, match=r"taken::f_functional\(int n\).*in the YAML"
    ):
        module.register()
    assert not torch._C._dispatch_has_kernel_for_dispatch_key("taken::f_", "Autograd")


def test_a_graph_raises_while_its_variant_is_undone(generated):
    module = generated("Undone", "- func: undone::f_(Tensor! x) -> ()")
    library = torch.library.Library("undone", "FRAGMENT")
    library.define("f_(Tensor! x) -> ()")
    library.impl("f_", lambda x: (x.add_(1), None)[1], "CPU")

    def run():
        with module.register():
            function = torch.func.functionalize(lambda x: torch.ops.undone.f_(x))
            graph = make_fx(function)(torch.zeros(2))
        assert not hasattr(torch.ops.undone, "f_functional")
        with pytest.raises(RuntimeError, match="f_functional"):
            targets_in(graph)[0](torch.zeros(2))
        with module.register():
            x = torch.zeros(2)
            graph(x)
        return x.tolist()

    assert isolated(run) == [1, 1]


def test_undo_keeps_the_other_overloads_of_a_name(generated):
    module = generated("Sibling", "- func: sibling::f_(Tensor! x) -> ()")
    library = torch.library.Library("sibling", "FRAGMENT")
    library.define("f_functional.own(Tensor x) -> Tensor")
    own = torch.ops.sibling.f_functional.own
    module.register().undo()
    assert torch.ops.sibling.f_functional.overloads() == ["own"]
    assert torch.ops.sibling.f_functional.own is own


@pytest.mark.slow
def test_the_cpp_outlives_the_variants_that_it_found(plain, shapes_library):
    def run():
        stack, found = STACKS["func-mutations_and_views-make_fx"], []
        with plain.register():
            torch.ops.load_library(shapes_library)
            found.append(faults(stack, PROGRAMS, inputs))
        found.append(faults(stack, PROGRAMS, inputs))
        with plain.register():
            return [*found, faults(stack, PROGRAMS, inputs)]

    assert isolated(run) == [{}, {}, {}]
