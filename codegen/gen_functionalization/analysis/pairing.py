"""Whether an operator's namesake is another form of it.

In aten it always is. Elsewhere a name proves little: `ema_` may update what `ema` only
reads. So both schemas must follow PyTorch's convention in full. Where they do not, the
form is derived, which calls the operator itself and so cannot compute something else.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NamedTuple

from ..schema.model import ATEN, Argument, Schema
from .catalog import Catalog
from .signatures import (
    family_key,
    has_aliases,
    inputs_of,
    is_in_place,
    is_out,
    plain_arguments,
    stem,
    written,
)


class Pairing(NamedTuple):
    """`doubt` says why a namesake with the right types was passed over."""

    partner: Schema | None
    doubt: str = ""


def functional_namesake(declared: Schema, schema: Schema, catalog: Catalog) -> Pairing:
    """`schema` is `declared`, with the writes and aliases that rules add to it."""
    key = family_key(schema)
    namesakes = catalog.namesakes(schema, key, key[1], f"{key[1]}_functional")
    plain = [other for other in namesakes if not has_aliases(other)]

    def objection(other: Schema) -> str | None:
        if other.name.base.endswith("_functional") and not _outs(declared):
            return _rival(schema, catalog) or _unlike(declared, other)
        if _outs(declared):
            return _not_out_form(declared, other, plain)
        return _not_in_place_form(declared) or _unlike(declared, other)

    return _choose(declared, plain, objection, catalog)


def view_namesake(schema: Schema, catalog: Catalog) -> Pairing:
    """The view that an in-place view applies to its own argument."""
    namesakes = catalog.namesakes(schema, family_key(schema), stem(schema))

    def objection(other: Schema) -> str | None:
        return (
            _not_in_place_form(schema)
            or _not_view_form(other)
            or _unlike(schema, other)
        )

    return _choose(schema, filter(has_aliases, namesakes), objection, catalog)


def copy_namesake(view: Schema, wanted: Schema, catalog: Catalog) -> Pairing:
    namesakes = catalog.namesakes(view, family_key(wanted), f"{stem(view)}_copy")
    plain = [other for other in namesakes if not has_aliases(other)]
    return _choose(
        view, plain, lambda o: _not_view_form(view) or _unlike(view, o), catalog
    )


def scatter_namesake(view: Schema, wanted: Schema, catalog: Catalog) -> Pairing:
    entry = catalog.entry(view.name._replace(base=f"{stem(view)}_scatter"))
    if not entry or has_aliases(entry.schema) or types(entry.schema) != types(wanted):
        return Pairing(None)

    def objection(other: Schema) -> str | None:
        # The changed view comes second, under any name.
        ours, theirs = (s.arguments[:1] + s.arguments[2:] for s in (wanted, other))
        if [a.name for a in ours] != [a.name for a in theirs]:
            return "their arguments have other names"
        return _not_view_form(view)

    return _choose(view, [entry.schema], objection, catalog)


def types(schema: Schema) -> object:
    return [a.type for a in schema.arguments], [r.type for r in schema.returns]


def _choose(
    owner: Schema,
    namesakes: Iterable[Schema],
    objection: Callable[[Schema], str | None],
    catalog: Catalog,
) -> Pairing:
    doubt = ""
    for other in namesakes:
        if owner.name.namespace == ATEN and not catalog.rule(owner.name).derive:
            return Pairing(other)
        why = _ruled_out(owner, other, catalog)
        if why is None and not _one_entry(owner, other, catalog):
            why = objection(other)
        if why is None:
            return Pairing(other)
        doubt = doubt or f"{other.name} is passed over, as {why}"
    return Pairing(None, doubt)


def _ruled_out(owner: Schema, other: Schema, catalog: Catalog) -> str | None:
    if catalog.rule(owner.name).derive:
        return "a rule says so"
    rule = catalog.rule(other.name)
    if rule.mutates or rule.view or set(rule.returns or ()) - {"_"}:
        return "a rule says that it writes or aliases"
    return None


def _one_entry(owner: Schema, other: Schema, catalog: Catalog) -> bool:
    """Whether an `autogen:` key makes them forms of one operator."""
    first, second = catalog.entry(owner.name), catalog.entry(other.name)
    return bool(first and second and first.declaration is second.declaration)


def _outs(schema: Schema) -> list[Argument]:
    return [a for a in schema.arguments if is_out(a)]


def _returns_just(schema: Schema, targets: list[Argument]) -> bool:
    """PyTorch's forms return the tensors that they write, unless a list is among them."""
    if any(target.type.is_list for target in targets):
        return not schema.returns
    marks_writes = all(r.alias and r.alias.is_write for r in schema.returns)
    return marks_writes and [schema.aliased_by(r) for r in schema.returns] == targets


def _not_in_place_form(schema: Schema) -> str | None:
    first = list(schema.arguments[:1])
    if (
        is_in_place(schema)
        and written(schema) == first
        and _returns_just(schema, first)
    ):
        return None
    return "an in-place form ends in `_`, writes to its first argument alone, and returns it"


def _not_out_form(schema: Schema, other: Schema, namesakes: list[Schema]) -> str | None:
    outs = _outs(schema)
    if written(schema) != outs or not _returns_just(schema, outs):
        return "an out= form writes to its keyword-only outputs alone, and returns them"
    overload = other.name.overload
    # `add.out` belongs to `add.Tensor`, which is the only overload that fits.
    is_only = schema.name.overload == "out" and len(namesakes) == 1
    if not is_only and schema.name.overload != (
        f"{overload}_out" if overload else "out"
    ):
        return "the out= form of `NAME.X` is `NAME.X_out`, or `NAME.out`"
    return _unlike_inputs(schema, other)


def _not_view_form(schema: Schema) -> str | None:
    if written(schema):
        return _not_in_place_form(schema)
    if all(schema.aliased_by(r) == schema.arguments[0] for r in schema.returns):
        return None
    return "a view's base is its first argument"


def _rival(schema: Schema, catalog: Catalog) -> str | None:
    """`f_functional` belongs to a mutable `f` before it belongs to `f_`."""
    entry = catalog.entry(schema.name._replace(base=stem(schema)))
    if entry and entry.schema.name != schema.name:
        other = entry.schema
        if written(other) and not _outs(other):
            return f"it may belong to {other.name}"
    return None


def _unlike(schema: Schema, other: Schema) -> str | None:
    if schema.name.overload != other.name.overload:
        return "their overload names differ"
    return _unlike_inputs(schema, other)


def _unlike_inputs(schema: Schema, other: Schema) -> str | None:
    if plain_arguments(inputs_of(schema)) != plain_arguments(inputs_of(other)):
        return "their defaults or keyword-only arguments differ"
    return None
