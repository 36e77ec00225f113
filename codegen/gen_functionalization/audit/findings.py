"""Compare a backend's kernels with what the pass and the default kernels will call."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import Literal, NamedTuple

from ..analysis.plan import BuiltinCall, Mutation, Operator, Plan, ViewCall
from ..diagnostics import Position
from ..schema.model import Name
from .lists import Backend

FindingKind = Literal["leak", "faulty", "missing", "unreachable", "reached_by_leak"]
Calls = dict[Name, tuple[Name, ...]]

# Other backends also get the default kernels that call an operator's own view or out= form.
_LAZY_KEYS = ("Lazy", "XLA")


class Finding(NamedTuple):
    """`through` holds what a default kernel calls, or the default kernels that call it."""

    kind: FindingKind
    name: Name
    reason: str
    through: tuple[Name, ...] = ()
    position: Position | None = None


def audit(
    plan: Plan, backend: Backend, primitives: Calls, *, refunctionalized: bool = False
) -> list[Finding]:
    """At most one finding for each operator, sorted by name."""
    operators = {op.name: op for op in plan.operators}
    lacked = [op for op in plan.operators if op.name not in backend.kernels]
    leaks = {op.name: op.leaks for op in lacked if op.leaks}
    unmendable = {
        op.name: primitives[op.name] for op in lacked if op.name in primitives
    }

    findings = []
    if not refunctionalized:
        findings += [_leak("leak", name, calls) for name, calls in leaks.items()]
        findings += _faulty_kernels(operators, backend)
    findings += [_leak("missing", name, calls) for name, calls in unmendable.items()]
    for name, reason in _needs(plan, operators, backend, leaks):
        op = operators.get(name)
        if op and not (op.is_composite or op.leaks or name in backend.kernels):
            findings.append(Finding("missing", name, reason))
    below_pass = unmendable if refunctionalized else leaks | unmendable
    findings += _bypassed_kernels(operators, backend, below_pass)
    first_of_each = {finding.name: finding for finding in reversed(findings)}
    return [first_of_each[name] for name in sorted(first_of_each)]


def _leak(kind: FindingKind, name: Name, calls: tuple[Name, ...]) -> Finding:
    return Finding(kind, name, f"its default kernel calls {_listed(calls)}", calls)


def _faulty_kernels(
    operators: dict[Name, Operator], backend: Backend
) -> Iterator[Finding]:
    for name, position in backend.kernels.items():
        if name in operators and backend.key in operators[name].refunctionalize:
            reason = f"the rules say that the {backend.key} kernel must be replaced"
            yield Finding("faulty", name, reason, position=position)


def _needs(
    plan: Plan, operators: dict[Name, Operator], backend: Backend, leaks: Calls
) -> Iterator[tuple[Name, str]]:
    """The functional operators that the pass will call, each with a reason."""
    for name, view in plan.views.items():
        # Views of sparse and nested tensors have no inverse.
        if view.inverse.method != "none" and not name.base.startswith("_test_"):
            yield view.copy.name, f"the pass calls it for {name.local}"
        if view.inverse.method == "scatter" and view.inverse.operator:
            yield view.inverse.operator, f"the pass calls it for a write through {name.local}"
    for op in plan.operators:
        if (
            isinstance(op.kernel, BuiltinCall)
            and op.kernel.builtin == "storage_scatter"
        ):
            yield op.name, "the pass calls it for a write through as_strided"
    for name in backend.kernels:
        if functional := _functional_form(operators.get(name)):
            yield functional, f"the pass calls it in place of the backend's {name.local}"
    for leak, calls in leaks.items():
        for call in calls:
            if functional := _functional_form(operators.get(call)):
                yield functional, f"a re-functionalized {leak.local} calls it"


def _functional_form(op: Operator | None) -> Name | None:
    if op and isinstance(op.kernel, Mutation) and not op.kernel.broadcasts_copy:
        return op.kernel.functional.name
    return None


def _bypassed_kernels(
    operators: dict[Name, Operator], backend: Backend, below_pass: Calls
) -> Iterator[Finding]:
    callers = defaultdict(list)
    for caller, calls in sorted(below_pass.items()):
        for call in calls:
            callers[call].append(caller)
    for name, position in backend.kernels.items():
        op = operators.get(name)
        substitute = _functional_form(op)
        if op and op.is_view and op.view and isinstance(op.kernel, ViewCall):
            substitute = op.view.copy.name
        if substitute is None:
            continue
        if substitute not in backend.kernels and backend.key not in _LAZY_KEYS:
            callers[name] = sorted({*callers[name], substitute})
        reason = f"the pass calls {substitute.local} instead"
        if through := tuple(callers[name]):
            reason += f"; only the default kernel of {_listed(through)} can reach it"
        kind: FindingKind = "reached_by_leak" if through else "unreachable"
        yield Finding(kind, name, reason, through, position)


def _listed(names: tuple[Name, ...], most: int = 8) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(name.local for name in names[:most]) + more
