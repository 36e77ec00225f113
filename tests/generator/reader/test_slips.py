"""A slip is understood or reported at its line. Other projects' words pass in silence."""

from pathlib import Path
from textwrap import dedent

import pytest

from gen_functionalization.audit.lists import read_backend
from gen_functionalization.diagnostics import Diagnostics, format_diagnostics
from harness.reading import Reading

ENTRY = "- func: n::f_(Tensor(a!) x, Tensor y) -> Tensor(a!)\n"
IMPLICIT = "CompositeImplicitAutograd"


def slips(items):
    assert {(item.severity, item.code) for item in items} <= {
        ("warning", "likely-slip")
    }
    return [(item.position.line, item.remedy) for item in items]


@pytest.mark.parametrize(
    ("lines", "hint"),
    [
        ("Mutates: [y]", "`mutates:`"),
        ("mutates_args: [y]", "`mutates:`"),
        ("mutate: y", "`mutates:`"),
        ("mutates-when: flag", "`mutates_when:`"),
        ("rules: {mutates: [y]}", "`functionalize:`"),
        ("fnuctionalize: {mutates: [y]}", "`functionalize:`"),
        ("functionalise: true", "`functionalize:`"),
        ("tag: inplace_view", "`tags:`"),
        ("TAGS: inplace_view", "`tags:`"),
        ("Dispatch: {CPU: f}", "`dispatch:`"),
        ("auto_gen: f", "`autogen:`"),
        ("structured_delgate: f.out", "`structured_delegate:`"),
        ("tags: [core, inplace_veiw]", "`inplace_view`"),
        ("tags: in-place-view", "`inplace_view`"),
        ("tags: inplace view", "`inplace_view`"),
        ("ags: pointwise", "`tags:`"),
        ("tags: Pointwise", "`pointwise`"),
        ("tags:\n    -inplace_view", "space"),
        ("dispatch:\n    CompositeImplictAutograd: f", IMPLICIT),
        ("dispatch:\n    CPU, composite_implicit: f", IMPLICIT),
        ("dispatch:\n    CompositeExplictAutograd: f", "CompositeExplicitAutograd"),
        (f"dispatch:\n  {IMPLICIT}: f", "`dispatch:`"),
        ("dispatch:\n  SparseCPU, CUDA: f", "`dispatch:`"),
        ("dispatch:\n    CPU: f\n    tags: inplace_view", "indentation"),
        ("dispatch:\n    CPU: f\n    functionalize: {skip: true}", "indentation"),
        ("functionalize:\n  functional: n::g", "`functionalize:`"),
        ("functionalize:\n    mutates: [y]\n  dtype: sme", "`functionalize:`"),
        ("skip: true", "`functionalize:`"),
        ("inplace_view: true", "`functionalize:`"),
        ("kernels:\n  - name: f\n    functionalize: {skip: true}", "indentation"),
        ("-func: n::g(Tensor x) -> Tensor", "space"),
        ("functionalize: {skip: flase}", "`false`"),
        ("functionalize: {refunctionalize: [xla]}", "`XLA`"),
    ],
)
def test_a_slip_in_an_entry(lines, hint):
    reading = Reading(f"{ENTRY}  {lines}\n")
    ((line, remedy),) = slips(reading.items)
    assert (line, hint in remedy) == (2 + lines.count("\n"), True)
    assert list(reading.declared) == ["n::f_"]


@pytest.mark.parametrize(
    ("lines", "hint"),
    [
        ("ours:\n  - fucn: n::g(Tensor x) -> Tensor", "`func:` for `fucn:`"),
        ("ours:\n  - function: n::g(Tensor x) -> Tensor", "`func:` for `function:`"),
        ("ours:\n  - Op: n::g", "`op:`"),
        ("ours:\n  - op:n::g", "space"),
        ("ours: {func: 'n::g(Tensor x) -> Tensor'}", "`- func:`"),
        ("ours:\n  -func: n::g(Tensor x) -> Tensor", "space"),
        ("supported: -add_ -mul_", "space"),
        ("supported: add_", "`- `"),
        ("Unsupported: [n::f_]", "`unsupported:`"),
        ("mutates: [y]", "`functionalize:`"),
        ("tags: inplace_view", "`func:`"),
        (f"{IMPLICIT}: f", "`dispatch:`"),
    ],
)
def test_a_slip_among_sections(lines, hint):
    reading = Reading(f"custom:\n{ENTRY}{lines}\n")
    ((line, remedy),) = slips(reading.items)
    assert (line, hint in remedy) == (3 + lines.count("\n"), True)


def test_tags_and_dispatch_keys_as_code_spells_them():
    reading = Reading(f"""
        - func: n::f_(Tensor(a!) x) -> Tensor(a!)
          tags: [torch.Tag.inplace_view, "at::Tag::core"]
          dispatch: {{DispatchKey.{IMPLICIT}: f}}
        """)
    (entry,) = reading.declared.values()
    assert (entry.tags, entry.dispatch) == ({"inplace_view", "core"}, {IMPLICIT})
    assert reading.problems == []


