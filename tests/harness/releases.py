"""Tests of data that was recorded on the pinned PyTorch."""

import re
from pathlib import Path

import pytest

from gen_functionalization.reader.installed import torch_release

_MAKEFILE = (Path(__file__).resolve().parents[2] / "Makefile").read_text()
(PINNED,) = re.findall(r"^PINNED_TORCH := (\S+)", _MAKEFILE, re.MULTILINE)

pinned_torch_only = pytest.mark.skipif(
    torch_release() != PINNED, reason=f"the recorded data belongs to torch {PINNED}"
)
