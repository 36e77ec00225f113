"""Pairing, derived variants and rules, on small libraries."""

import pytest

from gen_functionalization.analysis.plan import Decompose, PassThrough, Refuse, ViewCall


@pytest.mark.parametrize(
    ("schema", "variants"),
    [
        (
            "put(Tensor! cache, Tensor key) -> ()",
            ["lib::put_functional(Tensor cache, Tensor key) -> Tensor"],
        ),
        (
            "scale_(Tensor(a!) self, float by=2.0) -> Tensor(a!)",
            ["lib::scale_functional(Tensor self, float by=2.0) -> Tensor"],
        ),
        (
            "both.x(int n, Tensor!? a, Tensor(b!)[] bs) -> int",
            [
                "lib::both_functional.x(int n, Tensor? a, Tensor[] bs) -> (int, Tensor?, Tensor[])"
            ],
        ),
        (
            "heads(int n, Tensor(a) src) -> Tensor(a)",
            [
                "lib::heads_copy(int n, Tensor src) -> Tensor",
                "lib::heads_scatter(Tensor src, Tensor src_, int n) -> Tensor",
            ],
        ),
        (
            "halves(Tensor(a -> *) self) -> Tensor(a)[]",
            [
                "lib::halves_copy(Tensor self) -> Tensor[]",
                "lib::halves_scatter(Tensor self, Tensor src, *, int output) -> Tensor",
            ],
        ),
        ("pure(Tensor x) -> Tensor", []),
    ],
)
def test_derived_variants(analysed, schema, variants):
    assert analysed(f"- func: '{schema}'").variants == variants


def test_authors_variant_is_used(analysed):
    result = analysed("""
        - func: f(Tensor x) -> Tensor
        - func: f_(Tensor(a!) x) -> Tensor(a!)
        - func: f.out(Tensor x, *, Tensor(a!) out) -> Tensor(a!)
        """)
    assert result.variants == []
    for name in ("f_", "f.out"):
        assert result.operators[name].kernel.functional.name.local == "f"


@pytest.mark.parametrize(
    ("mutation", "namesake", "is_paired"),
    [
        ("f_(Tensor(a!) s, Tensor x) -> Tensor(a!)", "f(Tensor s, Tensor x) -> Tensor", True),
        ("f_(Tensor(a!) s, Tensor x) -> ()", "f(Tensor s, Tensor x) -> Tensor", False),
        ("f_(Tensor(a!) s, Tensor! t) -> Tensor(a!)", "f(Tensor s, Tensor t) -> (Tensor, Tensor)", False),
        ("f_(Tensor(a!) s, int n=1) -> Tensor(a!)", "f(Tensor s, int n=2) -> Tensor", False),
        ("f_.max(Tensor(a!) s) -> Tensor(a!)", "f.min(Tensor s) -> Tensor", False),
        ("f.update(Tensor(a!) s) -> Tensor(a!)", "f(Tensor s) -> Tensor", False),
        ("f_(Tensor(a!)[] s) -> ()", "f(Tensor[] s) -> Tensor[]", True),
        ("f(Tensor! s) -> ()", "f_functional(Tensor s) -> Tensor", True),
        ("f.out(Tensor x, *, Tensor(a!) out) -> Tensor(a!)", "f.Tensor(Tensor x) -> Tensor", True),
        ("f.min_out(Tensor x, *, Tensor(a!) out) -> Tensor(a!)", "f.min(Tensor x) -> Tensor", True),
        ("f.max_out(Tensor x, *, Tensor(a!) out) -> Tensor(a!)", "f.min(Tensor x) -> Tensor", False),
        ("f.out(Tensor x, *, Tensor(a!) out) -> ()", "f(Tensor x) -> Tensor", False),
        ("f.add(Tensor x, *, Tensor(a!) total) -> Tensor(a!)", "f(Tensor x) -> Tensor", False),
    ],
)  # fmt: skip
def test_a_name_pairs_only_by_the_full_convention(
    analysed, mutation, namesake, is_paired
):
    result = analysed(f"- func: '{mutation}'\n- func: '{namesake}'")
    operator = result.operators[mutation.partition("(")[0]]
    assert (str(operator.kernel.functional) == f"lib::{namesake}") == is_paired
    assert len(result.variants) == (not is_paired)
    assert ("paired by name" if is_paired else "passed over") in operator.kernel_reason


