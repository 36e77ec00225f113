"""Default values: which ones the dispatcher takes, and what it reads them as."""

from __future__ import annotations

import re

from ..diagnostics import suggest
from .model import Argument, Type
from .tokens import Tokens, is_word

Constant = None | bool | int | float | complex | str

# The numbers are those of c10::ScalarType, Layout, MemoryFormat and at::Reduction.
_WORDS: dict[str, Constant] = {
    "None": None,
    "True": True,
    "False": False,
    "strided": 0,
    "contiguous_format": 0,
    "Mean": 1,
    "uint8": 0,
    "int8": 1,
    "int16": 2,
    "short": 2,
    "int32": 3,
    "int": 3,
    "int64": 4,
    "long": 4,
    "float16": 5,
    "half": 5,
    "float32": 6,
    "float": 6,
    "float64": 7,
    "double": 7,
    "complex32": 8,
    "chalf": 8,
    "complex64": 9,
    "cfloat": 9,
    "complex": 9,
    "complex128": 10,
    "cdouble": 10,
    "bool": 11,
    "bfloat16": 15,
}
_OLD_DTYPE_WORDS = frozenset({"float", "complex", "long"})
_OTHER_WORDS = frozenset(
    {"None", "True", "False", "strided", "contiguous_format", "Mean"}
)

_INTEGERS = frozenset(
    ["int", "SymInt", "DeviceIndex", "ScalarType", "Layout", "MemoryFormat"],
)
_NUMBERS = _INTEGERS | {"float", "SymFloat", "complex", "bool", "SymBool"}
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
            f"the dispatcher refuses `{literal[:40]}` as a default for `{type_}`",
            "give a value of that type, or make the type optional and use None",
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
        words = _WORDS.keys() if is_dtype else _OTHER_WORDS | _OLD_DTYPE_WORDS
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
        return type_.suffixes != ("[]",) and _takes_list(type_, [literal])
    if type_.base in ("Tensor", "Generator"):
        return literal == "None"
    if type_.base == "Device":
        return literal[0] in "\"'"
    return type_.base in _NUMBERS or type_.base in ("Scalar", "str")


def _is_item_of(base: str, literal: str) -> bool:
    wanted: type = int
    if base in ("float", "SymFloat"):
        wanted = float
    elif base in ("bool", "SymBool"):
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
    is_float = base in ("float", "SymFloat")
    if "x" in literal.lower():
        return float.fromhex(literal) if is_float or "e" in literal else 0
    if base == "complex" or literal.endswith("j"):
        return complex(0, float(literal.removesuffix("j")))
    if is_float or "." in literal or "e" in literal:
        return float(literal)
    # Like C's strtol, the dispatcher stops at the first letter: 1E3 is 1 and 0x10 is 0.
    return int(literal.partition("E")[0])


def _unescape(match: re.Match[str]) -> str:
    escape = match[1]
    return chr(int(escape, 8)) if len(escape) == 3 else _ESCAPES.get(escape, escape)
