"""The decisions about one operator, as plain data."""

from __future__ import annotations

from typing import TypedDict

from ..analysis.plan import (
    BuiltinCall,
    Decompose,
    HiddenMutation,
    Inverse,
    Mutation,
    Operator,
    PassThrough,
    Refuse,
    ViewCall,
)
from ..schema.model import Schema

_KERNEL_WORDS = {
    BuiltinCall: "builtin",
    Decompose: "decompose",
    HiddenMutation: "mutation",
    Mutation: "mutation",
    PassThrough: "pass_through",
    Refuse: "refuse",
    ViewCall: "view",
}


class VariantFacts(TypedDict):
    name: str
    role: str
    schema: str


class Facts(TypedDict):
    """The keys of `list --format json`; docs/cli.md says what each holds."""

    name: str
    kind: str
    schema: str
    reason: str
    is_composite: bool
    is_view: bool
    mutated: list[str]
    mutates_metadata: bool
    kernel: str | None
    kernel_reason: str
    functional: str | None
    copy: str | None
    inverse: str | None
    decomposition: str | None
    variants: list[VariantFacts]
    autogen_of: str | None
    leaks: list[str]
    file: str
    line: int


def facts_of(op: Operator) -> Facts:
    functional = functional_of(op)
    return {
        "name": str(op.name),
        "kind": op.kind,
        "schema": str(op.schema),
        "reason": op.reason,
        "is_composite": op.is_composite,
        "is_view": op.is_view,
        "mutated": list(op.mutated),
        "mutates_metadata": op.mutates_metadata,
        "kernel": _KERNEL_WORDS[type(op.kernel)] if op.kernel is not None else None,
        "kernel_reason": op.kernel_reason,
        "functional": str(functional.name) if functional else None,
        "copy": str(op.view.copy.name) if op.view else None,
        "inverse": _inverse_name(op.view.inverse) if op.view else None,
        "decomposition": op.decomposition,
        "variants": [
            {"name": str(v.schema.name), "role": v.role, "schema": str(v.schema)}
            for v in op.variants
        ],
        "autogen_of": str(op.autogen_of) if op.autogen_of else None,
        "leaks": [str(name) for name in op.leaks],
        "file": op.position.path,
        "line": op.position.line,
    }


def functional_of(op: Operator) -> Schema | None:
    mutation = op.kernel.then if isinstance(op.kernel, HiddenMutation) else op.kernel
    return mutation.functional if isinstance(mutation, Mutation) else None


def kernel_summary(op: Operator) -> str:
    """What the kernel calls, or why it calls nothing in particular."""
    if op.decomposition is None:
        if functional := functional_of(op):
            return f"calls {functional.name}"
        if op.view and isinstance(op.kernel, ViewCall):
            return f"{op.view.copy.name}; inverse: {_inverse_name(op.view.inverse)}"
    return op.kernel_reason


def _inverse_name(inverse: Inverse) -> str:
    return str(inverse.operator or inverse.method)
