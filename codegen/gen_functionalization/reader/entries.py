"""One entry of a schema file -> a declaration, or a reference to one."""

from __future__ import annotations

import re
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

from ..diagnostics import Position, suggest
from ..schema.model import Name, Schema
from ..schema.parser import SchemaError, parse_name, parse_schema
from ..schema.tokens import word_set
from .declarations import Declaration
from .pasted import pasted_definition
from .slips import (
    check_dispatch,
    check_key,
    check_tags,
    remedy_for_headless,
    spacing_remedy,
)
from .tree import Mapping, Node, Scalar, Sequence, YamlFile, describe, is_null
from .vocabulary import (
    ENTRY_SHAPE,
    KNOWN_ENTRY_KEYS,
    RULES_KEY,
    is_dispatch_key,
    naming_key,
    naming_node,
    unscoped_words,
)

# Rules that nobody else would have as a key.
_UNMISTAKABLE_RULES = ("mutates", "mutates_when", "inverse", "decomposition")


class Reference(NamedTuple):
    """An entry that only names an operator. `is_bare` says it gave no namespace.

    `guessed_in` is its list, if that has an unknown heading: it may be no name at all.
    """

    name: Name
    position: Position
    is_bare: bool
    guessed_in: Position | None = None


class InlineRule(NamedTuple):
    subject: Name | Reference
    node: Node
    file: YamlFile


class Entries:
    """What schema files hold, before duplicates and references are resolved.

    `faulty` names the entries that were reported and left out.
    """

    def __init__(self) -> None:
        self.declarations: list[Declaration] = []
        self.references: list[Reference] = []
        self.rules: list[InlineRule] = []
        self.faulty: set[Name] = set()

    def __len__(self) -> int:
        return len(self.declarations) + len(self.references)


class _BadEntry(Exception):
    """Holds the arguments of Diagnostics.error."""


