"""What works without register() gives the same results and graphs with it."""

import functools
import io
import re
import sys
import zipfile

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from harness.command import ROOT
from harness.custom_shapes import PROGRAMS, inputs
from harness.custom_stacks import STACKS, Module, fault, targets_in
from harness.isolation import isolated
from harness.tensors import tensors_in

slow = pytest.mark.slow
ops = torch.ops.harm


def put(cache, row):
    cache[0].copy_(row)


def step(parameter, first, second):
    parameter.add_(first + second)


def reverse(out, x):
    for index in range(len(x)):
        out[index] = x[-1 - index]


def largest(x, seen):
    seen.numpy()[...] = x.detach().numpy().max()


KERNELS = {
    "put(Tensor(a!) cache, Tensor row) -> ()": put,
    # Like FBGEMM's bounds check, it declares writes that only bad input makes it do.
    "check(Tensor(a!) indices, Tensor(b!)? weights=None) -> ()": lambda *_: None,
    "step(Tensor(a!) parameter, Tensor(b!) first, Tensor(c!) second) -> ()": step,
    "ema_(Tensor(a!) state, Tensor x) -> ()": lambda s, x: (s.mul_(0.5).add_(x), None)[
        1
    ],
    "ema(Tensor state, Tensor x) -> Tensor": lambda state, x: x - state,
    "reverse(Tensor! out, Tensor x) -> ()": reverse,
    "largest(Tensor x, Tensor! seen) -> ()": largest,
}


@pytest.fixture(scope="module")
def harm(generated):
    library = torch.library.Library("harm", "FRAGMENT")
    for schema, kernel in KERNELS.items():
        name = library.define(schema)
        library.impl(name, kernel, "CPU")
        library.impl(name, kernel if name == "ema" else lambda *_: None, "Meta")

    @torch.library.custom_op("harm::fill", mutates_args=["x"])
    def fill(x: torch.Tensor, value: float) -> None:
        x.fill_(value)

    schemas = [*KERNELS, "fill(Tensor(a0!) x, float value) -> ()"]
    yield generated("Harm", "".join(f"- harm::{schema}\n" for schema in schemas))


def write_row(x, y):
    ops.put(x, y[0])
    return x[0] + 1


def one_table_in_two_slots(x, y):
    ops.step(x, y, y)
    return x + 0


def namesake(x, y):
    ops.ema_(x, y)
    return x + 0


def empty_slots(x, y):
    ops.check(x.new_empty(0), y)
    return x + y


def of_custom_op(x, y):
    ops.fill(x, 2.0)
    return x * y


HABITS = [write_row, one_table_in_two_slots, namesake, empty_slots, of_custom_op]


def code_of(graph):
    return re.sub(r"\s*#.*", "", graph.python_code("self").src)


# Each runs a program as the stacks of the harness do, and adds its graphs to a list.


def traced(graphs, program, tensors):
    function = torch.func.functionalize(lambda *tensors: program(*tensors))
    graph = make_fx(function)(*[tensor.clone() for tensor in tensors])
    graphs.append(code_of(graph.graph))
    return graph(*tensors)


def through_aot_autograd(dynamic, graphs, program, tensors):
    def compiler(graph, _):
        graphs.append(code_of(graph.graph))
        return graph

    backend = aot_autograd(fw_compiler=compiler, keep_inference_input_mutations=True)
    torch.compiler.reset()
    return torch.compile(program, backend=backend, dynamic=dynamic, fullgraph=True)(
        *tensors
    )


def through_inductor(graphs, program, tensors):
    def record(graph):
        graphs.append(code_of(graph))

    with torch._inductor.config.patch(post_grad_custom_post_pass=record):
        return STACKS["inductor"](program, tensors)


def exported(graphs, program, tensors):
    examples = tuple(tensor.clone() for tensor in tensors)
    result = torch.export.export(Module(program), examples)
    graphs.append(code_of(result.graph))
    result = result.run_decompositions({})
    graphs.append(code_of(result.graph))
    return result.module()(*tensors)


RECORDING = {
    "eager": lambda graphs, program, tensors: program(*tensors),
    "functionalize": traced,
    "aot_autograd": functools.partial(through_aot_autograd, False),
    "aot_autograd-dynamic": functools.partial(through_aot_autograd, True),
    "export": exported,
    "lazy": lambda graphs, program, tensors: STACKS["lazy"](program, tensors),
}


def graphs_if_right(stack, program):
    graphs = []
    return fault(functools.partial(stack, graphs), program, inputs) or graphs


def compare(stack, modules, programs):
    """The programs that are right without us, after checking that they stay the same."""
    stock = {program: graphs_if_right(stack, program) for program in programs}
    right = {program: found for program, found in stock.items() if type(found) is list}
    registrations = [module.register() for module in modules]
    try:
        for program, wanted in right.items():
            assert graphs_if_right(stack, program) == wanted, program.__name__
    finally:
        for registration in registrations:
            registration.undo()
    return {program.__name__ for program in right}


