"""Pair a mutation with its functional form, or derive one."""

from __future__ import annotations

from typing import NamedTuple

from ..reader.declarations import OverlapPolicy, Rule
from ..schema.model import ATEN, Argument, Return, Schema
from .amendments import origins_of, with_hidden_writes, with_origins, with_writes
from .catalog import Catalog, Entry, RuleError
from .pairing import functional_namesake
from .plan import (
    HiddenMutation,
    Kernel,
    Mutation,
    PassThrough,
    Refuse,
    Variant,
    Write,
)
from .signatures import (
    has_aliases,
    is_in_place,
    plain_arguments,
    result_types,
    unreturned_writes,
    written,
)
from .sources import sources


class Decision(NamedTuple):
    kernel: Kernel | None
    reason: str
    variants: tuple[Variant, ...] = ()


def refusal(schema: Schema, why: str) -> Decision:
    message = (
        f"{schema.name} cannot be functionalized: {why}. Give it a `decomposition` rule"
        " and use the Python module, or split it into simpler operators."
    )
    return Decision(Refuse(message), why)


def plan_mutation(entry: Entry, rule: Rule, catalog: Catalog) -> Decision:
    declared = entry.schema
    schema = with_hidden_writes(declared, rule)
    if rule.returns is not None:
        return _plan_with_returns(entry, schema, rule, catalog)
    if why := _why_unsupported(schema):
        return refusal(schema, why)
    mutation, reason, variants = _mutation(entry, schema, rule, catalog)
    if schema is declared:
        return Decision(mutation, reason, variants)

    hidden = [a for a in written(schema) if a not in declared.arguments]
    names = tuple(a.name for a in hidden)
    reason = f"a rule says that it writes to {', '.join(names)}; {reason}"
    if rule.mutates_when is None and not all(a.type.is_optional for a in hidden):
        return Decision(mutation, reason, variants)
    otherwise: Mutation | PassThrough = PassThrough()
    if written(declared):
        plain = functional_namesake(declared, declared, catalog).partner
        otherwise = _pair(entry, declared, plain, rule) if plain else mutation
    return Decision(
        HiddenMutation(rule.mutates_when, names, mutation, otherwise), reason, variants
    )


def _plan_with_returns(
    entry: Entry, schema: Schema, rule: Rule, catalog: Catalog
) -> Decision:
    """A returned argument goes through the variant as a written one does, as a clone.

    That keeps the variant's results apart from its inputs. The kernel then hands the caller
    the argument itself, and writes back only what the operator writes.
    """
    targets = {a.name for a in written(schema)}
    origins = origins_of(entry.schema, rule)
    returned = [name for origin in origins for name in origin.arguments]
    schema = with_origins(with_writes(schema, returned), origins)
    if why := _why_unsupported(schema):
        return refusal(schema, why)
    mutation, reason, variants = _mutation(entry, schema, rule, catalog)
    writes = tuple(write for write in mutation.writes if write.argument in targets)
    names = tuple(origin.arguments[0] if origin.arguments else "" for origin in origins)
    return Decision(
        mutation._replace(writes=writes),
        f"a rule says that it returns {', '.join(returned) or 'no argument'}; {reason}",
        tuple(variant._replace(returns=names) for variant in variants),
    )


def _why_unsupported(schema: Schema) -> str | None:
    for argument in written(schema):
        if sum(suffix != "?" for suffix in argument.type.suffixes) > 1:
            return f"it writes to {argument.name}, a list of lists"
    for result in schema.returns:
        base = schema.aliased_by(result)
        if base is None or not base.type.holds_tensors:
            continue
        if not base.is_written or base.type.is_list != result.type.is_list:
            return f"it both mutates and returns a view of {base.name}"
    return None


def _mutation(
    entry: Entry, schema: Schema, rule: Rule, catalog: Catalog
) -> tuple[Mutation, str, tuple[Variant, ...]]:
    if rule.functional is not None:
        functional = catalog.named_by_rule("functional", rule.functional)
        _check_results(schema, functional)
        reason = f"a rule pairs it with {functional.name}"
        return _pair(entry, schema, functional, rule), reason, ()
    partner, doubt = functional_namesake(entry.schema, schema, catalog)
    if partner is not None:
        reason = f"{partner.name} takes the same inputs and returns what it writes"
        if schema.name.namespace != ATEN:
            reason = (
                f"it is paired by name, as both follow PyTorch's convention: {reason}"
            )
        return _pair(entry, schema, partner, rule), reason, ()
    variant = _derive(entry.schema, schema, catalog)
    why = doubt or "no functional form is declared"
    reason = f"{why}, so {variant.schema.name} is derived"
    mutation = _pair(entry, schema, variant.schema, rule, derived=True)
    return mutation, reason, (variant,)


