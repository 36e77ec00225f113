"""The quick reading of PyTorch's own file agrees with the general one, or declines."""

import pytest

from gen_functionalization.diagnostics import Diagnostics
from gen_functionalization.reader.entries import Entries
from gen_functionalization.reader.installed import aten_yaml_path
from gen_functionalization.reader.layouts import read_schema_file
from gen_functionalization.reader.scan import scan_aten
from gen_functionalization.reader.tree import YamlFile


def test_the_installed_file():
    text, entries = aten_yaml_path().read_text("utf-8"), Entries()
    read_schema_file(YamlFile("aten.yaml", text, Diagnostics()), "aten", entries)
    assert scan_aten(text, "aten.yaml") == entries.declarations != []


@pytest.mark.parametrize(
    "rest",
    [
        "  dispatch: {CPU: f}",
        "  dispatch: *shared",
        "  tags:\n  - pointwise",
        "  tags: [core,\n    pointwise]",
        "  autogen: f.out,\n    f_functional",
        "- func: g(Tensor x,\n    int y) -> Tensor",
        '- func: "g(Tensor x) -> Tensor"',
        '- func: g(str x="#") -> Tensor',
        "- tags: core\n  func: g(Tensor x) -> Tensor",
    ],
)
def test_it_declines_other_yaml(rest):
    assert scan_aten(f"- func: f(Tensor x) -> Tensor\n{rest}\n", "aten.yaml") is None