@pytest.mark.parametrize(
    ("rule", "names", "derived"),
    [
        ("", "Tensor src, int row", []),
        ("", "Tensor values, int count", ["f_scatter_2"]),
        ("derive: true", "Tensor src, int row", ["f_copy_2", "f_scatter_2"]),
    ],
)
def test_namesakes_of_a_view(analysed, rule, names, derived):
    result = analysed(f"""
        - func: f(Tensor(a) x, int row) -> Tensor(a)
          functionalize: {{{rule}}}
        - func: f_copy(Tensor x, int row) -> Tensor
        - func: f_scatter(Tensor x, {names}) -> Tensor
        """)
    assert [name.base for name in result.plan.variants] == derived


def test_derived_names_never_collide(analysed):
    result = analysed("""
        - func: f(Tensor! x) -> ()
        - func: f_(Tensor! x, int n) -> ()
        - func: f_functional.other(int n) -> int
        """)
    names = [variant.partition("(")[0] for variant in result.variants]
    assert names == ["lib::f_functional_2", "lib::f_functional_3"]


def test_choosing_operators_changes_no_decision(analysed):
    text = """
        - func: f(Tensor x) -> Tensor
        - func: f_(Tensor(a!) x) -> Tensor(a!)
        """
    chosen = analysed(text, ops=["f_"]).operators
    assert chosen == {"f_": analysed(text).operators["f_"]}


def test_annotation_without_effect(analysed):
    operator = analysed("- func: f(Tensor(a) x, int! n) -> Tensor").operators["f"]
    assert (operator.kind, operator.kernel) == ("functional", PassThrough())


@pytest.mark.parametrize(
    "schema",
    [
        "f(Tensor(a) x) -> (Tensor(a), Tensor)",
        "f(Tensor(a) x, Tensor(b) y) -> (Tensor(a), Tensor(b))",
        "f(Tensor(a) x, Tensor! y) -> Tensor(a)",
        "f(Tensor(a) x, Tensor(a) y) -> Tensor(a)",
        "f(Tensor(a) x) -> Tensor(a!)",
        "f(Tensor(a -> *) x) -> Tensor[]",
    ],
)
def test_what_cannot_be_done_is_said_twice(analysed, schema):
    result = analysed(f"- func: {schema}")
    kernel = result.operators["f"].kernel
    assert isinstance(kernel, Refuse)
    assert "lib::f" in kernel.message and "decomposition" in kernel.message
    assert [(p.severity, p.code) for p in result.problems] == [
        ("warning", "unsupported")
    ]


@pytest.mark.parametrize(
    ("schema", "rules", "kernel"),
    [
        ("f(Tensor(a) x, Tensor y) -> Tensor(a)", "{mutates: [y]}", Refuse),
        ("f(Tensor! x) -> Tensor", "{returns: [view of x]}", Refuse),
        ("f(Tensor x, Tensor y) -> Tensor", "{returns: [view of x or y]}", Refuse),
        ("f(Tensor x) -> Tensor", "{mutates: [], returns: [view of x]}", ViewCall),
        (
            "f(Tensor x) -> Tensor",
            "{mutates: [x], returns: [view of x]}\n  dispatch: {CompositeImplicitAutograd: f}",
            Decompose,
        ),
    ],
)
def test_views_that_rules_describe(analysed, schema, rules, kernel):
    result = analysed(f"- func: {schema}\n  functionalize: {rules}")
    assert type(result.operators["f"].kernel) is kernel