@slow
def test_each_shape_keeps_its_graph(decomposed, harm):
    # A graph that hides a write is right only until a compiler reorders or drops the call.
    programs = [p for p in PROGRAMS.values() if p.__name__ != "hidden_write"]
    right = compare(RECORDING["aot_autograd"], [decomposed, harm], [*programs, *HABITS])
    assert right >= {
        "returns_nothing",
        "returns_fresh",
        "several",
        "in_list",
        "decomposed",
    }
    assert right >= {program.__name__ for program in HABITS}


ROWS = {
    "Returns nothing": "returns_nothing",
    "Returns fresh tensors": "returns_fresh",
    "Several targets": "several",
    "List of targets": "in_list",
    "Optional target": "optional",
    "Returns a fresh list": "returns_list",
    "Returns itself": "returns_itself",
    "Returns both": "returns_both",
    "`out=`": "out",
    "View": "view",
    "Several views": "view_list",
    "In-place view": "view_in_place",
}


@slow
@pytest.mark.skipif(
    not torch.__version__.startswith("2.13."), reason="the table is of that release"
)
def test_the_manual_says_what_pytorch_does_alone(plain):
    def cells(program):
        names = "functionalize", "aot_autograd", "export", "lazy"
        found = [graphs_if_right(RECORDING[name], program) for name in names]
        return ["PyTorch" if type(each) is list else "added" for each in found]

    page = (ROOT / "docs" / "custom-operators.md").read_text("utf-8")
    rows = [line.strip("| ").split(" | ") for line in page.splitlines()]
    table = {row[0]: row[2:] for row in rows if "added" in row}
    assert table == isolated(lambda: {r: cells(PROGRAMS[p]) for r, p in ROWS.items()})


def all_that_pytorch_wraps(x, y):
    names = "returns_nothing returns_none returns_fresh several on_view decomposed"
    programs = [PROGRAMS[name] for name in names.split()]
    programs.append(lambda x, y: torch.ops.shapes.add_to_all([x, y + 1], y))
    outputs = [write_row(x, y)]
    for number, program in enumerate([*programs, *HABITS], 2):
        tensors = x * number, y * number
        outputs += tensors_in((program(*tensors), tensors))
    return outputs


@slow
@pytest.mark.parametrize("name", ["aot_autograd-dynamic", "inductor", "export"])
def test_one_graph_of_them_all(decomposed, harm, name):
    """These stacks are slow to start."""
    stack = through_inductor if name == "inductor" else RECORDING[name]
    assert compare(stack, [decomposed, harm], [all_that_pytorch_wraps])


@slow
def test_the_example_library(generated, monkeypatch):
    example = torch.ops.example

    def cache_write(x, y):
        example.kv_cache_write(x[:2], x[2:], y[:1], y[1:2], torch.tensor([1]))

    def norm(x, y):
        example.rms_norm(x, y)

    others = [
        lambda x, y: example.scale_(x, 2.0),
        lambda x, y: example.split_heads(x, 2) + 0,
        lambda x, y: example._ncf_unsqueeze(x[0], 3) + 0,
        lambda x, y: example._ncf_view(x[:, 0], [4, 6], 1) + 0,
    ]

    def both(x, y):
        return cache_write(x, y), norm(y, x)

    def every(x, y):
        return both(x, y), [program(x, y) for program in others]

    def run():
        sys.path.append(str(ROOT / "examples" / "custom_ops"))
        __import__("example_ops")
        module = generated("Example", [ROOT / "yaml" / "native_functions.yaml"])
        programs = [cache_write, norm, *others]
        right = {n: compare(s, [module], programs) for n, s in RECORDING.items()}
        assert compare(through_inductor, [module], [both])
        with module.register():
            for name in "functionalize", "aot_autograd", "export", "lazy":
                stack = functools.partial(RECORDING[name], [])
                assert fault(stack, every, inputs) is None, name
        return right

    extensions = ROOT / "build" / f"test-example-{torch.__version__}"
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(extensions))
    right = isolated(run)
    assert right["export"] == right["aot_autograd"] == {"cache_write", "norm"}


def test_eager_reaches_no_kernel_of_ours(decomposed, harm):
    def results():
        found = []
        for program in [*PROGRAMS.values(), *HABITS[:-1]]:
            leaves = [tensor.requires_grad_() for tensor in inputs()]
            tensors = [leaf * 1 for leaf in leaves]
            outputs = tensors_in((program(*tensors), tensors))
            loss = sum(tensor.sum() for tensor in outputs)
            versions = [tensor._version for tensor in outputs]
            found.append((outputs, versions, gradients_or_error(loss, leaves)))
        return found

    def gradients_or_error(loss, leaves):
        try:
            return torch.autograd.grad(loss, leaves, materialize_grads=True)
        except RuntimeError:
            return None

    def note(frame, event, _):
        files.add(frame.f_code.co_filename)

    wanted, files = results(), set()
    with decomposed.register(), harm.register():
        sys.setprofile(note)
        try:
            found = results()
        finally:
            sys.setprofile(None)
    assert_close(found, wanted, rtol=0, atol=0)
    assert __file__ in files and not [file for file in files if "_runtime" in file]


