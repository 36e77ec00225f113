"""Installed outside the checkout, the command does the same and the README runs."""

import shutil
from pathlib import Path

import pytest

from gen_functionalization import __version__
from harness.command import (
    LIBRARY,
    ROOT,
    commit_all,
    contents,
    gen,
    pip_install,
    python,
    run,
)
from harness.manual import blocks_of

pytestmark = pytest.mark.slow

WORDS = ("--aten", "--yaml", "ops.yaml", "--name", "kernels")

USE_THE_OUTPUT = """
import importlib.util, torch
from installed import kernels

assert importlib.util.find_spec("gen_functionalization") is None
def bump_first(x):
    x[0].add_(1)
    return x
print(kernels.functionalize(bump_first)(torch.zeros(2)).tolist())
"""


def assert_does_the_same(interpreter):
    command = interpreter.with_name("gen-functionalization")
    Path("ops.yaml").write_text(LIBRARY)
    gen(*WORDS, "-o", "expected")
    run(command, *WORDS, "-o", "installed")
    assert contents("installed") == contents("expected")
    cmake = Path(run(command, "path", "cmake").stdout.strip())
    assert cmake.is_relative_to(interpreter.parents[1])
    assert (cmake / "GenFunctionalizationConfig.cmake").is_file()
    assert (cmake.parent / "py.typed").is_file()
    assert not (cmake.parent / "yaml/__init__.py").exists()

    first = next(b for b in blocks_of(ROOT / "README.md") if b.language == "python")
    Path("first.py").write_text(first.text)
    run(interpreter, "first.py", env={"XDG_CACHE_HOME": str(Path("cache").absolute())})
    assert list(Path("cache/gen-functionalization").glob(f"aten-{__version__}-*"))
    assert run(command, "--version").stdout == f"gen-functionalization {__version__}\n"


def test_from_a_wheel_built_from_the_sdist(source_copy, bare_python):
    python("-m", "build", "--no-isolation", "--outdir", "dist", source_copy)
    shutil.rmtree(source_copy)
    pip_install(bare_python, *Path("dist").glob("*.whl"))
    assert_does_the_same(bare_python)
    run(bare_python, "-m", "pip", "uninstall", "-y", "gen-functionalization")
    assert run(bare_python, "-c", USE_THE_OUTPUT).stdout == "[1.0, 0.0]\n"


@pytest.mark.long
def test_from_a_git_url(source_copy, bare_python):
    commit_all(source_copy)
    pip_install(bare_python, f"git+{source_copy.as_uri()}")
    shutil.rmtree(source_copy)
    assert_does_the_same(bare_python)
