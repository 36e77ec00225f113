"""The examples of each page run as they stand, in order."""

import re
import sys

import pytest

from harness.command import ROOT
from harness.implementations import MODULE


@pytest.mark.parametrize("page", ["graphs.md", "reinplace.md"])
def test_examples(aten_module, monkeypatch, page):
    monkeypatch.setitem(sys.modules, MODULE, aten_module)
    text = (ROOT / "docs" / page).read_text("utf-8")
    blocks = re.findall(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    assert blocks
    exec("".join(blocks), {"__name__": "__main__"})
