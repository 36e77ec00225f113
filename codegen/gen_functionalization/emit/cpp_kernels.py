"""One operator's kernel, variants and autograd record, as the templates take them."""

from __future__ import annotations

from typing import NamedTuple

from ..analysis.plan import (
    BuiltinCall,
    Decompose,
    HiddenMutation,
    Mutation,
    Operator,
    PassThrough,
    Plan,
    Refuse,
    Source,
    Variant,
    View,
    ViewCall,
)
from ..schema.model import ATEN, Name, Schema
from .cpp_syntax import argument_names, braces, parameter_type, string


class Kernel(NamedTuple):
    """`statements` run where `condition` is empty or holds, and `otherwise` elsewhere."""

    function: str
    schema: str
    arguments: list[str]
    statements: list[str]
    condition: str = ""
    otherwise: list[str] = []  # noqa: RUF012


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


def has_kernel(operator: Operator) -> bool:
    # Only PyTorch can tell a constant from a tensor that another pass has wrapped.
    return operator.kernel is not None and operator.kernel != BuiltinCall("lift")


def build_kernel(plan: Plan, operator: Operator, function: str) -> Kernel:
    kernel = operator.kernel
    schema = string(str(operator.schema))
    if isinstance(kernel, Decompose):
        return Kernel(function, schema, [], ["call.decompose();"])
    if isinstance(kernel, BuiltinCall):
        return Kernel(function, schema, [], [f"call.{kernel.builtin}();"])
    if isinstance(kernel, Refuse):
        return Kernel(function, schema, [], [f"call.refuse({string(kernel.message)});"])
    if kernel is None or isinstance(kernel, PassThrough):
        return Kernel(function, schema, [], ["call.pass_through();"])

    names = argument_names(operator.schema)
    arguments = list(names.values())
    if isinstance(kernel, ViewCall):
        return Kernel(function, schema, arguments, _view_call(plan, kernel, names))
    if isinstance(kernel, Mutation):
        return Kernel(function, schema, arguments, _mutation(kernel, names))
    tests = [f"call.is_true({names[kernel.flag]})"] if kernel.flag else []
    tests.append(f"call.any_given({braces(names[name] for name in kernel.tensors)})")
    otherwise = ["call.pass_through();"]
    if isinstance(kernel.otherwise, Mutation):
        otherwise = _mutation(kernel.otherwise, names)
    then = _mutation(kernel.then, names)
    return Kernel(function, schema, arguments, then, " && ".join(tests), otherwise)


def _mutation(mutation: Mutation, names: dict[str, str]) -> list[str]:
    statements = []
    if mutation.itemwise:
        lists = braces(names[name] for name in mutation.itemwise)
        statements.append(f"if (call.item_by_item({lists})) return;")
    targets = braces([names[write.argument] for write in mutation.writes])
    statements.append(f"call.check(Overlap::{mutation.overlap}, {targets});")
    sources = [_source(source, names) for source in mutation.sources]
    if mutation.broadcasts_copy:
        statements.append(f"call.compute_copy({', '.join(sources[:2])});")
    else:
        functional = string(str(mutation.functional.name))
        statements.append(f"call.compute({functional}, {braces(sources)});")
    for write in mutation.writes:
        shape = "resized" if write.resizes else "fixed"
        statements.append(
            f"call.write({names[write.argument]}, result({write.result}), "
            f"Dtype::{write.dtype}, Shape::{shape});"
        )
    returns = [
        names[item] if isinstance(item, str) else f"result({item})"
        for item in mutation.returns
    ]
    return [*statements, f"call.finish({braces(returns)});"]


def _source(source: Source, names: dict[str, str]) -> str:
    if source.how == "value":
        return names[source.argument]
    if source.how == "default":
        return "its_default()"
    if source.how == "dtype_or":
        return f"dtype_or({names[source.argument]}, {names[source.target]})"
    return f"{source.how}({names[source.target]})"


def _view_call(plan: Plan, call: ViewCall, names: dict[str, str]) -> list[str]:
    method = "view_in_place" if call.in_place else "view"
    arguments = braces(names[name] for name in call.arguments)
    return [
        "static constexpr View the_view{",
        *(f"    .{field}," for field in _view_fields(plan.views[call.view])),
        "};",
        f"call.{method}(the_view, {arguments});",
    ]


