"""Files of backends: operators as keys, and aten's schemas said again."""

from pathlib import Path

import pytest

from gen_functionalization import Config, generate
from gen_functionalization.audit.lists import read_backend
from gen_functionalization.diagnostics import Diagnostics
from harness.reading import Reading

KEYED = """
sigmoid_:
  kernel: sigmoid_forward
  arguments: [values, abs]
add.out:
  kernel: add_forward
  fallback: [mul.Tensor]
embedding:
  supported: [Float]
  transpose: weight
  dtypes:
    chip2:
      values: [Float]
"""
THREE = {"sigmoid_", "add.out", "embedding"}


def names_in(reading):
    declared = (each.schema.name for each in reading.inputs.declarations)
    return {name.local for name in (*declared, *reading.inputs.wanted)}


@pytest.mark.parametrize(
    "text",
    [
        KEYED,
        "version: 2\ntype: gpu\nchips: [size, chip2]\n" + KEYED,
        "backend: X\noperators:" + KEYED.replace("\n", "\n  "),
        "supported:" + KEYED.replace("\n", "\n  "),
        "{sigmoid_: , aten::add.out: , embedding: }",
        "{sigmoid_.default: , add.out: , embedding.default: }",
        "{sigmoid_: a_kernel, add.out: b_kernel, embedding: c_kernel}",
        "{sigmoid_: [sigmoid], add.out: [Float], embedding: [values, indices]}",
        "{sigmoid_: true, add.out: true, embedding: true, relu_: false}",
        "{sigmoid_: {}, add: {add.out: {}}, embedding: {}}",
        "{sigmoid_: {}, official: [add.out], ours: {more: [x], supported: [embedding]}}",
        "{sigmoid_: {}, add.out: {}, ours: {more: [op: embedding]}}",
        "[sigmoid_: {kernel: a}, add.out: b, {embedding: , kernel: c}]",
        "ours: [sigmoid_: {kernel: a}, add.out: b, embedding]",
        # Sections, some of them named as operators are.
        "{view: [sigmoid_], softmax: [add.out, embedding]}",
        "{supported: [sigmoid_, add.out, embedding], dtypes: {values: [F], indices: [L]}}",
        "{pin_memory: true, dropout: 0.1, ours: [sigmoid_, add.out, embedding]}",
    ],
)
def test_operators_as_keys(text):
    reading = Reading(text)
    assert (names_in(reading), reading.problems) == (THREE, [])


def test_a_key_that_aten_lacks_is_named_and_its_options_are_not_read():
    reading = Reading(KEYED + "our_fusion: {uses: [relu]}\nview: {}\nrelu.out: {}")
    assert names_in(reading) == {*THREE, "view", "relu.out"}
    (warning,) = reading.items
    assert (warning.code, warning.position.line) == ("not-in-aten", 13)


def test_a_misspelt_key_is_named():
    reading = Reading(KEYED + "aten.mul.out: {}\n.defaults: {uses: [relu]}")
    assert (names_in(reading), reading.problems) == (
        THREE,
        ["ops.yaml:13:1 likely-slip"],
    )


def test_a_key_with_a_schema_or_a_rule():
    reading = Reading("""
        scale_: {schema: "lib::scale_(Tensor(a!) x) -> ()"}
        lib::fill_: "lib::fill_(Tensor(a!) x) -> ()"
        lib::step(Tensor state) -> ():
          functionalize: {mutates: [state]}
        """)
    assert (names_in(reading), reading.problems) == ({"scale_", "fill_", "step"}, [])
    assert reading.rules["lib::step"].mutates == ("state",)


@pytest.mark.parametrize("text", [KEYED, "supported:" + KEYED.replace("\n", "\n  ")])
def test_audit_reads_keys_too(text):
    Path("backend.yaml").write_text(text)
    backend = read_backend(["backend.yaml"], diagnostics := Diagnostics())
    assert ({name.local for name in backend.kernels}, diagnostics.items) == (THREE, [])


RESTATED = {
    "zero_": "aten::zero_(Tensor(a!) self) -> Tensor(a!)",
    "t_": "aten::t_(Tensor(a!) self) -> Tensor(a!)",
    "relu.out": "relu.out(Tensor self, *, Tensor(a!) out) -> Tensor(a!)",
    "add.Tensor": "add.Tensor(Tensor self, Tensor other, *, Scalar alpha=1) -> Tensor",
    "reshape": "aten::reshape(Tensor(a) self, SymInt[] shape) -> Tensor(a)",
}


def module_for(text):
    Path("ops.yaml").write_text(text)
    config = Config(yaml="ops.yaml", name="kernels", lang="python", runtime="import")
    assert generate(config).diagnostics == ()
    return Path("generated/kernels.py").read_text()


@pytest.mark.parametrize(
    ("heading", "entry"),
    [
        ("", '- schema: "{}"\n  interface: vendorCall(self)\n'),
        ("", "- {}\n"),
        ("ours:\n", '- schema: "{}"\n'),
    ],
)
def test_restated_schemas_give_what_their_names_give(heading, entry):
    by_name = module_for("".join(f"- {name}\n" for name in RESTATED))
    assert (
        module_for(heading + "".join(map(entry.format, RESTATED.values()))) == by_name
    )


def test_atens_facts_hold_beside_a_backends_own():
    declared = Reading(
        """
        - func: t_(Tensor(a!) self) -> Tensor(a!)
          dispatch: {NPU: t_}
        """,
        "- schema: view(Tensor(a) self, int[] shape) -> Tensor(a)",
    ).declared
    assert "inplace_view" in declared["aten::t_"].tags
    assert "CPU" in declared["aten::view"].dispatch
