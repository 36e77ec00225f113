"""Our parser takes what the dispatcher takes, and reads it the same way."""

import keyword

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from gen_functionalization.schema.defaults import default_value
from gen_functionalization.schema.dispatcher import parse_printed
from gen_functionalization.schema.meaning import same_meaning
from gen_functionalization.schema.parser import SchemaError, parse_schema
from harness.schema_texts import schema_texts

SEEDED = settings(
    max_examples=600,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)


def theirs(text):
    """As `Library.define` parses: with no type variables."""
    try:
        return torch._C.parse_schema(text, allow_typevars=False)
    except (RuntimeError, ValueError, IndexError):
        return None


def assert_reads_alike(text):
    reference = theirs(text)
    try:
        schema = parse_schema(text)
    except SchemaError as error:
        assert 0 <= error.offset <= len(text)
        # The dispatcher takes these, but no kernel could be written for them.
        ours_alone = error.code == "unsupported-type" or "two arguments" in str(error)
        # It reads a complex default of 1.5 as 1.j.
        ours_alone |= "complex" in text and error.code == "bad-default"
        assert reference is None or ours_alone, error
        return
    assert reference is not None
    assert parse_schema(str(schema)) == schema
    assert schema.name.base == reference.name.rpartition("::")[2]
    assert schema.name.overload == reference.overload_name
    again = theirs(str(schema))
    assert str(again).partition("(")[2] == str(reference).partition("(")[2]
    assert len(schema.returns) == len(reference.returns)
    for ours, argument in zip(schema.arguments, reference.arguments, strict=True):
        assert (ours.name, ours.keyword_only) == (argument.name, argument.kwarg_only)
        assert (ours.alias is None) == (argument.alias_info is None)
        assert (ours.default is not None) == argument.has_default_value()
        if ours.default is not None and str(ours.type) != "Device":
            assert repr(default_value(ours)) == repr(argument.default_value)


@SEEDED
@given(st.one_of(schema_texts(), schema_texts(damaged=True)))
def test_random_schemas(text):
    assert_reads_alike(text)


@pytest.mark.parametrize(
    "type_",
    [
        "Tensor",
        "Tensor?",
        "int",
        "int?",
        "int[]",
        "int[2]",
        "int[]?",
        "int[2]?",
        "SymInt[2]",
        "float",
        "float?",
        "float[]",
        "bool",
        "bool[2]",
        "str",
        "Scalar",
        "ScalarType",
        "ScalarType?",
        "Layout",
        "Device",
        "Device?",
        "complex",
        "SymBool",
        "Any",
        "Generator",
        "str[]",
        "Tensor[]",
        "int?[]",
        "Scalar[]",
    ],
)
def test_every_default_of_every_type(type_):
    literals = "0 -1 0x10 0x1e 1E3 1.5 2j True None Mean long half 'cpu' [] [1] [1.5]"
    for literal in [*literals.split(), "[True]", "[None]", "1e999", "bfloat16"]:
        assert_reads_alike(f"f({type_} x={literal}) -> ()")


def test_every_dtype_is_a_default():
    for word, dtype in vars(torch).items():
        if isinstance(dtype, torch.dtype):
            assert_reads_alike(f"f(ScalarType? dtype={word}) -> ()")


def test_reserved_words_are_the_dispatchers():
    for word in [*keyword.kwlist, *keyword.softkwlist, "NoneType", "Ellipsis", "inf"]:
        assert_reads_alike(f"f(int {word}) -> ()")
        assert_reads_alike(f"{word}(int x) -> ()")


@pytest.mark.parametrize(
    "text",
    [
        "a::f(Tensor! x, Tensor!? y, Tensor[]! z) -> ()",
        "a::f(Device d='cuda:1', str s='Device d=cpu ($0! -> )', complex c=2j) -> ()",
        "a::f(int[2] k=1, float e=1e-5, str q='\"\\'\\\\') -> ((int, int))",
        "a::f(Tensor(a -> *) x) -> Tensor(a)[] parts",
        "a::f(Tensor(a!)?[] x, Tensor!?[] y, Tensor(b)?[]? z, Tensor?[](c!) w) -> ()",
    ],
)
def test_what_the_dispatcher_prints_is_read_back(text):
    assert same_meaning(parse_printed(str(theirs(text))), parse_schema(text))
