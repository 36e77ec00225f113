import pytest

from harness.command import LIBRARY


@pytest.fixture(autouse=True)
def ops(tmp_path, monkeypatch):
    """Each test runs in a folder of its own, which holds ops.yaml."""
    monkeypatch.chdir(tmp_path)
    path = tmp_path / "ops.yaml"
    path.write_text(LIBRARY)
    return path
