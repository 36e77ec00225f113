"""The words and signs of a schema, and the error that points at one."""

from __future__ import annotations

import re
import unicodedata
from functools import lru_cache


@lru_cache(maxsize=1024)
def word_set(listed: str) -> frozenset[str]:
    """The words of a text, between spaces or commas."""
    return frozenset(listed.replace(",", " ").split())


# The dispatcher's lexer is TorchScript's, so it takes none of these as a name.
RESERVED = word_set(
    """Ellipsis False None NoneType True and as assert break class continue def del
    elif else for global if import in is not or pass raise return while with"""
)

_TOKEN = re.compile(
    r"""(?:\s|\#[^\n]*)*(
        [A-Za-z_]\w*
      | 0[xX][0-9a-fA-F]+ | (?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?j?
      | \"\"\"(?:[^"\\]|\\.|"(?!""))*\"\"\" | '''(?:[^'\\]|\\.|'(?!''))*'''
      | "(?:[^"\\\n]|\\.)*" | '(?:[^'\\\n]|\\.)*'
      | -> | \.\.\. | . | \Z)""",
    re.VERBOSE | re.ASCII | re.DOTALL,
)


class SchemaError(ValueError):
    """`offset` counts characters from the start of the schema."""

    def __init__(self, code: str, message: str, remedy: str, offset: int) -> None:
        super().__init__(message)
        self.code = code
        self.message = message
        self.remedy = remedy
        self.offset = offset


def describe_character(char: str) -> str:
    name = unicodedata.name(char, "").lower()
    return f"the character U+{ord(char):04X}" + f" ({name})" * bool(name)


def is_word(token: str) -> bool:
    return token.isidentifier() and token.isascii()


class Tokens:
    """A cursor. `current` is the empty string at the end."""

    __slots__ = ("_text", "_tokens", "current", "index")

    def __init__(self, text: str) -> None:
        self._text = text
        self._tokens: list[str] = _TOKEN.findall(text)
        self.index = 0
        self.current = self._tokens[0]

    def take(self) -> str:
        token = self.current
        if token:
            self.index += 1
            self.current = self._tokens[self.index]
        return token

    def skip(self, token: str) -> bool:
        """Take the token if it is next."""
        if self.current != token:
            return False
        self.take()
        return True

    def expect(self, token: str, remedy: str) -> None:
        if not self.skip(token):
            raise self.unexpected(f"`{token}`" if token else "the end", remedy)

    def name(self, role: str, remedy: str) -> str:
        if self.current in RESERVED:
            raise self.error(
                "reserved-name",
                f"the dispatcher refuses `{self.current}` as {role}",
                f"rename it, for example to `{self.current}_`",
            )
        if not is_word(self.current):
            raise self.unexpected(role, remedy)
        return self.take()

    def unexpected(self, wanted: str, remedy: str) -> SchemaError:
        found = f"`{self.current[:40]}`"
        if not self.current:
            found = "the end of the schema"
        elif self.current in "\"'":
            found = "a string with no closing quote"
            remedy = "close it; if it holds ` #`, quote the whole schema for YAML"
        elif len(self.current) == 1 and not " " < self.current <= "~":
            found = describe_character(self.current)
            remedy = "outside strings, a schema takes only ASCII"
        return self.error("schema-syntax", f"expected {wanted}, found {found}", remedy)

    def error(
        self, code: str, message: str, remedy: str, index: int | None = None
    ) -> SchemaError:
        """An error at the token numbered `index`, or at the current one."""
        starts = [match.start(1) for match in _TOKEN.finditer(self._text)]
        offset = starts[self.index if index is None else index]
        return SchemaError(code, message, remedy, min(offset, len(self._text.rstrip())))
