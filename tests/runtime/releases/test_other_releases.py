"""Output that meets an older PyTorch, a newer one, or another aten than its own."""

import ctypes
import importlib
import re
import sys
import warnings

import pytest
import torch

from gen_functionalization import Config, generate
from gen_functionalization.resources import resource_dir
from gen_functionalization.runtime.python import release
from harness.command import LIBRARY, NAME, ROOT, run
from harness.isolation import isolated

NEXT = f"{release.NEWEST_TRIED[0]}.{release.NEWEST_TRIED[1] + 1}.0"


@pytest.fixture(scope="module")
def custom_dir(tmp_path_factory):
    folder = tmp_path_factory.mktemp("custom")
    (folder / "ops.yaml").write_text(LIBRARY)
    generate(Config(yaml=[folder / "ops.yaml"], output=folder, lang=["python"]))
    return folder


@pytest.fixture(params=["aten_dir", "custom_dir"])
def complaints(request):
    """What importing the output raises or warns of, on a release that lacks some names."""
    folder = request.getfixturevalue(request.param)

    def work(version, *lacking):
        pytest.MonkeyPatch().syspath_prepend(folder)
        torch.__version__ = version
        for name in lacking:
            delattr(torch._C, name)
        for name in [name for name in sys.modules if name.startswith(NAME)]:
            del sys.modules[name]
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                importlib.import_module(NAME)
            except ImportError as error:
                return [f"error: {error}"]
        return [f"warning: {each.message}" for each in caught]

    return lambda *words: isolated(lambda: work(*words))


def test_this_release_has_every_name_that_compat_uses():
    assert release.missing_names(loads_modules=True) == {}


def test_an_older_release_gets_one_line(complaints):
    assert complaints("2.8.0+cpu", "_ForceDispatchKeyGuard") == [
        "error: These functionalization kernels need PyTorch 2.9 or later, not 2.8.0+cpu"
    ]


@pytest.mark.parametrize("version", [NEXT, "3.0.0a0+git1234"])
def test_a_newer_release_with_every_name_is_taken_in_silence(complaints, version):
    assert complaints(version) == []


def test_a_newer_release_is_told_all_that_it_lacks(complaints):
    (error,) = complaints(NEXT, "_ForceDispatchKeyGuard", "_dispatch_dump")
    names = "torch._C._ForceDispatchKeyGuard, torch._C._dispatch_dump"
    assert error.startswith(f"error: PyTorch {NEXT} lacks {names}, which")


def test_a_name_that_only_some_calls_need_is_a_warning(complaints):
    (warning,) = complaints(NEXT, "_push_on_torch_dispatch_stack")
    assert warning.startswith(f"warning: PyTorch {NEXT} lacks torch._C._push_on_torch")


@pytest.mark.slow
def test_a_library_refuses_another_release(shapes_library, tmp_path):
    source = "unsigned long aoti_torch_abi_version() { return 3ul << 56; }"
    run("cc", "-shared", "-xc", "-", "-o", tmp_path / "three.so", input=source)

    def work():
        ctypes.CDLL(tmp_path / "three.so", ctypes.RTLD_GLOBAL)
        with pytest.raises(OSError) as caught:
            torch.ops.load_library(shapes_library)
        return str(caught.value.__cause__.__cause__)

    assert isolated(work).endswith("but this process runs 3.0. Build it again.")


def test_a_module_leaves_out_what_this_aten_lacks(tmp_path, monkeypatch):
    """As one that was generated under another release."""
    schemas = tmp_path / "aten.yaml"
    schemas.write_text("- func: coming_(Tensor(a!) self) -> Tensor(a!)\n")
    options = {"name": "Stranger", "lang": ["python"], "output": tmp_path}
    generate(Config(aten=True, yaml=[schemas], ops=["coming_", "neg_"], **options))
    monkeypatch.syspath_prepend(tmp_path)
    functionalize = importlib.import_module("Stranger").functionalize
    with pytest.warns(UserWarning, match="left out.*aten::coming_"):
        assert functionalize(torch.neg_)(torch.ones(())) == -1
    with pytest.raises(NotImplementedError, match="Generate one for this PyTorch"):
        functionalize(torch.abs_)(torch.ones(()))


def test_only_compat_asks_which_release_runs():
    runtime = resource_dir("runtime") / "python"
    asking = [
        path.relative_to(runtime).parts[0]
        for path in runtime.rglob("*.py")
        if re.search(r"torch\.__version__|torch\.version|\bRUNNING\b", path.read_text())
    ]
    assert set(asking) <= {"release.py", "compat"}


def test_both_languages_and_the_matrix_name_one_range():
    header = (resource_dir("runtime") / "cpp/compat/release.h").read_text()
    bounds = re.findall(r"TORCH [<>] (\d)(\d\d)", header)
    (tried,) = re.findall(r"^RELEASES \?= (.*)", (ROOT / "Makefile").read_text(), re.M)
    ends = [tried.split()[index].split(".") for index in (0, -1)]
    for found in bounds, ends:
        numbers = [tuple(map(int, each)) for each in found]
        assert numbers == [release.OLDEST, release.NEWEST_TRIED]
