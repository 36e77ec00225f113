"""Output for the installed aten, generated and compiled once for all tests."""

import importlib.util
import os
import sys
from pathlib import Path
from unittest import mock

import filelock
import pytest
import torch

from gen_functionalization import Config, build, generate

torch.set_num_threads(1)
os.environ.setdefault("OMP_NUM_THREADS", "1")
# A forked child would wait for ever on the pool of compilers that its parent started.
os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
# A cached graph would hide what the kernels under test do.
os.environ["TORCHINDUCTOR_AUTOGRAD_CACHE"] = "0"

# Autograd refuses to run in a fork if it has started device threads. It decides that at
# its first use, so this comes before anything that announces a device.
torch.ones((), requires_grad=True).backward()

NAME = "RegisterFunctionalizationEverything"
ROOT = Path(__file__).resolve().parent.parent
# `gen_functionalization.aten` must leave the user's own cache alone.
os.environ["XDG_CACHE_HOME"] = str(ROOT / "build" / "cache")


@pytest.fixture(scope="session")
def aten_dir(tmp_path_factory):
    directory = tmp_path_factory.mktemp("aten")
    generate(Config(aten=True, output=directory))
    return directory


@pytest.fixture(scope="session")
def aten_module(aten_dir):
    """Imported inside a package of its own, so that it hides no other output."""
    package = importlib.util.module_from_spec(
        importlib.machinery.ModuleSpec("aten_output", None, is_package=True)
    )
    package.__path__.append(str(aten_dir))
    sys.modules["aten_output"] = package
    return importlib.import_module(f"aten_output.{NAME}")


def build_shared(label, **options):
    """Kept under build/, so that test processes share it and a second run compiles nothing."""
    directory = ROOT / "build" / f"test-{label}-{torch.__version__}"
    directory.parent.mkdir(exist_ok=True)
    with filelock.FileLock(f"{directory}.lock"):
        return build(Config(output=directory, **options)).library


@pytest.fixture(scope="session")
def aten_library():
    return build_shared("aten", aten=True)


@pytest.fixture(scope="session")
def shapes_library():
    """The C++ of the schemas in custom_ops/, in one unoptimised build to save time."""
    folder = ROOT / "tests" / "runtime" / "custom_ops"
    schemas = [folder / f"{name}.yaml" for name in ("shapes", "habits", "results")]
    with mock.patch.dict(os.environ, CXXFLAGS="-O0"):
        return build_shared("shapes", yaml=schemas, name="Shapes")


@pytest.fixture(params=["mutations", "mutations_and_views"])
def remove(request):
    return request.param
