"""Every operator that a run knows, for finding partners and free names."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from itertools import count, islice
from typing import NamedTuple

from ..diagnostics import Diagnostics
from ..reader.declarations import Declaration, Inputs, Rule
from ..schema.model import ATEN, Name, Schema
from .autogen import autogen_schema
from .signatures import FamilyKey, family_key, has_aliases, written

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
        self._families = _Families(self._by_base)
        self._installed, self._installed_families = context, _Families(
            _by_base(context)
        )
        self._first_free: dict[tuple[str, str], int] = {}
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

    def namesakes(self, owner: Schema, key: FamilyKey, *bases: str) -> Iterator[Schema]:
        """The operators among `bases` that belong to the family `key` and mutate nothing.

        An operator that the installed aten has will run there, so its partner must too,
        whatever another release's file pairs it with. Of a large family come only the
        first, and those that their overload name or `autogen:` ties to `owner`.
        """
        installed = self._installed.get(owner.name)
        will_run = installed and family_key(installed.schema) == family_key(owner)
        families = self._installed_families if will_run else self._families
        entry = self._entries.get(owner.name)
        source = entry.declaration if entry else None
        kin = [owner.name, *([source.schema.name, *source.autogen] if source else [])]
        overloads = {name.overload for name in kin}
        overloads |= {"", owner.name.overload.removesuffix("_out")}
        for base in bases:
            yield from families.members((key[0], base, *key[2:]), overloads)

    def free_name(self, owner: Name, base: str) -> Name:
        """A name for a variant of `owner`: `base`, or `base` with a number."""
        for candidate in self._free_bases(owner.namespace, base):
            name = owner._replace(base=candidate)
            if name in self._entries:
                continue
            if self._derived.setdefault(name, owner) == owner:
                return name
        raise AssertionError("the candidates never end")

    def _free_bases(self, namespace: str, base: str) -> Iterator[str]:
        """Many overloads ask for one base, so the numbers that are taken are tried once."""
        first = self._first_free.get((namespace, base), 1)
        is_first = True
        for number in count(first):
            candidate = base if number == 1 else f"{base}_{number}"
            # A new overload could change what a call of the author's operator resolves to.
            if namespace == ATEN or (namespace, candidate) not in self._by_base:
                if is_first:
                    self._first_free[namespace, base], is_first = number, False
                yield candidate


class _Families:
    """The operators that mutate nothing, by name and family; indexed as they are asked for."""

    def __init__(self, by_base: dict[tuple[str, str], list[Schema]]) -> None:
        self._unread = dict(by_base)
        self._members: dict[tuple[FamilyKey, bool], dict[str, Schema]] = {}

    def members(self, key: FamilyKey, overloads: Collection[str]) -> list[Schema]:
        """Those of the given overload names, and enough others to show that there are more."""
        for schema in self._unread.pop(key[:2], ()):
            if not written(schema):
                place = family_key(schema, key[1]), has_aliases(schema)
                self._members.setdefault(place, {})[schema.name.overload] = schema
        found = []
        for is_view in (False, True):
            if members := self._members.get((key, is_view)):
                chosen = {*islice(members, 2), *filter(members.__contains__, overloads)}
                found += [members[overload] for overload in chosen]
        return sorted(found, key=lambda schema: schema.name)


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
