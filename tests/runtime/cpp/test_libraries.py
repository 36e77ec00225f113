"""A sharded library on the installed runtime: rebuilding it, and loading it beside others."""

import os
import warnings
from unittest import mock

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch.func import functionalize

from gen_functionalization import Config, build
from harness import custom_shapes
from harness.command import run, times, touched
from harness.isolation import isolated
from harness.tensors import difference

pytestmark = pytest.mark.slow

# It has the default name, as the aten library has.
SCHEMAS = """\
- func: lib::bump(Tensor! x, int by) -> ()
- func: lib::tail(Tensor(a) x) -> Tensor(a)
- func: lib::flat(Tensor(a) x) -> Tensor(a)
- func: lib::own_(Tensor(a!) x) -> Tensor(a!)
- func: lib::halve_(Tensor(a!) x) -> Tensor(a!)
- func: lib::halve(Tensor x) -> Tensor
- func: lib::observe(Tensor x, Tensor! seen) -> Tensor
- func: lib::double(Tensor x, Tensor(a!)? out=None) -> Tensor(a!)
- func: lib::clear(Tensor(a!)? x) -> int
- func: lib::queue(__torch__.torch.classes.lib.Queue queue, Tensor! x) -> ()
- func: aten::nonesuch_(Tensor(a!) self) -> Tensor(a!)
- func: aten::neg_(Tensor(a!) self, int extra) -> Tensor(a!)
"""
lib = torch.ops.lib


def built(folder, schemas):
    (folder / "ops.yaml").write_text(schemas)
    with mock.patch.dict(os.environ, CXXFLAGS="-O0 -Werror"):
        options = {"output": folder, "shards": 4, "runtime": "import"}
        return build(Config(yaml=[folder / "ops.yaml"], **options)).library


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return built(tmp_path_factory.mktemp("sharded"), SCHEMAS)


def observe(x, seen):
    with torch.no_grad():
        seen.add_(x)
    return x * x


def define():
    kernels = {
        "bump(Tensor! x, int by) -> ()": lambda x, by: (x.add_(by), None)[1],
        "tail(Tensor(a) x) -> Tensor(a)": lambda x: x[1:],
        "flat(Tensor(a) x) -> Tensor(a)": lambda x: x.reshape(-1),
        "own_(Tensor(a!) x) -> Tensor(a!)": torch.Tensor.zero_,
        "halve_(Tensor(a!) x) -> Tensor(a!)": lambda x: x.div_(2),
        "halve(Tensor x) -> Tensor": lambda x: torch.from_numpy(x.detach().numpy() / 2),
        "observe(Tensor x, Tensor! seen) -> Tensor": observe,
        "clear(Tensor(a!)? x) -> int": lambda x: 0 if x is None else x.zero_().numel(),
        "double(Tensor x, Tensor(a!)? out=None) -> Tensor(a!)": lambda x, out=None: torch.mul(
            x, 2, out=out
        ),
    }
    define.library = torch.library.Library("lib", "DEF")
    for schema, kernel in kernels.items():
        define.library.impl(
            define.library.define(schema), kernel, "CompositeExplicitAutograd"
        )


@pytest.mark.long
def test_editing_one_operator_recompiles_one_shard(library):
    folder = library.parent
    before = times(folder, "*.o")
    built(folder, SCHEMAS.replace("int by", "int by=1"))
    assert (len(before), len(touched(folder, before, "*.o"))) == (4, 1)


def test_it_exports_none_of_its_symbols(library):
    symbols = run("nm", "--dynamic", "--defined-only", "--demangle", library).stdout
    assert [
        line for line in symbols.splitlines() if "gen_functionalization::" in line
    ] == []


def across_libraries(x):
    lib.bump(lib.tail(x.t())[1], 2)
    custom_shapes.ops.scale_(lib.tail(custom_shapes.ops.column(0, x)))
    lib.bump(x[:1].expand(3, -1)[2], 5)
    lib.flat(x)[::2].neg_()
    return lib.tail(x).t_() * 1


def test_any_order_of_loading_and_defining(library, shapes_library, aten_library):
    def run_after(steps):
        for step in steps:
            step() if callable(step) else torch.ops.load_library(step)
        found = []
        for remove in ("mutations", "mutations_and_views"):
            x, y = torch.arange(12.0).view(3, 4), torch.arange(12.0).view(3, 4)
            got = functionalize(across_libraries, remove=remove)(x)
            found.append(difference((got, x), (across_libraries(y), y)))
        return found

    steps = (
        library,
        shapes_library,
        aten_library,
        lambda: (define(), custom_shapes.define()),
    )
    # In these eight, any two steps come in both orders, and any step in every place.
    for order in (s[i:] + s[:i] for s in (steps, steps[::-1]) for i in range(4)):
        assert isolated(lambda order=order: run_after(order)) == [None, None], order


