"""Files as people save them give the same output; wrong ones name the place."""

import resource
from pathlib import Path

import pytest

from harness.command import LIBRARY, contents, gen

REWORDED = """\
%YAML 1.1
---
# Caf\u00e9 operators, in another order.
- &common
  func: 'pure(Tensor x) -> Tensor'
  variants: function
- <<: *common
  func: >
    heads(Tensor(a) x,
          int count)
    -> Tensor(a)
...
---
custom:
  - func: "norm( Tensor ! out,Tensor x,
      str mode=\\"rms\\")->()"   # why not
  - func: |
      scale_(Tensor(a!) x,
      \tfloat factor = 2.0) -> (Tensor(a!))
  - pure(Tensor x) -> Tensor
"""

SAVED = {
    "bom": LIBRARY.encode("utf-8-sig"),
    "utf-16": LIBRARY.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be without a mark": LIBRARY.encode("utf-16-be"),
    "utf-32": LIBRARY.encode("utf-32"),
    "crlf": LIBRARY.replace("\n", "\r\n").encode(),
    "cr": LIBRARY.replace("\n", "\r").encode(),
    "joined": LIBRARY.encode("utf-8-sig") * 2,
    "reworded": REWORDED.encode(),
}


def test_spelling_folder_locale_and_hash_seed_do_not_show():
    gen("--yaml", "ops.yaml", "--shards", 2)
    expected = contents("generated")
    assert not any(str(Path.cwd()).encode() in data for data in expected.values())
    for seed, (name, data) in enumerate(SAVED.items()):
        folder = Path(f"d\u00e9j\u00e0 {name}")
        folder.mkdir()
        (folder / "op\u00e9s.yml").write_bytes(data)
        words = (
            "--yaml",
            folder / "op\u00e9s.yml",
            "--namespace",
            "lib",
            "--shards",
            2,
        )
        env = {"PYTHONHASHSEED": str(seed), "LC_ALL": "C", "PYTHONUTF8": str(seed % 2)}
        assert gen(*words, "-o", folder / "out", env=env).stderr == ""
        assert contents(folder / "out") == expected, name


def test_a_schema_file_may_be_a_pipe():
    assert "lib::heads" in gen("list", "--yaml", "/dev/stdin", input=LIBRARY).stdout


GOOD = b"- func: lib::f(Tensor x) -> Tensor\n"
WRONG = [
    (GOOD + b"\tvariants: function\n", "2:1: error[yaml-syntax]: YAML allows no tab"),
    (GOOD + b"  func: lib::g(int x) -> int\n", "2:3: error[duplicate-key]"),
    (GOOD + b"- func: lib::f(int x) -> int\n", "2:9: error[clashing-duplicate]"),
    (b"- func: >\n    f(Tensor x,\n      Tensr y) -> ()", "3:7: error[unknown-type]"),
    (b"- func: 'f(int class) -> ()'", "1:16: error[reserved-name]"),
    (b"- func: f(Tensor x) -> Tensor(a)", "1:24: error[dangling-alias]"),
    (b"# nothing yet\n", "1:1: error[no-operators]"),
    (b"name: some other file\n", "1:1: error[no-operators]"),
    (b"just words", "1:1: error[bad-layout]"),
    (b"version: 1\nrules: []", "1:1: error[bad-layout]: this is a rules file"),
    (GOOD + b"# caf\xe9\n", "2:6: error[encoding]"),
    (GOOD + b"# \x1b[31m\n", "2:3: error[yaml-syntax]"),
    (GOOD + b"- func: 'f(\n\n", "2:9: error[yaml-syntax]"),
    (GOOD + b"  tags:\xc2\xa0core\n", "2:8: error[yaml-syntax]: YAML does not take"),
    (b"- &a [*a]", "1:7: error[yaml-syntax]"),
]


def test_wrong_files_name_the_place_and_leave_the_output_whole(ops):
    gen("--yaml", ops)
    earlier = contents("generated")
    for data, report in WRONG:
        ops.write_bytes(data)
        result = gen("--yaml", "ops.yaml", status=2)
        assert result.stderr.startswith(f"ops.yaml:{report}")
        assert result.stdout == ""
        assert "\x1b" not in result.stderr
    assert contents("generated") == earlier


LAUGHS = "l0: &l0 [x, x]\n" + "".join(
    f"l{n + 1}: &l{n + 1} [{', '.join([f'*l{n}'] * 9)}]\n" for n in range(30)
)
MERGES = "m0: &m0 {a: b}\n" + "".join(
    f"m{n + 1}: &m{n + 1} {{<<: [*m{n}, *m{n}]}}\n" for n in range(60)
)
EXCESSIVE = {
    "size": lambda: "# padding\n" * 2_000_000,
    "flow nesting": lambda: "[" * 1_000_000,
    "block nesting": lambda: "- " * 100_000 + "x",
    "aliases": lambda: LAUGHS,
    "merges": lambda: MERGES,
    "aliased text": lambda: f"- &a {{func: {'x' * 60_000}}}\n" + "- *a\n" * 100_000,
    "nodes": lambda: "a: [" + "x," * 5_000_000 + "]",
    "schema": lambda: f"- func: f({'int x, ' * 100_000}) -> ()",
    "errors": lambda: "- (\n" * 400_000,
}


@pytest.mark.parametrize("kind", EXCESSIVE)
def test_limits_hold_under_a_memory_cap(ops, kind):
    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (512 << 20, 512 << 20))

    ops.write_text(EXCESSIVE[kind]())
    errors = gen("--yaml", "ops.yaml", status=2, preexec_fn=cap).stderr
    assert any(
        line.startswith("ops.yaml:") and "-limit]" in line
        for line in errors.splitlines()
    )
    assert len(errors) < 1_000_000


def test_an_endless_file_is_refused():
    assert "file-limit" in gen("--yaml", "/dev/zero", status=2).stderr


@pytest.mark.parametrize(
    "words", ["--yaml loop", "-o loop", "-o loop/below --check", "--stamp loop/stamp"]
)
def test_a_loop_of_symbolic_links(words):
    Path("loop").symlink_to("loop")
    errors = gen("--yaml", "ops.yaml", *words.split(), status=2).stderr
    assert "loop" in errors
