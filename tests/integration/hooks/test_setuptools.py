import shutil
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

from harness.command import python, run, times, touched

pytestmark = pytest.mark.slow

QUICK = {"CXXFLAGS": "-O0 -g0", "CFLAGS": "-O0 -g0"}
USE = """
import torch, scaling
from scaling import kernels

def scale_first(x):
    x = x.clone()
    scaling.scale_(x[:1], 3.0)
    return x
print(torch.func.functionalize(scale_first)(torch.ones(2)).tolist(), kernels.__file__)
"""


def backend(hook, folder, **options):
    """Call the build backend as pip and build do, and return what it made."""
    call = f"import setuptools.build_meta as b; b.{hook}({str(folder)!r})"
    python("-c", call, env=QUICK, **options)
    (made,) = Path(folder).iterdir()
    return made


def unpacked(wheel, folder):
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder)
    return folder


@pytest.mark.long
@pytest.mark.parametrize("runtime", ["embed", "import"])
def test_sdist_wheel_and_rebuild(enter_example, tmp_path, monkeypatch, runtime):
    enter_example("setuptools")
    project = Path("pyproject.toml")
    project.write_text(f'{project.read_text()}runtime = "{runtime}"\n')
    with tarfile.open(backend("build_sdist", tmp_path / "sdist")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path / "scaling-1.0")
    assert not list(Path().rglob("kernels*"))
    site = unpacked(backend("build_wheel", tmp_path / "wheel"), tmp_path / "site")
    printed = python("-c", USE, cwd=site).stdout
    assert printed == f"[3.0, 1.0] {site}/scaling/kernels.py\n"
    assert (site / "scaling/kernels_runtime").exists() == (runtime == "embed")
    assert not list(Path("src").rglob("kernels*"))

    # `build_ext --inplace` runs without `build`. It finds everything compiled.
    before = times("build")
    python("setup.py", "build_ext", "--inplace", env=QUICK)
    assert {*touched("build", before)} <= {"_C.so"}  # torch always links again.
    assert Path("src/scaling/kernels.py").is_file()


@pytest.fixture
def python_only(enter_example):
    """The example without its extension, which needs no compiler."""
    enter_example("setuptools")
    Path("setup.py").unlink()
    Path("src/scaling/__init__.py").write_text("")
    project = Path("pyproject.toml")
    project.write_text(project.read_text().partition("extension =")[0])
    return project


@pytest.mark.parametrize("mode", ["lenient", "strict"])
def test_editable_install_generates_in_place(python_only, tmp_path, mode):
    settings = {"editable_mode": mode}
    call = f"import setuptools.build_meta as b; b.build_editable('dist', {settings})"
    python("-c", call)
    site = unpacked(*Path("dist").iterdir(), tmp_path / "site")
    find = (
        f"import site, importlib.util; site.addsitedir({str(site)!r})\n"
        "print(importlib.util.find_spec('scaling.kernels').origin)"
    )
    found = Path(python("-c", find).stdout.strip())
    assert found.samefile("src/scaling/kernels.py")
    assert "scale_" in found.read_text()
    assert list(found.with_name("kernels_runtime").glob("*.py"))


def test_mistakes_are_reported_without_a_traceback(python_only):
    build = (sys.executable, "-c", "import setuptools; setuptools.setup()", "build")
    text = python_only.read_text()
    for mistake, report in [
        ("shard = 2", "did you mean `shards`?"),
        ("keep_going = true", f"pyproject.toml:{len(text.splitlines()) + 1}:1: error"),
        ("aten = 'yes'", "it takes a boolean"),
        ("extension = 'absent'", "no extension `absent`"),
        ("rules = ['ops.yaml']", "ops.yaml:1:3: error[bad-layout]"),
    ]:
        python_only.write_text(text + mistake)
        errors = run(*build, status=1).stderr
        assert report in errors
        assert "Traceback" not in errors
        shutil.rmtree("build", ignore_errors=True)


@pytest.mark.parametrize(
    ("heading", "is_understood"),
    [
        ("tool.gen_functionalization", True),
        ("tool.gen-functionalisation", False),
        ("tools.gen-functionalization", False),
    ],
)
def test_a_slip_in_the_heading(python_only, heading, is_understood):
    before, _, after = python_only.read_text().partition("tool.gen-functionalization")
    python_only.write_text(before + heading + after)
    errors = python("-c", "import setuptools; setuptools.setup()", "build").stderr
    warning = f"pyproject.toml:{len(before.splitlines())}:1: warning[likely-slip]"
    assert Path("build/lib/scaling/kernels.py").exists() == is_understood
    assert (warning in errors) != is_understood
