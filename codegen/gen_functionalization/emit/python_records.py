"""The module-level records of the Python output: variants, views and copying functions."""

from __future__ import annotations

from typing import NamedTuple

from ..analysis.plan import Plan, Variant, View
from ..schema.defaults import default_value
from ..schema.model import Name
from .python_kernels import passed
from .python_names import Names, overload
from .python_syntax import (
    Expression,
    call,
    listing,
    literal,
    named,
    prefixed,
    string,
)


class Record(NamedTuple):
    name: str
    value: Expression


class CopyFunction(NamedTuple):
    variant: Variant
    signature: Expression
    returned: Expression


def variant_record(names: Names, variant: Variant) -> Record:
    options = []
    if variant.mutated:
        options.append(named("mutated", listing(map(string, variant.mutated))))
    if variant.reshapes:
        options.append("reshapes=True")
    if variant.returns:
        options.append(named("returns", listing(map(string, variant.returns))))
    value = call(
        "library.variant",
        string(variant.role),
        string(str(variant.schema)),
        string(str(variant.source)),
        *options,
    )
    return Record(names.variants[variant.schema.name], value)


def view_record(plan: Plan, names: Names, view: View) -> Record:
    def operator(name: Name) -> str:
        return names.variants[name] if name in plan.variants else string(str(name))

    base = [a.name for a in view.schema.arguments].index(view.base)
    options = [
        named("copy", operator(view.copy.name)),
        named("inverse", string(view.inverse.method)),
    ]
    if view.inverse.operator:
        options.append(named("inverse_op", operator(view.inverse.operator)))
    if view.inverse.copy:
        options.append(named("inverse_copy", operator(view.inverse.copy)))
    for key, value, default in (
        ("base", str(base), "0"),
        ("outputs", string(view.outputs), string("one")),
        ("layout", string(view.layout), string("any")),
        ("may_overlap", str(view.may_overlap), "False"),
        ("in_place", str(view.in_place), "False"),
        ("is_undeclared", str(view.declared is not None), "False"),
    ):
        if value != default:
            options.append(named(key, value))
    record = call("library.view_record", string(str(view.schema.name)), *options)
    return Record(names.views[view.schema.name], record)


def copy_function(names: Names, variant: Variant) -> CopyFunction:
    arguments = variant.source.arguments
    local = names.parameters(variant.source)
    parameters: list[Expression] = []
    for index, argument in enumerate(arguments):
        if argument.keyword_only and "*" not in parameters:
            parameters.append("*")
        # Python refuses a positional parameter without a default after one that has one.
        later = [a for a in arguments[index:] if not a.keyword_only]
        name = local[argument.name]
        if argument.default is None or any(a.default is None for a in later):
            parameters.append(name)
        else:
            parameters.append(prefixed(f"{name}=", literal(default_value(argument))))
    values = [passed(a, local[a.name]) for a in arguments]
    helper = "runtime.copy_of_reshape" if variant.reshapes else "runtime.copy_of_view"
    return CopyFunction(
        variant,
        call(names.copies[variant.schema.name], *parameters),
        call(helper, overload(variant.source.name), *values),
    )
