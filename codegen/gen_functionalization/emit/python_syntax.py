"""Python expressions, laid out as black would.

Black is too slow for a module of aten's size. What does not fit on a line is exploded, one
item to a line with a trailing comma, and black leaves such code alone.
"""

from __future__ import annotations

import keyword
import math
import re
from collections.abc import Iterable, Sequence
from functools import cache

from ..schema.defaults import Constant

WIDTH = 88
INDENT = "    "

_UNSPLITTABLE = re.compile(r""" *(\w+=)?([\w.]+|".*"|'.*'),|def .*\(""")


class Group:
    """Items between brackets: `head` ends with the opening one, `tail` starts with the closing."""

    __slots__ = ("flat", "head", "items", "tail")

    def __init__(self, head: str, items: Iterable[Expression], tail: str) -> None:
        self.head, self.items, self.tail = head, list(items), tail
        inside = ", ".join([i if isinstance(i, str) else i.flat for i in self.items])
        self.flat: str = f"{head}{inside}{tail}"

    def __str__(self) -> str:
        return self.flat


Expression = str | Group


def call(function: str, *arguments: Expression) -> Group:
    return Group(f"{function}(", arguments, ")")


def listing(items: Iterable[Expression]) -> Group:
    return Group("[", items, "]")


def named(name: str, value: Expression) -> Expression:
    """A keyword argument, also where the name is one of Python's own words."""
    if not is_identifier(name):
        return Group("**{", [prefixed(f"{string(name)}: ", value)], "}")
    return prefixed(f"{name}=", value)


def prefixed(prefix: str, value: Expression) -> Expression:
    if isinstance(value, str):
        return prefix + value
    return Group(prefix + value.head, value.items, value.tail)


def statement(
    value: Expression, prefix: str = "", suffix: str = "", depth: int = 1
) -> str:
    """`prefix`, `value` and `suffix` as indented lines, with no final newline."""
    indent = INDENT * depth
    if isinstance(value, str):
        return f"{indent}{prefix}{value}{suffix}"
    line = f"{indent}{prefix}{value.flat}{suffix}"
    if len(line) <= WIDTH or not value.items:
        return line
    inner = indent + INDENT
    items = "\n".join(
        [
            f"{inner}{i}," if isinstance(i, str) else statement(i, "", ",", depth + 1)
            for i in value.items
        ]
    )
    return f"{indent}{prefix}{value.head}\n{items}\n{indent}{value.tail}{suffix}"


def formatted(source: str) -> str:
    """A top-level statement, through black if a long line holds something it could split."""
    long_lines = [line for line in source.split("\n") if len(line) > WIDTH]
    if not all(map(_UNSPLITTABLE.fullmatch, long_lines)):
        return run_black(source).rstrip("\n") + source[len(source.rstrip("\n")) :]
    return source


def assignment(name: str, value: Expression) -> str:
    return formatted(statement(value, f"{name} = ", depth=0))


def run_black(source: str) -> str:
    import black

    return black.format_str(source, mode=black.Mode(line_length=WIDTH))


@cache
def is_identifier(name: str) -> bool:
    return name.isidentifier() and not keyword.iskeyword(name) and name != "__debug__"


def string(text: str) -> str:
    if text.isascii() and text.isprintable() and '"' not in text and "\\" not in text:
        return f'"{text}"'
    escaped = text.encode("unicode_escape").decode("ascii")
    quote = "'" if text.count('"') > text.count("'") else '"'
    return quote + escaped.replace(quote, "\\" + quote) + quote


def literal(value: Constant | Sequence[Constant]) -> Expression:
    if isinstance(value, str):
        return string(value)
    if isinstance(value, Sequence):
        return listing(map(literal, value))
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    return repr(value).replace("e+", "e").strip("()")
