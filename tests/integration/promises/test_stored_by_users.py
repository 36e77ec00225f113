"""What users stored with an earlier release opens in this one."""

import importlib
import shutil
import sys
from pathlib import Path

import pytest
import torch

from gen_functionalization import Config, generate
from harness.command import contents
from harness.isolation import isolated
from harness.tensors import difference

RELEASED = Path(__file__).with_name("released")
NAME = "stored_kernels"


def generate_into(folder, **options):
    inputs = {"yaml": [RELEASED / "ops.yaml"], "rules": [RELEASED / "rules.yaml"]}
    generate(Config(**inputs, name=NAME, output=folder, **options))
    return folder


@pytest.fixture
def released_output(tmp_path):
    shutil.unpack_archive(RELEASED / "output.tar.xz", tmp_path / "released")
    return tmp_path / "released"


def difference_from_eager(folder, run):
    """`run(module, program)` gives the program as some stack runs it."""

    def child():
        sys.path += [str(RELEASED), str(folder)]
        stored = importlib.import_module("stored_ops")
        results = []
        program = stored.Program()
        for candidate in run(importlib.import_module(NAME), program), program:
            inputs = stored.make_inputs()
            results.append((candidate(*inputs), inputs))
        return difference(*results)

    return isolated(child)


def test_its_output_folder_becomes_a_fresh_one(released_output, tmp_path):
    generate_into(released_output)
    fresh = generate_into(tmp_path / "fresh")
    assert contents(released_output) == contents(fresh)
    assert len([*released_output.rglob("*")]) == len([*fresh.rglob("*")])


def test_its_module_joins_the_pass(released_output, aten_module, remove):
    def run(module, program):
        return aten_module.functionalize(program, remove=remove, libraries=[module])

    assert difference_from_eager(released_output, run) is None


@pytest.mark.skipif(
    torch.__version__ < "2.13", reason="PyTorch loads no program from a later PyTorch"
)
@pytest.mark.parametrize("options", [{}, {"export_variants": False}])
def test_its_saved_program_loads(tmp_path, options):
    def run(module, program):
        module.register(**options)
        return torch.export.load(RELEASED / "program.pt2").module()

    assert difference_from_eager(generate_into(tmp_path), run) is None


@pytest.fixture(params=["*", "module.*", "kernel.*"])
def python_templates(request, tmp_path):
    """A user may have copied all of them, or one."""
    folder = tmp_path / "templates" / "python"
    folder.mkdir(parents=True)
    for path in (RELEASED / "templates" / "python").glob(request.param):
        shutil.copy(path, folder)
    return folder.parent


def test_its_python_templates_serve_register(python_templates, tmp_path):
    def run(module, program):
        module.register()
        return torch.func.functionalize(program)

    folder = generate_into(tmp_path / "out", templates=python_templates)
    assert difference_from_eager(folder, run) is None


def test_its_python_templates_serve_the_pass(python_templates, tmp_path):
    def run(module, program):
        module.refunctionalize("CPU", ["pixel_shuffle"]).undo()
        pure = module.functionalize(program, remove="mutations_and_views")
        return module.add_back_views(pure)

    ops = ["stored::*", "aten::select*", "aten::slice*", "aten::pixel_shuffle"]
    folder = generate_into(
        tmp_path / "out", templates=python_templates, aten=True, ops=ops
    )
    assert difference_from_eager(folder, run) is None
