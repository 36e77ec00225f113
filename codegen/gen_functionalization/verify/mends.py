"""The corrected schema and the rule for an operator, from what it was seen to do."""

from __future__ import annotations

from typing import NamedTuple

from ..analysis.amendments import Origin, origins_of, with_origins, with_writes
from ..analysis.plan import Operator
from ..describe.facts import functional_of
from ..reader.declarations import Rule
from ..schema.model import Name, Schema
from .records import Differed

_PARTNER_KEYS = ("functional", "copy", "inverse", "inverse_view", "view")


class Mend(NamedTuple):
    """Either define the operator with `schema`, or set `rule` and take out the keys `dropped`."""

    schema: Schema | None = None
    rule: dict[str, object] = {}  # noqa: RUF012
    dropped: tuple[str, ...] = ()
    advice: str = ""


def truthful(op: Operator, writes: list[str], origins: tuple[Origin, ...]) -> Mend:
    """`writes` are all the arguments that it writes to, and `origins` what it returns."""
    rule: dict[str, object] = {}
    dropped = []
    hidden = [name for name in writes if name not in op.mutated]
    if set(hidden) != set(op.hidden_writes) or (op.rule.mutates == () and writes):
        if hidden:
            rule["mutates"] = hidden
        else:
            dropped.append("mutates")
    if origins != origins_of(op.schema, op.rule):
        rule["returns"] = [str(origin) for origin in origins]
    if rule and op.rule.functional is not None:
        dropped.append("functional")  # It lacks what the operator turns out to do.
    schema = with_origins(with_writes(op.schema, writes), origins)
    bases = {origin.arguments for origin in origins if origin.is_view}
    has_others = any(
        not origin.is_view and not bases & {origin.arguments} for origin in origins
    )
    advice = ""
    if bases and (writes or has_others or not _is_one_tensor(op.schema, bases)):
        advice = "its kernel can then only raise an error, until it has a `decomposition` rule"
    elif origins_of(schema, Rule()) != origins and (writes or len(set(origins)) > 1):
        advice = "prefer the rule: the kernel for that schema can only raise an error"
    elif not any(origin.arguments for origin in origins) and "returns" in rule:
        advice = "prefer the schema: torch.compile and torch.export go by it"
    return Mend(schema, rule, tuple(dropped), advice)


def partners_of(op: Operator) -> list[Name]:
    """The author's own operators that its kernel calls in its place."""
    if op.decomposition is not None:
        return []
    forms = [functional.name] if (functional := functional_of(op)) else []
    if op.view is not None:
        forms += filter(None, (op.view.copy.name, op.view.inverse.operator))
    derived = {variant.schema.name for variant in op.variants}
    return [name for name in forms if name not in derived]


def for_difference(op: Operator, difference: Differed) -> Mend:
    given = tuple(key for key in _PARTNER_KEYS if getattr(op.rule, key) is not None)
    if op.decomposition is not None:
        return Mend(dropped=("decomposition",), advice="or correct that decomposition")
    if difference.cause == "overlap" and op.rule.overlap is not None:
        return Mend(dropped=("overlap",))
    if difference.cause == "overlap":
        advice = "the kernel then refuses arguments that overlap; pass a clone instead"
        return Mend(rule={"overlap": "disjoint"}, advice=advice)
    if partners_of(op):
        advice = "if the two are meant to agree, one of their kernels has a bug"
        return Mend(rule={"derive": True}, dropped=given, advice=advice)
    if difference.cause == "metadata" and op.mutated and not op.mutates_metadata:
        return Mend(rule={"inplace_view": True})
    keys = (
        *given,
        *(k for k in ("layout", "dtype", "resizes") if getattr(op.rule, k) is not None),
    )
    if keys:
        return Mend(dropped=keys)
    if op.mutates_metadata:
        return Mend(rule={"inplace_view": False})
    return Mend(
        rule={"skip": "its generated kernel differs from eager"},
        advice="or say what it does with a `decomposition` rule",
    )


def without_write(schema: Schema, name: str) -> Schema:
    """A result that is the argument stays an alias of it."""
    argument = schema.argument(name)
    returns = tuple(
        (
            r._replace(alias=r.alias._replace(is_write=False))
            if r.alias and schema.aliased_by(r) == argument
            else r
        )
        for r in schema.returns
    )
    kept = next((r.alias for r in returns if schema.aliased_by(r) == argument), None)
    arguments = tuple(
        a._replace(alias=kept) if a == argument else a for a in schema.arguments
    )
    return Schema(schema.name, arguments, returns)


def _is_one_tensor(schema: Schema, bases: set[tuple[str, ...]]) -> bool:
    names = {name for base in bases for name in base}
    return [str(a.type) for a in schema.arguments if a.name in names] == ["Tensor"]