def test_operators_that_the_process_lacks_cost_one_warning(library, capfd):
    def work():
        warnings.simplefilter("always")
        torch.ops.load_library(library)
        return functionalize(torch.neg_)(torch.ones(1)).item()

    assert isolated(work) == -1
    (warning,) = capfd.readouterr().err.splitlines()
    assert "leaves out 2 operator(s)" in warning
    assert "aten::neg_, aten::nonesuch_" in warning


def test_an_operator_that_is_defined_later_with_another_schema(library):
    def work():
        torch.ops.load_library(library)
        later = torch.library.Library("lib", "DEF")
        later.define("bump(int by, Tensor! x) -> ()")
        with pytest.raises(RuntimeError) as caught:
            functionalize(lambda x: lib.bump(1, x))(torch.ones(1))
        return str(caught.value)

    assert "was generated for lib::bump(Tensor! x" in isolated(work)


def test_an_authors_kernel_is_kept(library):
    def work():
        define()
        define.library.impl("own_", lambda x: x.fill_(7), "Functionalize")
        torch.ops.load_library(library)
        return functionalize(lib.own_)(torch.ones(1)).item()

    assert isolated(work) == 7


@pytest.fixture
def defined(library):
    def call(work):
        return isolated(lambda: (define(), torch.ops.load_library(library), work())[2])

    return call


def test_a_view_that_copies_as_reshape_does(defined):
    def fn(x):
        copy = lib.flat(x.t()).neg_()
        return copy, x + 0

    def compare():
        return difference(functionalize(fn)(torch.eye(2, 3)), fn(torch.eye(2, 3)))

    assert defined(compare) is None


def test_a_declared_variant_without_a_derivative_raises(defined):
    def work():
        result = functionalize(lambda x: lib.halve_(x * 1))(
            torch.ones(2, requires_grad=True)
        )
        with pytest.raises(NotImplementedError, match="lib::halve"):
            result.sum().backward()
        return result.tolist()

    assert defined(work) == [0.5, 0.5]


def test_a_buffer_that_the_kernel_keeps_out_of_autograd_stays_out(defined):
    def work():
        x, seen = torch.ones(1, requires_grad=True), torch.zeros(1)
        lib.observe(x, seen).backward()
        return x.grad.item(), seen.requires_grad

    assert defined(work) == (2, False)


def test_a_returned_optional_argument_may_be_left_out(defined):
    def fn(x):
        fresh = lib.double(x)
        lib.double(fresh, x).neg_()
        return fresh.item(), x.item()

    assert defined(lambda: functionalize(fn)(torch.ones(1))) == (2, -4)


def test_a_call_with_no_tensor(defined):
    assert defined(lambda: functionalize(lib.clear)(None)) == 0


def test_an_authors_later_kernel_wins_without_a_warning(defined):
    def work():
        warnings.simplefilter("error")
        define.library.impl("own_", lambda x: x.fill_(7), "Functionalize")
        return functionalize(lib.own_)(torch.ones(1)).item()

    assert defined(work) == 7


def test_an_authors_kernel_in_a_file_of_our_name_is_kept(library):
    def work():
        define()
        path = "RegisterFunctionalizationEverything_runtime/served.py"
        own = torch._C._dispatch_library("IMPL", "lib", "", path, 1)
        own.impl("tail", torch._C.DispatchKey.Functionalize, lambda x: x * 7, False)
        torch.ops.load_library(library)
        return functionalize(lib.tail)(torch.ones(1)).tolist()

    assert isolated(work) == [7]


def test_eager_calls_and_compiled_graphs_are_as_without_the_library(library, defined):
    def observed():
        x = torch.ones(3, requires_grad=True)
        y, seen = x * 2, torch.zeros(3)
        lib.bump(lib.tail(y), 1)
        lib.observe(y, seen).sum().backward()
        graphs = []
        backend = aot_autograd(
            fw_compiler=lambda graph, _: graphs.append(graph.code) or graph
        )
        torch.compile(lambda x: lib.bump(x, 1), backend=backend)(torch.ones(2))
        table = torch._C._dispatch_dump("lib::bump")
        return (
            x.grad.tolist(),
            y._version,
            seen._version,
            y.grad_fn.name(),
            graphs,
            table,
        )

    without = isolated(lambda: (define(), observed())[1])
    assert "auto_functionalized" in without[4][0]
    assert defined(observed) == without
