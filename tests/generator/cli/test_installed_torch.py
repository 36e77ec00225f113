"""The command beside another layout of PyTorch, or beside none."""

from pathlib import Path

import pytest

from gen_functionalization.reader.installed import include_dir
from harness.command import contents, gen, python

# As in an environment that has no torch.
HIDE_TORCH = """
import runpy, sys
sys.modules["torch"] = None
runpy.run_module("gen_functionalization", run_name="__main__")
"""


def without_torch(*words, **options):
    return python("-c", HIDE_TORCH, *words, **options).stderr


def test_a_custom_library_needs_no_torch():
    gen("--yaml", "ops.yaml", "-o", "expected")
    assert without_torch("--yaml", "ops.yaml") == ""
    assert contents("generated") == contents("expected")


@pytest.mark.parametrize(
    "words",
    [
        "--aten",
        "--yaml named.yaml",
        "audit --backend named.yaml",
        "build --yaml ops.yaml",
        "dump --namespace lib",
        "path torch-include",
    ],
)
def test_what_needs_torch_says_so(words):
    Path("named.yaml").write_text("- op: add.out\n- op: relu_\n")
    errors = without_torch(*words.split(), status=2)
    assert errors.count("error[") == errors.count("error[no-torch]") == 1
    assert not Path("generated").exists()


def test_an_aten_schema_without_torch_gets_a_warning(ops):
    ops.write_text("- func: relu_(Tensor(a!) self) -> Tensor(a!)")
    assert "no PyTorch is installed" in without_torch("--yaml", ops)


def test_condas_headers_are_under_the_prefix(tmp_path):
    torch = tmp_path / "lib/python3/site-packages/torch"
    for folder in (tmp_path / "include/ATen", torch / "include", torch / "lib"):
        folder.mkdir(parents=True)
    (tmp_path / "lib/libc10.so").touch()
    (torch / "lib/libc10.so").symlink_to("../../../../libc10.so")
    assert include_dir(torch) == tmp_path / "include"
    (torch / "include/ATen").mkdir()
    assert include_dir(torch) == torch / "include"
