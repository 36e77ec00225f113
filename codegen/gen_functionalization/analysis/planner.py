"""Decide each operator's kernel, and gather the decisions into a Plan."""

from __future__ import annotations

from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from ..diagnostics import Diagnostics
from ..reader.declarations import Inputs, Rule
from ..resources import resource_dir
from ..schema.model import ATEN, Name, Schema
from .amendments import origins_of, with_hidden_writes, with_origins
from .catalog import NO_RULE, Catalog, Entry, RuleError
from .classify import Facts, classify
from .decompositions import checked_decomposition
from .mutations import Decision, plan_mutation, refusal
from .plan import (
    BuiltinCall,
    Decompose,
    HiddenMutation,
    Mutation,
    Operator,
    PassThrough,
    Plan,
    Refuse,
    ViewCall,
)
from .signatures import has_aliases, written
from .views import Views

_VIEW_KEYS = ("copy", "inverse", "inverse_view", "layout")
_MUTATION_KEYS = (
    "functional",
    "mutates_when",
    "dtype",
    "overlap",
    "resizes",
    "renames",
    "stores",
    "takes_dtype",
    "takes_shape",
    "itemwise",
)


def analyze(inputs: Inputs, diagnostics: Diagnostics, ops: Sequence[str] = ()) -> Plan:
    """`ops` are globs; they choose among the decisions and never change one."""
    catalog = Catalog(inputs, diagnostics)
    views = Views(catalog)
    operators = []
    for name, entry in sorted(catalog.declared.items()):
        is_chosen = not ops or _matches(name, ops)
        sink = diagnostics if is_chosen else Diagnostics()
        operator = _plan_or_report(entry, inputs, catalog, views, sink)
        if operator is not None and is_chosen:
            operators.append(operator)
    if operators:
        _warn_of_unused_globs(ops, list(catalog.declared), diagnostics)
    used = {op.view.schema.name: op.view for op in operators if op.view}
    variants = {v.schema.name: v for op in operators for v in op.variants}
    called = {
        name for op in operators if op.name.namespace != ATEN for name in _called(op)
    }
    entries = [catalog.entry(n) for n in sorted(called) if n.namespace != ATEN]
    return Plan(
        tuple(operators),
        dict(sorted(used.items())),
        dict(sorted(variants.items())),
        tuple(entry.schema for entry in entries if entry is not None),
    )


def _called(operator: Operator) -> list[Name]:
    """The operators that its kernel puts in its place."""
    if (view := operator.view) is not None:
        scatter = view.inverse.operator if view.inverse.method == "scatter" else None
        return [name for name in (view.copy.name, scatter, view.inverse.copy) if name]
    kernel = operator.kernel
    parts = (
        (kernel.then, kernel.otherwise)
        if isinstance(kernel, HiddenMutation)
        else (kernel,)
    )
    return [part.functional.name for part in parts if isinstance(part, Mutation)]


def _matches(name: Name, globs: Sequence[str]) -> bool:
    spellings = (str(name), name.local, f"{name.namespace}::{name.base}", name.base)
    return any(fnmatchcase(text, glob) for glob in globs for text in spellings)


def _warn_of_unused_globs(
    globs: Sequence[str], names: list[Name], diagnostics: Diagnostics
) -> None:
    for glob in globs:
        if not any(_matches(name, [glob]) for name in names):
            message = f"no operator matches --ops {glob}"
            diagnostics.warning("unused-ops", message, "`list` shows their names")


def _plan_or_report(
    entry: Entry,
    inputs: Inputs,
    catalog: Catalog,
    views: Views,
    diagnostics: Diagnostics,
) -> Operator | None:
    name = entry.schema.name
    try:
        operator = _plan(entry, catalog.rule(name), catalog, views)
    except RuleError as error:
        placed = inputs.rules.get(name)
        position = placed.position if placed else entry.declaration.position
        if name.namespace != ATEN or Path(position.path).parent != resource_dir("yaml"):
            message, remedy = error.args
            diagnostics.error("bad-rule", message, remedy, position)
            return None
        # The built-in rules describe the installed aten, and this entry is another release's.
        catalog.forget_rule(name)
        operator = _plan(entry, NO_RULE, catalog, views)
    if isinstance(operator.kernel, Refuse) and operator.decomposition is None:
        diagnostics.warning(
            "unsupported",
            f"the kernel of {name} can only raise an error: {operator.kernel_reason}",
            "give it a `decomposition` rule, or a `skip` rule to leave it alone",
            operator.position,
        )
    if _is_named_like_a_mutation(operator):
        diagnostics.warning(
            "unmarked-write",
            f"{name} is named like a mutation, but declares no write",
            "mark what it writes to, as in `Tensor(a!) out`, or give it the rule"
            " `mutates: [NAME]`; `mutates: []` says that it writes to nothing",
            operator.position,
        )
    return operator


def _is_named_like_a_mutation(operator: Operator) -> bool:
    schema, rule, name = operator.schema, operator.rule, operator.name
    if name.namespace == ATEN or operator.mutated or name.base.endswith("__"):
        return False
    # One that returns nothing has had the reader's warning.
    returns_nothing = all(result.type.base == "NoneType" for result in schema.returns)
    if returns_nothing or rule.mutates is not None or rule.skip is not None:
        return False
    is_named = name.base.endswith(("_", "_out")) or f"_{name.overload}".endswith("_out")
    return is_named and any(a.type.holds_tensors for a in schema.arguments)


