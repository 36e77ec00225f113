"""What the forms of one operator have in common: `add`, `add_` and `add.out`."""

from __future__ import annotations

from collections.abc import Iterable

from ..schema.model import Argument, Return, Schema, Type

# A factory takes these; its out= form reads them off the tensor that it fills.
TENSOR_OPTIONS = ("dtype", "layout", "device", "pin_memory")

FamilyKey = tuple[str, str, tuple[tuple[str, Type], ...], tuple[Type, ...]]


def written(schema: Schema) -> list[Argument]:
    return [a for a in schema.arguments if a.alias and a.is_written]


def is_out(argument: Argument) -> bool:
    return argument.keyword_only and argument.is_written


def is_in_place(schema: Schema) -> bool:
    return (
        schema.name.base.endswith("_")
        and bool(schema.arguments)
        and schema.arguments[0].is_written
    )


def stem(schema: Schema) -> str:
    """The name without its mark of form: `add_`, `__iand__`, `normal_functional`."""
    base = schema.name.base
    if not is_in_place(schema):
        return base.removesuffix("_functional")
    if base.startswith("__i") and base.endswith("__"):
        return "__" + base[3:]
    return base[:-1]


def inputs_of(schema: Schema) -> list[Argument]:
    """The arguments that every form takes: no outs, and no factory options."""
    arguments = [a for a in schema.arguments if not (a.alias and is_out(a))]
    if not arguments or not arguments[-1].keyword_only:
        return arguments
    names = tuple(a.name if a.keyword_only else "" for a in arguments)
    if TENSOR_OPTIONS[-1] in names:
        end = names.index(TENSOR_OPTIONS[-1]) + 1
        start = end - len(TENSOR_OPTIONS)
        if start >= 0 and names[start:end] == TENSOR_OPTIONS:
            del arguments[start:end]
    return arguments


def unreturned_writes(schema: Schema) -> list[Argument]:
    """Mutated arguments that are no return, in the order a functional form appends them."""
    targets = written(schema)
    if targets:
        returned = [schema.aliased_by(result) for result in schema.returns]
        targets = [a for a in targets if a not in returned]
    if len(targets) > 1:
        targets.sort(key=lambda a: (a is not schema.arguments[0], not a.keyword_only))
    return targets


def result_types(schema: Schema) -> tuple[Type, ...]:
    """What the functional form of `schema` returns."""
    return (
        *[result.type for result in schema.returns],
        *[argument.type for argument in unreturned_writes(schema)],
    )


def family_key(schema: Schema, base: str | None = None) -> FamilyKey:
    return (
        schema.name.namespace,
        base or stem(schema),
        tuple([(a.name, a.type) for a in inputs_of(schema)]),
        result_types(schema),
    )


def plain_arguments(arguments: Iterable[Argument]) -> tuple[Argument, ...]:
    return tuple([a._replace(alias=None) if a.alias else a for a in arguments])


def plain_returns(returns: Iterable[Return]) -> tuple[Return, ...]:
    return tuple([r._replace(alias=None) if r.alias else r for r in returns])


def has_aliases(schema: Schema) -> bool:
    return any([a.alias for a in schema.arguments]) or any(
        [r.alias for r in schema.returns]
    )
