"""What a run does to its folder, also when it is cut short."""

import difflib
import json
import resource
import shlex
import subprocess
from pathlib import Path

import pytest

from gen_functionalization.reader.installed import torch_release
from harness.command import (
    COMMAND,
    LIBRARY,
    NAME,
    contents,
    gen,
    python,
    run,
    times,
    touched,
)

OUT = Path("generated")
MANIFEST = OUT / f"{NAME}.manifest.json"
YAML = ("--yaml", "ops.yaml")
ADDED = "- func: lib::more_(Tensor(a!) x) -> Tensor(a!)\n"


def test_only_what_changed_is_written(ops):
    listed = gen(*YAML, "--shards", 4, "--list-outputs").stdout.splitlines()
    assert not OUT.exists()
    gen(*YAML, "--shards", 4)
    assert sorted(listed) == sorted(f"generated/{path}" for path in contents(OUT))
    before = times(OUT)
    assert "up to date" in gen(*YAML, "--shards", 4).stdout
    assert touched(OUT, before) == []
    ops.write_text(LIBRARY.replace("factor", "gain"))
    gen(*YAML, "--shards", 4)
    cpp, py, shard = touched(OUT, before)
    assert (cpp, py, shard[:-5]) == (f"{NAME}.cpp", f"{NAME}.py", f"{NAME}_")


def test_adding_an_operator_only_adds_lines(ops):
    gen(*YAML, "--shards", 2)
    before = contents(OUT)
    ops.write_text(ADDED + LIBRARY)
    gen(*YAML, "--shards", 2)
    after = contents(OUT)
    assert before != after
    for path, old in before.items():
        matcher = difflib.SequenceMatcher(
            None, old.splitlines(), after[path].splitlines(), autojunk=False
        )
        assert {tag for tag, *_ in matcher.get_opcodes()} <= {"equal", "insert"}, path


def test_only_our_own_leftovers_are_removed():
    gen(*YAML, "--shards", 2)
    gen(*YAML, "--name", "neighbour")
    gen(*YAML, "-o", "elsewhere")
    (OUT / "notes.txt").write_text("mine")
    (OUT / f"{NAME}_1.cpp").write_text("// Taken over by hand.\n")
    manifest = json.loads(MANIFEST.read_text())
    outside = Path(f"elsewhere/{NAME}.py")
    (OUT / "link").symlink_to("../elsewhere")
    manifest["files"] += ["notes.txt", f"../{outside}", f"link/{outside.name}"]
    MANIFEST.write_text(json.dumps(manifest))

    gen(*YAML, "--lang", "cpp")
    gen(*YAML, "--lang", "cpp", "-o", "fresh")
    gen(*YAML, "--name", "neighbour", "-o", "fresh")
    assert contents(OUT).keys() == {*contents("fresh"), "notes.txt", f"{NAME}_1.cpp"}
    assert not (OUT / f"{NAME}_runtime").exists()
    assert outside.exists()


def test_a_file_of_someone_elses_is_not_overwritten():
    OUT.mkdir()
    (OUT / f"{NAME}.cpp").write_text("// mine")
    assert "error[foreign-file]" in gen(*YAML, status=2).stderr
    assert "is not ours" in gen(*YAML, "--check", status=1).stdout
    assert contents(OUT) == {f"{NAME}.cpp": b"// mine"}


def test_a_file_that_was_taken_over_is_not_overwritten():
    gen(*YAML)
    (OUT / f"{NAME}.py").write_text("mine = True\n")
    assert "error[foreign-file]" in gen(*YAML, status=2).stderr
    assert (OUT / f"{NAME}.py").read_text() == "mine = True\n"


@pytest.mark.parametrize(
    ("path", "damage"),
    [(MANIFEST.name, "<<<<<<< HEAD"), (f"{NAME}.py", "{}edit"), (f"{NAME}.cpp", "")],
)
def test_damage_is_mended(ops, path, damage):
    gen(*YAML)
    (OUT / path).write_text(damage.format((OUT / path).read_text()))
    ops.write_text(LIBRARY + ADDED)
    gen(*YAML)
    gen(*YAML, "--check")