def _plan(entry: Entry, rule: Rule, catalog: Catalog, views: Views) -> Operator:
    schema = entry.schema
    facts = classify(entry, rule)
    kernel, reason, variants = _decide(entry, facts, rule, catalog, views)
    view = None
    if isinstance(kernel, ViewCall):
        view = views.records[kernel.view]
    elif rule.builtin and facts.is_view and not facts.mutated:
        view = views.record(schema)
        variants = views.variants[schema.name]
    decomposition = None
    if rule.decomposition is not None and rule.skip is None:
        decomposition = checked_decomposition(schema, rule.decomposition)
        reason = f"in Python a rule decomposes it; in C++, {reason}"
    return Operator(
        schema,
        entry.declaration.position,
        *facts,
        kernel=kernel,
        kernel_reason=reason,
        variants=variants,
        view=view,
        autogen_of=entry.declaration.schema.name if entry.is_autogen else None,
        decomposition=decomposition,
        leaks=rule.leaks or (),
        refunctionalize=rule.refunctionalize or (),
        hidden_writes=tuple(n for n in rule.mutates or () if n not in facts.mutated),
        hidden_flag=rule.mutates_when,
        rule=rule,
    )


def _decide(
    entry: Entry, facts: Facts, rule: Rule, catalog: Catalog, views: Views
) -> Decision:
    schema = entry.schema
    if rule.skip is not None:
        return Decision(None, f"a rule skips it: {rule.skip}")
    if rule.builtin is not None:
        if schema.name.namespace != ATEN:
            raise RuleError(
                f"`builtin` does not apply to {schema.name}",
                "the runtime's own kernels are written for aten's operators",
            )
        reason = f"it acts on storage, so the runtime's `{rule.builtin}` serves it"
        return Decision(BuiltinCall(rule.builtin), reason)
    if rule.mutates == () and not facts.is_view and rule.returns is None:
        return Decision(PassThrough(), "a rule says that it changes no values")
    base = _base_beside_writes(schema, facts, rule)
    is_replaced = rule.functional or rule.view or (rule.mutates and not base)
    if facts.is_composite and not is_replaced:
        return Decision(Decompose(), "it runs as the operators that it calls")
    if base:
        return refusal(schema, f"it both mutates and returns a view of {base}")
    if rule.returns is not None:
        return _decide_by_returns(entry, facts, rule, catalog, views)
    if facts.mutates_metadata or rule.view or (facts.is_view and not facts.mutated):
        _reject_keys(entry, rule, ("mutates", *_MUTATION_KEYS), "a mutation")
        return views.plan_call(schema, rule, facts.mutates_metadata)
    _reject_keys(entry, rule, _VIEW_KEYS, "a view")
    if facts.mutated or rule.mutates:
        return plan_mutation(entry, rule, catalog)
    _reject_keys(entry, rule, _MUTATION_KEYS, "a mutation")
    if base := _base_of_unmarked_returns(schema):
        why = f"its returns may be views of {base}, but have no alias annotation"
        return refusal(schema, why)
    if has_aliases(schema):
        return Decision(
            PassThrough(), "its alias annotations have no effect on tensors"
        )
    return Decision(None, "it needs none: a functional operator runs on current values")


def _base_beside_writes(schema: Schema, facts: Facts, rule: Rule) -> str | None:
    """The argument that a result is a view of, where rules make it a mutation and a view."""
    if rule.returns is None and not rule.mutates:
        return None
    writes = written(with_hidden_writes(schema, rule))
    bases = [
        origin.arguments[0] for origin in origins_of(schema, rule) if origin.is_view
    ]
    return bases[0] if bases and writes and not facts.mutates_metadata else None


def _decide_by_returns(
    entry: Entry, facts: Facts, rule: Rule, catalog: Catalog, views: Views
) -> Decision:
    schema, origins = entry.schema, origins_of(entry.schema, rule)
    if any(origin.is_view for origin in origins) or facts.mutates_metadata or rule.view:
        keys = ("mutates",) * bool(rule.mutates) + _MUTATION_KEYS
        _reject_keys(entry, rule, keys, "a mutation")
        meant = with_origins(schema, origins)
        return views.plan_call(meant, rule, facts.mutates_metadata)
    _reject_keys(entry, rule, _VIEW_KEYS, "a view")
    if facts.mutated or rule.mutates or any(origin.arguments for origin in origins):
        return plan_mutation(entry, rule, catalog)
    _reject_keys(entry, rule, _MUTATION_KEYS, "a mutation")
    return Decision(PassThrough(), "a rule says that its results are new")


def _base_of_unmarked_returns(schema: Schema) -> str | None:
    """`Tensor(a -> *)` says that any tensor may alias the argument afterwards."""
    if any(result.type.holds_tensors for result in schema.returns):
        for argument in schema.arguments:
            if argument.alias and "*" in argument.alias.sets_after:
                return argument.name
    return None


def _reject_keys(entry: Entry, rule: Rule, keys: Sequence[str], what: str) -> None:
    if rule is NO_RULE:
        return
    for key in keys:
        if getattr(rule, key) is not None:
            raise RuleError(
                f"`{key}` is a rule for {what}, which {entry.schema.name} is not",
                "remove it, or say what the schema leaves out with `mutates` or `view`",
            )
