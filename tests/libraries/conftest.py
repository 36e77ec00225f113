"""Checks on other projects' libraries. They are large, so only `make libraries` runs these."""

import importlib

import pytest

from harness.command import gen


@pytest.fixture
def module_from(tmp_path, monkeypatch):
    def module_from(name, schemas):
        gen("--yaml", schemas, "--name", name, "--lang", "python", "-o", tmp_path)
        monkeypatch.syspath_prepend(tmp_path)
        return importlib.import_module(name)

    return module_from
