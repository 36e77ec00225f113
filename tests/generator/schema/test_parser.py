import pytest
import yaml

from gen_functionalization.reader.installed import aten_yaml_path
from gen_functionalization.schema.compatibility import breaking_difference
from gen_functionalization.schema.meaning import same_meaning
from gen_functionalization.schema.model import Alias, Name, Type
from gen_functionalization.schema.parser import SchemaError, parse_name, parse_schema


def test_every_aten_schema_prints_back_unchanged():
    loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    texts = [e["func"] for e in yaml.load(aten_yaml_path().read_bytes(), loader)]
    assert len(texts) > 2000
    for text in texts:
        schema = parse_schema(text)
        assert str(schema) == f"aten::{text}"
        assert parse_schema(f" {text}") == schema  # The space forces the slow way.


@pytest.mark.parametrize(
    ("text", "printed"),
    [
        (
            "f( Tensor ! x,int[ ] d = [ 1, - 2 ])->()",
            "f(Tensor! x, int[] d=[1,-2]) -> ()",
        ),
        ("f(Tensor x,\n  *,\n  int y)\n-> (Tensor)", "f(Tensor x, *, int y) -> Tensor"),
        ("f(Tensor x) -> None", "f(Tensor x) -> NoneType"),
        ("f(Tensor x, *) -> ()  # why", "f(Tensor x) -> ()"),
        (
            "f(Dict(str,int[]) d) -> ((int,int))",
            "f(Dict(str, int[]) d) -> ((int, int))",
        ),
        ("f(Tensor(a)[](b!) x) -> ()", None),
        ("f(__torch__.torch.classes.a.B? b, Dimname[1] d) -> ()", None),
        ('f(str s="a, int b) -> (", int c=1) -> ()', None),
    ],
)
def test_dialect(text, printed):
    assert str(parse_schema(text, "lib")) == f"lib::{printed or text}"


def test_annotations_keep_their_place():
    text = "n::f.o(Tensor!? a, Tensor[](b!) b, Tensor(c)[](d!) c, int! d) -> ()"
    schema = parse_schema(text)
    a, b, _, _ = schema.arguments
    assert schema.name == Name("n", "f", "o")
    assert (a.type, a.alias) == (Type("Tensor", ("?",)), Alias((), True))
    assert (b.type, b.alias) == (Type("Tensor", ("[]",)), Alias(("b",), True, depth=1))
    assert [each.is_written for each in schema.arguments] == [True, True, True, False]


@pytest.mark.parametrize(
    ("marked", "code", "remedy"),
    [
        ("f(@Tensr x) -> ()", "unknown-type", "`Tensor`"),
        ("f(@torch.Tensor x) -> ()", "unknown-type", "`Tensor`"),
        ("f(@int64_t x) -> ()", "unknown-type", "`int`"),
        ("f(int @in) -> ()", "reserved-name", "`in_`"),
        ("f.@default(int x) -> ()", "reserved-name", "overload"),
        ("f(int x)@", "schema-syntax", "-> ()"),
        ("f(int x @int y) -> ()", "schema-syntax", "schema reads"),
        ("f(Tensor?@! x) -> ()", "schema-syntax", "before `?`"),
        ("f(str s=@'a) -> ()", "schema-syntax", "close it"),
        ("f(int x) @\u2192 ()", "schema-syntax", "ASCII"),
        ("f(int x) -> Tensor@, Tensor", "schema-syntax", "parentheses"),
        ("f(int x, @int x) -> ()", "bad-argument", "rename"),
        ("f(int x=1, @int y) -> ()", "bad-argument", "`*`"),
        ("f(bool b=@true) -> ()", "bad-default", "`True`"),
        ("f(int[] d=@1) -> ()", "bad-default", "value of that type"),
        ("f(int x, @...) -> ()", "unsupported-type", "list"),
        ("f((@Tensor(a!), int) x) -> ()", "unsupported-type", "on its own"),
        ("f(" + "(" * 17 + "@" + "(" * 2000, "schema-limit", "simpler"),
    ],
    ids=lambda value: value[:30],
)
def test_errors_point_at_the_fault(marked, code, remedy):
    with pytest.raises(SchemaError) as caught:
        parse_schema(marked.replace("@", ""))
    assert (caught.value.code, caught.value.offset) == (code, marked.index("@"))
    assert remedy in caught.value.remedy


def test_names():
    assert parse_name("add.out") == Name("aten", "add", "out")
    assert parse_name("lib::f.default", "other") == Name("lib", "f")


@pytest.mark.parametrize(
    ("first", "second", "is_same"),
    [
        ("(Tensor(a!) x) -> Tensor(a!)", "(Tensor(b!) x) -> Tensor(b!)", True),
        ("(Tensor! x, Tensor! y) -> ()", "(Tensor(a!) x, Tensor(b!) y) -> ()", True),
        ("(Tensor! x, Tensor! y) -> ()", "(Tensor(a!) x, Tensor(a!) y) -> ()", False),
        ("(float e=1e-5, str s='a') -> ()", '(float e=0.00001, str s="a") -> ()', True),
        ("(int[2] k=1) -> ()", "(int[2] k=[1, 1]) -> ()", True),
        ("(int k=1) -> ()", "(int k=2) -> ()", False),
    ],
)
def test_meaning(first, second, is_same):
    assert (
        same_meaning(parse_schema(f"f{first}"), parse_schema(f"f{second}")) == is_same
    )


@pytest.mark.parametrize(
    ("new", "reason"),
    [
        ("(Tensor? x, SymInt[2] d=[], *, Scalar a=1, int b=0) -> Tensor out", None),
        ("(Tensor x, int[] d=[], float a=1) -> Tensor", None),
        ("(Tensor y, int[] d=[], *, float a=1) -> Tensor", "`x` is gone"),
        ("(Tensor! x, int[] d=[], *, float a=1) -> Tensor", "now writes to `x`"),
        ("(Tensor x, int n=0, int[] d=[], *, float a=1) -> Tensor", "`d` has moved"),
        ("(Tensor x, *, int[] d=[], float a=1) -> Tensor", "now keyword-only"),
        ("(Tensor x, int d=0, *, float a=1) -> Tensor", "`d` is now `int`"),
        ("(Tensor x, int[] d, *, float a=1) -> Tensor", "lost its default"),
        ("(Tensor x, int[] d=[], *, float a=2) -> Tensor", "default of `a`"),
        ("(Tensor x, int[] d=[], *, float a=1, int b) -> Tensor", "`b` has no default"),
        ("(Tensor(a) x, int[] d=[], *, float a=1) -> Tensor(a)", "returns differ"),
    ],
)
def test_changes_that_break_callers(new, reason):
    old = parse_schema("f(Tensor x, int[] d=[], *, float a=1) -> Tensor")
    found = breaking_difference(old, parse_schema(f"f{new}"))
    assert found is None if reason is None else reason in found


def test_swapping_named_returns_breaks_callers():
    old = parse_schema("f() -> (Tensor low, Tensor high)")
    new = parse_schema("f() -> (Tensor high, Tensor low)")
    assert breaking_difference(old, new) == "its return `low` has moved"
