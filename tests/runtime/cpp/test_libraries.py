"""A sharded library on the installed runtime: rebuilding it, and loading it beside others."""

import ctypes
import os
import traceback
import warnings
from unittest import mock

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch.func import functionalize

from gen_functionalization import Config, build
from harness import custom_shapes
from harness.command import NAME, run, times, touched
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
- func: lib::put(Tensor x, Tensor(a!) cache, int row) -> ()
- func: lib::count(Tensor x, Tensor(a!) total) -> Tensor
- func: lib::opaque(Tensor x, Tensor(a!) total) -> ()
- func: lib::add_twice(Tensor(a!) out, Tensor x) -> ()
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


def put(x, cache, row):
    cache[row].add_(x)


def opaque(x, total):
    total.numpy()[...] += x.detach().numpy()


def add_twice(out, x):
    out.add_(x).add_(x)


def define():
    kernels = {
        "bump(Tensor! x, int by) -> ()": lambda x, by: (x.add_(by), None)[1],
        "tail(Tensor(a) x) -> Tensor(a)": lambda x: x[1:],
        "flat(Tensor(a) x) -> Tensor(a)": lambda x: x.reshape(-1),
        "own_(Tensor(a!) x) -> Tensor(a!)": torch.Tensor.zero_,
        "halve_(Tensor(a!) x) -> Tensor(a!)": lambda x: x.div_(2),
        "halve(Tensor x) -> Tensor": lambda x: torch.from_numpy(x.detach().numpy() / 2),
        "observe(Tensor x, Tensor! seen) -> Tensor": observe,
        "put(Tensor x, Tensor(a!) cache, int row) -> ()": put,
        "count(Tensor x, Tensor(a!) total) -> Tensor": lambda x, t: (t.add_(1), x * 2)[
            1
        ],
        "add_twice(Tensor(a!) out, Tensor x) -> ()": add_twice,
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
    name = define.library.define("opaque(Tensor x, Tensor(a!) total) -> ()")
    define.library.impl(name, opaque, "CPU")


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


def test_an_input_that_is_set_to_the_result_of_a_python_kernel(defined, aten_library):
    def work():
        torch.ops.load_library(aten_library)
        x = torch.ones(2)
        functionalize(lambda x: x.set_(lib.halve(x)).add_(1))(x)
        return x.tolist()

    assert defined(work) == [1.5, 1.5]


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


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_compiled_function_has_eagers_gradient(defined, warm, dynamic):
    def fn(x, cache, seen, total):
        lib.put(x * x, cache, 1)
        lib.opaque(x, total)
        return (cache * 3).sum() + lib.observe(x, seen).sum()

    def observed(fn):
        x = torch.tensor([1.0, 2, 3], requires_grad=True)
        state = torch.zeros(2, 3), torch.zeros(3), torch.zeros(3)
        fn(x, *state).backward()
        return x.grad.tolist(), [(t.tolist(), t.requires_grad) for t in state]

    compiled = torch.compile(fn, backend="aot_eager", dynamic=dynamic, fullgraph=True)
    got, want = defined(lambda: (observed(compiled), observed(fn)))
    assert got == want


def test_a_result_beside_a_target_at_a_symbolic_offset(defined, warm):
    def fn(x, totals):
        return lib.count(x, totals[x.size(0) :]), totals

    compiled = torch.compile(fn, backend="aot_eager", dynamic=True, fullgraph=True)

    def compare():
        return difference(*(f(torch.ones(2), torch.zeros(5)) for f in (compiled, fn)))

    assert defined(compare) is None


def test_an_operator_reads_what_it_has_written(defined, aten_library):
    def fn(x):
        y = x * 1
        lib.add_twice(y, y)
        lib.add_twice(y[:2], y[:2])
        return y

    def observed(fn):
        x = torch.ones(3, requires_grad=True)
        return fn(x), torch.autograd.grad(fn(x).sum(), x)

    def compare():
        torch.ops.load_library(aten_library)
        return difference(observed(functionalize(fn)), observed(fn))

    assert defined(compare) is None


def test_a_write_by_one_library_reaches_an_input_that_another_reads(
    defined, aten_library
):
    def work():
        torch.ops.load_library(aten_library)
        x = torch.zeros(3)
        fn = functionalize(lambda a, b: (lib.bump(a, 2), b * 1)[1])
        return fn(x, x[1:]).tolist()

    assert defined(work) == [2, 2]


@pytest.mark.parametrize(("version", "stale"), [(0, "Other"), (99, NAME)])
def test_another_protocol_names_the_library_to_regenerate(library, version, stale):
    class Protocol(ctypes.Structure):
        _fields_ = [("version", ctypes.c_int), ("first_library", ctypes.c_char_p)]

    def work():
        other = Protocol(version, b"Other")
        first = torch.library.Library("gen_functionalization", "FRAGMENT")
        first.define("cpp_libraries() -> int")
        first.impl(
            "cpp_libraries",
            lambda: ctypes.addressof(other),
            "CompositeExplicitAutograd",
        )
        with pytest.raises((ImportError, OSError, SystemError)) as caught:
            torch.ops.load_library(library)
        return "".join(traceback.format_exception(caught.value))

    assert f"Generate and build {stale} again" in isolated(work)
