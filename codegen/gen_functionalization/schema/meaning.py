"""Comparing schemas by what they mean to a caller."""

from __future__ import annotations

from .defaults import default_value
from .model import Alias, Schema


def same_meaning(first: Schema, second: Schema) -> bool:
    return first == second or normalized(first) == normalized(second)


def normalized(schema: Schema) -> Schema:
    """A form for comparing only: alias sets are numbered and defaults are evaluated."""
    numbers: dict[object, str] = {"*": "*"}

    def number(name: object) -> str:
        return numbers.setdefault(name, str(len(numbers)))

    def renamed(alias: Alias | None) -> Alias | None:
        if alias is None:
            return None
        # A bare `!` is a set that nothing else is in.
        sets = tuple(sorted(map(number, alias.sets or (object(),))))
        after = tuple(sorted(map(number, alias.sets_after)))
        return alias._replace(sets=sets, sets_after=after, outer=renamed(alias.outer))

    arguments = tuple(
        argument._replace(
            alias=renamed(argument.alias),
            default=argument.default and repr(default_value(argument)),
        )
        for argument in schema.arguments
    )
    returns = tuple(
        result._replace(alias=renamed(result.alias)) for result in schema.returns
    )
    return Schema(schema.name, arguments, returns)
