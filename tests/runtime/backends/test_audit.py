"""`audit`, through the installed command."""

import json

import pytest

from harness.command import gen, python

BACKEND = """\
backend: Lazy
cpp_namespace: torch::lazy
full_codegen: [add.Tensor, select_copy.int, stack]
ir_gen: [repeat]
supported:
  - pixel_shuffle
  - celu_
  - alias
  - fill_.Scalar
  - copy_
  - lift_fresh
symint: [rot90]
autograd:
  - native_group_norm
"""


@pytest.fixture(scope="module")
def backend(tmp_path_factory):
    path = tmp_path_factory.mktemp("audit") / "backend.yaml"
    path.write_text(BACKEND)
    return path


def audit(backend, *words, status=1):
    result = gen(
        "audit", "--backend", backend, "--format", "json", *words, status=status
    )
    return {
        f["name"].removeprefix("aten::"): f
        for f in json.loads(result.stdout)["findings"]
    }


@pytest.fixture(scope="module")
def findings(backend):
    return audit(backend)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("repeat", "leak"),
        ("rot90", "leak"),
        ("stack", None),
        ("native_group_norm", None),
        ("pixel_shuffle", "faulty"),
        ("view_copy", "missing"),
        ("select_copy.int", None),
        ("select_scatter", "missing"),
        ("as_strided_scatter", "missing"),
        ("values_copy", None),
        ("celu", "missing"),
        ("fill.Scalar", "missing"),
        ("add.Tensor", None),
        ("celu_", "unreachable"),
        ("alias", "unreachable"),
        ("fill_.Scalar", "reached_by_leak"),
        ("copy_", None),
        ("lift_fresh", None),
    ],
)
def test_kind_of_finding(findings, name, kind):
    assert findings.get(name, {}).get("kind") == kind


def test_findings_name_the_calls_and_the_line(backend, findings):
    assert findings["pixel_unshuffle"]["through"] == ["aten::permute", "aten::view"]
    assert "aten::ones" in findings["fill_.Scalar"]["through"]
    assert findings["celu_"]["source"] == f"{backend}:7:5"


def test_refunctionalized_leaves_only_what_that_cannot_mend(backend):
    findings = audit(backend, "--refunctionalized")
    assert not {"leak", "faulty"} & {f["kind"] for f in findings.values()}
    assert findings["clamp_min"]["reason"].endswith("_euclidean_dist calls it")
    assert findings["fill_.Scalar"]["through"] == ["aten::fill.Scalar"]


def test_other_backends_reach_a_kernel_until_its_functional_form_exists(tmp_path):
    path = tmp_path / "list.yaml"
    path.write_text(
        "- op: add.out\n- func: mul.out(Tensor x) -> Tensor\n- mul.Tensor\n"
    )
    findings = audit(path)
    assert findings["add.out"]["through"] == ["aten::add.Tensor"]
    assert findings["mul.out"]["kind"] == "unreachable"


def test_text_has_every_finding(backend, findings):
    text = gen("audit", "--backend", backend, status=1).stdout
    assert all(f"  aten::{name} " in text for name in findings)
    assert text.endswith(f"\n{len(findings)} findings\n")


def test_accepting(backend, findings, tmp_path):
    known = tmp_path / "known.yaml"
    text = gen("audit", "--backend", backend, "--format", "accept").stdout
    known.write_text(text)
    result = gen("audit", "--backend", backend, "--accept", known)
    assert result.stdout == f"0 findings, {len(findings)} accepted\n"

    known.write_text("- 'rand*'\n- stack\n")
    result = gen("audit", "--backend", backend, "--accept", known, status=1)
    assert "aten::randn " not in result.stdout
    assert "aten::repeat " in result.stdout
    assert "known.yaml:2:3: warning[unused-accept]" in result.stderr


def test_unknown_operators_cost_one_warning(tmp_path):
    path = tmp_path / "old.yaml"
    path.write_text("supported: [add.Tensor, ad.Tensor, gone]\n")
    errors = gen("audit", "--backend", path, status=1).stderr
    assert errors.count("warning[not-in-aten]") == 1
    assert "ad.Tensor, gone" in errors


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("supported: add\n", "1:12: error[bad-layout]"),
        ("supported:\n  - [add]\n", "2:5: error[bad-entry]"),
        ("supported:\n  - a b\n", "2:5: error[bad-entry]"),
        ("supported: [add\n", "error[yaml-syntax]"),
        ("backend: XLA\n", "error[no-operators]"),
        (None, "error[unreadable]"),
    ],
)
def test_bad_list(tmp_path, text, expected):
    path = tmp_path / "bad.yaml"
    if text is not None:
        path.write_text(text)
    result = gen("audit", "--backend", path, status=2)
    assert expected in result.stderr
    assert result.stdout == ""


def test_does_not_import_torch(backend):
    script = (
        "import sys; from gen_functionalization.cli import main;"
        "main(['audit', '--backend', sys.argv[1]]); print('torch' in sys.modules)"
    )
    assert python("-c", script, backend).stdout.endswith("False\n")
