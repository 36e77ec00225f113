"""The examples that docs/custom-operators.md names."""

import pytest
import torch

from gen_functionalization import Config, generate
from harness.command import ROOT, python

pytestmark = pytest.mark.slow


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
@pytest.mark.long
def test_an_extension_on_the_stable_abi(tmp_path):
    printed = python(ROOT / "examples" / "stable_abi" / "demo.py", tmp_path).stdout
    assert printed.count("[2.0, 3.0, 4.0] [1.0, 2.0, 3.0]") == 4
    assert "torch.ops.stable_ops.accumulate_functional.default(" in printed
    assert [path.name for path in tmp_path.rglob("*.so")] == ["stable_ops.so"]
