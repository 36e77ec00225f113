"""What a library that is loaded into the dispatcher needs, beyond each kernel's steps."""

from __future__ import annotations

from typing import Literal, NamedTuple

from ..schema.model import ATEN, Name, Schema
from .plan import (
    BuiltinCall,
    Decompose,
    HiddenMutation,
    Mutation,
    Operator,
    Plan,
    Variant,
    View,
    ViewCall,
)


class Tracking(NamedTuple):
    """What autograd must be told of a custom operator. It knows aten's.

    `arguments` are those that it mutates, or the base of the view.
    """

    role: Literal["mutation", "view", "view_in_place"]
    arguments: tuple[str, ...]


def has_dispatcher_kernel(operator: Operator) -> bool:
    # Only PyTorch can tell a constant from a tensor that another pass has wrapped.
    return operator.kernel is not None and operator.kernel != BuiltinCall("lift")


def is_left_to_compilers(operator: Operator) -> bool:
    """Whether the schema tells compile and export all, so that they need no kernel."""
    return (
        operator.name.namespace != ATEN
        and any(argument.is_written for argument in operator.schema.arguments)
        and not isinstance(operator.kernel, Decompose | ViewCall | BuiltinCall)
        and not operator.hidden_writes
        and operator.rule.returns is None
    )


def mutations_of(operator: Operator) -> list[Mutation]:
    kernel = operator.kernel
    if isinstance(kernel, HiddenMutation):
        return [k for k in (kernel.then, kernel.otherwise) if isinstance(k, Mutation)]
    return [kernel] if isinstance(kernel, Mutation) else []


def tracking_of(plan: Plan, operator: Operator) -> Tracking | None:
    kernel = operator.kernel
    if operator.name.namespace == ATEN:
        return None
    if isinstance(kernel, ViewCall):
        view = plan.views[kernel.view]
        if view.inverse.method == "detach":
            return None
        return Tracking("view_in_place" if kernel.in_place else "view", (view.base,))
    if mutations := mutations_of(operator):
        return Tracking("mutation", tuple(w.argument for w in mutations[0].writes))
    return None


def declared_partners(plan: Plan) -> list[Name]:
    """The authors' own operators that kernels call, which may lack a derivative."""
    names: set[Name | None] = set()
    for view in plan.views.values():
        names |= {view.copy.name, view.inverse.copy}
        if view.inverse.method == "scatter":
            names.add(view.inverse.operator)
    for operator in plan.operators:
        for mutation in mutations_of(operator):
            names.add(mutation.functional.name)
    return sorted(
        n for n in names if n and n.namespace != ATEN and n not in plan.variants
    )


def copied_arguments(plan: Plan, variant: Variant) -> tuple[str, ...]:
    """Those that a functional variant clones, or the base of a view."""
    if variant.role == "functional":
        return variant.mutated
    return (plan.views[variant.source.name].base,)


def position(schema: Schema, argument: str) -> int:
    return [each.name for each in schema.arguments].index(argument)


def dim_position(view: View) -> int:
    """Of the argument along which the view's pieces lie, or 0 if it has no pieces."""
    has_pieces = view.inverse.method in ("select_piece", "slice_piece")
    return position(view.schema, "dim") if has_pieces else 0
