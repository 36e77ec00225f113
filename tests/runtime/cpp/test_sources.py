"""The text of the C++, and builds that stop before any kernel is compiled."""

import re
from pathlib import Path

import pytest

from gen_functionalization import Config, generate
from gen_functionalization.analysis import analyze
from gen_functionalization.compiler import BuildError, compile_library
from gen_functionalization.config import EmitOptions
from gen_functionalization.diagnostics import Diagnostics, GenerationError
from gen_functionalization.emit import render
from gen_functionalization.reader import installed, read_inputs
from gen_functionalization.resources import include_dir
from harness.command import LIBRARY, NAME, run, snippets


def sources(folder, schemas, **options):
    (folder / "ops.yaml").write_text(schemas)
    generate(Config(yaml=[folder / "ops.yaml"], output=folder, lang=["cpp"], **options))
    return {path.name: path.read_text() for path in folder.glob("*.cpp")}


def records(text):
    return re.findall(r"^(?:FUNCTIONALIZE\(|static const [VT]\w+ )(\w+)", text, re.M)


def test_the_aten_source_is_short(aten_dir):
    assert (aten_dir / f"{NAME}.cpp").read_text().count("\n") <= 15_000


def test_the_manual_shows_a_generated_kernel(aten_dir):
    assert snippets("cpp.md", "cpp")[0] in (aten_dir / f"{NAME}.cpp").read_text()


def test_shards_hold_each_kernel_once(tmp_path):
    files = sources(tmp_path, LIBRARY, shards=3)
    whole = records(files.pop(f"{NAME}.cpp"))
    assert "lib_heads" in whole
    assert sorted(records("".join(files.values()))) == sorted(whole)
    assert sum("install.h" in text for text in files.values()) == 1


def test_a_new_operator_moves_no_other(tmp_path):
    schemas = "".join(f"- func: lib::op{i}(Tensor! x) -> ()\n" for i in range(20))
    before = sources(tmp_path, schemas, shards=4)
    after = sources(
        tmp_path, f"- func: lib::a(Tensor(a) x) -> Tensor(a)\n{schemas}", shards=4
    )
    assert (
        sum(before[name] != after[name] for name in before) == 2
    )  # the whole, and a shard


@pytest.mark.parametrize(
    ("minor", "status", "message"),
    [
        (8, 1, "need PyTorch 2.9 or later"),
        (9, 0, ""),
        (16, 0, ""),
        (17, 0, "newer than 2.16"),
    ],
)
def test_another_torch_is_named_at_compile_time(tmp_path, minor, status, message):
    sources(tmp_path, LIBRARY, shards=2)
    header = tmp_path / "include/torch/csrc/api/include/torch/version.h"
    header.parent.mkdir(parents=True)
    header.write_text(
        f"#define TORCH_VERSION_MAJOR 2\n#define TORCH_VERSION_MINOR {minor}\n"
    )
    command = ("c++", "-std=c++20", "-fsyntax-only", "-I", tmp_path / "include")
    errors = run(*command, tmp_path / f"{NAME}_1.cpp", status=status).stderr
    assert message in errors if message else errors == ""
    assert errors.count("error:") == status


def test_a_template_changes_one_kind_of_kernel(tmp_path):
    template = tmp_path / "templates" / "cpp" / "kernel.cpp.jinja"
    template.parent.mkdir(parents=True)
    template.write_text(
        '{% import "built-in/cpp/kernel.cpp.jinja" as built_in %}'
        "{% macro record(r) %}{{ built_in.record(r) }}{% endmacro %}"
        '{% macro kernel(k) %}{% if k.kind == "view" %}'
        'call.refuse("no {{ k.plan.view }}");'
        "{% else %}{{ built_in.kernel(k) }}{% endif %}{% endmacro %}"
    )
    (text,) = sources(tmp_path, LIBRARY, templates=tmp_path / "templates").values()
    assert 'call.refuse("no lib::heads");' in text
    assert "call.view(" not in text
    assert "call.compute(" in text


def test_a_template_that_is_not_read_is_an_error(tmp_path):
    (tmp_path / "cpp").mkdir()
    (tmp_path / "cpp" / "body.cpp.jinja").write_text("")
    with pytest.raises(GenerationError, match="move it into cpp/kernel"):
        sources(tmp_path, LIBRARY, templates=tmp_path)


def test_imported_headers_refuse_the_kernels_of_another_release(tmp_path):
    text = sources(tmp_path, LIBRARY, shards=2, runtime="import")[f"{NAME}_1.cpp"]
    assert not (tmp_path / f"{NAME}_cpp").exists()
    command = ["c++", "-std=c++20", "-fsyntax-only", tmp_path / "shard.cpp"]
    command += ["-I", include_dir(), "-I", installed.include_dir(installed.torch_dir())]
    (tmp_path / "shard.cpp").write_text(text)
    run(*command)
    (tmp_path / "shard.cpp").write_text(text.replace("Version == ", "Version == -"))
    assert "Generate it again" in run(*command, status=1).stderr


def test_an_unknown_kind_of_kernel_is_an_error(tmp_path):
    (tmp_path / "ops.yaml").write_text(LIBRARY)
    diagnostics = Diagnostics()
    plan = analyze(read_inputs([tmp_path / "ops.yaml"], diagnostics), diagnostics)
    odd = plan._replace(operators=(plan.operators[0]._replace(kernel=Path()),))
    with pytest.raises(TypeError, match="no C\\+\\+ for a PosixPath kernel"):
        render(odd, EmitOptions(languages=("cpp",)))


def test_one_mutation_gets_no_support_for_views_or_aten(tmp_path):
    sources(tmp_path, "- func: lib::bump(Tensor! x) -> ()\n")
    files = list((tmp_path / f"{NAME}_cpp").iterdir())
    text = "".join(path.read_text() for path in files)
    assert len(files) <= 12
    assert "Call::compute(" in text
    for name in ("Call::view(", "Call::set_storage(", "call_refunctionalized"):
        assert name not in text


def test_without_a_compiler(tmp_path, monkeypatch):
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(BuildError, match="no C\\+\\+ compiler was found"):
        compile_library(tmp_path, EmitOptions())


def test_a_failed_build_shows_why_and_keeps_the_old_library(tmp_path, capfd):
    (tmp_path / f"{NAME}.cpp").write_text("int missing();\nint value = missing();\n")
    library = Path(tmp_path, f"lib{NAME}.so")
    library.write_text("old")
    with pytest.raises(BuildError, match="the messages are above"):
        compile_library(tmp_path, EmitOptions())
    assert "missing()" in capfd.readouterr().err
    assert library.read_text() == "old"
