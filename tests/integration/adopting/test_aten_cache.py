"""`gen_functionalization.aten` generates once, and trusts only its own cache."""

import os
import shutil
import subprocess
import sys

import pytest
import torch

from gen_functionalization import aten_cache
from harness.command import python


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "gen-functionalization"


@pytest.fixture
def load(folder, monkeypatch):
    """Load kernels that say only which run of the generator made them."""
    texts = (f"run = {number}" for number in range(1, 100))
    monkeypatch.setattr(aten_cache, "_generated_text", texts.__next__)

    def load():
        exec(aten_cache.compiled_kernels(), names := {})
        return names["run"]

    return load


def test_it_has_every_name_of_a_generated_module(aten_module):
    from gen_functionalization import aten

    exec("from gen_functionalization.aten import *", imported := {})
    public = {name for name in dir(aten_module) if not name.startswith("_")}
    assert public <= imported.keys()
    assert {*dir(aten_module)} <= {*dir(aten)}
    assert aten.library.kernels.keys() == aten_module.library.kernels.keys()


def test_a_later_import_does_not_generate(load):
    assert (load(), load()) == (1, 1)


def test_each_version_has_its_own_entry(load, monkeypatch):
    load()
    with monkeypatch.context() as patch:
        patch.setattr(torch, "__version__", "9.9.9")
        assert load() == 2
    with monkeypatch.context() as patch:
        patch.setattr(aten_cache, "__version__", "9.9.9")
        assert load() == 3
    assert load() == 1


def test_sources_that_change_under_one_version(load, tmp_path, monkeypatch):
    for name in ("templates", "yaml"):
        shutil.copytree(aten_cache.resource_dir(name), tmp_path / name)
    monkeypatch.setattr(aten_cache, "resource_dir", tmp_path.joinpath)
    load()
    (tmp_path / "yaml/aten_rules.yaml").write_text("rules: []")
    assert (load(), load()) == (2, 2)


@pytest.mark.parametrize("size", [0, 20, -1])
def test_a_damaged_entry_is_replaced(load, folder, size):
    load()
    for path in folder.iterdir():
        path.write_bytes(path.read_bytes()[:size])
    assert (load(), load()) == (2, 2)


def test_a_cache_that_cannot_be_written(load, folder):
    folder.parent.write_text("a file, which stops root too")
    assert (load(), load()) == (1, 2)


def test_an_entry_that_others_could_write_is_not_run(load, folder, monkeypatch):
    load()
    next(folder.glob("*.bin")).chmod(0o666)
    assert (load(), load()) == (2, 2)
    folder.chmod(0o777)
    assert (load(), load()) == (3, 4)
    folder.chmod(0o700)
    monkeypatch.setattr(os, "geteuid", lambda: folder.stat().st_uid + 1)
    assert load() == 5


USE = """
import sys, torch
assert "gen_functionalization" not in sys.modules
from gen_functionalization.aten import functionalize
loaded = sorted({"jinja2", "yaml", "torch._dynamo", "sympy"} & sys.modules.keys())
print(functionalize(lambda x: x[0].add_(1))(torch.ones(2)).item(), loaded)
"""


def test_two_processes_at_once_and_a_third_that_needs_no_generator(folder):
    command = [sys.executable, "-c", USE]
    runs = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(2)]
    assert [run.communicate()[0].split()[0] for run in runs] == [b"2.0", b"2.0"]
    assert sorted(path.suffix for path in folder.iterdir()) == [".bin", ".py"]
    assert python("-c", USE).stdout == "2.0 []\n"
