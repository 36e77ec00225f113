"""The constants beside the C++ kernels, and the functions of the public header."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ..analysis.dispatcher import (
    copied_arguments,
    is_left_to_compilers,
    position,
    tracking_of,
)
from ..analysis.plan import Operator, Plan, Variant
from ..schema.model import Name, Schema
from .cpp_syntax import argument_names, braces, parameter_type, string


class Record(NamedTuple):
    """A constant of the runtime's class `type`."""

    type: str
    name: str
    fields: list[str]


class CopyFunction(NamedTuple):
    name: str
    schema: str
    returns: str
    parameters: list[str]
    call: str
    result: str


def _positions(schema: Schema, names: Iterable[str]) -> str:
    return braces(position(schema, name) if name else -1 for name in names)


def operator_records(plan: Plan, operator: Operator, name: str) -> Iterator[Record]:
    if is_left_to_compilers(operator):
        yield Record("AsFallback", f"fallback_{name}", [string(operator.name)])
    if (view := plan.views.get(operator.name)) and view.declared:
        fields = [string(view.declared), string(operator.name)]
        yield Record("DeclaredView", f"declared_{name}", fields)
    if tracking := tracking_of(plan, operator):
        schema = operator.schema
        fields = [
            f"Tracked::{tracking.role}",
            string(operator.name),
            _positions(schema, tracking.arguments),
        ]
        if flag := operator.hidden_flag:
            fields += [
                _positions(schema, operator.hidden_writes),
                str(position(schema, flag)),
            ]
        yield Record("Tracked", f"tracked_{name}", fields)


def variant_record(plan: Plan, variant: Variant, name: str) -> Record:
    fields = [
        f"Variant::{variant.role}",
        string(variant.schema),
        string(variant.source.name),
        _positions(variant.source, copied_arguments(plan, variant)),
    ]
    if variant.returns:
        fields.append(_positions(variant.source, variant.returns))
    return Record("Variant", f"variant_{name}", fields)


def partner_record(partner: Name, name: str) -> Record:
    return Record(
        "Tracked", f"partner_{name}", ["Tracked::mutation", string(partner), "{}"]
    )


def copy_function(plan: Plan, variant: Variant, name: str) -> CopyFunction:
    names = argument_names(variant.schema)
    parameters = [
        f"{parameter_type(argument.type)} {names[argument.name]}"
        for argument in variant.schema.arguments
    ]
    boxed = braces(f"c10::IValue({name})" for name in names.values())
    (base,) = copied_arguments(plan, variant)
    fields = [string(variant.source.name), boxed, str(position(variant.source, base))]
    if variant.reshapes:
        fields.append("/*reshapes=*/true")
    returns, result = "at::Tensor", "outputs[0].toTensor()"
    if len(variant.schema.returns) > 1:
        count = len(variant.schema.returns)
        returns = f"std::tuple<{', '.join([returns] * count)}>"
        result = braces(f"outputs[{index}].toTensor()" for index in range(count))
    elif variant.schema.returns[0].type.is_list:
        returns, result = "std::vector<at::Tensor>", "outputs[0].toTensorVector()"
    call = f"detail::copies_of({', '.join(fields)})"
    schema = string(variant.schema)
    return CopyFunction(name, schema, returns, parameters, call, result)