def _view_fields(view: View) -> list[str]:
    inverse = view.inverse
    has_pieces = inverse.method in ("select_piece", "slice_piece")
    fields = {
        "view": string(str(view.schema.name)),
        "copy": string(str(view.copy.name)),
        "base": _position(view.schema, view.base),
        "inverse": f"Inverse::{inverse.method}",
        "inverse_operator": inverse.operator and string(str(inverse.operator)),
        "inverse_copy": inverse.copy and string(str(inverse.copy)),
        "dim": has_pieces and _position(view.schema, "dim"),
        "layout": view.layout != "any" and f"Layout::{view.layout}",
        "may_overlap": view.may_overlap and "true",
        "copy_only": view.in_place and "true",
    }
    return [f"{key} = {value}" for key, value in fields.items() if value]


def _position(schema: Schema, name: str) -> int:
    return [argument.name for argument in schema.arguments].index(name)


def _base_of(plan: Plan, variant: Variant) -> int:
    return _position(variant.source, plan.views[variant.source.name].base)


def variant_record(plan: Plan, variant: Variant, name: str) -> Record:
    positions = [_position(variant.source, name) for name in variant.mutated]
    fields = [
        f"Variant::{variant.role}",
        string(str(variant.schema)),
        string(str(variant.source.name)),
        braces(positions or [_base_of(plan, variant)]),
    ]
    return Record("Variant", f"variant_{name}", fields)


def tracked_record(plan: Plan, operator: Operator, name: str) -> Record | None:
    """What autograd must be told of a custom operator. It knows aten's."""
    kernel = operator.kernel
    if operator.name.namespace == ATEN:
        return None
    if isinstance(kernel, ViewCall):
        if plan.views[kernel.view].inverse.method == "detach":
            return None
        role = "view_in_place" if kernel.in_place else "view"
        arguments = [plan.views[kernel.view].base]
    elif isinstance(kernel, Mutation | HiddenMutation):
        role = "mutation"
        mutation = kernel if isinstance(kernel, Mutation) else kernel.then
        arguments = [write.argument for write in mutation.writes]
    else:
        return None
    positions = braces(_position(operator.schema, name) for name in arguments)
    fields = [f"Tracked::{role}", string(str(operator.name)), positions]
    if flag := operator.hidden_flag:
        hidden = [_position(operator.schema, name) for name in operator.hidden_writes]
        fields += [braces(hidden), str(_position(operator.schema, flag))]
    return Record("Tracked", f"tracked_{name}", fields)


def declared_partners(plan: Plan) -> list[Name]:
    """The authors' own operators that kernels call, which may lack a derivative."""
    names = {
        name
        for view in plan.views.values()
        for name in (view.copy.name, view.inverse.copy)
    }
    names |= {
        v.inverse.operator for v in plan.views.values() if v.inverse.method == "scatter"
    }
    for operator in plan.operators:
        kernel = operator.kernel
        kernels = (
            (kernel.then, kernel.otherwise)
            if isinstance(kernel, HiddenMutation)
            else (kernel,)
        )
        names.update(k.functional.name for k in kernels if isinstance(k, Mutation))
    return sorted(
        n for n in names if n and n.namespace != ATEN and n not in plan.variants
    )


def partner_record(partner: Name, name: str) -> Record:
    return Record(
        "Tracked", f"partner_{name}", ["Tracked::mutation", string(str(partner)), "{}"]
    )


def copy_function(plan: Plan, variant: Variant, name: str) -> CopyFunction:
    names = argument_names(variant.schema)
    parameters = [
        f"{parameter_type(argument.type)} {names[argument.name]}"
        for argument in variant.schema.arguments
    ]
    boxed = braces(f"c10::IValue({name})" for name in names.values())
    fields = [string(str(variant.source.name)), boxed, str(_base_of(plan, variant))]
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
    schema = string(str(variant.schema))
    return CopyFunction(name, schema, returns, parameters, call, result)
