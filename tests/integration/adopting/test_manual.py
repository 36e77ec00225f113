"""Each page runs as it is written, in an empty folder, after a plain `pip install`."""

import re

import pytest

from gen_functionalization.reader.declarations import Rule
from harness import manual
from harness.command import ROOT, python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def runnable_pages():
    for page in PAGES:
        if any(map(manual.runs, manual.blocks_of(page))):
            is_long = "<!-- long -->" in page.read_text("utf-8")
            yield pytest.param(page, id=page.stem, marks=[pytest.mark.long] * is_long)


@pytest.mark.slow
@pytest.mark.parametrize("page", [*runnable_pages()])
def test_the_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    python(manual.__file__, page, cwd=tmp_path, env={"CXXFLAGS": "-O0"})


def test_a_page_that_fails_is_noticed(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "```python\n# given.py\nx = 1\n```\n```sh\ncp given.py made.py\n```\n"
        "<!-- not run: it would stop -->\n```sh\nfalse\n```\n"
        "```python\nimport made\n```\n```python\nassert made.x == 2\n```\n"
    )
    errors = python(manual.__file__, page, cwd=tmp_path, status=1).stderr
    assert "line 16" in errors and "assert made.x == 2" in errors


def test_every_rule_key_is_documented():
    page = (ROOT / "docs/rules.md").read_text("utf-8")
    assert [key for key in Rule._fields if f"`{key}`" not in page] == []


def without_code(page):
    return re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    prose = re.sub(r"`[^`]*`", "code", without_code(page))
    for path, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", prose):
        target = page.parent / (path or page.name)
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", without_code(target).lower(), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", t).replace(" ", "-") for t in titles]
            assert anchor in anchors, f"{path}#{anchor}"
