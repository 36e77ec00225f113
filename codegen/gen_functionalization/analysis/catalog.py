"""Every operator that a run knows, for finding partners and free names."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

from ..diagnostics import Diagnostics
from ..reader.declarations import Declaration, Inputs, Rule
from ..schema.model import ATEN, Name, Schema
from .autogen import autogen_schema
from .signatures import FamilyKey, family_key, written

NO_RULE = Rule()


class RuleError(Exception):
    """A rule does not fit its operator. Carries the message and the remedy."""


class Entry(NamedTuple):
    """For an `autogen:` variant, `declaration` is the entry that names it."""

    schema: Schema
    declaration: Declaration

    @property
    def is_autogen(self) -> bool:
        return self.schema is not self.declaration.schema


class Catalog:
    def __init__(self, inputs: Inputs, diagnostics: Diagnostics) -> None:
        self._rules = dict(inputs.rules)
        self.declared = _expand(inputs.declarations, diagnostics)
        context = _expand(inputs.context, Diagnostics())
        for name in sorted(inputs.wanted & context.keys()):
            self.declared.setdefault(name, context[name])
        self._entries = context | self.declared
        self._by_base = _by_base(self._entries)
        self._installed, self._installed_by_base = context, _by_base(context)
        self._derived: dict[Name, Name] = {}

    def rule(self, name: Name) -> Rule:
        placed = self._rules.get(name)
        return placed.rule if placed else NO_RULE

    def forget_rule(self, name: Name) -> None:
        self._rules.pop(name, None)

    def entry(self, name: Name) -> Entry | None:
        return self._entries.get(name)

    def named_by_rule(self, key: str, name: Name) -> Schema:
        entry = self._entries.get(name)
        if entry is None:
            raise RuleError(
                f"`{key}` names {name}, which is not declared",
                "add its schema to the inputs, or correct the name",
            )
        return entry.schema

    def overloads(self, namespace: str, base: str) -> list[Schema]:
        return self._by_base.get((namespace, base), [])

    def namesakes(self, owner: Schema, key: FamilyKey, *bases: str) -> Iterator[Schema]:
        """The operators among `bases` that belong to the family `key` and mutate nothing.

        An operator that the installed aten has will run there, so its partner must too,
        whatever another release's file pairs it with.
        """
        installed = self._installed.get(owner.name)
        will_run = installed and family_key(installed.schema) == family_key(owner)
        known = self._installed_by_base if will_run else self._by_base
        for base in bases:
            for schema in known.get((key[0], base), ()):
                is_candidate = len(schema.arguments) >= len(key[2]) and not written(
                    schema
                )
                if is_candidate and family_key(schema)[2:] == key[2:]:
                    yield schema

    def free_name(self, owner: Name, base: str) -> Name:
        """A name for a variant of `owner`: `base`, or `base` with a number."""
        for candidate in _numbered(base):
            name = owner._replace(base=candidate)
            # A new overload could change what a call of the author's operator resolves to.
            joins_author = owner.namespace != ATEN and name[:2] in self._by_base
            if joins_author or name in self._entries:
                continue
            if self._derived.setdefault(name, owner) == owner:
                return name
        raise AssertionError("the candidates never end")


def why_composite(declaration: Declaration) -> str | None:
    if declaration.dispatch is not None:
        listed = "CompositeImplicitAutograd" in declaration.dispatch
        return "it lists a CompositeImplicitAutograd kernel" if listed else None
    is_aten = declaration.schema.name.namespace == ATEN
    if is_aten and not declaration.has_structured_delegate:
        return "it is an aten entry with neither dispatch nor structured_delegate"
    return None


def _by_base(entries: dict[Name, Entry]) -> dict[tuple[str, str], list[Schema]]:
    overloads: dict[tuple[str, str], list[Schema]] = {}
    for name in sorted(entries):
        overloads.setdefault(name[:2], []).append(entries[name].schema)
    return overloads


def _numbered(base: str) -> Iterator[str]:
    yield base
    yield from (f"{base}_{number}" for number in count(2))


def _expand(
    declarations: tuple[Declaration, ...], diagnostics: Diagnostics
) -> dict[Name, Entry]:
    entries = {d.schema.name: Entry(d.schema, d) for d in declarations}
    for declaration in declarations:
        # PyTorch builds no variants of a composite outside its core operator set.
        if why_composite(declaration) and "core" not in declaration.tags:
            continue
        for name in declaration.autogen:
            if name in entries:
                continue
            schema = autogen_schema(declaration.schema, name)
            if schema is None:
                diagnostics.error(
                    "bad-autogen",
                    f"{name} cannot be derived from {declaration.schema.name}",
                    "autogen gives the functional form of a mutation, or the out= form"
                    " (overload `out` or `*_out`) of an operator that returns tensors",
                    declaration.position,
                )
            else:
                entries[name] = Entry(schema, declaration)
    return entries
