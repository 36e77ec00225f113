"""The layouts of schema files -> their entries, one by one."""

from __future__ import annotations

import re
from functools import lru_cache
from typing import NamedTuple

from ..diagnostics import Position, suggest
from ..schema.model import Name, Schema
from ..schema.parser import SchemaError, parse_name, parse_schema
from ..schema.tokens import word_set
from .declarations import Declaration
from .tree import Mapping, Node, Scalar, Sequence, YamlFile, describe, is_null

RULES_KEY = "functionalize"

# A backend's lists of operator names. Under another heading, words may be anything.
_NAME_SECTIONS = word_set(
    """autograd custom custom_autograd full_codegen ir_gen official supported
    symint"""
)
# `non_native` declares nodes of a lazy backend's graph, which are no operators.
_IGNORED_SECTIONS = frozenset({"non_native", "unsupported"})
_KNOWN_KEYS = word_set(
    """autogen device_check device_guard dispatch func op python_module structured
    structured_delegate structured_inherits tags variants functionalize"""
)
_ENTRY_SHAPE = "an entry reads `- func: name(Tensor self) -> Tensor` or `- op: add.out`"


class Reference(NamedTuple):
    """An entry that only names an operator. `is_bare` says it gave no namespace.

    With `is_guess`, it stands under an unknown heading and may be no name at all.
    """

    name: Name
    position: Position
    is_bare: bool
    is_guess: bool = False


class InlineRule(NamedTuple):
    subject: Name | Reference
    node: Node
    file: YamlFile


class Entries:
    """What schema files hold, before duplicates and references are resolved.

    `faulty` names the entries that were reported and left out. `in_sections` holds the
    positions of declarations under a heading, as backends list them.
    """

    def __init__(self) -> None:
        self.declarations: list[Declaration] = []
        self.references: list[Reference] = []
        self.rules: list[InlineRule] = []
        self.faulty: set[Name] = set()
        self.in_sections: set[Position] = set()

    def __len__(self) -> int:
        return len(self.declarations) + len(self.references)


class _BadEntry(Exception):
    """Holds the arguments of Diagnostics.error."""


