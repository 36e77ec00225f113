"""Where each argument of a mutation's functional form comes from."""

from __future__ import annotations

from typing import Literal

from ..reader.declarations import Rule
from ..schema.model import Argument, Schema
from .catalog import RuleError
from .plan import Source

_FROM_TARGET: dict[str, Literal["dtype_of", "device_of", "layout_of"]] = {
    "dtype": "dtype_of",
    "device": "device_of",
    "layout": "layout_of",
}


def sources(
    schema: Schema, functional: Schema, target: str, rule: Rule, derived: bool
) -> tuple[Source, ...]:
    """`target` is the first argument that `schema` writes to."""
    _check_takers(schema, target, rule)
    given = {a.name: a for a in schema.arguments}
    renamed = _renames(schema, rule)
    found = []
    for argument in functional.arguments:
        name = argument.name
        own = given.pop(name if name in given else renamed.get(name, name), None)
        if own is not None:
            found.append(_given(own, target, rule, derived))
        elif name in _FROM_TARGET and argument.keyword_only:
            found.append(Source(_FROM_TARGET[name], target=target))
        elif argument.default is not None:
            found.append(Source("default"))
        else:
            raise RuleError(
                f"{functional.name} needs `{name}`, which {schema.name} does not have",
                "a functional form takes its arguments by name; rename it, list it under"
                " `renames`, or give it a default",
            )
    for name, argument in given.items():
        # The flag of a hidden write is true wherever the functional form is called.
        if not argument.is_written and name != rule.mutates_when:
            raise RuleError(
                f"{functional.name} does not take `{name}` of {schema.name}",
                "a functional form takes every input of the mutation, by name",
            )
    return tuple(found)


def _given(argument: Argument, target: str, rule: Rule, derived: bool) -> Source:
    name = argument.name
    if name == "dtype" and rule.dtype == "argument" and not derived:
        return Source("dtype_or", name, target)
    if name == rule.takes_dtype and not argument.type.holds_tensors:
        return Source("dtype_of", target=target)
    takes: tuple[Literal["dtype", "shape"], ...] = ()
    if name == rule.takes_dtype:
        takes += ("dtype",)
    if name == rule.takes_shape:
        takes += ("shape",)
    return Source("value", name, target if takes else "", takes)


def _renames(schema: Schema, rule: Rule) -> dict[str, str]:
    """The mutation's name for each name of the functional form."""
    renamed = {}
    for item in rule.renames or ():
        own, _, theirs = (part.strip() for part in item.partition(" as "))
        if schema.argument(own) is None or not theirs or rule.functional is None:
            raise RuleError(
                f"`renames: [{item}]` does not fit {schema.name}",
                "write `OWN as OTHER`, with an argument of the operator and one of the"
                " form that `functional` names",
            )
        renamed[theirs] = own
    return renamed


def _check_takers(schema: Schema, target: str, rule: Rule) -> None:
    for key, name, types in (
        ("takes_dtype", rule.takes_dtype, ("Tensor", "ScalarType", "ScalarType?")),
        ("takes_shape", rule.takes_shape, ("Tensor",)),
    ):
        if name is None:
            continue
        argument, written = schema.argument(name), schema.argument(target)
        is_input = argument and str(argument.type) in types and not argument.is_written
        if not (is_input and written and str(written.type) == "Tensor"):
            raise RuleError(
                f"`{key}: {name}` does not fit {schema.name}",
                f"name an input of type {' or '.join(types)}, for an operator whose first"
                " written argument is one tensor",
            )
