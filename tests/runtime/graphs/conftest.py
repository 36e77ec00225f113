import importlib
import sys

import pytest
import torch
import torch._dynamo
from torch import nn

from gen_functionalization import Config, generate
from harness.graph_checks import StrictCompiler, flaws_in
from harness.models import AsModule
from harness.tensors import difference, faithful_copy

SCHEMAS = """\
- func: whole::scale_(Tensor(a!) x, float factor) -> Tensor(a!)
- func: whole::store(Tensor(a!) cache, Tensor row, int position) -> ()
- func: whole::halves(Tensor(a) x) -> Tensor(a)
"""


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch._dynamo.reset()


@pytest.fixture
def remove():
    """The harder one. A test where the two differ is parametrized by both."""
    return "mutations_and_views"


@pytest.fixture
def compiler(remove):
    return StrictCompiler(remove)


@pytest.fixture
def compile(aten_module, compiler):
    """torch.compile, over a compiler that refuses what `remove` promises to remove."""

    def compile(fn, dynamic=None, fullgraph=False, **options):
        backend = aten_module.backend(compiler, remove=compiler.remove, **options)
        return torch.compile(fn, backend=backend, dynamic=dynamic, fullgraph=fullgraph)

    return compile


@pytest.fixture
def agrees(compile):
    """Assert that `use(fn)` observes the same with `fn` compiled."""

    def check(fn, use, **options):
        results = []
        for candidate in (fn, compile(fn, **options)):
            torch.manual_seed(0)
            results.append(use(candidate))
        assert difference(results[1], results[0]) is None

    return check


@pytest.fixture
def export(aten_module, remove):
    """Also takes a function, and asserts that the graph is fit to hand on."""

    def export(program, *args, **options):
        is_function = not isinstance(program, (nn.Module, torch.export.ExportedProgram))
        program = AsModule(program) if is_function else program
        exported = aten_module.export(program, *args, remove=remove, **options)
        assert not flaws_in(exported.graph_module, remove)
        return exported

    return export


@pytest.fixture
def same_effects():
    """Assert that two functions give the same results, and do the same to their inputs."""

    def check(got, want, *args, **kwargs):
        results = []
        for fn in (got, want):
            torch.manual_seed(0)
            inputs = faithful_copy((args, kwargs))
            results.append((fn(*inputs[0], **inputs[1]), inputs))
        assert difference(*results) is None

    return check


@pytest.fixture(scope="session")
def whole_library(tmp_path_factory):
    """A generated module for three custom operators that write and alias."""
    library = torch.library.Library("whole", "DEF")
    kernels = (
        lambda x, factor: x.mul_(factor),
        lambda cache, row, position: cache[position].copy_(row).numel() and None,
        lambda x: x.view(2, -1),
    )
    for line, kernel in zip(SCHEMAS.splitlines(), kernels, strict=True):
        name = library.define(line.removeprefix("- func: whole::"))
        library.impl(name, kernel, "CompositeExplicitAutograd")
    folder = tmp_path_factory.mktemp("whole")
    (folder / "ops.yaml").write_text(SCHEMAS)
    generate(
        Config(yaml=[folder / "ops.yaml"], output=folder, name="Whole", lang=["python"])
    )
    sys.path.append(str(folder))
    yield importlib.import_module("Whole")
    sys.path.remove(str(folder))
    del library
