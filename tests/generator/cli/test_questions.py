"""`list`, `explain`, `diff` and `dump`."""

import json
from pathlib import Path

import pytest

from harness.command import LIBRARY, gen


def test_list():
    table = gen("list", "--yaml", "ops.yaml").stdout.splitlines()
    assert table[0].split() == ["OPERATOR", "KIND", "KERNEL"]
    assert [line.split()[:2] for line in table[1:]] == [
        ["lib::heads", "view"],
        ["lib::norm", "mutable"],
        ["lib::pure", "functional"],
        ["lib::scale_", "mutable"],
    ]
    words = ("list", "--ops", "relu*", "t_", "--kind", "mutable", "--kind", "view")
    listed = {op["name"]: op for op in json.loads(gen(*words, "--format=json").stdout)}
    assert list(listed) == ["aten::relu.out", "aten::relu_", "aten::t_"]
    assert listed["aten::relu.out"]["autogen_of"] == "aten::relu_"
    assert listed["aten::relu_"]["functional"] == "aten::relu"
    assert listed["aten::t_"]["mutates_metadata"]


def test_list_says_why_there_is_no_kernel(ops):
    ops.write_text(LIBRARY + "- {op: lib::norm, functionalize: {skip: done by hand}}")
    assert "done by hand" in gen("list", "--yaml", ops).stdout


def test_explain_reads_the_installed_aten():
    text = gen("explain", "torch.ops.aten.select.int").stdout
    rows = {" ".join(line.split()) for line in text.splitlines()}
    assert {"kind: view", "copy: aten::select_copy.int"} <= rows
    assert {"inverse: aten::select_scatter", "Python kernel:", "C++ kernel:"} <= rows
    assert "- func: select.int(" in text
    assert "def select_int(" in text
    assert "`aten::select.int`" in gen("explain", "selct.int", status=2).stderr


def test_explain_finds_a_librarys_operator_however_it_is_named():
    found = json.loads(
        gen("explain", "--yaml=ops.yaml", "norm", "--format=json").stdout
    )
    assert [op["name"] for op in found] == ["lib::norm"]
    assert found[0]["kernels"].keys() == {"python", "cpp"}
    text = gen("explain", "--yaml", "ops.yaml", found[0]["functional"]).stdout
    assert text.startswith("lib::norm(")
    assert "ops.yaml:2\n" in text
    assert "kernel:\n" not in gen("explain", "pure", "--yaml", "ops.yaml").stdout


NEW = """\
- func: lib::pure(Tensor(a!) x) -> Tensor(a!)
- func: lib::heads(Tensor(a) x, int count) -> Tensor(a)
  functionalize: {inverse: reshape}
- func: lib::scale_(Tensor(b!) x, float factor=2., bool clamp=False) -> Tensor(b!)
- func: lib::fresh(Tensor x, str sep="|") -> Tensor
"""


def test_diff_marks_what_breaks_callers():
    Path("new.yaml").write_text(NEW)
    words = ("diff", "ops.yaml", "new.yaml")
    changes = json.loads(gen(*words, "--format", "json", status=1).stdout)
    assert {(c["name"][5:], c["change"], c["breaking"]) for c in changes} >= {
        ("fresh", "added", False),
        ("heads", "inverse", False),
        ("heads", "variant", True),
        ("norm", "removed", True),
        ("pure", "reclassified", True),
        ("scale_", "schema", False),
        ("scale_", "variant", False),
    }
    text = gen(*words, status=1).stdout
    assert "lib::pure: reclassified (breaking: it now writes to `x`)\n" in text
    table = gen(*words, "--format=markdown", "--fail-on=never").stdout.splitlines()[2:]
    assert len(table) == len(changes) + 2
    assert {row.replace("\\|", "").count("|") for row in table} == {6}


def test_diff_ignores_spelling_and_takes_what_only_one_side_has():
    respelt = LIBRARY.replace("(a", "(z").replace('"', "'").replace("2.0", "2")
    Path("new.yaml").write_text("".join(reversed(respelt.splitlines(keepends=True))))
    assert gen("diff", "ops.yaml", "new.yaml").stdout == "No changes.\n"
    Path("new.yaml").write_text(LIBRARY + "- func: lib::late(Tensor x) -> Tensor")
    Path("rules.yaml").write_text("- {op: lib::late, mutates: [x]}")
    words = ("diff", "ops.yaml", "new.yaml", "--rules=rules.yaml", "--ops=late")
    assert gen(*words, "--fail-on=breaking").stdout.startswith("lib::late: added")
    Path("rules.yaml").write_text("- {op: lib::never, mutates: [x]}")
    assert "lib::never" in gen(*words, status=2).stderr


DEFINING = """
import torch

print("a greeting")
library = torch.library.Library("lib", "DEF")
library.define("norm(Tensor! out, Tensor x, str mode='a: #b', Device d='cpu') -> ()")
library.define("twice.x(Tensor x) -> Tensor")
library.define("turn_(Tensor(a!) x) -> ()", tags=[torch.Tag.inplace_view])
library.impl("twice.x", lambda x: x * 2, "CompositeImplicitAutograd")
"""


def test_dump_writes_what_the_reader_takes():
    Path("defining.py").write_text(DEFINING)
    dumped = gen("dump", "--import", "defining", "--namespace", "lib")
    assert dumped.stderr == "a greeting\n"
    Path("dumped.yaml").write_text(dumped.stdout)
    listed = json.loads(gen("list", "--yaml=dumped.yaml", "--format=json").stdout)
    assert {op["schema"]: op["kind"] for op in listed} == {
        'lib::norm(Tensor! out, Tensor x, str mode="a: #b", Device d="cpu") -> ()': (
            "mutable"
        ),
        "lib::twice.x(Tensor x) -> Tensor": "composite",
        "lib::turn_(Tensor(a!) x) -> ()": "view",
    }


@pytest.mark.parametrize(
    ("words", "report"),
    [
        ("--import absent --namespace lib", "No module named 'absent'"),
        ("--namespace prim5", "`prims`"),
        ("--namespace prims -o ops.yaml", "error[foreign-file]"),
    ],
)
def test_dump_mistakes(words, report):
    assert report in gen("dump", *words.split(), status=2).stderr