def test_other_projects_words_pass():
    reading = Reading("""
        backend: NPU
        autograd: true
        dtype: float32
        layout: NCHW
        CPU: [n::f]
        view: [n::f]
        custom:
          - func: n::f(Tensor x) -> Tensor
            function: f_kernel
            function_name: f
            namespace: edge
            inherits: aten::f
            op_api: all_version
            dtype: [float32, int8]
            layout: ND
            structured: true
            inplace: false
            task: vision
            type_constraint: [{self: T0, dtype: T1, layout: T2}]
            tags: [inplace, view_copy, out, more, ours]
            dispatch: {NPU: f, CompositeExplicitAutograd: f, ZeroTensor: f}
        """)
    assert (reading.problems, list(reading.declared)) == ([], ["n::f"])


def test_entries_that_only_name_an_aten_operator():
    reading = Reading(
        """
        aten:
          - func: cat.out
            structured: True
            dispatch: PrivateUse1, SparsePrivateUse1
          - func: aten::_softmax
            namespace: edge
        more: [relu_, abs_, rleu]
        custom:
          - schema: "f(Tensor x) -> Tensor"
            dispatch: PrivateUse1
        """,
        namespace="n",
    )
    names = {"aten::cat.out", "aten::_softmax", "aten::relu_", "aten::abs_", "n::f"}
    assert set(reading.declared) == names
    assert "CPU" in reading.declared["aten::cat.out"].dispatch
    assert reading.declared["n::f"].dispatch == {"PrivateUse1"}
    assert reading.problems == ["ops.yaml:7:21 not-in-aten"]


SCHEMA = "f(Tensor! x) -> ()"


@pytest.mark.parametrize(
    ("text", "hint"),
    [
        (f'- func: m.def("{SCHEMA}");', f"`- func: {SCHEMA}`"),
        ('- ops.def("f(Tensor! x) "\n    "-> ()", &f);', f"`- func: {SCHEMA}`"),
        (f"lib.define('{SCHEMA}')", f"`- func: {SCHEMA}`"),
        (f'- m.def(TORCH_SELECTIVE_SCHEMA("{SCHEMA}"));', f"`- func: {SCHEMA}`"),
        (f'{ENTRY}m.def("{SCHEMA}");\n', f"`- func: {SCHEMA}`"),
        (f"- function: {SCHEMA}", "`func:` for `function:`"),
        (f"- func:{SCHEMA}", "space after `func:`"),
        (f"{ENTRY}- functionalize: {{skip: true}}", "remove the `- `"),
        ("supported:\n  - n::f\n  -add_\n", "space after `-`"),
        ("supported:\n- n::f\n  -add_\n", "space after each `-`"),
    ],
)
def test_an_error_says_what_was_done(text, hint):
    (error,) = [item for item in Reading(text).items if item.code != "unknown-operator"]
    assert (error.severity, hint in error.remedy) == ("error", True)


def backend_from(text):
    Path("backend.yaml").write_text(dedent(text).lstrip())
    diagnostics = Diagnostics()
    backend = read_backend(["backend.yaml"], diagnostics)
    return [name.local for name in backend.kernels], slips(diagnostics.items)


def test_audit_reads_sections_that_name_atens_operators():
    assert backend_from("""
        cpp_namespace: ours
        aten:
          - func: cat.out
          - relu
        linalg:
          - func: aten::mm
        vision:
          - func: nms(Tensor boxes) -> Tensor
        tocpu: [sort]
        unsupported:
          - func: topk
        """) == (["cat.out", "relu", "mm"], [])


@pytest.mark.parametrize(
    ("line", "meant"),
    [
        ("suported: [abs]", "`supported:`"),
        ("supported_ops: [abs]", "`supported:`"),
        ("full-codegen: [abs]", "`full_codegen:`"),
        ("Autograd: [abs]", "`autograd:`"),
        ("backnd: XLA", "`backend:`"),
        ("backend: xla", "`XLA`"),
    ],
)
def test_a_slip_in_the_file_that_audit_reads(line, meant):
    found = backend_from(f"official: [relu]\n{line}")
    assert found == (["relu"], [(2, f"did you mean {meant}?")])


@pytest.mark.parametrize(("style", "lines"), [("text", 4), ("github", 1)])
def test_the_files_text_starts_no_line_of_a_report(style, lines):
    reading = Reading(ENTRY + r'  functionalize: {"a\n::error::b\Lc\e": 1}')
    diagnostics = Diagnostics()
    diagnostics.items = reading.items
    text = format_diagnostics(diagnostics, style)
    assert r"`a\n::error::b\u2028c\x1b`" in text
    assert len(text.replace("%0Ahelp", "").replace("%0A", "\n").splitlines()) == lines