def test_check_shows_the_drift_and_the_command_that_mends_it(ops):
    words = (*YAML, "-o", "my out")
    assert "missing: my out/" in gen(*words, "--check", status=1).stdout
    assert not Path("my out").exists()
    gen(*words, "--shards", 1)
    Path(f"my out/{NAME}.cpp").unlink()
    ops.write_text(LIBRARY + ADDED)
    before = times(".")
    report = gen(*words, "--check", status=1).stdout
    assert times(".") == before
    assert report.startswith(f"--- my out/{NAME}.py\n+++ my out/{NAME}.py")
    assert any(x.startswith("+") and "more_" in x for x in report.splitlines())
    assert f"missing: my out/{NAME}.cpp\n" in report
    assert f"leftover: my out/{NAME}_0.cpp\n" in report
    run(*shlex.split(report.splitlines()[-1]))
    gen(*words, "--check")


def test_a_huge_diff_is_cut_short(ops):
    gen(*YAML)
    ops.write_text("".join(ADDED.replace("more", f"op{n}") for n in range(500)))
    report = gen(*YAML, "--check", status=1).stdout
    assert "diff cut" in report
    assert len(report.splitlines()) < 220


def test_check_names_another_torch_and_forgives_another_generator(ops):
    gen(*YAML)
    assert json.loads(MANIFEST.read_text())["torch"] is None
    ops.write_text("- op: add.out")
    gen(*YAML)
    manifest = json.loads(MANIFEST.read_text())
    assert manifest["torch"] == torch_release()
    MANIFEST.write_text(json.dumps({**manifest, "version": "0.0.1"}))
    gen(*YAML, "--check")
    MANIFEST.write_text(json.dumps({**manifest, "torch": "2.0.1"}))
    report = gen(*YAML, "--check", status=1).stdout
    assert f"torch 2.0.1, but torch {torch_release()} is installed" in report


def test_a_full_disk_leaves_the_earlier_output_whole(ops):
    gen(*YAML)
    earlier = contents(OUT)
    ops.write_text(LIBRARY + ADDED)
    gen(*YAML, "-o", "fresh")
    # Room for the smaller of the two files that change, but not for the larger.
    room = max(len(contents("fresh")[f"{NAME}.{kind}"]) for kind in ("py", "cpp")) - 1

    def cap():
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))

    assert "error[unwritable]" in gen(*YAML, status=2, preexec_fn=cap).stderr
    assert contents(OUT) == earlier


KILLED_AT_A_RENAME = """
import os, signal, sys
from gen_functionalization.cli import main

left = int(sys.argv[1])
def hook(event, arguments):
    global left
    if event == "os.rename" and (left := left - 1) < 0:
        os.kill(os.getpid(), signal.SIGKILL)
sys.addaudithook(hook)
main(sys.argv[2:])
"""


@pytest.mark.parametrize("renames", [0, 1, 3, 6])
def test_a_killed_run_leaves_whole_files_and_the_next_one_mends(ops, renames):
    gen(*YAML)
    earlier = contents(OUT)
    Path("more.yaml").write_text(ADDED)
    more = (*YAML, "more.yaml", "--shards", 4)
    gen(*more, "-o", "later")
    later = contents("later")
    python("-B", "-c", KILLED_AT_A_RENAME, renames, *more, status=-9)
    for path, data in contents(OUT).items():
        assert path.startswith(".") or data in (earlier.get(path), later[path])
    gen(*YAML)
    assert contents(OUT) == earlier


def test_runs_at_once_leave_one_runs_output():
    lines = [[*YAML, "--shards", str(count), "-q"] for count in range(4)]
    processes = [subprocess.Popen([COMMAND, *line]) for line in lines]
    assert [process.wait() for process in processes] == [0] * 4
    shards = len(list(OUT.glob(f"{NAME}_[0-9].cpp")))
    gen(*lines[shards], "-o", "alone")
    assert contents(OUT) == contents("alone")
