"""The C++ example of docs/backends.md compiles as it stands."""

import os
import re

import pytest

from gen_functionalization.reader.installed import include_dir, torch_dir
from harness.command import ROOT, run

PAGE = (ROOT / "docs" / "backends.md").read_text("utf-8")
BLOCKS = re.findall(r"^```(\w+)\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL)


@pytest.mark.slow
def test_cpp_compiles(aten_dir):
    (source,) = (text for language, text in BLOCKS if language == "cpp")
    compiler = os.environ.get("CXX", "c++").split()
    headers = include_dir(torch_dir())
    flags = "-std=c++20", "-fsyntax-only", f"-I{aten_dir}", f"-I{headers}"
    run(*compiler, *flags, "-xc++", "-", input=source)
