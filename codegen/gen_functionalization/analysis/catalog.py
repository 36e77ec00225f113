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
        self._by_base: dict[tuple[str, str], list[Schema]] = {}
        for name in sorted(self._entries):
            overloads = self._by_base.setdefault(name[:2], [])
            overloads.append(self._entries[name].schema)
        self._keys: dict[Name, FamilyKey] = {}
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

    def partner(self, key: FamilyKey, *bases: str) -> Schema | None:
        """The operator among `bases` that belongs to the family `key` and mutates nothing."""
        for base in bases:
            for schema in self._by_base.get((key[0], base), ()):
                if not written(schema) and self._key(schema)[2:] == key[2:]:
                    return schema
        return None

    def _key(self, schema: Schema) -> FamilyKey:
        key = self._keys.get(schema.name)
        if key is None:
            key = self._keys[schema.name] = family_key(schema)
        return key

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