def training_step(weight, indices, seen):
    first = torch.nn.functional.embedding(indices, weight)
    scale = weight[0] * 2
    product = first * scale
    ops.check(indices, scale)
    ops.largest(product, seen)
    return (product * scale * seen).sum()


@pytest.mark.parametrize("name", ["eager", pytest.param("aot_autograd", marks=slow)])
def test_training_with_kernels_that_autograd_does_not_see(harm, name):
    def train():
        graphs, weight = [], inputs()[0].requires_grad_()
        tensors = weight, torch.tensor([1, 2]), torch.zeros(())
        RECORDING[name](graphs, training_step, tensors).backward()
        return graphs, weight.grad.tolist(), [(t._version, t.grad_fn) for t in tensors]

    wanted = train()
    with harm.register():
        assert train() == wanted


def test_that_training_in_the_python_pass(harm, aten_module):
    def train(step):
        weight, seen = inputs()[0].requires_grad_(), torch.zeros(())
        step(weight, torch.tensor([1, 2]), seen).backward()
        return weight.grad.tolist(), seen.item(), seen.grad_fn

    functional = aten_module.functionalize(training_step, libraries=[harm])
    assert train(functional) == train(training_step)


@slow
@pytest.mark.parametrize("export_variants", [False, True])
def test_aot_inductor_calls_the_authors_operator(harm, export_variants):
    """It is stopped before it compiles anything."""

    def stop(graph):
        raise InterruptedError(code_of(graph))

    @torch._inductor.config.patch(post_grad_custom_post_pass=stop)
    def graph():
        program = torch.export.export(Module(write_row), inputs())
        with pytest.raises(Exception, match=r"harm\.put\.default") as error:
            torch._inductor.aoti_compile_and_package(program, package_path=io.BytesIO())
        return str(error.value)

    wanted = graph()
    with harm.register(export_variants=export_variants):
        assert graph() == wanted


@slow
def test_a_program_saved_without_variants_names_nothing_of_ours(harm):
    with harm.register():
        program = torch.export.export(Module(write_row), inputs()).run_decompositions()
        torch.export.save(program, saved := io.BytesIO())
    archive = zipfile.ZipFile(saved)
    text = b"".join(archive.read(n) for n in archive.namelist() if n.endswith(".json"))
    assert set(re.findall(rb"harm\.\w+", text)) == {b"harm.put"}


@slow
def test_export_with_variants_still_takes_one_tensor_in_two_slots(harm):
    with harm.register(export_variants=True):
        for program, shown in (write_row, "put_functional"), (HABITS[1], "harm.step."):
            assert shown in graphs_if_right(exported, program)[1]


@slow
@pytest.mark.skipif(not hasattr(torch.Tag, "inplace"), reason="this release lacks it")
def test_the_result_of_a_tagged_operator_aliases_its_argument(generated):
    schema = "(Tensor(a!) x) -> Tensor(a!)"
    options = {"mutates_args": ["x"], "schema": schema, "tags": [torch.Tag.inplace]}
    triple_ = torch.library.custom_op("tagged::triple_", lambda x: x.mul_(3), **options)
    module = generated("Tagged", f"- tagged::triple_{schema}")

    def written(x, y):
        first, second = triple_(x[1]).add_(1), triple_(y)
        return first * y.add_(1) * second

    assert compare(RECORDING["aot_autograd"], [module], [lambda x, y: triple_(x) + y])
    module.register().undo()
    with module.register():
        assert fault(STACKS["aot_eager"], written, inputs) is None


def test_a_second_call_chooses_anew(harm):
    def variants():
        program = torch.export.export(Module(write_row), inputs()).run_decompositions(
            {}
        )
        return [op for op in targets_in(program.graph_module) if op.namespace == "harm"]

    with harm.register(export_variants=True):
        harm.register()
        assert variants() == []


@slow
def test_inductor_keeps_a_clone_apart_from_its_source(harm):
    def program(x, y):
        first, second, third = x.cumsum(0), y.cumsum(0), x.cumsum(1)
        out, filled = first.clone(), torch.empty_like(second).copy_(second)
        ops.reverse(out, first)
        ops.reverse(filled, second)
        ops.reverse(third, third.clone())
        return out, filled, third

    with harm.register():
        graphs = []
        assert (
            fault(functools.partial(through_inductor, graphs), program, inputs) is None
        )
    assert graphs[0].count("harm.reverse.default") == 3


def test_an_operator_with_an_autograd_kernel_works_where_it_did_not(harm):
    def run():
        with harm.register():
            names = "func-mutations-make_fx", "lazy"
            return [fault(STACKS[name], of_custom_op, inputs) for name in names]

    assert isolated(run) == [None, None]
