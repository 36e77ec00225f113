import shutil
import sysconfig
import venv
from pathlib import Path

import pytest

from harness.command import ROOT

_BUILT = shutil.ignore_patterns("build", "*.egg-info", "__pycache__", "*.so")


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # These tests may run under `make test`, and start a make of their own.
    for name in ("MAKEFLAGS", "MAKELEVEL", "MFLAGS", "PYTHONPATH"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def enter_example(tmp_path, monkeypatch):
    """Copy an example project, and go into the copy."""

    def enter(example, folder="project"):
        shutil.copytree(ROOT / "examples" / example, tmp_path / folder, ignore=_BUILT)
        monkeypatch.chdir(tmp_path / folder)

    return enter


@pytest.fixture
def source_copy(tmp_path):
    """What a build of the generator reads, so that building leaves the checkout alone."""
    copy = tmp_path / "source"
    for folder in ("codegen", "templates", "yaml"):
        shutil.copytree(ROOT / folder, copy / folder, ignore=_BUILT)
    files = "pyproject.toml setup.py MANIFEST.in README.md .pre-commit-hooks.yaml"
    for file in files.split():
        shutil.copy(ROOT / file, copy)
    return copy


@pytest.fixture
def bare_python(tmp_path):
    """A new environment with all of this one's libraries but the generator."""
    folder = tmp_path / "environment"
    venv.create(folder, symlinks=True)
    (site,) = folder.glob("lib/python*/site-packages")
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if "gen_functionalization" not in entry.name and entry.name != "__pycache__":
            (site / entry.name).symlink_to(entry)
    return Path(folder, "bin", "python")
