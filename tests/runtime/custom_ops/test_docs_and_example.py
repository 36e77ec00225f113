"""The commands of docs/custom-operators.md, the example library, and outputs side by side."""

import itertools
import re
import subprocess

import pytest
import torch

from gen_functionalization import Config, generate
from harness import custom_shapes
from harness.command import ROOT, python, run
from harness.custom_stacks import STACKS, faults
from harness.isolation import isolated

pytestmark = pytest.mark.slow

PAGE = (ROOT / "docs" / "custom-operators.md").read_text("utf-8")
# A file is named in the paragraph before it.
FILE = re.compile(r"`(\w+\.(?:py|yaml))`[^`\n]*:\n\n```\w+\n(.*?)```", re.DOTALL)
SESSION = re.compile(r"```console\n(.*?)```", re.DOTALL)


@pytest.fixture(scope="module")
def walked_through(tmp_path_factory):
    """The folder after every command of the page, each checked against its output."""
    folder = tmp_path_factory.mktemp("guide")
    for name, text in FILE.findall(PAGE):
        (folder / name).write_text(text)
    for step in "".join(SESSION.findall(PAGE)).split("$ ")[1:]:
        command, _, shown = step.partition("\n")
        result = run(
            *("sh", "-c", command),
            status=int("Error:" in shown),
            env={"CXXFLAGS": "-O0"},
            cwd=folder,
            stderr=subprocess.STDOUT,
        )
        assert shown.strip() in result.stdout
    return folder


def test_the_guide_runs(walked_through):
    made = {path.name for path in walked_through.rglob("*mylib_kernels.*")}
    assert {"mylib_kernels.py", "libmylib_kernels.so"} <= made


def test_three_libraries_load_in_any_order(
    walked_through, plain, shapes_library, aten_library
):
    """`mylib` is defined before or after them, and `shapes` before."""

    def define():
        exec((walked_through / "mylib.py").read_text(), namespace)

    def mixed(x, y):
        heads = torch.ops.mylib.heads(custom_shapes.ops.row(x, 1), 2)
        torch.ops.mylib.scale_(heads.t()[1], 3.0)
        custom_shapes.ops.norm(x.unfold(1, 2, 3)[2], y[:2, :2])
        return heads.square_()

    def in_order(steps):
        for step in steps:
            define() if step is define else torch.ops.load_library(step)
        stacks = STACKS["func-mutations"], STACKS["func-mutations_and_views"]
        return [
            faults(stack, {"mixed": mixed}, custom_shapes.inputs) for stack in stacks
        ]

    namespace = {}
    mine = walked_through / "built" / "libmylib_kernels.so"
    for libraries in itertools.permutations([mine, shapes_library, aten_library]):
        for steps in [define, *libraries], [*libraries, define]:
            assert isolated(lambda steps=steps: in_order(steps)) == [{}, {}], steps


def test_the_example(tmp_path):
    schemas = ROOT / "yaml" / "native_functions.yaml"
    generate(Config(yaml=[schemas], output=tmp_path, lang=["python"]))
    extensions = ROOT / "build" / f"test-example-{torch.__version__}"
    printed = python(
        *(ROOT / "examples" / "custom_ops" / "demo.py", tmp_path),
        env={"TORCH_EXTENSIONS_DIR": str(extensions)},
    ).stdout
    assert "Before register(): Found a custom (non-ATen) operator" in printed
    for name in "rms_norm", "kv_cache_write", "scale":
        assert f"torch.ops.example.{name}_functional.default(" in printed


@pytest.mark.skipif(torch.__version__ < "2.10", reason="the example needs TORCH_BOX")
def test_an_extension_on_the_stable_abi(tmp_path):
    printed = python(ROOT / "examples" / "stable_abi" / "demo.py", tmp_path).stdout
    assert printed.count("[2.0, 3.0, 4.0] [1.0, 2.0, 3.0]") == 4
    assert "torch.ops.stable_ops.accumulate_functional.default(" in printed
    assert [path.name for path in tmp_path.rglob("*.so")] == ["stable_ops.so"]
