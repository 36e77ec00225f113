"""The commands and snippets of the manual run as they are written."""

import re
from pathlib import Path

import pytest

from harness.command import ROOT, python, run


def blocks(page, language):
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    found = re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    assert found
    return found


@pytest.fixture(autouse=True)
def the_manuals_schema_file(ops):
    ops.write_text(blocks("input.md", "yaml")[0])


def test_the_command_line_page():
    for block in blocks("cli.md", "sh"):
        assert run("sh", "-e", "-c", block).stderr == ""


def test_the_schema_files(ops):
    for block in blocks("input.md", "yaml"):
        ops.write_text(block)
        result = run("gen-functionalization", "list", "--yaml", ops)
        assert ("aten::add.out" in result.stdout, result.stderr) == (True, "")


def test_the_api_and_ninja_snippets():
    (snippet,) = blocks("build-integration.md", "python")
    assert "generated/kernels.py" in python("-c", snippet).stdout
    Path("build.ninja").write_text(*blocks("build-integration.md", "ninja"))
    assert "up to date" in run("ninja").stdout
    assert "no work to do" in run("ninja").stdout
