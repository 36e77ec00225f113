"""Tests that some releases of PyTorch cannot run."""

import re
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

from gen_functionalization.reader.installed import torch_release

_MAKEFILE = (Path(__file__).resolve().parents[2] / "Makefile").read_text()
(PINNED,) = re.findall(r"^PINNED_TORCH := (\S+)", _MAKEFILE, re.MULTILINE)

pinned_torch_only = pytest.mark.skipif(
    torch_release() != PINNED, reason=f"the recorded data belongs to torch {PINNED}"
)


def skip_before(release, lack):
    """`lack` says what the older PyTorch lacks by itself."""
    if torch.__version__ < release:
        pytest.skip(f"before {release}, {lack}")


@contextmanager
def refused_before(release, applies=True):
    """On an older PyTorch, the block must raise an error that names the release."""
    if not applies or torch.__version__ >= release:
        yield
        return
    with pytest.raises(Exception, match=f"PyTorch {release} or later"):
        yield
