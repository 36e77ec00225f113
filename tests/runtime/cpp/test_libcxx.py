"""The runtime under libc++, for `make clang`.

PyTorch for Linux is built with libstdc++, so nothing that calls it can use libc++.
The whole runtime is only compiled, and the part where libraries meet is also run.
"""

import os
import shlex
from pathlib import Path

import pytest
import torch

from gen_functionalization.compiler import COMPILE_FLAGS
from gen_functionalization.resources import include_dir
from harness.command import NAME, run

TORCH = Path(torch.__file__).parent
COMPILER = shlex.split(os.environ.get("LIBCXX_COMPILER", ""))
COMPILE = [*COMPILER, *COMPILE_FLAGS, "-O0", "-isystem", TORCH / "include"]

pytestmark = pytest.mark.skipif(not COMPILER, reason="LIBCXX_COMPILER is not set")


def test_the_runtime_compiles(aten_dir):
    run(*COMPILE, "-fsyntax-only", aten_dir / f"{NAME}.cpp")


def test_one_library_finds_a_link_that_another_has_paired(tmp_path):
    code, program = tmp_path / "links.o", tmp_path / "links"
    libraries = tmp_path / "a.so", tmp_path / "b.so"
    source = Path(__file__).with_name("links.cpp")
    # PyTorch's functions that take libc++'s strings are missing, and never called.
    flags = ["-w", "-fplt", "-ffunction-sections", "-fdata-sections"]
    run(*COMPILE, *flags, "-I", include_dir(), "-c", source, "-o", code)
    link = [*COMPILER, code, TORCH / "lib/libc10.so", f"-Wl,-rpath,{TORCH / 'lib'}"]
    link += ["-Wl,-z,lazy,--unresolved-symbols=ignore-all"]
    for library in libraries:
        run(*link, "-shared", "-o", library)
    run(*link, "-Wl,--gc-sections", "-o", program)
    # Without the protocol it is not found, which shows that this is the case at issue.
    assert run(program, *libraries).stdout == "together 1, apart 0\n"
