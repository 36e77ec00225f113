import json
import os
import re
from pathlib import Path

import pytest

from gen_functionalization import __version__
from gen_functionalization.cli.commands import COMMANDS
from gen_functionalization.codes import ENTRY_ERRORS, RUN_ERRORS, WARNINGS
from harness.command import LIBRARY, NAME, ROOT, gen

FAULTY = """\
- func: lib::a(Tensr x) -> Tensor
- func: lib::b(Tensor x) -> ()
- func: lib::c(Tensor! x) -> ()
  functionalize: {functional: absent}
"""


def test_all_problems_come_in_one_run_as_a_compiler_gives_them(ops):
    ops.write_text(FAULTY)
    lines = gen("--yaml", "ops.yaml", status=2).stderr.splitlines()
    assert lines[:4] == [
        "ops.yaml:1:16: error[unknown-type]: in lib::a: unknown type `Tensr`",
        "  1 | - func: lib::a(Tensr x) -> Tensor",
        "    |                ^",
        "  help: did you mean `Tensor`?",
    ]
    assert lines[4].startswith("ops.yaml:2:9: warning[returns-nothing]")
    assert lines[8].startswith("ops.yaml:4:18: error[bad-rule]")
    assert not Path("generated").exists()


def test_json_and_github_formats():
    Path("a,b.yaml").write_text(FAULTY)
    words = ("--yaml", "a,b.yaml", "--no-warn", "returns-nothing", "--error-format")
    first, _ = json.loads(gen(*words, "json", status=2).stderr)
    assert first == {
        "severity": "error",
        "code": "unknown-type",
        "message": "in lib::a: unknown type `Tensr`",
        "remedy": "did you mean `Tensor`?",
        "file": "a,b.yaml",
        "line": 1,
        "column": 16,
    }
    first, _ = gen(*words, "github", status=2).stderr.splitlines()
    assert first == (
        "::error file=a%2Cb.yaml,line=1,col=16,title=unknown-type::"
        "in lib::a: unknown type `Tensr`%0Ahelp: did you mean `Tensor`?"
    )
    (usage,) = json.loads(gen("--shards", "x", *words, "json", status=2).stderr)
    assert (usage["code"], usage["file"]) == ("bad-option", None)


def test_a_pattern_that_matches_nothing_is_pointed_out(ops):
    errors = gen("--yaml", ops, "--ops", "*", "misspelt").stderr
    assert "warning[unused-ops]: no operator matches --ops misspelt" in errors


def test_a_near_miss_of_an_operator_with_overloads():
    assert "did you mean `aten::select`" in gen("explain", "selct", status=2).stderr


def test_keep_going_passes_over_entries_but_not_over_files(ops):
    ops.write_text(FAULTY + LIBRARY)
    result = gen("--yaml", ops, "--keep-going", "--stamp", "stamp", status=1)
    assert result.stderr.count("error[") == 2
    source = Path(f"generated/{NAME}.py").read_text()
    assert "lib::scale_" in source
    assert "lib::c(" not in source
    assert not Path("stamp").exists()
    ops.write_text(LIBRARY + "- [unclosed\n")
    gen("--yaml", ops, "--keep-going", status=2)


@pytest.mark.parametrize(
    ("words", "report"),
    [
        ("", "there is no input"),
        ("--yaml absent.yaml", "cannot read absent.yaml"),
        ("--yaml .", "not a folder"),
        ("--yaml ops.yaml --shard 2", "did you mean `--shards`"),
        ("--yaml ops.yaml list", "the command comes first"),
        ("exlpain add", "did you mean `explain`"),
        ("--yaml ops.yaml --shards -1", "from 0 to 256"),
        ("--yaml ops.yaml --name ../up", "cannot name a Python module"),
        ("--yaml ops.yaml --name typing", "would hide"),
        ("--yaml ops.yaml --namespace a-b", "as a namespace"),
        ("--yaml ops.yaml --ops nothing*", "no operator matches"),
        ("--yaml ops.yaml --templates absent", "names no folder"),
        ("--yaml ops.yaml --depfile ops.yaml", "names an input"),
        ("--yaml ops.yaml -o ops.yaml", "it is not a folder"),
        ("--yaml ops.yaml -o ops.yaml/below", "error[unwritable]"),
        ("build --yaml ops.yaml --lang python", "compiles the C++"),
    ],
)
def test_mistakes_on_the_command_line(words, report):
    assert report in gen(*words.split(), status=2).stderr


def test_a_missing_compiler():
    result = gen("build", "--yaml", "ops.yaml", env={"CXX": "no-such-c++"}, status=2)
    assert "error[build-failed]" in result.stderr
    assert "no-such-c++" in result.stderr


@pytest.mark.skipif(os.geteuid() == 0, reason="root may write anywhere")
def test_a_read_only_folder():
    Path("generated").mkdir(mode=0o555)
    assert "Permission denied" in gen("--yaml", "ops.yaml", status=2).stderr


def test_a_closed_pipe_changes_no_status():
    reader, writer = os.pipe()
    os.close(reader)
    assert gen("list", "--yaml", "ops.yaml", stdout=writer).stderr == ""
    assert gen("--help", stdout=writer).stderr == ""
    gen("--yaml", "ops.yaml", "--check", stdout=writer, status=1)
    gen("--yaml", "absent.yaml", stderr=writer, status=2)
    os.close(writer)


def test_version_and_help():
    assert gen("--version").stdout == f"gen-functionalization {__version__}\n"
    overview = gen("--help").stdout
    for command in COMMANDS:
        assert f"\n  {command} " in overview
        assert "examples:\n  " in gen(command, "--help").stdout


def test_every_code_is_documented():
    page = (ROOT / "docs/diagnostics.md").read_text()
    documented = set(re.findall(r"^\| `([a-z][a-z-]+)` \|", page, re.MULTILINE))
    assert documented == ENTRY_ERRORS | RUN_ERRORS | WARNINGS
    reported = (
        r'(?:\.error|\.warning|\.of|Error|_BadEntry|_Unreadable)\(\s*"([a-z-]+)",'
    )
    for source in (ROOT / "codegen").rglob("*.py"):
        assert set(re.findall(reported, source.read_text())) <= documented, source
