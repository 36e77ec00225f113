"""The schemas of the variants that an `autogen:` key only names."""

from __future__ import annotations

from string import ascii_lowercase

from ..schema.model import TENSOR, Alias, Argument, Name, Return, Schema
from .signatures import (
    inputs_of,
    is_in_place,
    is_out,
    plain_arguments,
    plain_returns,
    unreturned_writes,
    written,
)


def autogen_schema(source: Schema, name: Name) -> Schema | None:
    """None if `source` has no variant of the form that `name` asks for."""
    if name.overload != "out" and not name.overload.endswith("_out"):
        return _functional(source, name) if written(source) else None
    if any(map(is_out, source.arguments)):
        return None
    if is_in_place(source):
        return _out_from_in_place(source, name)
    return _out_from_returns(source, name)


def _functional(source: Schema, name: Name) -> Schema:
    final_values = [
        Return(a.type, name=f"{a.name}_out") for a in unreturned_writes(source)
    ]
    returns = (*plain_returns(source.returns), *final_values)
    return Schema(name, plain_arguments(inputs_of(source)), returns)


def _out_from_in_place(source: Schema, name: Name) -> Schema:
    target, *others = source.arguments
    out = Argument("out", target.type, target.alias, keyword_only=True)
    return Schema(name, (target._replace(alias=None), *others, out), source.returns)


def _out_from_returns(source: Schema, name: Name) -> Schema | None:
    used = {s for a in source.arguments if a.alias for s in a.alias.sets}
    letters = [letter for letter in ascii_lowercase if letter not in used]
    if len(source.returns) > len(letters):
        return None
    outs = [
        Argument(
            "out" if len(source.returns) == 1 else f"out{index}",
            result.type,
            Alias((letters[index],), is_write=True),
            keyword_only=True,
        )
        for index, result in enumerate(source.returns)
        if result.type.holds_tensors
    ]
    if not outs:
        return None
    if all(result.type == TENSOR for result in source.returns):
        returns = [Return(out.type, out.alias) for out in outs]
    else:
        returns = [r for r in source.returns if not r.type.holds_tensors]
    return Schema(name, (*inputs_of(source), *outs), tuple(returns))
