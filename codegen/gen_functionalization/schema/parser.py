"""Schema text -> Schema, in the dispatcher's dialect and that of native_functions.yaml."""

from __future__ import annotations

import re
from functools import lru_cache

from ..diagnostics import suggest
from .defaults import parse_default
from .model import ATEN, Alias, Argument, Name, Return, Schema, Type
from .tokens import RESERVED, SchemaError, Tokens, is_word, word_set

__all__ = ["SchemaError", "parse_name", "parse_schema"]

MAX_SCHEMA_LENGTH = 65_536
MAX_TYPE_DEPTH = 16

# Dimname is from earlier releases of PyTorch, and PyObject stands for an opaque type.
TYPES = word_set(
    """Any AnyClassType AnyEnumType Capsule ConstQuantizerPtr Device DeviceIndex
    Dimname Generator Layout MemoryFormat NoneType PyObject QScheme Quantizer Scalar
    ScalarType Storage Stream SymBool SymInt Tensor bool complex float int str"""
)
_PARAMETER_COUNTS = {"Await": 1, "Dict": 2, "Future": 1, "RRef": 1, "Union": None}
_FOREIGN_TYPES = {
    "List": "Tensor[]",
    "Optional": "Tensor?",
    "IntArrayRef": "int[]",
    "TensorList": "Tensor[]",
    "SymFloat": "float",
    "Tuple": "(Tensor, Tensor)",
    "double": "float",
    "dtype": "ScalarType",
    "int64_t": "int",
    "long": "int",
    "string": "str",
    "void": "()",
}

_SHAPE = "a schema reads `name(Tensor self, int dim=0) -> Tensor`"
_ALIAS_SHAPE = "an annotation reads `Tensor(a)`, `Tensor(a!)` or `Tensor(a -> *)`"
_WORD = r"[A-Za-z_]\w*"
_PLAIN_NAME = re.compile(
    rf"(?:({_WORD})::)?({_WORD})(?:\.(?!__|default\Z)({_WORD}))?", re.ASCII
)


def parse_schema(text: str, namespace: str = ATEN) -> Schema:
    """`namespace` is for a name that has none. Raises SchemaError."""
    if len(text) > MAX_SCHEMA_LENGTH:
        message = f"the schema is longer than {MAX_SCHEMA_LENGTH:,} characters"
        raise SchemaError("schema-limit", message, "check for a missing quote", 0)
    return _parse_by_pieces(text, namespace) or _parse_whole(Tokens(text), namespace)


def parse_name(text: str, namespace: str = ATEN) -> Name:
    """A name on its own, where `.default` may stand for no overload."""
    name = _plain_name(text, namespace)
    if name is None:
        tokens = Tokens(text.strip().removesuffix(".default"))
        name = _parse_name(tokens, namespace)
        tokens.expect("", "a name reads `namespace::name.overload`")
    return name


def _plain_name(text: str, namespace: str) -> Name | None:
    match = _PLAIN_NAME.fullmatch(text)
    if match is None or not RESERVED.isdisjoint(match.groups()):
        return None
    return Name(match[1] or namespace, match[2], match[3] or "")


def _parse_by_pieces(text: str, namespace: str) -> Schema | None:
    """The quick way, for a well-formed schema that is spaced as usual.

    Most arguments are spelt alike in many schemas, so each is parsed and stored once.
    None leaves the verdict to the whole's parser.
    """
    head, _, rest = text.partition("(")
    name = _plain_name(head, namespace)
    signature = name and _signature_from(rest)
    return Schema(name, *signature) if name and signature else None


@lru_cache(maxsize=1 << 12)
def _signature_from(
    text: str,
) -> tuple[tuple[Argument, ...], tuple[Return, ...]] | None:
    listed, arrow, results = text.rpartition(") -> ")
    if not arrow or "#" in text:
        return None
    arguments = []
    keyword_only = False
    try:
        for piece in listed.split(", ") if listed else ():
            if piece == "*":
                keyword_only = True
            else:
                arguments.append(_argument_from(piece, keyword_only))
        returns = _returns_from(results)
    except SchemaError:
        return None
    return None if _misfit(arguments) else (tuple(arguments), returns)


@lru_cache(maxsize=1 << 14)
def _argument_from(text: str, keyword_only: bool) -> Argument:
    tokens = Tokens(text)
    argument = _parse_argument(tokens, keyword_only)
    tokens.expect("", _SHAPE)
    return argument


