"""The text of the Python module. `UPDATE_GOLDEN=1` rewrites the golden kernels."""

import os
import subprocess
import sys
from pathlib import Path

import black
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gen_functionalization.analysis import analyze
from gen_functionalization.config import DEFAULT_NAME, EmitOptions
from gen_functionalization.diagnostics import Diagnostics
from gen_functionalization.emit import kernel_text, render
from gen_functionalization.reader import read_inputs

ONE_OF_EACH_KIND = [
    "add_.Tensor",
    "sum.IntList_out",
    "zeros.out",
    "max.dim_max",
    "_foreach_add_.List",
    "copy_",
    "native_batch_norm",
    "polygamma_",
    "_cummax_helper",
    "select.int",
    "split.Tensor",
    "t_",
    "detach",
    "_unsafe_view",
    "narrow",
    "resize_",
    "record_stream",
]


def plan_of(*paths, **options):
    diagnostics = Diagnostics()
    return analyze(read_inputs(paths, diagnostics, **options), diagnostics)


@pytest.mark.parametrize("language", ["python", "cpp"])
def test_golden_kernels(language):
    plan = plan_of(aten=True)
    operators = {op.name.local: op for op in plan.operators}
    texts = [
        kernel_text(plan, operators[n], language, EmitOptions())
        for n in ONE_OF_EACH_KIND
    ]
    text = "\n\n".join(text.strip("\n") for text in texts) + "\n"
    golden = Path(__file__).with_name(f"golden_{language}.txt")
    if os.environ.get("UPDATE_GOLDEN"):
        golden.write_text(text)
    assert text == golden.read_text()


def assert_black_agrees(source):
    assert black.format_str(source, mode=black.Mode()) == source


@pytest.mark.slow
@pytest.mark.long
def test_aten_module_is_as_black_would_have_it(aten_dir):
    assert_black_agrees((aten_dir / f"{DEFAULT_NAME}.py").read_text())


names = st.integers(1, 95).map(lambda length: "n" * length)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(namespace=names, operator=names, argument=names)
def test_names_of_any_length_are_laid_out_as_black_would(
    tmp_path_factory, namespace, operator, argument
):
    path = tmp_path_factory.mktemp("names") / "ops.yaml"
    path.write_text(f"""
- func: {operator}_(Tensor(a!) {argument}, Tensor!? b, *, float {argument}2=1e20) -> (Tensor(a!), Tensor)
- func: {operator}(Tensor(a) {argument}, int[2] k=1, str s="x") -> Tensor(a)
- func: {operator}.hidden(Tensor? {argument}, bool on) -> Tensor
  functionalize: {{mutates: [{argument}], mutates_when: "on"}}
- func: {operator}.short(Tensor(a) {argument}) -> Tensor(a)
  functionalize: {{decomposition: "{argument}.view([1]+[ -1 ])"}}
""")
    plan = plan_of(path, namespace=namespace)
    assert len(plan.operators) == 4
    assert_black_agrees(render(plan, EmitOptions("m", ("python",)))["m.py"])


def test_importing_changes_nothing_and_needs_no_generator(aten_dir):
    script = f"""
import sys, torch
sys.modules["gen_functionalization"] = sys.modules["jinja2"] = None
state = lambda: (
    torch._C._dispatch_get_all_op_names(),
    torch._C._dispatch_dump("aten::add_.Tensor"),
)
before = state()
import {DEFAULT_NAME} as module
assert state() == before
print(module.functionalize(lambda x: x.add_(1))(torch.ones(1)).item())
"""
    result = subprocess.run(
        [sys.executable, "-c", script], cwd=aten_dir, capture_output=True, text=True
    )
    assert (result.stdout, result.stderr) == ("2.0\n", "")
