"""The examples of docs/backends.md run as they stand, in order."""

import os
import re

import pytest

from gen_functionalization.reader.installed import include_dir, torch_dir
from harness.command import ROOT, python, run

PAGE = (ROOT / "docs" / "backends.md").read_text("utf-8")
BLOCKS = re.findall(r"^```(\w+)\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL)


def test_commands_and_python(tmp_path):
    for language, text in BLOCKS:
        if language == "yaml":
            (tmp_path / "backend.yaml").write_text(text)
        elif language == "sh":
            run("sh", "-ec", text, cwd=tmp_path)
        elif language == "python":
            python("-c", text, cwd=tmp_path)
    assert "- aten::celu_  # unreachable" in (tmp_path / "known.yaml").read_text()


@pytest.mark.slow
def test_cpp_compiles(aten_dir):
    (source,) = (text for language, text in BLOCKS if language == "cpp")
    compiler = os.environ.get("CXX", "c++").split()
    headers = include_dir(torch_dir())
    flags = "-std=c++20", "-fsyntax-only", f"-I{aten_dir}", f"-I{headers}"
    run(*compiler, *flags, "-xc++", "-", input=source)
