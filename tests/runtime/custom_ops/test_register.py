"""What register() installs, what it leaves alone, and what it refuses."""

import functools
import threading

import pytest
import torch
from torch.func import functionalize
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from harness.custom_shapes import PROGRAMS, inputs, ops
from harness.custom_stacks import STACKS, fault, faults, targets_in
from harness.isolation import isolated

SCALE = "scale_(Tensor(a!) x) -> Tensor(a!)"
FUNC = STACKS["func-mutations"]


def define_scale(namespace, schema=SCALE, key="CPU"):
    library = torch.library.Library(namespace, "FRAGMENT")
    library.impl(library.define(schema), lambda x, *_: x.mul_(2), key)
    return library


def scaled(namespace):
    x = torch.ones(2)
    functionalize(lambda x: getattr(torch.ops, namespace).scale_(x))(x)
    return x.tolist()


def dispatcher_state(module):
    return [torch._C._dispatch_dump(name) for name in module.library.kernels]


def test_twice_is_harmless_and_undo_restores_everything(decomposed):
    before = dispatcher_state(decomposed), torch.compiler.config.cache_key_tag
    for _ in range(2):
        first = decomposed.register()
        once = dispatcher_state(decomposed)
        second = decomposed.register()
        assert dispatcher_state(decomposed) == once
        assert faults(FUNC, PROGRAMS, inputs) == {}
        second.undo()
        first.undo()
        after = dispatcher_state(decomposed), torch.compiler.config.cache_key_tag
        assert after == before


def test_an_old_result_does_not_undo_a_new_registration(decomposed):
    with decomposed.register() as old:
        pass
    with decomposed.register():
        old.undo()
        assert fault(FUNC, PROGRAMS["returns_itself"], inputs) is None


def test_two_modules_share_the_variants(plain, decomposed):
    with decomposed.register() as first, plain.register():
        assert fault(FUNC, PROGRAMS["view"], inputs) is None
        first.undo()
        assert fault(FUNC, PROGRAMS["returns_itself"], inputs) is None


def test_eager_results_do_not_change(decomposed):
    def results():
        return [
            (f(*tensors), tensors) for f in PROGRAMS.values() for tensors in [inputs()]
        ]

    before = results()
    with decomposed.register():
        assert_close(results(), before, rtol=0, atol=0, check_stride=True)
        with torch.inference_mode():
            assert_close(results(), before, rtol=0, atol=0, check_stride=True)


def test_tracing_without_the_pass_keeps_the_operators(registered):
    x, y = inputs()
    graph = make_fx(lambda x, y: ops.scale_(ops.heads(x, 2)))(x, y)
    assert targets_in(graph) == [ops.heads.default, ops.scale_.default]


def test_before_the_operators_are_defined(generated):
    module = generated("Early", f"- func: early::{SCALE}")
    with module.register():
        library = define_scale("early")
        assert scaled("early") == [2, 2]
    del library


def test_a_custom_class_may_be_unknown_yet(generated):
    queue = "push(__torch__.torch.classes.later.Queue queue, Tensor! x) -> ()"
    module = generated("Later", f"- func: later::{queue}\n- func: later::{SCALE}")
    library = define_scale("later")
    with module.register():
        assert scaled("later") == [2, 2]
    del library


def test_an_authors_kernels_are_kept(generated):
    module = generated("Own", f"- func: own::{SCALE}")
    library = define_scale("own")
    library.impl("scale_", lambda x: x.mul_(5), "Functionalize")
    library.impl("scale_", torch.library.fallthrough_kernel, "Autograd")
    before = dispatcher_state(module)
    with module.register():
        assert dispatcher_state(module) == before
        assert scaled("own") == [5, 5]


def test_an_operator_with_another_schema_is_left_out(generated):
    module = generated("Other", f"- func: other::{SCALE}")
    library = define_scale("other", "scale_(Tensor(a!) x, int n=1) -> Tensor(a!)")
    before = dispatcher_state(module)
    with pytest.warns(match="another schema: other::scale_"), module.register():
        assert dispatcher_state(module) == before
    del library


def test_an_operator_that_gets_another_schema_later_only_fails_in_the_pass(generated):
    module = generated("Changed", f"- func: changed::{SCALE}")
    with module.register():
        library = define_scale("changed", "scale_(Tensor(a!) x, int n=1) -> Tensor(a!)")
        assert torch.ops.changed.scale_(torch.ones(1)) == 2
        with pytest.raises(RuntimeError, match="Correct the YAML and generate again"):
            scaled("changed")
    del library


@pytest.mark.parametrize("listed", [True, False])
def test_a_composite_is_decomposed_if_the_yaml_says_that_it_is_one(generated, listed):
    namespace = f"composite_{listed}"
    dispatch = "\n  dispatch: {CompositeImplicitAutograd: scale}" if listed else ""
    module = generated(namespace.title(), f"- func: {namespace}::{SCALE}{dispatch}")
    library = define_scale(namespace, key="CompositeImplicitAutograd")
    op = getattr(torch.ops, namespace).scale_
    with module.register():
        graph = make_fx(functionalize(lambda x: op(x * 1)))(torch.ones(2))
        assert graph(torch.ones(2)).tolist() == [2, 2]
    wanted = "aten::mul.Tensor" if listed else f"{namespace}::scale_functional"
    assert targets_in(graph)[-1].name() == wanted
    del library


