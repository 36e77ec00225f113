"""Default values: which ones the dispatcher takes, and what it reads them as."""

from __future__ import annotations

import re

from ..diagnostics import suggest
from .model import Argument, Type
from .tokens import Tokens, is_word, word_set

Constant = None | bool | int | float | complex | str

# In the order of c10::ScalarType, with other spellings after a slash.
_DTYPE_ORDER = """uint8 int8 int16/short int32/int int64/long float16/half float32/float
    float64/double complex32/chalf complex64/cfloat/complex complex128/cdouble bool qint8
    quint8 qint32 bfloat16 quint4x2 quint2x4 bits1x8 bits2x4 bits4x2 bits8 bits16
    float8_e5m2 float8_e4m3fn float8_e5m2fnuz float8_e4m3fnuz uint16 uint32 uint64 uint1/bit
    uint2 uint3 uint4 uint5 uint6 uint7 int1 int2 int3 int4 int5 int6 int7 float8_e8m0fnu
    float4_e2m1fn_x2 bcomplex32 float8_e5m3fnu"""
_WORDS: dict[str, Constant] = {
    "None": None,
    "True": True,
    "False": False,
    "strided": 0,
    "contiguous_format": 0,
    "Mean": 1,
    **{
        word: number
        for number, spellings in enumerate(_DTYPE_ORDER.split())
        for word in spellings.split("/")
    },
}
_WORDS_OF_ANY_TYPE = word_set(
    "None True False strided contiguous_format Mean float complex long"
)

_INTEGERS = word_set("""int SymInt DeviceIndex ScalarType Layout MemoryFormat""")
_NUMBERS = _INTEGERS | {"float", "complex", "bool"}
_ESCAPES = dict(zip("abfnrtv\n", "\a\b\f\n\r\t\v\n", strict=True))
_ESCAPE = re.compile(r"\\([0-3][0-7]{2}|.)", re.DOTALL)
_REMEDY = "a default is a number, True, False, None, a string or a list of numbers"


def parse_default(tokens: Tokens, type_: Type) -> str:
    """Read the literal after `=`, and give it back without its spaces."""
    start = tokens.index
    if tokens.skip("["):
        items = [] if tokens.current == "]" else [_parse_constant(tokens, type_)]
        while tokens.skip(","):
            items.append(_parse_constant(tokens, type_))
        tokens.expect("]", "separate the items of a list with commas")
        literal = f"[{','.join(items)}]"
        fits = _takes_list(type_, items)
    else:
        literal = _parse_constant(tokens, type_)
        fits = _takes_constant(type_, literal)
    if not fits:
        raise tokens.error(
            "bad-default",
            f"the dispatcher cannot take `{literal[:40]}` as a default for `{type_}`",
            "give a value of that type (`2j` if complex), or make the type optional and use None",
            start,
        )
    return literal


def default_value(argument: Argument) -> Constant | list[Constant]:
    """What the dispatcher passes for an omitted argument. Enumerations are numbers."""
    literal, type_ = argument.default, argument.type
    if literal is None:
        raise ValueError(f"{argument.name} has no default")
    if literal.startswith("["):
        items = literal[1:-1].split(",") if literal != "[]" else []
        return [_constant_value(item, type_.base) for item in items]
    if literal == "None":
        return None
    if type_.is_optional:
        return _constant_value(literal, "")
    value = _constant_value(literal, type_.base)
    return [value] * int(type_.suffixes[-1][1:-1]) if type_.is_list else value


def _parse_constant(tokens: Tokens, type_: Type) -> str:
    token = tokens.current
    if is_word(token):
        is_dtype = type_.base == "ScalarType"
        words = _WORDS.keys() if is_dtype else _WORDS_OF_ANY_TYPE
        if token not in words:
            message = f"the dispatcher knows no default `{token[:40]}`"
            raise tokens.error("bad-default", message, suggest(token, words, _REMEDY))
        return tokens.take()
    if len(token) > 1 and token[0] in "\"'":
        for escape in _ESCAPE.findall(token):
            if len(escape) == 1 and escape in "xuU0123456789":
                raise tokens.error(
                    "bad-default",
                    f"the dispatcher refuses the escape `\\{escape}`",
                    "write the character itself, or three octal digits",
                )
        return tokens.take()
    sign = "-" if tokens.skip("-") else ""
    if not re.match(r"\.?[0-9]", tokens.current):
        raise tokens.unexpected("a default value", _REMEDY)
    number = sign + tokens.current
    if len(number) > 100 or not _is_in_range(_constant_value(number, type_.base)):
        message = f"`{number[:40]}` does not fit in 64 bits"
        raise tokens.error("bad-default", message, "use a smaller number")
    tokens.take()
    return number


def _is_in_range(number: Constant) -> bool:
    if isinstance(number, int):
        return -(2**63) <= number < 2**63
    return isinstance(number, float | complex) and abs(number) != float("inf")


def _takes_list(type_: Type, items: list[str]) -> bool:
    if len(type_.suffixes) != 1 or not type_.is_list or type_.base not in _NUMBERS:
        return False
    return all(_is_item_of(type_.base, item) for item in items)


def _takes_constant(type_: Type, literal: str) -> bool:
    if type_.is_optional:
        return True
    if type_.is_list:
        is_repeatable = literal in ("True", "False") or not is_word(literal)
        return (
            is_repeatable
            and type_.suffixes != ("[]",)
            and _takes_list(type_, [literal])
        )
    if type_.base in ("Tensor", "Generator"):
        return literal == "None"
    if type_.base == "complex":  # The dispatcher would misread `1.0` as `1.j`.
        return literal.endswith("j") or literal[0] in "\"'" or is_word(literal)
    if type_.base == "Device":
        return literal[0] in "\"'"
    return type_.base in _NUMBERS or type_.base in ("Scalar", "str")


def _is_item_of(base: str, literal: str) -> bool:
    wanted: type = int
    if base == "float":
        wanted = float
    elif base == "bool":
        wanted = bool
    elif base == "complex":
        wanted = complex
    return type(_constant_value(literal, base)) is wanted


def _constant_value(literal: str, base: str) -> Constant:
    if literal in _WORDS:
        return _WORDS[literal]
    if literal[0] in "\"'":
        quote = 3 if len(literal) >= 6 and literal[:3] == literal[0] * 3 else 1
        return _ESCAPE.sub(_unescape, literal[quote:-quote])
    is_float = base == "float"
    if "x" in literal.lower():
        return float.fromhex(literal) if is_float or "e" in literal else 0
    if literal.endswith("j"):
        return complex(0, float(literal[:-1]))
    if is_float or "." in literal or "e" in literal:
        return float(literal)
    # Like C's strtol, the dispatcher stops at the first letter: 1E3 is 1 and 0x10 is 0.
    return int(literal.partition("E")[0])


def _unescape(match: re.Match[str]) -> str:
    escape = match[1]
    return chr(int(escape, 8)) if len(escape) == 3 else _ESCAPES.get(escape, escape)
