"""The layouts of schema files, and how entries stand to the installed aten."""

import yaml

from gen_functionalization.reader import tree
from gen_functionalization.reader.installed import aten_yaml_path
from gen_functionalization.schema.model import Name
from harness.reading import Reading


def test_entries_keep_their_facts_and_other_projects_keys_pass():
    reading = Reading(
        """
        - func: f(Tensor x) -> Tensor
          kernels: [{arg_meta: null, kernel_name: "a::b"}]
          dispatch:
            CPU, CUDA: f
            Meta: f_meta
          autogen: f.out, other::g
          tags: [core, pointwise]
        - other::h(Tensor x) -> Tensor
        """,
        namespace="lib",
    )
    assert reading.problems == []
    assert list(reading.declared) == ["lib::f", "other::h"]
    f = reading.declared["lib::f"]
    assert (f.dispatch, f.tags) == ({"CPU", "CUDA", "Meta"}, {"core", "pointwise"})
    assert f.autogen == (Name("lib", "f", "out"), Name("other", "g"))
    assert str(f.position) == "ops.yaml:1:9"
    assert (reading.inputs.context, reading.rules) == ((), {})


def test_a_backends_sections():
    reading = Reading("""
        backend: Lazy
        all_version: [v2.1, latest]
        official:
          - func: relu_(Tensor(a!) self) -> Tensor(a!)
        supported: [add.out, relu.out]
        symint: [add.out, lib::f]
        our_own:
          heading: [mul.Tensor]
        custom:
          - func: lib::f(Tensor x) -> Tensor
        unsupported: [sub.out]
        non_native:
          - func: expand(Tensor input, int[] size, bool is_scalar) -> Tensor
        """)
    assert reading.problems == []
    names = {"aten::relu_", "aten::add.out", "aten::mul.Tensor", "lib::f"}
    assert set(reading.declared) == names
    assert reading.inputs.wanted == {Name("aten", "relu", "out")}
    assert "CPU" in reading.declared["aten::relu_"].dispatch
    assert Name("aten", "relu") in {d.schema.name for d in reading.inputs.context}


def test_a_bare_reference_is_atens_under_any_namespace():
    reading = Reading(
        "- op: add.out\n- func: f(Tensor x) -> int\n- op: f", namespace="n"
    )
    assert (set(reading.declared), reading.problems) == ({"n::f", "aten::add.out"}, [])


def test_strangers_to_aten_cost_one_warning():
    reading = Reading("""
        - func: rename(Tensor(a) self, Dimname[]? names) -> Tensor(a)
        - func: relu(Tensor self, int extra) -> Tensor
        - func: abs_(Tensor(b!) self) -> Tensor(b!)
        - op: _th_gone
        """)
    assert set(reading.declared) == {"aten::rename", "aten::relu", "aten::abs_"}
    (warning,) = reading.items
    assert (warning.severity, warning.code) == ("warning", "not-in-aten")
    assert "--namespace" in warning.remedy
    assert all(f"({n})" in warning.message for n in ("rename", "relu", "_th_gone"))


def test_the_installed_entry_wins_and_its_file_is_read_once():
    mine = "- func: relu(Tensor self, int extra) -> Tensor"
    reading = Reading(aten_yaml_path().read_bytes(), mine, aten=True)
    assert reading.problems == ["ops1.yaml:1:9 not-in-aten"]
    relu = reading.declared["aten::relu"]
    assert (relu.position.path, len(relu.schema.arguments)) == ("ops.yaml", 1)
    assert reading.inputs.context == ()
    assert reading.rules["aten::select.int"].inverse == Name("aten", "select_scatter")


def test_duplicates_that_mean_the_same_merge_in_either_order():
    first = "- {func: 'n::f(Tensor! x) -> ()', dispatch: {CPU: f}}"
    second = "- {func: 'n::f( Tensor(a!) x )->()', dispatch: {CUDA: f}}"
    one, other = Reading(first, second), Reading(second, first)
    assert one.problems == other.problems == []
    assert one.declared["n::f"].schema == other.declared["n::f"].schema
    assert one.declared["n::f"].dispatch == {"CPU", "CUDA"}


def test_of_clashing_duplicates_only_atens_own_stays():
    reading = Reading("""
        - func: n::f(Tensor x) -> Tensor
        - func: n::f(Tensor! x) -> ()
        - func: relu(Tensor self, int old) -> Tensor
        - func: relu(Tensor self) -> Tensor
        """)
    assert reading.problems == [f"ops.yaml:{n}:9 clashing-duplicate" for n in (2, 4)]
    assert "ops.yaml:1:9" in reading.items[0].message
    assert [str(d.schema) for d in reading.declared.values()] == [
        "aten::relu(Tensor self) -> Tensor"
    ]


def test_faulty_entries_are_left_out_and_the_rest_stays():
    reading = Reading("""
        - func: n::a(int x) -> Tensor[](a)
        - func: n::b(Tensor! x) -> (Tensor, Tensor!)
        - fnuc: n::c(int x) -> int
        - func: n::d(int x) -> int
          dispatch: {CPU: d, CPU: e}
        - func: n::e(Dict(str, Tensor)(a!) x) -> int
        - func: n::f(int x) -> int
          autogen: f.out, 3
        - func: n::g(Tensor x) -> int
          functionalise: {mutates: [x]}
        - op: n::good.typo
        - func:
        - func: n::good(int x) -> int
        """)
    assert list(reading.declared) == ["n::good"]
    assert sorted(reading.problems, key=lambda p: int(p.split(":")[1])) == [
        "ops.yaml:1:24 dangling-alias",
        "ops.yaml:2:37 dangling-alias",
        "ops.yaml:3:3 bad-entry",
        "ops.yaml:5:22 duplicate-key",
        "ops.yaml:6:9 unsupported-type",
        "ops.yaml:8:19 schema-syntax",
        "ops.yaml:10:3 bad-entry",
        "ops.yaml:11:7 unknown-operator",
        "ops.yaml:12:3 bad-entry",
    ]


def test_returning_nothing_warns_unless_a_rule_or_aten_answers():
    reading = Reading("""
        - func: n::hides(Tensor x) -> ()
        - func: n::hides_too(Tensor x) -> None
        - func: n::says(Tensor! x) -> ()
        - func: n::ruled(Tensor x) -> ()
          functionalize: {mutates: [x]}
        - func: n::harmless(Tensor x) -> ()
          functionalize: {mutates: []}
        - op: _assert_async
        """)
    assert reading.problems == [f"ops.yaml:{n}:9 returns-nothing" for n in (1, 2)]


def test_pyyaml_without_libyaml_reads_the_same(monkeypatch):
    text = "- &a {func: 'n::f(Tensr x) -> ()'}\n- <<: *a\n  func: n::g() -> int\n\t- x"
    with_libyaml = Reading(text)
    monkeypatch.setattr(tree, "_Parser", yaml.BaseLoader)
    without = Reading(text)
    assert without.problems == with_libyaml.problems
    assert without.problems == [
        "ops.yaml:1:19 unknown-type",
        "ops.yaml:4:1 yaml-syntax",
    ]