def test_a_refusal_reaches_a_lazy_device(plain):
    def run():
        with plain.register():
            return fault(STACKS["lazy"], PROGRAMS["view_list"], inputs)

    assert "shapes::halves cannot be functionalized" in isolated(run)


def test_a_lazy_device_in_inference_mode(decomposed):
    def run():
        decomposed.register()
        return faults(torch.inference_mode()(STACKS["lazy"]), PROGRAMS, inputs)

    assert isolated(run) == {}


def test_a_skipped_operator_is_left_alone(registered):
    assert "Functionalize" not in torch._C._dispatch_dump("shapes::skipped")
    assert not hasattr(ops, "skipped_functional")


@pytest.mark.parametrize("output", ["register", "pass"])
def test_rules_choose_what_the_graph_holds(aten_module, plain, output):
    def program(x):
        ops.halve(ops.negate_(x))
        ops.triple(x)
        ops.record(x, x + 1, False)
        ops.record(x, x + 1, True)
        if output == "pass":
            ops.row(x, 1).zero_()

    ours = functools.partial(aten_module.functionalize, libraries=[plain])
    with plain.register():
        graph = make_fx((ours if output == "pass" else functionalize)(program))(
            inputs()[0]
        )
    names = [op._schema.name for op in targets_in(graph) if op.namespace == "shapes"]
    wanted = ["negate", "halved", "record", "record_functional"]
    wanted += ["row", "put_row"] if output == "pass" else []
    assert names == [f"shapes::{name}" for name in wanted]


@pytest.mark.parametrize("name", ["view", "view_list", "view_in_place"])
def test_a_view_without_a_decomposition_names_the_ways_out(plain, name):
    error = r"shapes::\w+ cannot be.*`decomposition` rule.*gen-functionalization build"
    with plain.register(), pytest.raises(NotImplementedError, match=error):
        FUNC(PROGRAMS[name], inputs())


APART = {
    "rows": lambda x: (x[1], x[2]),
    "from the end": lambda x: (x[-2], x[-1]),
    "interleaved": lambda x: (x[:, ::2], x[:, 1::2]),
    "chunks": lambda x: x.chunk(2, 1),
    "unbound": lambda x: x.t().unbind()[:2],
    "deep": lambda x: (x[1][:3], x[1][3:]),
}
OVERLAPPING = {
    "same": lambda x: (x, x),
    "shifted": lambda x: (x[:3], x[1:]),
    "crossed": lambda x: (x[0, :4], x[:, 1]),
    "one row twice": lambda x: (x[3], x[-1]),
    "expanded": lambda x: x[0].expand(2, 6).unbind(),
}


def mixing(parts):
    def program(x, y):
        first, second = parts(x)
        ops.mix(first, 2, second)

    return program


@pytest.fixture(params=["register", "pass"])
def stack(request, aten_module, registered, plain, remove):
    ours = functools.partial(aten_module.functionalize, libraries=[plain])
    chosen = ours if request.param == "pass" else functionalize
    return lambda program, tensors: chosen(program, remove=remove)(*tensors)


@pytest.mark.parametrize("name", APART)
def test_targets_may_share_a_base(stack, name):
    assert fault(stack, mixing(APART[name]), inputs) is None


@pytest.mark.parametrize("name", OVERLAPPING)
def test_targets_that_overlap_see_each_others_writes(stack, name):
    program = mixing(OVERLAPPING[name])
    if name != "shifted":
        assert fault(stack, program, inputs) is None
        return
    for run in functools.partial(stack, program), lambda tensors: program(*tensors):
        with pytest.raises(RuntimeError, match="refer to a single memory location"):
            run(inputs())


def test_strides_decide_where_cuts_do_not(stack):
    assert fault(stack, mixing(lambda x: (x[0, 1:5], x[:, 0])), inputs) is None


@pytest.mark.slow
def test_overlap_in_the_cpp(plain, shapes_library, remove):
    stack = STACKS[f"func-{remove}"]

    def run():
        torch.ops.load_library(shapes_library)
        for parts in OVERLAPPING.values():
            with pytest.raises(RuntimeError, match="overlap"):
                stack(mixing(parts), inputs())
        return faults(stack, {n: mixing(parts) for n, parts in APART.items()}, inputs)

    assert isolated(run) == {}


def test_a_captured_target_is_refused(registered):
    captured = torch.zeros(4, 6)
    with pytest.raises(RuntimeError, match="Pass the mutated tensor"):
        functionalize(lambda x: ops.norm(captured, x))(inputs()[0])


def test_the_compile_caches_are_keyed_on_the_kernels(plain, decomposed):
    def tag_in_a_thread():
        tags = []
        thread = threading.Thread(
            target=lambda: tags.append(torch.compiler.config.cache_key_tag)
        )
        thread.start()
        thread.join()
        return tags[0]

    tags = [tag_in_a_thread()]
    for module in plain, decomposed, plain:
        with module.register():
            tags.append(tag_in_a_thread())
    assert len(set(tags[:3])) == 3 and tags[3] == tags[1]
