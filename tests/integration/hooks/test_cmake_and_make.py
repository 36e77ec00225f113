import sys
from pathlib import Path

import pytest

from harness.command import LIBRARY, gen, python, run, times, touched


def configure(*options, **expected):
    folder = gen("path", "cmake").stdout.strip()
    words = ("cmake", "-B", "build", f"-DGenFunctionalization_DIR={folder}", *options)
    return run(*words, **expected)


def append(path, text):
    with open(path, "a") as file:
        file.write(text)


# It uses no symbol of the library, and defines its operator after that has loaded.
PROGRAM = """
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

TORCH_LIBRARY_FRAGMENT(cache, m) {
  m.def("scale_(Tensor(a!) x, float factor) -> Tensor(a!)");
}

int main() {
  return c10::Dispatcher::singleton().findSchema({"cache::scale_functional", ""}) ? 0 : 1;
}
"""
LINK_THE_PROGRAM = """
add_executable(program program.cpp)
target_compile_features(program PRIVATE cxx_std_20)
target_link_libraries(program PRIVATE cache_kernels)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "runtime", ["embed", pytest.param("import", marks=pytest.mark.long)]
)
def test_cmake_example(enter_example, runtime):
    enter_example("cmake", "my pr\u00f6ject=1")
    project = Path("CMakeLists.txt")
    project.write_text(project.read_text().replace("YAML", f"RUNTIME {runtime} YAML"))
    Path("program.cpp").write_text(PROGRAM)
    append("CMakeLists.txt", LINK_THE_PROGRAM)
    configure("-GNinja", "-DCMAKE_EXE_LINKER_FLAGS=-Wl,--as-needed")
    run("cmake", "--build", "build", "-j1")
    run("build/program")
    printed = python("demo.py").stdout
    assert "cache.write_row_functional" in printed
    assert printed.endswith("[[0.0, 0.0, 0.0], [2.0, 2.0, 2.0]]\n")
    assert "no work to do" in run("cmake", "--build", "build").stdout

    before = times("build", "*.o")
    Path("ops.yaml").write_text(Path("ops.yaml").read_text().replace("factor", "gain"))
    run("cmake", "--build", "build")
    assert len(before) == 3
    assert Path("build/generated/cache_kernels_cpp").exists() == (runtime == "embed")
    assert len(touched("build", before, "*.o")) == 1


@pytest.mark.parametrize("generator", ["Ninja", "Unix Makefiles"])
def test_cmake_regenerates_for_rules_and_templates(generator):
    Path("CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.20)\nproject(p NONE)\n"
        "find_package(GenFunctionalization CONFIG REQUIRED)\n"
        'gen_functionalization(kernels YAML ops.yaml RULES "my rules.yaml"\n'
        '  TEMPLATES templates OPS "lib::*" OUT_VAR sources)\n'
        'message(STATUS "sources: ${sources}")\n'
    )
    Path("ops.yaml").write_text(LIBRARY)
    Path("my rules.yaml").write_text("rules:\n")
    Path("templates/python").mkdir(parents=True)
    wrong = configure("-G", generator, "-DGenFunctionalization_PYTHON=absent", status=1)
    assert "No Python with gen-functionalization" in wrong.stderr
    printed = configure(f"-DGenFunctionalization_PYTHON={sys.executable}").stdout
    assert f"sources: {Path.cwd()}/build/generated/kernels.cpp\n" in printed

    def build():
        return "Generating" in run("cmake", "--build", "build").stdout

    module = Path("build/generated/kernels.py")
    assert (build(), build()) == (True, False)
    append("ops.yaml", "# A comment changes no output, and is looked at once.\n")
    assert (build(), build()) == (True, False)
    append("my rules.yaml", "  - {op: lib::norm, skip: true}\n")
    assert (build(), "lib::norm(" in module.read_text()) == (True, False)
    override = '{% include "built-in/python/module.py.jinja" %}\nOURS = 1\n'
    Path("templates/python/module.py.jinja").write_text(override)
    assert (build(), "OURS = 1" in module.read_text()) == (True, True)
    append("templates/python/module.py.jinja", "OURS = 2\n")
    assert (build(), "OURS = 2" in module.read_text(), build()) == (True, True, False)


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize("runtime", ["embed", "import"])
def test_make_example(enter_example, runtime):
    enter_example("make")
    make = ("make", f"PYTHON={sys.executable}", "CXXFLAGS=-O0", f"RUNTIME={runtime}")
    run(*make)
    assert python("demo.py").stdout == "[6, 2]\n"
    before = times("build")
    run(*make)
    assert touched("build", before) == []
    append("ops.yaml", "# A comment changes no output.\n")
    run(*make)
    assert touched("build", before) == ["generated.stamp", "generated.stamp.d"]
    Path("build/generated/counting.py").unlink()
    run(*make)
    assert Path("build/generated/counting.py").exists()
    append("ops.yaml", "- func: broken(")
    assert "ops.yaml:3:16: error" in run(*make, status=2).stderr


@pytest.mark.parametrize("tool", ["make", "ninja"])
def test_a_depfile_with_awkward_paths(tool):
    schemas = Path("my ops #1 $x a=b 5% \u00e9.yaml")
    schemas.write_text(LIBRARY)
    Path("generate").write_text(
        f"gen-functionalization --yaml '{schemas}' --stamp stamp --depfile stamp.d"
    )
    Path("Makefile").write_text("stamp:\n\tsh generate\n-include stamp.d\n")
    Path("build.ninja").write_text(
        "rule r\n  command = sh generate\n  depfile = stamp.d\nbuild stamp: r\n"
    )
    assert "4 operators" in run(tool).stdout
    assert "operators" not in run(tool).stdout
    append(schemas, "- func: lib::more(Tensor x) -> Tensor\n")
    assert "5 operators" in run(tool).stdout


@pytest.mark.parametrize("sign", ";|*")
def test_a_depfile_refuses_by_name_what_no_escape_serves(sign, monkeypatch):
    folder = Path(f"a{sign}b")
    folder.mkdir()
    (folder / "ops.yaml").write_text(LIBRARY)
    words = ("--stamp", "stamp", "--depfile", "stamp.d")
    errors = gen("--yaml", folder / "ops.yaml", *words, status=2).stderr
    assert f"{folder}/ops.yaml: Make or ninja would misread its `{sign}`" in errors
    assert not Path("generated").exists()
    monkeypatch.chdir(folder)
    gen("--yaml", "ops.yaml", *words)
    assert Path("stamp.d").read_text().startswith("stamp: \\\n  ops.yaml \\\n")


def test_without_a_stamp_the_outputs_are_the_depfiles_targets():
    Path("ops.yaml").write_text("- op: add.out")
    gen("--yaml", "ops.yaml", "--depfile", "ops.d")
    targets, _, needed = Path("ops.d").read_text().partition(":")
    assert targets.split() == gen("--yaml", "ops.yaml", "--list-outputs").stdout.split()
    names = {Path(word).name for word in needed.split()}
    assert {"ops.yaml", "native_functions.yaml", "aten_rules.yaml", "api.py"} <= names
    assert "module.py.jinja" in names
