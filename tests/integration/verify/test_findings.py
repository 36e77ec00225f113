"""`verify` on a library with false schemas of every kind, and with its mends applied."""

import json
import re
import shutil
from pathlib import Path

import pytest
import yaml

from harness.command import gen

PROGRAMS = Path(__file__).with_name("programs")
SCHEMAS = (PROGRAMS / "liars.yaml").read_text()


def verify(folder, schemas, *options, status):
    (folder / "ops.yaml").write_text(schemas)
    shutil.copy(PROGRAMS / "liars.py", folder)
    words = ("verify", "--yaml", "ops.yaml", *options, "--", "liars.py", "ops.yaml")
    return gen(*words, cwd=folder, status=status).stdout


@pytest.fixture(scope="module")
def findings(tmp_path_factory):
    folder = tmp_path_factory.mktemp("liars")
    return json.loads(verify(folder, SCHEMAS, "--format", "json", status=1))


def test_each_false_schema_gets_just_its_findings(findings):
    wanted = [
        (name, kind, number)
        for number, line in enumerate(SCHEMAS.splitlines(), 1)
        for name, kinds in re.findall(r"func: ([\w:.]+)\(.*# (.*)", line)
        for kind in kinds.split()
    ]
    assert sorted((f["name"], f["kind"], f["line"]) for f in findings) == sorted(wanted)


def test_a_finding_has_its_caller_and_blames_the_right_argument(findings):
    by_name = {finding["name"].removeprefix("liars::"): finding for finding in findings}
    lines = (PROGRAMS / "liars.py").read_text().splitlines()
    path, number = by_name["raw"]["caller"].split(":")
    assert path == "liars.py" and lines[int(number) - 1].startswith("ops.raw(")
    wanted = {
        "twice_given": "(Tensor a, Tensor(a!) b) -> Tensor",
        "optional": "(Tensor x, Tensor(a!)? extra=None) -> Tensor",
        "fill_out": "(Tensor(a!) out, Tensor x) -> Tensor(a!)",
        "pieces": "(Tensor(a -> *) x) -> Tensor(a)[]",
        "idle": "(Tensor x, Tensor stats) -> Tensor",
    }
    for name, signature in wanted.items():
        assert by_name[name]["schema"] == f"liars::{name}{signature}"
    assert by_name["second"]["rule"] == "- op: liars::second\n  returns: [_, b]"


@pytest.mark.parametrize("can_change_schemas", [False, True])
def test_nothing_is_found_once_the_mends_are_applied(
    findings, tmp_path, can_change_schemas
):
    entries = {e["func"].partition("(")[0]: e for e in yaml.safe_load(SCHEMAS)}
    rows = []
    for finding in [each for each in findings if not each["is_note"]]:
        entry = entries[finding["name"]]
        for key in finding["drop_rules"]:
            del entry["functionalize"][key]
        if can_change_schemas and finding["schema"]:
            entry["func"] = finding["schema"]
        elif finding["rule"]:
            rows.append(finding["rule"])
    (tmp_path / "rules.yaml").write_text("\n".join(["version: 1", "rules:", *rows]))
    schemas = yaml.safe_dump(list(entries.values()))
    text = verify(tmp_path, schemas, "--rules", "rules.yaml", status=0)
    assert re.findall(r"(\w+)\[([\w-]+)\]: liars::(\w+)", text) == [
        ("note", "unused-write", "idle"),
        ("note", "not-called", "never"),
    ]
