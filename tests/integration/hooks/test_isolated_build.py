"""The manual's build requirements, under pip's isolation, with no torch to be had."""

import re
import zipfile
from importlib.metadata import distribution
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from harness.command import LIBRARY, ROOT, commit_all, python

pytestmark = pytest.mark.slow


def needs_of(name):
    for requirement in map(Requirement, distribution(name).requires or ()):
        if requirement.marker is None or requirement.marker.evaluate({"extra": ""}):
            yield requirement.name


def repack(name, folder):
    """Make wheels of an installed package and of what it needs, to stand for an index."""
    package = distribution(name)
    tag = re.findall(r"Tag: (\S+)", package.read_text("WHEEL"))[-1]
    path = folder / f"{package.name.replace('-', '_')}-{package.version}-{tag}.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        for file in package.files:
            if ".." not in file.parts and file.suffix != ".pyc":
                wheel.write(file.locate(), file.as_posix())
    for other in needs_of(name):
        repack(other, folder)


def test_a_wheel_is_built_from_a_git_url(source_copy):
    index = Path("index").absolute()
    index.mkdir()
    for name in ("setuptools", "black", "jinja2", "ninja", "platformdirs", "pyyaml"):
        repack(name, index)
    commit_all(source_copy)
    page = (ROOT / "docs/build-integration.md").read_text(encoding="utf-8")
    settings = page.partition("```toml\n")[2].partition("```")[0]
    settings = settings.replace("/path/to/gen-functionalization", str(source_copy))
    Path("project/scaling").mkdir(parents=True)
    Path("project/scaling/__init__.py").touch()
    Path("project/ops.yaml").write_text(LIBRARY)
    Path("project/pyproject.toml").write_text(
        f'{settings}\n[project]\nname = "scaling"\nversion = "1"\n'
    )
    offline = ("--no-index", "--find-links", index, "--no-cache-dir")
    python("-m", "pip", "wheel", *offline, "./project", env={"PIP_COMPILE": "0"})
    with zipfile.ZipFile("scaling-1-py3-none-any.whl") as wheel:
        assert b"lib::scale_" in wheel.read("scaling/kernels.py")
