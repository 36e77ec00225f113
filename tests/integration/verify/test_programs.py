"""`verify` leaves a program as it is, however it starts and ends."""

import json
import re
from pathlib import Path

import pytest
import torch

from harness.command import gen, python

PROGRAMS = Path(__file__).with_name("programs")

LIBRARY = """
import torch

library = torch.library.Library("lib", "DEF")
library.define("bump(Tensor x) -> Tensor")
library.impl("bump", lambda x: x.add_(1).sum(), "CPU")
bump = torch.ops.lib.bump
"""


@pytest.fixture
def verify(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("ops.yaml").write_text("- func: lib::bump(Tensor x) -> Tensor")
    Path("lib.py").write_text(LIBRARY)

    def verify(program, *words, status, options=("--format", "json"), **more):
        Path("program.py").write_text(program)
        words = ("--yaml", "ops.yaml", *options, "--", *(words or ["program.py"]))
        return gen("verify", *words, status=status, **more)

    return verify


def kinds(result):
    return [(finding["name"], finding["kind"]) for finding in json.loads(result.stdout)]


def test_a_true_library_has_no_findings_and_computes_the_same():
    program = (PROGRAMS / "honest.py", "--format", "--", "x")
    alone = python(*program, input="typed")
    options = ("--yaml", PROGRAMS / "honest.yaml")
    watched = gen("verify", *options, "--", *program, input="typed")
    assert watched.stdout == alone.stdout + "# 0 findings\n"
    reasons = dict(re.findall(r"note: honest::(\w+): .*eager: (.*)", watched.stderr))
    assert reasons["summed_"] == "it is a collective"
    assert reasons["logged_"] == "it acts outside its process"
    random_or_stateful = {"noise_", "drawn_", "dice_", "counted_", "tallied_"}
    assert reasons.keys() == {"summed_", "logged_", *random_or_stateful}


def test_pytest_and_a_worker_that_it_spawns(verify):
    program = """
import multiprocessing, os

def work():
    import lib, torch
    os.write(1, b"noise")
    lib.bump(torch.ones(2))
    os._exit(0)

def test_it():
    worker = multiprocessing.get_context("spawn").Process(target=work)
    worker.start()
    worker.join()
    assert worker.exitcode == 0
"""
    words = ("-m", "pytest", "-s", "program.py")
    result = verify(
        program, *words, status=1, env={"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    )
    assert kinds(result) == [("lib::bump", "undeclared-write")]
    assert "noise" in result.stderr and "1 passed" in result.stderr


def test_findings_outlast_a_failure_and_the_text_holds_a_rules_file(verify):
    program = "import lib, sys, torch\nlib.bump(torch.ones(2))\nsys.exit(3)"
    result = verify(program, status=2, options=())
    assert "the program exited with status 3" in result.stderr
    assert result.stdout.startswith(
        "ops.yaml:1: error[undeclared-write]: lib::bump: it writes to x\n"
        "  called at program.py:2\n"
        "  corrected schema:\n"
        "    lib::bump(Tensor(a!) x) -> Tensor\n"
    )
    Path("rules.yaml").write_text(result.stdout[result.stdout.index("version: 1") :])
    listed = gen("list", "--yaml", "ops.yaml", "--rules", "rules.yaml").stdout
    assert "lib::bump_functional" in listed


def test_kernels_may_come_and_go(verify):
    program = """
import gc, lib, torch

x = torch.ones(2)
for remove in (lambda other: other._destroy()), id:
    for key in "Autograd", "AutogradCPU", "CompositeImplicitAutograd":
        other = torch.library.Library("lib", "IMPL")
        other.impl("bump", torch.zeros_like, key)
        assert lib.bump(x).dim() == key.startswith("Autograd")
        remove(other)
        del other
        gc.collect()
        assert lib.bump(x).dim() == 0
"""
    assert kinds(verify(program, status=1)) == [("lib::bump", "undeclared-write")]


def test_a_view_of_one_column_is_no_view_of_the_next(verify):
    Path("ops.yaml").write_text("- func: two::tail(Tensor a, Tensor b) -> Tensor")
    program = """
import torch

library = torch.library.Library("two", "DEF")
library.define("tail(Tensor a, Tensor b) -> Tensor")
library.impl("tail", lambda a, b: b[1:], "CPU")
torch.ops.two.tail(*torch.ones(4, 2).unbind(1))
"""
    (finding,) = json.loads(verify(program, status=1).stdout)
    assert finding["schema"] == "two::tail(Tensor a, Tensor(a) b) -> Tensor(a)"


def test_the_programs_own_startup_file_still_runs(verify):
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text("mark = 7")
    program = "import sitecustomize, sys; assert sitecustomize.mark == 7; sys.exit()"
    result = verify(program, status=0, env={"PYTHONPATH": "site"})
    assert kinds(result) == [("lib::bump", "not-called")]


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["missing.py"], "there is no script missing.py"),
        (["-m", "missing"], "exited with status 1"),
        (["-I", "program.py"], "was not watched"),
    ],
)
def test_a_program_that_cannot_run(verify, words, said):
    assert said in verify("", *words, status=2).stderr


@pytest.mark.slow
@pytest.mark.long
def test_cpp_operators_and_compiled_calls(verify):
    Path("ops.yaml").write_text(f"""
- func: lib::bump(Tensor x) -> Tensor
- func: lib::poke(Tensor x) -> Tensor
- func: lib::twice_(Tensor(a0!) x) -> ()
- func: {torch.ops.c10d.allgather_.default._schema}
""")
    program = """
import lib, torch, torch.distributed as dist

@torch.library.custom_op("lib::poke", mutates_args=())
def poke(x: torch.Tensor) -> torch.Tensor:
    x.data.fill_(9)
    return torch.zeros_like(x)

@torch.library.custom_op("lib::twice_", mutates_args=["x"])
def twice_(x: torch.Tensor) -> None:
    x.mul_(2)

poke.register_fake(torch.empty_like)

@torch.compile(backend="aot_eager", fullgraph=True)
def compiled(x):
    twice_(x)
    return poke(x + 1)

x = torch.ones(2)
compiled(x)
assert x.tolist() == [2, 2]
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
dist.all_gather(gathered := [torch.zeros(2)], x)
assert gathered[0].tolist() == [2, 2]
"""
    found = kinds(verify(program, status=1))
    # The collective writes after it has returned, so that may or may not be seen.
    assert [
        each for each in found if each != ("c10d::allgather_", "undeclared-write")
    ] == [
        ("c10d::allgather_", "undeclared-alias"),
        ("lib::poke", "undeclared-write"),
        ("lib::bump", "not-called"),
    ]
