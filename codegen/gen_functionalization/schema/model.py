"""An operator schema in the dispatcher's own terms, free of Python and C++ types."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

ATEN = "aten"


class Name(NamedTuple):
    """`aten::add.Tensor`. The default overload is the empty string."""

    namespace: str
    base: str
    overload: str = ""

    @classmethod
    def parse(cls, text: str, namespace: str = ATEN) -> Name:
        """Split a name that is known to be well formed."""
        prefix, _, rest = text.rpartition("::")
        base, _, overload = rest.partition(".")
        return cls(prefix or namespace, base, "" if overload == "default" else overload)

    @property
    def local(self) -> str:
        return f"{self.base}.{self.overload}" if self.overload else self.base

    def __str__(self) -> str:
        namespace, base, overload = self
        return f"{namespace}::{base}.{overload}" if overload else f"{namespace}::{base}"


class Type(NamedTuple):
    """`Tensor?[]` is base `Tensor` with suffixes `("?", "[]")`; `int[2]` has `("[2]",)`.

    A type with parameters, such as `Dict(str, Tensor)`, is all base, spelt canonically.
    """

    base: str
    suffixes: tuple[str, ...] = ()

    @property
    def holds_tensors(self) -> bool:
        return self.base == "Tensor"

    @property
    def is_list(self) -> bool:
        return any(suffix != "?" for suffix in self.suffixes)

    @property
    def is_optional(self) -> bool:
        return self.suffixes[-1:] == ("?",)

    def spelled(self, alias: Alias | None) -> str:
        if alias is None:
            return self.base + "".join(self.suffixes)
        parts = [self.base, *self.suffixes]
        while alias is not None:
            parts[alias.depth] += str(alias)
            alias = alias.outer
        return "".join(parts)

    def __str__(self) -> str:
        return self.spelled(None)


TENSOR = Type("Tensor")


class Alias(NamedTuple):
    """`(a!)`, `(a -> *)` or a bare `!`, which has no sets.

    `depth` counts the type's suffixes that stand before it: 1 in `Tensor[](a!)`.
    In `Tensor(a)[](b!)` the list's annotation is the `outer` one of its items'.
    """

    sets: tuple[str, ...]
    is_write: bool = False
    sets_after: tuple[str, ...] = ()
    depth: int = 0
    outer: Alias | None = None

    def __str__(self) -> str:
        mark = "!" if self.is_write else ""
        if not self.sets:
            return mark
        after = " -> " + "|".join(self.sets_after) if self.sets_after else ""
        return f"({'|'.join(self.sets)}{mark}{after})"


class Argument(NamedTuple):
    """`default` is the literal as the schema spells it, quotes included."""

    name: str
    type: Type
    alias: Alias | None = None
    default: str | None = None
    keyword_only: bool = False

    @property
    def is_written(self) -> bool:
        """A `!` on anything but tensors means nothing to the dispatcher's callers."""
        alias = self.alias
        while alias is not None and not alias.is_write:
            alias = alias.outer
        return alias is not None and self.type.base == "Tensor"

    def __str__(self) -> str:
        default = "" if self.default is None else f"={self.default}"
        return f"{self.type.spelled(self.alias)} {self.name}{default}"


class Return(NamedTuple):
    type: Type
    alias: Alias | None = None
    name: str = ""

    def __str__(self) -> str:
        spelled = self.type.spelled(self.alias)
        return f"{spelled} {self.name}" if self.name else spelled


class Schema(NamedTuple):
    """Equal schemas mean the same, however they were spaced."""

    name: Name
    arguments: tuple[Argument, ...]
    returns: tuple[Return, ...]

    def argument(self, name: str) -> Argument | None:
        return next((a for a in self.arguments if a.name == name), None)

    def aliased_by(self, result: Return) -> Argument | None:
        """The argument that a return is, or is a view of."""
        if result.alias is None:
            return None
        wanted = set(result.alias.sets)
        for argument in self.arguments:
            if argument.alias and not wanted.isdisjoint(argument.alias.sets):
                return argument
        return None

    @property
    def signature(self) -> str:
        """All that follows the name."""
        return _signature(self.arguments, self.returns)

    def __str__(self) -> str:
        return f"{self.name}{self.signature}"


# Many operators share a signature or an argument, and each language spells it again.
_spelled = lru_cache(maxsize=1 << 14)(str)


@lru_cache(maxsize=1 << 14)
def _signature(arguments: tuple[Argument, ...], results: tuple[Return, ...]) -> str:
    parts = [_spelled(a) for a in arguments if not a.keyword_only]
    if len(parts) < len(arguments):
        parts += ["*", *[_spelled(a) for a in arguments if a.keyword_only]]
    returns = ", ".join(map(_spelled, results))
    if len(results) != 1 or returns.startswith("("):
        returns = f"({returns})"
    return f"({', '.join(parts)}) -> {returns}"
