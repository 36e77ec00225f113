"""Whatever a file holds, reading and planning it end in diagnostics, not in a crash."""

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from gen_functionalization.analysis import analyze
from gen_functionalization.codes import ENTRY_ERRORS, RUN_ERRORS, WARNINGS
from gen_functionalization.diagnostics import Diagnostics, format_diagnostics
from gen_functionalization.reader.declarations import Rule
from harness.reading import Reading
from harness.schema_texts import schema_texts

_WORDS = [
    "func",
    "ops",
    "rules",
    "version",
    "dispatch",
    "autogen",
    "tags",
    "functionalize",
    "custom",
    "<<",
]
_SCALARS = st.one_of(
    st.sampled_from(["x", "n::f", "n::f.out", "true", "~", "1", "*a", "&a x", "''"]),
    st.sampled_from(["n::f(Tensor(a!) x) -> ()", "n::v(Tensor(a) x) -> Tensor(a)"]),
)
_KEYS = st.sampled_from([*_WORDS, *Rule._fields])
_FLOW = st.recursive(
    _SCALARS,
    lambda inner: st.one_of(
        st.lists(inner, max_size=3).map(lambda items: f"[{', '.join(items)}]"),
        st.lists(st.tuples(_KEYS, inner).map(": ".join), max_size=3).map(
            lambda pairs: f"&a {{{', '.join(pairs)}}}"
        ),
    ),
    max_leaves=6,
)
_ENTRY = st.builds(
    "- func: {}\n  {}: {}\n".format,
    st.one_of(schema_texts(), schema_texts(damaged=True), _SCALARS),
    st.one_of(st.just("functionalize"), _KEYS),
    _FLOW,
)


@st.composite
def files(draw):
    data = draw(st.one_of(_FLOW, st.lists(_ENTRY, max_size=3).map("".join))).encode()
    if draw(st.integers(0, 2)) == 0:
        at = draw(st.integers(0, len(data)))
        data = data[:at] + draw(st.binary(max_size=3)) + data[at + 1 :]
    return data


@settings(
    max_examples=400,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(files(), st.none() | _FLOW.map("- op: n::f\n  <<: {}".format) | files())
def test_any_file_gives_operators_or_an_error(schemas, rules):
    reading = Reading(schemas, rules=rules, namespace="n")
    diagnostics = Diagnostics()
    diagnostics.items = reading.items
    plan = analyze(reading.inputs, diagnostics)
    assert plan.operators or diagnostics.errors
    for item in diagnostics.items:
        is_error = item.severity == "error"
        assert item.code in (ENTRY_ERRORS | RUN_ERRORS if is_error else WARNINGS)
        assert item.remedy
        assert item.position is None or min(item.position[1:]) >= 1
    text = format_diagnostics(diagnostics, "text")
    assert text.count("\n  help: ") == len(set(diagnostics.items))
