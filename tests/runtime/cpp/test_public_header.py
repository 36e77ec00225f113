"""backend.cpp, compiled against the generated header and loaded."""

from pathlib import Path

import pytest
import torch

from gen_functionalization.reader.installed import include_dir
from harness.backend_runs import (
    GAPS_OF_OLDER_LAZY,
    LAZY,
    STRICT,
    faults,
    leak_cases,
    program_cases,
)
from harness.command import run, snippets
from harness.strict_backend import to_cpu
from harness.tensors import difference

pytestmark = pytest.mark.slow

aten, backend = torch.ops.aten, torch.ops.backend

GAPS = {
    "aten::_pack_padded_sequence": "its derivative reads the memory of a wrapped batch_sizes",
}
GAPS_OF_LAZY = {
    "aten::_convolution": "it implements convolution only, above this one",
    "aten::convolution_backward": "its own kernel cannot leave a gradient out",
    "aten::masked_scatter_backward": "it lacks masked_scatter",
    **GAPS_OF_OLDER_LAZY,
}


@pytest.fixture(scope="module")
def backend_library(aten_dir, tmp_path_factory):
    library = tmp_path_factory.mktemp("backend") / "libbackend.so"
    library.with_name("snippet.h").write_text(snippets("cpp.md", "cpp")[1])
    torch_dir = Path(torch.__file__).parent
    run(
        *("c++", "-std=c++20", "-shared", "-fPIC", "-Wall", "-Wextra", "-Werror"),
        *("-isystem", include_dir(torch_dir), "-I", aten_dir, "-I", library.parent),
        *(Path(__file__).with_name("backend.cpp"), "-o", library),
        *("-L", torch_dir / "lib", "-ltorch_cpu", "-lc10", "-Wl,--no-undefined"),
    )
    return library


@pytest.fixture
def with_backend(loaded, backend_library):
    def call(work):
        return loaded(lambda: (torch.ops.load_library(backend_library), work())[1])

    return call


@pytest.mark.parametrize(
    ("device", "gaps"), [(STRICT, {}), (LAZY, GAPS_OF_LAZY)], ids=["strict", "lazy"]
)
def test_every_leak_matches_the_cpu(aten_library, backend_library, device, gaps):
    def prepare():
        torch.ops.load_library(aten_library)
        torch.ops.load_library(backend_library)
        backend.install(device.key, None)

    found = faults(leak_cases() | program_cases(), device, prepare)
    assert found.keys() == (GAPS | gaps).keys(), found


def test_the_typed_call_hides_the_views_inside(with_backend):
    def compare():
        STRICT.install()
        x = torch.randn(1, 4, 2, 3)
        with STRICT.running():
            moved = STRICT.move(x)
            with pytest.raises(RuntimeError, match="reached the backend"):
                torch.pixel_shuffle(moved, 2)
            shuffled = backend.shuffle(moved, 2)
        return difference(to_cpu(shuffled), torch.pixel_shuffle(x, 2))

    assert with_backend(compare) is None


def test_it_can_be_undone_and_never_recurses(with_backend):
    def has_kernel():
        return torch._C._dispatch_has_kernel_for_dispatch_key("aten::block_diag", "XLA")

    def work():
        for name in ("view_copy", "select_scatter", "t", "add_.Tensor", "nonesuch"):
            with pytest.raises(RuntimeError, match=name):
                backend.install("XLA", ["block_diag", name])
        states = [has_kernel()]
        names = backend.install("XLA", ["block_diag"])
        states.append(has_kernel())
        backend.undo()
        return names, [*states, has_kernel()]

    assert with_backend(work) == (["aten::block_diag"], [False, True, False])


def test_a_default_kernel_that_leads_back_to_its_operator_raises(with_backend):
    def work():
        backend.install("CPU", ["sgn"])
        with pytest.raises(RuntimeError, match="aten::sgn"):
            torch.ones(2).sgn()
        return True

    assert with_backend(work)


def test_copying_functions_match_pytorchs(with_backend):
    def compare():
        x = torch.arange(8.0).view(2, 4)
        want = [
            aten.t_copy(x),
            aten.view_copy(x.t(), [-1]),
            aten.view_copy(x, torch.int32),
            aten.slice_copy(x, 1, 1, None, 2),
            aten.as_strided_copy(x, [2], [3], 1),
            aten.split_copy(x, 3, 1)[1],
            aten.expand_copy(x, [2, -1, -1]),
        ]
        got = backend.copies(x)
        x.zero_()
        return difference(got, want), all(copy.is_contiguous() for copy in got)

    assert with_backend(compare) == (None, True)
