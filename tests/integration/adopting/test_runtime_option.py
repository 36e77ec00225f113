"""`--runtime import` writes only kernels, and `embed` folds its copy away in a review."""

import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from gen_functionalization import Config, GenerationError, aten, generate, runtime
from harness.command import LIBRARY, ROOT, contents, gen, run
from harness.isolation import isolated

SCHEMA = "scale_(Tensor(a!) x, float factor) -> Tensor(a!)"
WORDS = ("--yaml", "ops.yaml", "--name", "kernels", "-o", "out")


@pytest.fixture(autouse=True)
def one_operator(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("ops.yaml").write_text(f"- func: lib::{SCHEMA}")


def generate_importing(**options):
    settings = {"name": "kernels", "output": "out", "lang": "python"} | options
    generate(Config(yaml="ops.yaml", runtime="import", **settings))
    return Path("out/kernels.py")


def test_one_operator_takes_under_100_lines_and_runs():
    module = generate_importing()
    assert [*contents("out")] == ["kernels.manifest.json", "kernels.py"]
    assert len(module.read_text().splitlines()) < 100
    run(sys.executable, "-m", "black", "--check", module)
    run(sys.executable, "-m", "ruff", "check", "--config", ROOT / "pyproject.toml")

    def scale_a_row(x):
        torch.ops.lib.scale_(x[0], 3.0)
        return x + 1

    def child():
        library = torch.library.Library("lib", "FRAGMENT")
        library.impl(library.define(SCHEMA), torch.Tensor.mul_, "CPU")
        kernels = SimpleNamespace(**runpy.run_path(str(module)))
        ours = aten.functionalize(scale_a_row, libraries=[kernels])(torch.ones(2, 1))
        kernels.register()
        pytorchs = torch.func.functionalize(scale_a_row)(torch.ones(2, 1))
        return ours.tolist(), pytorchs.tolist()

    assert isolated(child) == ([[4.0], [2.0]], [[4.0], [2.0]])


def test_changing_to_it_removes_the_copy():
    gen(*WORDS)
    gen(*WORDS, "--runtime", "import")
    names = ["kernels.cpp", "kernels.h", "kernels.manifest.json", "kernels.py"]
    assert sorted(path.name for path in Path("out").iterdir()) == names


@pytest.mark.parametrize(
    ("step", "remedy"), [(1, "generate it again"), (-1, "upgrade gen-funct")]
)
def test_another_releases_runtime_refuses_by_name(monkeypatch, step, remedy):
    module = generate_importing()
    for name in ("KERNEL_API", "OLDEST_KERNEL_API"):
        monkeypatch.setattr(runtime, name, getattr(runtime, name) + step * 1000)
    with pytest.raises(ImportError, match=f"^kernels was generated .*: {remedy}"):
        runpy.run_path(str(module), run_name="kernels")


def test_without_the_package_it_says_what_to_install(monkeypatch):
    module = generate_importing()
    monkeypatch.setitem(sys.modules, "gen_functionalization.runtime", None)
    with pytest.raises(ImportError, match="needs the package gen-functionalization"):
        runpy.run_path(str(module))


def test_a_template_that_imports_the_copy_is_refused():
    Path("templates/python").mkdir(parents=True)
    Path("templates/python/module.py.jinja").write_text("import {{ package }}")
    with pytest.raises(GenerationError, match="with --runtime import there is no"):
        generate_importing(templates="templates")


def test_git_folds_the_copy_and_not_the_kernels():
    Path("ops.yaml").write_text(LIBRARY)
    Path("out").mkdir()
    Path("out/.gitattributes").write_text("* text\n")
    gen(*WORDS)
    run("git", "init", "-q")
    paths = [f"out/{path}" for path in contents("out")]
    lines = run("git", "check-attr", "linguist-generated", *paths).stdout.splitlines()
    folded = [line.partition(":")[0] for line in lines if line.endswith(": set")]
    assert folded == [path for path in paths if path.count("/") > 1] != []
    assert Path("out/.gitattributes").read_text() == "* text\n"