class EntryReader:
    """Adds entries of one file to `entries`."""

    def __init__(self, file: YamlFile, namespace: str, entries: Entries) -> None:
        self._file = file
        self._namespace = namespace
        self._entries = entries

    def guess(self, node: Node, section: Position) -> bool:
        """Take a word under an unknown heading, if it could name an operator."""
        if isinstance(node, Scalar):
            with suppress(_BadEntry):
                reference = self._reference(node)._replace(guessed_in=section)
                self._entries.references.append(reference)
                return True
        return False

    def read(self, node: Node) -> None:
        try:
            if isinstance(node, Mapping):
                if node.is_faulty:
                    self._note_faulty(node)
                else:
                    self._read_mapping(node)
            elif isinstance(node, Sequence):
                raise self._bad("expected an entry, found a list", ENTRY_SHAPE, node)
            elif "(" in node.value:
                declaration = Declaration(self._schema(node), self._file.position(node))
                self._entries.declarations.append(declaration)
            elif not is_null(node):
                self._entries.references.append(self._reference(node))
        except _BadEntry as fault:
            self._file.diagnostics.error(*fault.args)
            self._note_faulty(node)

    def read_key(self, key: Scalar, options: Node) -> None:
        """An operator as a key. Of its options only our rules are read."""
        entry = Mapping(func=key)
        entry.key_nodes, entry.start_mark = {"func": key}, key.start_mark
        if isinstance(options, Mapping) and isinstance(options.get(RULES_KEY), Mapping):
            entry[RULES_KEY] = options[RULES_KEY]
        self.read(entry)

    def _read_mapping(self, entry: Mapping) -> None:
        if "func" in entry and "op" in entry:
            message = "the entry has both `func:` and `op:`"
            raise self._bad(message, "start each entry with `- `", entry)
        key = naming_key(entry)
        if key is None:
            message = "the entry has no `func:` or `op:`"
            raise self._bad(message, remedy_for_headless(entry), entry)
        if not entry.keys() <= KNOWN_ENTRY_KEYS:
            self._check_other_keys(entry, key)
        node = entry[key]
        if not isinstance(node, Scalar) or is_null(node):
            message = f"`{key}:` takes text, not {describe(node)}"
            raise self._bad(message, ENTRY_SHAPE, entry.key_nodes[key])
        subject: Name | Reference
        if "(" in node.value or (key != "op" and not _only_names(node.value)):
            declaration = self._declaration(node, entry)
            self._entries.declarations.append(declaration)
            subject = declaration.schema.name
        else:
            subject = self._reference(node)
            self._entries.references.append(subject)
        if RULES_KEY in entry:
            self._entries.rules.append(
                InlineRule(subject, entry[RULES_KEY], self._file)
            )

    def _check_other_keys(self, entry: Mapping, head: str) -> None:
        """Other projects' keys pass, but not a slip that would lose a rule."""
        for key, node in entry.key_nodes.items():
            if key in KNOWN_ENTRY_KEYS or key in (head, "<<"):
                continue
            # A name such as `function_name` is as like, but holds no mapping.
            if isinstance(entry[key], Mapping) and _is_like_rules_key(key.lower()):
                remedy = f"did you mean `{RULES_KEY}`?"
                raise self._bad(f"unknown key `{key}`", remedy, node)
            if key in _UNMISTAKABLE_RULES:
                message = f"the rule `{key}` stands outside `{RULES_KEY}:`"
                raise self._bad(message, f"indent it under `{RULES_KEY}:`", node)
            check_key(self._file, entry, key)

    def _declaration(self, node: Scalar, entry: Mapping) -> Declaration:
        schema = self._schema(node)
        dispatch, autogen, tags = map(entry.get, ("dispatch", "autogen", "tags"))
        return Declaration(
            schema,
            self._file.position(node),
            None if dispatch is None else self._dispatch_keys(dispatch),
            "structured_delegate" in entry,
            () if autogen is None else self._autogen(autogen, schema.name.namespace),
            _NO_TAGS if tags is None else self._tags(tags),
        )

    def _schema(self, node: Scalar) -> Schema:
        try:
            schema = parse_schema(node.value, self._namespace)
        except SchemaError as error:
            raise self._misspelt(error, node) from None
        for result in schema.returns:
            is_alias = result.alias and result.type.holds_tensors
            if is_alias and schema.aliased_by(result) is None:
                raise self._dangling_alias(node, schema, str(result))
        if "Tensor)" in node.value or "Tensor," in node.value:
            self._check_containers(node, schema)
        return schema

    def _check_containers(self, node: Scalar, schema: Schema) -> None:
        for argument in schema.arguments:
            base = argument.type.base
            if argument.alias and "(" in base and "Tensor" in base:
                raise _BadEntry(
                    "unsupported-type",
                    f"an alias annotation on `{base}` is not supported",
                    f"pass the tensors of `{argument.name}` in a `Tensor[]`",
                    self._file.position(node),
                )

    def _dangling_alias(self, node: Scalar, schema: Schema, result: str) -> _BadEntry:
        freely_spaced = r"\s*".join(map(re.escape, "".join(result.split())))
        starts = (match.start() for match in re.finditer(freely_spaced, node.value))
        offset = max(starts, default=0)
        return _BadEntry(
            "dangling-alias",
            f"the return `{result}` of {schema.name} aliases no argument",
            "give the return and its argument one named set, as in `Tensor(a!) x` and "
            "`-> Tensor(a!)`; a new tensor takes no annotation",
            self._file.position_in(node, offset),
        )

    def _reference(self, node: Scalar) -> Reference:
        try:
            name = parse_name(node.value, self._namespace)
        except SchemaError as error:
            raise self._misspelt(error, node) from None
        return Reference(name, self._file.position(node), "::" not in node.value)

    def _dispatch_keys(self, node: Node) -> frozenset[str] | None:
        if is_null(node):
            return None
        if isinstance(node, Scalar):
            # Some backends list the keys alone, and derive the kernels' names.
            keys = word_set(node.value)
            if keys and all(map(is_dispatch_key, keys)):
                return keys
        if not isinstance(node, Mapping):
            message = f"`dispatch:` takes a mapping, not {describe(node)}"
            raise self._bad(message, "write lines such as `CPU: my_kernel`", node)
        check_dispatch(self._file, node)
        return unscoped_words(",".join(node))

    def _tags(self, node: Node) -> frozenset[str]:
        tags: set[str] = set()
        for scalar in self._scalars(node, "tags"):
            check_tags(self._file, scalar)
            tags |= unscoped_words(scalar.value)
        return frozenset(tags)

    def _autogen(self, node: Node, namespace: str) -> tuple[Name, ...]:
        names = []
        for scalar in self._scalars(node, "autogen"):
            for word in filter(None, map(str.strip, scalar.value.split(","))):
                try:
                    names.append(parse_name(word, namespace))
                except SchemaError as error:
                    error.offset += scalar.value.index(word)
                    raise self._misspelt(error, scalar) from None
        return tuple(names)

    def _scalars(self, node: Node, key: str) -> list[Scalar]:
        scalars = []
        for item in node if isinstance(node, Sequence) else [node]:
            if not isinstance(item, Scalar):
                message = f"`{key}:` takes names, not {describe(item)}"
                raise self._bad(message, "separate the names with commas", item)
            if not is_null(item):
                scalars.append(item)
        return scalars

    def _note_faulty(self, node: Node) -> None:
        """Remember the name, so that its rules and references raise no second error."""
        text = naming_node(node)
        if isinstance(text, Scalar):
            head = "".join(text.value.partition("(")[0].split())
            self._entries.faulty.add(Name.parse(head, self._namespace))

    def _bad(self, message: str, remedy: str, node: Node) -> _BadEntry:
        return _BadEntry("bad-entry", message, remedy, self._file.position(node))

    def _misspelt(self, error: SchemaError, node: Scalar) -> _BadEntry:
        if pasted := pasted_definition(node.value):
            return _BadEntry("schema-syntax", *pasted, self._file.position(node))
        remedy = spacing_remedy(node.value) or error.remedy
        head = "".join(node.value.partition("(")[0].split())
        subject = f"in {head}: " if "(" in node.value and 0 < len(head) < 120 else ""
        position = self._file.position_in(node, error.offset)
        return _BadEntry(error.code, subject + error.message, remedy, position)


_NO_TAGS: frozenset[str] = frozenset()


def _only_names(text: str) -> bool:
    """Backends write `func: cat.out` for an operator whose schema is aten's."""
    return "(" not in text and len(text.split()) == 1


@lru_cache(maxsize=1024)
def _is_like_rules_key(key: str) -> bool:
    if key == "functional" or key[:2] != RULES_KEY[:2]:
        return False
    return bool(suggest(key, [RULES_KEY], ""))
