"""Set what was seen of each operator against its schema and rules."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeVar

from ..analysis.amendments import Origin, origins_of
from ..analysis.plan import Decompose, Operator
from ..schema.dispatcher import parse_printed
from ..schema.parser import SchemaError
from . import mends
from .launch import allowed_writes
from .mends import Mend
from .records import Called, Differed, Record, Returned, Spared, Unchecked, Wrote

F = TypeVar("F")

NOTES = ("unused-write", "not-called")


class Finding(NamedTuple):
    operator: Operator
    kind: str
    message: str
    caller: str = ""
    mend: Mend = Mend()

    @property
    def is_note(self) -> bool:
        return self.kind in NOTES


def findings_of(
    operators: list[Operator], records: list[Record], *, is_whole: bool
) -> list[Finding]:
    """Faults, then notes. Of a run that is not whole, what did not happen says nothing."""
    by_name = defaultdict(list)
    for record in records:
        by_name[record.operator].append(record)
    found = [
        f for op in operators for f in _Evidence(op, by_name[str(op.name)]).findings()
    ]
    notes = [finding for finding in found if finding.is_note and is_whole]
    return [finding for finding in found if not finding.is_note] + notes


def unchecked(records: list[Record]) -> dict[str, str]:
    """For each operator, the first reason that some check of it was left out."""
    reasons: dict[str, str] = {}
    for record in records:
        if isinstance(record.fact, Unchecked):
            reasons.setdefault(record.operator, record.fact.reason)
    return dict(sorted(reasons.items()))


class _Evidence:
    def __init__(self, op: Operator, records: list[Record]) -> None:
        self._op, self._records = op, records
        self._allowed = allowed_writes(op)

    def findings(self) -> Iterator[Finding]:
        if not self._all(Called):
            message = "the program never called it on real tensors"
            yield Finding(self._op, "not-called", message)
            return
        # A false schema explains any difference, so the deeper checks wait for its mend.
        faults = self._false_claims() or self._other_definition() or self._difference()
        yield from faults
        if not faults:
            yield from self._unused_writes()

    def _all(self, kind: type[F]) -> list[tuple[F, str]]:
        return [(r.fact, r.caller) for r in self._records if isinstance(r.fact, kind)]

    def _in_order(self, names: Iterable[str]) -> list[str]:
        wanted = set(names)
        return [a.name for a in self._op.schema.arguments if a.name in wanted]

    def _false_claims(self) -> list[Finding]:
        op, hidden = self._op, self._undeclared_writes()
        writes = self._in_order([*self._allowed, *hidden])
        origins = list(origins_of(op.schema, op.rule))
        faults = []
        if hidden:
            message = f"it writes to {', '.join(self._in_order(hidden))}"
            faults.append(("undeclared-write", message, next(iter(hidden.values()))))
        for index, claimed in enumerate(origins):
            seen = [pair for pair in self._all(Returned) if pair[0].result == index]
            belying = [pair for pair in seen if not self._bears_out(claimed, pair[0])]
            if belying:
                fact, caller = belying[0]
                origins[index] = self._origin([each for each, _ in seen], writes)
                result = "its result" if len(origins) == 1 else f"its result {index}"
                if fact.overlaps:
                    message = f"{result} is {_in_words(origins[index])}"
                    faults.append(("undeclared-alias", message, caller))
                else:
                    message = (
                        f"{result} is a new tensor, and the kernel returns {claimed}"
                    )
                    faults.append(("differs", message, caller))
        if not faults:
            return []
        mend = mends.truthful(op, writes, tuple(origins))
        if hidden.keys() & set(op.hidden_writes):
            mend = mend._replace(dropped=(*mend.dropped, "mutates_when"))
        return [Finding(op, *fault, mend) for fault in faults]

    def _undeclared_writes(self) -> dict[str, str]:
        """With the caller. Where a call cannot tell two arguments apart, another may."""
        blamed: dict[str, str] = {}
        for fact, caller in sorted(self._all(Wrote), key=lambda p: len(p[0].arguments)):
            if not fact.is_allowed and not blamed.keys() & set(fact.arguments):
                blamed |= dict.fromkeys(fact.arguments, caller)
        return blamed

    def _bears_out(self, claimed: Origin, fact: Returned) -> bool:
        op, names = self._op, set(claimed.arguments)
        if op.rule.view is not None:
            return True
        if not fact.overlaps:
            # A view may be a copy, as reshape's is. So may the result for an absent argument.
            is_moot = isinstance(op.kernel, Decompose) or op.decomposition is not None
            return claimed.is_view or not names & fact.given or is_moot
        # No annotation can tell an argument from a view of it, but a rule does.
        is_exact = op.rule.returns is not None and not claimed.is_view
        return bool(names.intersection(fact.equals if is_exact else fact.overlaps))

    def _origin(self, seen: list[Returned], writes: list[str]) -> Origin:
        aliasing = [fact for fact in seen if fact.overlaps]
        if not aliasing:
            return Origin()
        common = set.intersection(*(set(fact.overlaps) for fact in aliasing))
        candidates = sorted(self._in_order(common), key=lambda name: name not in writes)
        for name in candidates:
            # A second tensor on the same memory may have a history of its own.
            if all(
                name in fact.equals and (fact.is_same_object or name in writes)
                for fact in seen
                if name in fact.given
            ) and all(name in fact.given for fact in aliasing):
                return Origin((name,))
        bases = candidates[:1] or self._in_order(
            n for f in aliasing for n in f.overlaps
        )
        return Origin(tuple(bases), is_view=True)

    def _other_definition(self) -> list[Finding]:
        op = self._op
        for fact, caller in self._all(Called):
            if not fact.fits_schema:
                try:
                    mend = Mend(parse_printed(fact.schema))
                except SchemaError:
                    mend = Mend()
                message = "the library defines it with another schema"
                return [Finding(op, "differs", message, caller, mend)]
            if isinstance(op.kernel, Decompose) and not fact.is_composite:
                message = (
                    "it has no CompositeImplicitAutograd kernel to decompose it with"
                )
                mend = Mend(advice="take that key out of the entry's `dispatch:`")
                return [Finding(op, "differs", message, caller, mend)]
        return []

    def _difference(self) -> list[Finding]:
        op = self._op
        for fact, caller in self._all(Differed):
            mend = mends.for_difference(op, fact)
            if mend.rule.get("derive"):
                partners = " and ".join(map(str, mends.partners_of(op)))
                message = f"with {partners} in its place, {fact.detail}"
                return [Finding(op, "wrong-pairing", message, caller, mend)]
            message = f"under the generated kernel, {fact.detail}"
            return [Finding(op, "differs", message, caller, mend)]
        return []

    def _unused_writes(self) -> Iterator[Finding]:
        op = self._op
        written = {name for fact, _ in self._all(Wrote) for name in fact.arguments}
        spared = {fact.argument: caller for fact, caller in self._all(Spared)}
        if names := self._in_order(spared.keys() - written):
            schema = op.schema
            for name in names:
                schema = mends.without_write(schema, name)
            mend = Mend(
                schema if schema != op.schema else None,
                advice="only if no call can write there; a needless mark costs a copy",
            )
            message = f"no checked call changed {', '.join(names)}"
            yield Finding(op, "unused-write", message, spared[names[0]], mend)


def _in_words(origin: Origin) -> str:
    names = " or ".join(origin.arguments)
    return f"a view of {names}" if origin.is_view else f"the argument {names}"