@lru_cache(maxsize=1 << 12)
def _returns_from(text: str) -> tuple[Return, ...]:
    return _parse_returns(Tokens(text))


def _parse_whole(tokens: Tokens, namespace: str) -> Schema:
    name = _parse_name(tokens, namespace)
    tokens.expect("(", _SHAPE)
    arguments, starts = [], []
    keyword_only = False
    has_more = tokens.current != ")"
    while has_more:
        if tokens.skip("*"):
            keyword_only = True
        else:
            starts.append(tokens.index)
            arguments.append(_parse_argument(tokens, keyword_only))
        has_more = tokens.skip(",")
    if not tokens.skip(")"):
        raise tokens.unexpected("`,` or `)`", _SHAPE)
    tokens.expect("->", "end with the returns, or with `-> ()` if there are none")
    returns = _parse_returns(tokens)
    if misfit := _misfit(arguments):
        number, message, remedy = misfit
        raise tokens.error("bad-argument", message, remedy, starts[number])
    return Schema(name, tuple(arguments), returns)


def _misfit(arguments: list[Argument]) -> tuple[int, str, str] | None:
    """The first argument that cannot follow the earlier ones: number, fault, remedy."""
    names: set[str] = set()
    seen_default = False
    for name, type_, _, default, keyword_only in arguments:
        if name in names:
            return len(names), f"two arguments are named `{name}`", "rename one"
        if default is not None:
            seen_default = True
        elif seen_default and not keyword_only and not _is_plain_list(type_):
            message = f"`{name}` has no default, but follows an argument with one"
            return len(names), message, "give it a default, or put `*` before it"
        names.add(name)
    return None


def _is_plain_list(type_: Type) -> bool:
    """Such an argument the dispatcher lets follow a default without having one."""
    return type_.is_list and not type_.is_optional


def _parse_name(tokens: Tokens, namespace: str) -> Name:
    base = tokens.name("an operator name", _SHAPE)
    if tokens.skip(":"):
        tokens.expect(":", "a namespace is followed by `::`")
        namespace, base = base, tokens.name("an operator name", _SHAPE)
    if not tokens.skip("."):
        return Name(namespace, base)
    if tokens.current == "default" or tokens.current.startswith("__"):
        raise tokens.error(
            "reserved-name",
            f"the dispatcher refuses `{tokens.current}` as an overload name",
            "leave the overload name out, or choose another",
        )
    return Name(namespace, base, tokens.name("an overload name", _SHAPE))


def _parse_argument(tokens: Tokens, keyword_only: bool) -> Argument:
    type_, alias = _parse_type(tokens)
    name = tokens.name("an argument name", "an argument is a type and a name")
    default = parse_default(tokens, type_) if tokens.skip("=") else None
    return Argument(name, type_, alias, default, keyword_only)


def _parse_returns(tokens: Tokens) -> tuple[Return, ...]:
    if tokens.skip("("):
        returns = [] if tokens.current == ")" else [_parse_return(tokens)]
        while tokens.skip(","):
            returns.append(_parse_return(tokens))
        if not tokens.skip(")"):
            raise tokens.unexpected("`,` or `)`", _SHAPE)
    else:
        returns = [_parse_return(tokens)]
    tokens.expect("", "several returns stand in parentheses, and nothing follows them")
    return tuple(returns)


def _parse_return(tokens: Tokens) -> Return:
    type_, alias = _parse_type(tokens)
    name = tokens.name("a return's name", _SHAPE) if is_word(tokens.current) else ""
    return Return(type_, alias, name)


