"""The commands of docs/custom-operators.md, and the examples that it names."""

import re
import subprocess

import pytest
import torch

from gen_functionalization import Config, generate
from harness.command import ROOT, python, run

pytestmark = pytest.mark.slow

PAGE = (ROOT / "docs" / "custom-operators.md").read_text("utf-8")
# A file is named in the paragraph before it.
FILE = re.compile(r"`(\w+\.(?:py|yaml))`[^`\n]*:\n\n```\w+\n(.*?)```", re.DOTALL)
SESSION = re.compile(r"```console\n(.*?)```", re.DOTALL)


def test_the_guide_runs(tmp_path):
    for name, text in FILE.findall(PAGE):
        (tmp_path / name).write_text(text)
    assert len(FILE.findall(PAGE)) + len(SESSION.findall(PAGE)) == PAGE.count("```") / 2
    for step in "".join(SESSION.findall(PAGE)).split("$ ")[1:]:
        command, _, shown = step.partition("\n")
        result = run(
            *("sh", "-c", command),
            status=int("Error:" in shown),
            env={"CXXFLAGS": "-O0", "PYTHONWARNINGS": "ignore"},
            cwd=tmp_path,
            stderr=subprocess.STDOUT,
        )
        if torch.__version__ < "2.10":  # its export has only the first version
            shown = shown.replace("auto_functionalized_v2", "auto_functionalized")
        assert shown.strip() in result.stdout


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
