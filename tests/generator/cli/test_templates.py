from pathlib import Path

import pytest

from harness.command import NAME, gen, python

WORDS = ("--yaml", "ops.yaml", "--templates", "mine")
MODULE = Path(f"generated/{NAME}.py")


def override(name, text):
    path = Path("mine", name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def test_one_template_is_replaced_and_black_formats_the_result():
    gen("--yaml", "ops.yaml", "-o", "plain")
    override("python/_count.jinja", "COUNT   =  {{ plan.operators|length }}\n")
    override(
        "python/module.py.jinja",
        '{% extends "built-in/python/module.py.jinja" %}\n'
        '{% block extra %}{% include "python/_count.jinja" %}{% endblock %}',
    )
    assert gen(*WORDS).stderr == ""
    assert MODULE.read_text().endswith("\nCOUNT = 4\n")
    python("-m", "black", "--check", MODULE)
    cpp = f"{NAME}.cpp"
    assert Path("generated", cpp).read_text() == Path("plain", cpp).read_text()


def test_output_without_our_header_stays_ours():
    override("python/module.py.jinja", "FIRST = 1\n")
    gen(*WORDS)
    override("python/module.py.jinja", "SECOND = 2\n")
    gen(*WORDS)
    assert MODULE.read_text().endswith("\nSECOND = 2\n")
    gen(*WORDS, "--lang", "cpp")
    assert not MODULE.exists()


def test_a_misplaced_template_is_pointed_out():
    override("kernel.py.jinja", "")
    errors = gen(*WORDS).stderr
    assert "warning[unused-template]" in errors
    assert "`python/kernel.py.jinja`" in errors


@pytest.mark.parametrize(
    ("name", "text", "report"),
    [
        ("python/module.py.jinja", "\n{% if %}", "module.py.jinja:2:1: error"),
        ("python/module.py.jinja", "{{ absent }}", "'absent' is undefined"),
        ("python/module.py.jinja", "def (", "invalid Python"),
        ("python/kernel.py.jinja", "", "kernel"),
        ("cpp/source.cpp.jinja", '{{ "\\ud800" }}', "UnicodeEncodeError"),
        ("cpp/source.cpp.jinja", "{{ 1 / 0 }}", "source.cpp.jinja:1:1: error"),
    ],
)
def test_a_faulty_template(name, text, report):
    override(name, text)
    errors = gen(*WORDS, status=2).stderr
    assert "error[bad-template]" in errors
    assert report in errors
    assert not MODULE.exists()
