"""The schema that an operator should have had, by its `mutates` and `returns` rules."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import count
from string import ascii_lowercase
from typing import NamedTuple

from ..reader.declarations import Rule
from ..schema.model import Alias, Argument, Return, Schema
from .catalog import RuleError
from .signatures import written

_NEW, _VIEW_OF, _OR = "_", "view of ", " or "


class Origin(NamedTuple):
    """A result is new if it has no `arguments`; otherwise it is one, or a view of one."""

    arguments: tuple[str, ...] = ()
    is_view: bool = False

    @classmethod
    def parse(cls, text: str) -> Origin:
        text = " ".join(text.split())
        if text.startswith(_VIEW_OF):
            return cls(tuple(text.removeprefix(_VIEW_OF).split(_OR)), is_view=True)
        return cls(() if text == _NEW else (text,))

    def __str__(self) -> str:
        """As an item of a `returns` rule."""
        return _VIEW_OF * self.is_view + _OR.join(self.arguments) or _NEW


def origins_of(schema: Schema, rule: Rule) -> tuple[Origin, ...]:
    """One for each result: by the rule, or else by the schema's annotations."""
    if rule.returns is None:
        return tuple([_annotated(schema, result) for result in schema.returns])
    if len(rule.returns) != len(schema.returns):
        raise RuleError(
            f"`returns` has {len(rule.returns)} items, and {schema.name} has"
            f" {len(schema.returns)} results",
            f"give each result an argument's name, `{_VIEW_OF}NAME`, or `{_NEW}` if it is new",
        )
    origins = tuple(map(Origin.parse, rule.returns))
    for origin, result in zip(origins, schema.returns, strict=True):
        for name in origin.arguments:
            given = _tensor_argument(schema, "returns", name).type
            fits = origin.is_view or given.is_list == result.type.is_list
            if not (fits and result.type.holds_tensors):
                raise RuleError(
                    f"a result of {schema.name} is a {result.type}, so it cannot be"
                    f" {name}, a {given}",
                    "`returns` has one item for each result, in order",
                )
    return origins


def with_hidden_writes(schema: Schema, rule: Rule) -> Schema:
    """`schema` itself, if the rule adds nothing."""
    if rule.mutates_when is not None:
        flag = schema.argument(rule.mutates_when)
        if flag is None or str(flag.type) != "bool" or not rule.mutates:
            raise RuleError(
                f"`mutates_when: {rule.mutates_when}` does not fit {schema.name}",
                "name a bool argument, and list the tensors under `mutates`",
            )
    for name in rule.mutates or ():
        argument = _tensor_argument(schema, "mutates", name)
        if not argument.is_written:
            sets = argument.alias.sets if argument.alias else ()
            schema = _marked(schema, name, Alias(sets, is_write=True))
    return schema


def with_writes(schema: Schema, names: Iterable[str]) -> Schema:
    """`Tensor(a!)` on those arguments, which is how an author would spell it."""
    for argument in [a for a in schema.arguments if a.name in names]:
        if not argument.is_written:
            sets = _sets_of(schema, argument)
            schema = _marked(schema, argument.name, Alias(sets, is_write=True))
    return schema


def with_origins(schema: Schema, origins: Iterable[Origin]) -> Schema:
    """With annotations that tie each result to its arguments, and to no other."""
    targets = {a.name for a in written(schema)}
    returns: list[Return] = []
    for origin, result in zip(origins, schema.returns, strict=True):
        sets: list[str] = []
        for argument in [a for a in schema.arguments if a.name in origin.arguments]:
            own = _sets_of(schema, argument)
            if not (argument.alias and argument.alias.sets):
                # The dispatcher wants `-> *` on the base of a list of views.
                is_split = result.type.is_list and not argument.type.is_list
                alias = Alias(own, argument.is_written, ("*",) * is_split)
                schema = _marked(schema, argument.name, alias)
            sets += own
        is_write = not origin.is_view and targets.issuperset(origin.arguments)
        mark = Alias(tuple(dict.fromkeys(sets)), is_write) if sets else None
        returns.append(result._replace(alias=mark))
    return schema._replace(returns=tuple(returns))


def _annotated(schema: Schema, result: Return) -> Origin:
    if result.alias is None:
        return Origin()
    sets = set(result.alias.sets)
    bases = [
        a
        for a in schema.arguments
        if a.type.holds_tensors and a.alias and sets.intersection(a.alias.sets)
    ]
    if not bases:
        return Origin()
    is_itself = bases[0].is_written and bases[0].type.is_list == result.type.is_list
    return Origin(tuple([a.name for a in bases]), len(bases) > 1 or not is_itself)


def _tensor_argument(schema: Schema, key: str, name: str) -> Argument:
    argument = schema.argument(name)
    if argument is None or not argument.type.holds_tensors:
        tensors = ", ".join(a.name for a in schema.arguments if a.type.holds_tensors)
        raise RuleError(
            f"`{key}` names {name}, which is no tensor argument of {schema.name}",
            f"its tensor arguments are: {tensors}",
        )
    return argument


def _sets_of(schema: Schema, argument: Argument) -> tuple[str, ...]:
    """Its alias sets, or one that the schema does not use yet."""
    if argument.alias and argument.alias.sets:
        return argument.alias.sets
    used = {name for a in schema.arguments if a.alias for name in a.alias.sets}
    names = (f"{letter}{n or ''}" for n in count() for letter in ascii_lowercase)
    return (next(name for name in names if name not in used),)


def _marked(schema: Schema, name: str, alias: Alias) -> Schema:
    arguments = [
        a._replace(alias=alias) if a.name == name else a for a in schema.arguments
    ]
    return schema._replace(arguments=tuple(arguments))