def _derive(source: Schema, schema: Schema, catalog: Catalog) -> Variant:
    base = schema.name.base.removesuffix("_") + "_functional"
    targets = _targets(schema)
    # A returned optional argument is None where the caller left it out.
    returns = tuple(
        Return(target.type if target else result_type)
        for target, result_type in zip(targets, result_types(schema), strict=True)
    )
    name = catalog.free_name(schema.name, base)
    mutated = tuple(dict.fromkeys(target.name for target in targets if target))
    functional = Schema(name, plain_arguments(schema.arguments), returns)
    return Variant("functional", functional, source, mutated)


def _targets(schema: Schema) -> list[Argument | None]:
    """For each result of the functional form, the argument that it belongs to."""
    returned = [schema.aliased_by(result) for result in schema.returns]
    targets = [a if a and a.is_written else None for a in returned]
    return [*targets, *unreturned_writes(schema)]


def _pair(
    entry: Entry, schema: Schema, functional: Schema, rule: Rule, derived: bool = False
) -> Mutation:
    targets = _targets(schema)
    is_custom = schema.name.namespace != ATEN
    in_place = is_in_place(schema)
    over_lists = (
        in_place
        and schema.arguments[0].type.is_list
        and not (is_custom or schema.returns)
    )
    is_elementwise = over_lists or (
        "pointwise" in entry.declaration.tags and not entry.is_autogen
    )
    policy = rule.dtype or ("cast" if is_elementwise or is_custom else "same")
    overlap: OverlapPolicy = "elementwise" if is_elementwise else "unchecked"

    # The out= forms that PyTorch generates resize their argument, then copy into it.
    is_resize_and_copy = entry.is_autogen and not (is_custom or in_place)
    stores = rule.stores or ("contiguous" if is_resize_and_copy else None)

    writes: dict[str, Write] = {}
    for index, target in enumerate(targets):
        if target is not None and target.name not in writes:
            resizes = derived or not in_place if rule.resizes is None else rule.resizes
            dtype = "same" if policy == "argument" else policy
            writes[target.name] = Write(target.name, index, dtype, resizes, stores)
    first_target = next(iter(writes))
    return Mutation(
        functional,
        sources(schema, functional, first_target, rule, derived),
        tuple(writes.values()),
        tuple(
            target.name if target else index
            for index, target in enumerate(targets[: len(schema.returns)])
        ),
        rule.overlap or overlap,
        _itemwise(schema, rule, over_lists),
        bool(rule.broadcasts_copy),
    )


def _check_results(schema: Schema, functional: Schema) -> None:
    wanted = result_types(schema)
    fits = len(wanted) == len(functional.returns) and all(
        (w.base, w.is_list) == (r.type.base, r.type.is_list)
        for w, r in zip(wanted, functional.returns, strict=True)
    )
    if not fits or has_aliases(functional):
        raise RuleError(
            f"{functional.name} cannot be the functional form of {schema.name}",
            f"it must have no alias annotations, and return ({', '.join(map(str, wanted))}):"
            " the operator's returns, then its other mutated arguments",
        )


def _itemwise(schema: Schema, rule: Rule, over_lists: bool) -> tuple[str, ...]:
    extra = rule.itemwise or ()
    if extra and schema.returns:
        raise RuleError(
            f"`itemwise` does not fit {schema.name}",
            "only an operator that returns nothing can be run one item at a time",
        )
    for name in extra:
        if schema.argument(name) is None:
            raise RuleError(
                f"`itemwise` names {name}, which is no argument of {schema.name}",
                "list arguments that have one item for each mutated tensor",
            )
    return tuple(
        a.name
        for a in schema.arguments
        if a.name in extra
        or (over_lists and a.type.is_list and a.type.base in ("Tensor", "Scalar"))
    )