def _parse_type(tokens: Tokens, depth: int = 0) -> tuple[Type, Alias | None]:
    start = tokens.index
    base = _parse_base(tokens, depth)
    suffixes: list[str] = []
    aliases = [_parse_alias(tokens, 0)]
    is_sized = False
    while True:
        _check_depth(tokens, depth + len(suffixes))
        if tokens.skip("?"):
            if suffixes[-1:] != ["?"]:
                suffixes.append("?")
        elif not is_sized and tokens.skip("["):
            # Only the outermost list of an argument or a return may have a size.
            is_sized = depth == 0 and bool(re.fullmatch("[0-9]{1,4}", tokens.current))
            suffixes.append(f"[{int(tokens.take())}]" if is_sized else "[]")
            tokens.expect("]", "a list reads `int[]` or `int[2]`")
            aliases.append(_parse_alias(tokens, len(suffixes)))
        else:
            break
    if tokens.current in ("!", "(") and suffixes[-1:] == ["?"]:
        remedy = "the annotation comes before `?`: `Tensor(a!)?` or `Tensor!?`"
        raise tokens.unexpected("a name", remedy)
    if (base[0] == "(" and aliases[0]) or (
        base == "NoneType" and suffixes[:1] == ["?"]
    ):
        message = "the dispatcher refuses an annotated tuple, and an optional None"
        raise tokens.error("unsupported-type", message, "use a plainer type", start)
    innermost = None
    for alias in reversed(aliases):
        if alias is not None:
            innermost = alias._replace(outer=innermost) if innermost else alias
    return Type(base, tuple(suffixes)), innermost


def _check_depth(tokens: Tokens, depth: int) -> None:
    if depth > MAX_TYPE_DEPTH:
        message = f"the type is nested more than {MAX_TYPE_DEPTH} deep"
        raise tokens.error("schema-limit", message, "use a simpler type")


def _parse_base(tokens: Tokens, depth: int) -> str:
    start = tokens.index
    if tokens.current == "(":
        return _parse_parameters(tokens, depth, None)
    if tokens.current == "...":
        message = "an operator with a varying number of values cannot get a kernel"
        raise tokens.error("unsupported-type", message, "take or return a list")
    if not is_word(tokens.current):
        raise tokens.unexpected("a type", _SHAPE)
    word = tokens.take()
    if word in TYPES:
        return word
    if word == "None":
        return "NoneType"
    if word in _PARAMETER_COUNTS:
        return word + _parse_parameters(tokens, depth, _PARAMETER_COUNTS[word])
    while tokens.skip("."):
        word += "." + tokens.name("a class name", _SHAPE)
    # Custom classes and opaque types are registered at run time, under dotted names.
    if "." in word and word.rpartition(".")[0] != "torch":
        return word
    last = word.rpartition(".")[2]
    if last in _FOREIGN_TYPES:
        remedy = f"a schema spells that like `{_FOREIGN_TYPES[last]}`"
    else:
        usual = "common types are Tensor, Scalar, int, SymInt, float, bool and str"
        remedy = suggest(last, TYPES, usual)
    raise tokens.error("unknown-type", f"unknown type `{word[:80]}`", remedy, start)


def _parse_parameters(tokens: Tokens, depth: int, count: int | None) -> str:
    """The parenthesised types of a tuple, a `Dict` and the like, spelt canonically."""
    _check_depth(tokens, depth)
    opening = tokens.index
    tokens.expect("(", "the parameters of a type stand in parentheses")
    types = []
    has_more = tokens.current != ")"
    while has_more:
        start = tokens.index
        type_, alias = _parse_type(tokens, depth + 1)
        if alias is not None:
            raise tokens.error(
                "unsupported-type",
                "an alias annotation inside a tuple or a container is not supported",
                "pass or return that tensor on its own, or in a `Tensor[]`",
                start,
            )
        types.append(str(type_))
        has_more = tokens.skip(",")
    tokens.expect(")", "separate the parameters of a type with commas")
    if count not in (None, len(types)):
        message = f"expected {count} type parameter(s), found {len(types)}"
        remedy = "for example `Dict(str, Tensor)` or `Future(Tensor)`"
        raise tokens.error("schema-syntax", message, remedy, opening)
    return f"({', '.join(types)})"


def _parse_alias(tokens: Tokens, depth: int) -> Alias | None:
    if tokens.skip("!"):
        return Alias((), True, (), depth)
    if not tokens.skip("("):
        return None
    sets = _parse_alias_sets(tokens)
    is_write = tokens.skip("!")
    sets_after = _parse_alias_sets(tokens) if tokens.skip("->") else ()
    tokens.expect(")", _ALIAS_SHAPE)
    return Alias(sets, is_write, sets_after, depth)


def _parse_alias_sets(tokens: Tokens) -> tuple[str, ...]:
    sets: list[str] = []
    while not sets or tokens.skip("|"):
        is_wild = tokens.skip("*")
        sets.append("*" if is_wild else tokens.name("an alias set", _ALIAS_SHAPE))
    return tuple(sets)