class EntryReader:
    """Adds the entries of one file to `entries`."""

    def __init__(self, file: YamlFile, namespace: str, entries: Entries) -> None:
        self._file = file
        self._namespace = namespace
        self._entries = entries

    def read(self) -> None:
        for node, is_item in self._file.top_nodes():
            if is_item or _is_entry(node):
                self._read_entry(node)
            elif isinstance(node, Mapping):
                self._read_sections(node)
            elif not is_null(node):
                message = f"expected a list of entries, found {describe(node)}"
                self._file.error("bad-layout", message, _ENTRY_SHAPE, node)

    def _read_sections(self, sections: Mapping) -> None:
        if "rules" in sections and sections.keys() <= {"rules", "version"}:
            message = "this is a rules file, not a list of operators"
            self._file.error("bad-layout", message, "pass it with --rules", sections)
            return
        first = len(self._entries.declarations)
        for heading, section in sections.items():
            if heading in ("rules", RULES_KEY):
                message = f"`{heading}:` cannot be a section of a schema file"
                remedy = f"put rules under an entry's `{RULES_KEY}:`, or pass --rules"
                key = sections.key_nodes[heading]
                self._file.error("bad-layout", message, remedy, key)
            elif heading in _IGNORED_SECTIONS:
                continue
            elif isinstance(section, Sequence):
                self._read_section(heading, section)
            elif heading in _NAME_SECTIONS and _is_entry(section):
                self._read_entry(section)
            elif isinstance(section, Mapping) and not _is_entry(section):
                self._read_sections(section)
        added = self._entries.declarations[first:]
        self._entries.in_sections.update(each.position for each in added)

    def _read_section(self, heading: str, section: Sequence) -> None:
        if heading in _NAME_SECTIONS or any(map(_is_entry, section)):
            for node in section:
                self._read_entry(node)
            return
        for node in section:
            if isinstance(node, Scalar):
                try:
                    reference = self._reference(node)
                except _BadEntry:
                    continue
                self._entries.references.append(reference._replace(is_guess=True))

    def _read_entry(self, node: Node) -> None:
        try:
            if isinstance(node, Mapping):
                if node.is_faulty:
                    self._note_faulty(node)
                else:
                    self._read_mapping(node)
            elif isinstance(node, Sequence):
                raise self._bad("expected an entry, found a list", _ENTRY_SHAPE, node)
            elif "(" in node.value:
                declaration = Declaration(self._schema(node), self._file.position(node))
                self._entries.declarations.append(declaration)
            elif not is_null(node):
                self._entries.references.append(self._reference(node))
        except _BadEntry as fault:
            self._file.diagnostics.error(*fault.args)
            self._note_faulty(node)

    def _read_mapping(self, entry: Mapping) -> None:
        if not entry.keys() <= _KNOWN_KEYS:
            self._check_other_keys(entry)
        if "func" in entry and "op" in entry:
            message = "the entry has both `func:` and `op:`"
            raise self._bad(message, "start each entry with `- `", entry)
        if "func" not in entry and "op" not in entry:
            near = next((k for k in entry if _is_near(k.lower(), "func")), None)
            remedy = f"did you mean `func:` for `{near}:`?" if near else _ENTRY_SHAPE
            raise self._bad("the entry has no `func:` or `op:`", remedy, entry)
        key = "func" if "func" in entry else "op"
        node = entry[key]
        if not isinstance(node, Scalar) or is_null(node):
            message = f"`{key}:` takes text, not {describe(node)}"
            raise self._bad(message, _ENTRY_SHAPE, entry.key_nodes[key])
        subject: Name | Reference
        if key == "func" or "(" in node.value:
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

    def _check_other_keys(self, entry: Mapping) -> None:
        """Other projects' keys pass, but not a slip that would lose a rule."""
        for key in entry.keys() - _KNOWN_KEYS:
            if _is_near(key.lower(), RULES_KEY):
                remedy = f"did you mean `{RULES_KEY}`?"
                raise self._bad(f"unknown key `{key}`", remedy, entry.key_nodes[key])
            if key in ("mutates", "mutates_when", "inverse", "decomposition"):
                message = f"the rule `{key}` stands outside `{RULES_KEY}:`"
                remedy = f"indent it under `{RULES_KEY}:`"
                raise self._bad(message, remedy, entry.key_nodes[key])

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
        if not isinstance(node, Mapping):
            message = f"`dispatch:` takes a mapping, not {describe(node)}"
            raise self._bad(message, "write lines such as `CPU: my_kernel`", node)
        return word_set(",".join(node))

    def _tags(self, node: Node) -> frozenset[str]:
        return word_set(",".join(each.value for each in self._scalars(node, "tags")))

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
        text = node.get("func", node.get("op")) if isinstance(node, Mapping) else node
        if isinstance(text, Scalar):
            head = "".join(text.value.partition("(")[0].split())
            self._entries.faulty.add(Name.parse(head, self._namespace))

    def _bad(self, message: str, remedy: str, node: Node) -> _BadEntry:
        return _BadEntry("bad-entry", message, remedy, self._file.position(node))

    def _misspelt(self, error: SchemaError, node: Scalar) -> _BadEntry:
        head = "".join(node.value.partition("(")[0].split())
        subject = f"in {head}: " if "(" in node.value and 0 < len(head) < 120 else ""
        position = self._file.position_in(node, error.offset)
        return _BadEntry(error.code, subject + error.message, error.remedy, position)


_NO_TAGS: frozenset[str] = frozenset()


def _is_entry(node: Node) -> bool:
    if isinstance(node, Scalar):
        return "(" in node.value and "->" in node.value
    return isinstance(node, Mapping) and ("func" in node or "op" in node)


@lru_cache(maxsize=1024)
def _is_near(key: str, wanted: str) -> bool:
    if key == "functional" or key[:2] != wanted[:2]:
        return False
    return bool(suggest(key, [wanted], ""))
