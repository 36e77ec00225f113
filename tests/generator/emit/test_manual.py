"""The examples on the pages about rules, templates and the Python module."""

import re
import runpy

import pytest

from gen_functionalization import Config, generate
from gen_functionalization.reader.declarations import Rule
from harness.command import ROOT, python


def page(name):
    return (ROOT / "docs" / name).read_text(encoding="utf-8")


def blocks(name, language):
    return re.findall(
        rf"^```{language}\n(.*?)^```", page(name), re.MULTILINE | re.DOTALL
    )


def test_rules_and_template_examples(tmp_path, monkeypatch):
    schemas, rules = tmp_path / "ops.yaml", tmp_path / "rules.yaml"
    template = tmp_path / "templates" / "python" / "module.py.jinja"
    template.parent.mkdir(parents=True)
    entries, rows, more_entries = blocks("rules.md", "yaml")
    texts = [entries + more_entries, rows, *blocks("templates.md", "jinja")]
    for path, text in zip((schemas, rules, template), texts, strict=True):
        path.write_text(text)
    options = {"templates": template.parents[1], "name": "manual", "output": tmp_path}
    generate(Config(yaml=[schemas], rules=[rules], **options))

    monkeypatch.syspath_prepend(tmp_path)
    module = runpy.run_path(str(tmp_path / "manual.py"))
    assert module["MUTABLE"] == ["mylib::log_"]
    kinds = {name: kernel.kind for name, kernel in module["library"].kernels.items()}
    assert kinds == {
        "mylib::fill_out": "mutation",
        "mylib::first_row": "view",
        "mylib::heads": "decomposed",
        "mylib::pack": "mutation",
        "mylib::step": "mutation",
    }


def test_every_rule_key_is_documented():
    assert [key for key in Rule._fields if f"`{key}`" not in page("rules.md")] == []


def test_python_example(aten_dir, monkeypatch):
    monkeypatch.chdir(aten_dir)
    (example,) = blocks("python.md", "python")
    assert python("-c", example + "print('done')").stdout == "done\n"


@pytest.mark.slow
def test_readme_example(aten_dir, tmp_path):
    (tmp_path / "generated").symlink_to(aten_dir)
    (example,) = blocks("../README.md", "python")
    printed = python("-c", example + "print(program.graph)", cwd=tmp_path).stdout
    assert "select_scatter" in printed and "add_." not in printed


def test_links_lead_somewhere():
    for path in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        prose = re.sub(
            r"```.*?```|`[^`]*`", "code", path.read_text("utf-8"), flags=re.S
        )
        for target in re.findall(r"\]\(([^)#:]+)(?:#[^)]*)?\)", prose):
            assert (path.parent / target).exists(), f"{path.name} links to {target}"