MUTATION = "f(Tensor! x, Tensor y) -> ()"
VIEW = "f(Tensor(a) x, int n) -> Tensor(a)"


@pytest.mark.parametrize(
    ("schema", "rule", "said"),
    [
        (MUTATION, "functional: missing", "is not declared"),
        (MUTATION, "functional: two", "cannot be the functional form"),
        (MUTATION, "functional: other", "needs `z`"),
        (MUTATION, "mutates: [z]", "no tensor argument"),
        (MUTATION, "mutates_when: y", "does not fit"),
        (MUTATION, "inverse: reshape", "a rule for a view"),
        (MUTATION, "itemwise: [z]", "no argument"),
        (MUTATION, "builtin: resize", "does not apply"),
        (MUTATION, "returns: [x]", "1 items, and lib::f has 0 results"),
        (VIEW, "returns: [n]", "no tensor argument"),
        (VIEW, "returns: [view of y]", "no tensor argument"),
        ("f(Tensor[] xs) -> Tensor", "returns: [xs]", "cannot be xs"),
        (VIEW, "inverse: lib::other", "cannot be the `inverse`"),
        (VIEW, "inverse: slice_piece", "several outputs"),
        (VIEW, "functional: other", "a rule for a mutation"),
        (VIEW, "decomposition: 'x.view('", "no Python expression"),
        (VIEW, "decomposition: 'self.view(n)'", "unknown name `self`"),
    ],
)
def test_rule_that_does_not_fit(analysed, schema, rule, said):
    result = analysed(f"""
        - func: two(Tensor x, Tensor y) -> (Tensor, Tensor)
        - func: other(Tensor x, Tensor z) -> Tensor
        - func: {schema}
          functionalize: {{{rule}}}
        """)
    (problem,) = result.problems
    assert (problem.code, problem.position.line) == ("bad-rule", 4)
    assert said in problem.message
    assert "f" not in result.operators


@pytest.mark.parametrize(
    ("schema", "rule", "warns"),
    [
        ("allreduce_(Tensor[] tensors) -> Tensor[]", "", True),
        ("range_out(Tensor output) -> Tensor", "", True),
        ("range.out(Tensor x, *, Tensor out) -> Tensor", "", True),
        ("range_out(Tensor output) -> Tensor", "mutates: [output]", False),
        ("drop_out(Tensor x) -> Tensor", "mutates: []", False),
        ("range_out(Tensor(a!) output) -> Tensor", "", False),
        ("layout(Tensor x) -> Tensor", "", False),
        ("__and__(Tensor x) -> Tensor", "", False),
    ],
)
def test_a_name_that_promises_a_write(analysed, schema, rule, warns):
    result = analysed(f"- func: '{schema}'\n  functionalize: {{{rule}}}")
    assert [problem.code for problem in result.problems] == ["unmarked-write"] * warns


def test_skip_keeps_its_reason(analysed):
    operator = analysed(f"""
        - func: {MUTATION}
          functionalize: {{skip: has its own kernel}}
        """).operators["f"]
    assert operator.kernel is None
    assert "has its own kernel" in operator.kernel_reason


def test_partner_from_another_release_is_not_used(analysed):
    result = analysed("""
        - func: aten::zero_(Tensor(a!) self) -> Tensor(a!)
          dispatch: {CPU: zero_}
          autogen: zero.functional
        - func: aten::brand_new_(Tensor(a!) self) -> Tensor(a!)
          dispatch: {CPU: brand_new_}
          autogen: brand_new.functional
        """)
    partners = [
        result.operators[n].kernel.functional.name.local
        for n in ("zero_", "brand_new_")
    ]
    assert partners == ["zero", "brand_new.functional"]


def test_autogen_that_cannot_be_derived(analysed):
    result = analysed("""
        - func: f(Tensor x) -> int
          autogen: f.out
        """)
    assert [problem.code for problem in result.problems] == ["bad-autogen"]
