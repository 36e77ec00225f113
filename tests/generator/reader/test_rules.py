import pytest

from gen_functionalization.reader.declarations import Rule
from gen_functionalization.schema.model import Name
from harness.reading import Reading

OPS = """
    - func: lib::view(Tensor(a) x) -> Tensor(a)
      functionalize:
        inverse: unview
    - func: lib::unview(Tensor base, Tensor x) -> Tensor
    - func: lib::step(Tensor x, Tensor y) -> Tensor
    """


def test_rows_and_inline_rules_merge():
    rules = """
        version: 1
        rules:
          - ops: [lib::view, step]
            layout: contiguous
          - op: step.default
            mutates: x
            resizes: no
            skip: true
        """
    reading = Reading(OPS, rules=rules, namespace="lib")
    assert reading.problems == []
    assert reading.rules == {
        "lib::view": Rule(inverse=Name("lib", "unview"), layout="contiguous"),
        "lib::step": Rule(
            layout="contiguous", mutates=("x",), resizes=False, skip="a rule skips it"
        ),
    }
    assert reading.inputs.context == ()


def test_a_users_rule_overrides_a_builtin_one():
    reading = Reading("- op: select.int", rules="- {op: select.int, inverse: elements}")
    assert (reading.rules["aten::select.int"].inverse, reading.items) == (
        "elements",
        [],
    )


def test_a_rule_that_names_an_aten_operator_brings_aten_in():
    reading = Reading("""
        - func: lib::row(Tensor(a) x, int dim, SymInt index) -> Tensor(a)
          functionalize: {inverse: select_scatter}
        """)
    scatter = Name("aten", "select_scatter")
    assert reading.rules["lib::row"].inverse == scatter
    assert scatter in {each.schema.name for each in reading.inputs.context}


@pytest.mark.parametrize(
    ("row", "problem", "remedy"),
    [
        ("op: lib::step, mutate: [x]", "1:19 bad-rule", "`mutates`"),
        ("op: lib::step, dtype: casts", "1:26 bad-rule", "`cast`"),
        ("op: lib::step, resizes: maybe", "1:28 bad-rule", "true or false"),
        ("op: lib::step, functional: [a]", "1:31 bad-rule", "give it a value"),
        ("op: lib::step, inverse: identiy", "1:8 bad-rule", "`identity`"),
        ("op: lib::view, inverse: reshape", "1:8 bad-rule", "keep one"),
    ],
)
def test_a_faulty_rule_takes_its_operator_out(row, problem, remedy):
    reading = Reading(OPS, rules=f"- {{{row}}}")
    assert reading.problems == [f"rules.yaml:{problem}"]
    assert remedy in reading.items[0].remedy
    assert len(reading.declared) == 2


@pytest.mark.parametrize(
    ("rules", "problem", "remedy"),
    [
        ("- {op: lib::stpe, skip: x}", "1:8 unknown-operator", "`lib::step`"),
        ("- {op: step, skip: x}", "1:8 unknown-operator", "`lib::step`"),
        ("- {skip: x}", "1:3 bad-layout", "`op:`"),
        ("version: 2\nrules: []", "1:10 bad-layout", "upgrade"),
        (" ", "1:1 empty-file", "`rules: []`"),
        ("rule: []", "1:1 bad-layout", "`rules`"),
    ],
)
def test_faulty_rules_files(rules, problem, remedy):
    reading = Reading(OPS, rules=rules)
    assert reading.problems == [f"rules.yaml:{problem}"]
    assert remedy in reading.items[0].remedy


def test_a_rule_for_a_faulty_entry_adds_no_error():
    reading = Reading("- func: n::f(Tensr x) -> int", rules="- {op: n::f, skip: x}")
    assert reading.problems == ["ops.yaml:1:14 unknown-type"]
