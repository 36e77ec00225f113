"""The layouts of schema files: a list of entries, sections, or operators as keys."""

from __future__ import annotations

from .entries import Entries, EntryReader
from .keyed import declares, holds_operators, operator_key_of, operator_keys
from .pasted import pasted_definition
from .slips import check_heading, check_item
from .tree import Mapping, Node, Scalar, Sequence, YamlFile, describe, is_false, is_null
from .vocabulary import (
    ENTRY_SHAPE,
    IGNORED_SECTIONS,
    NAME_SECTIONS,
    RULES_KEY,
    is_entry,
)


def read_schema_file(file: YamlFile, namespace: str, entries: Entries) -> None:
    """Adds the entries of one file to `entries`."""
    reader = EntryReader(file, namespace, entries)
    for node, is_item in file.top_nodes():
        if is_item or is_entry(node):
            _read_item(reader, node)
        elif isinstance(node, Mapping):
            _read_sections(file, reader, node)
        elif not is_null(node):
            pasted = isinstance(node, Scalar) and pasted_definition(node.value)
            message = f"expected a list of entries, found {describe(node)}"
            file.error("bad-layout", *(pasted or (message, ENTRY_SHAPE)), node)


def _read_sections(file: YamlFile, reader: EntryReader, sections: Mapping) -> None:
    if "rules" in sections and sections.keys() <= {"rules", "version"}:
        message = "this is a rules file, not a list of operators"
        file.error("bad-layout", message, "pass it with --rules", sections)
        return
    operators = {*operator_keys(sections)}
    for heading, section in sections.items():
        if heading in operators:
            _read_operator_key(reader, sections, heading)
        elif heading in ("rules", RULES_KEY):
            message = f"`{heading}:` cannot be a section of a schema file"
            remedy = f"put rules under an entry's `{RULES_KEY}:`, or pass --rules"
            file.error("bad-layout", message, remedy, sections.key_nodes[heading])
        elif heading in NAME_SECTIONS and is_entry(section):
            reader.read(section)
        elif heading not in IGNORED_SECTIONS:
            check_heading(file, sections, heading)
            if operators and not (heading in NAME_SECTIONS or holds_operators(section)):
                if "." in heading[1:]:
                    message = (
                        f"`{heading[:60]}:` is ignored, since it is no operator name"
                    )
                    remedy = "a name reads `add.out` or `aten::add.out`, one to a key"
                    key = sections.key_nodes[heading]
                    file.warning("likely-slip", message, remedy, key)
                continue
            if isinstance(section, Sequence):
                _read_section(file, reader, heading, section)
            elif isinstance(section, Mapping) and not is_entry(section):
                _read_sections(file, reader, section)


def _read_section(
    file: YamlFile, reader: EntryReader, heading: str, section: Sequence
) -> None:
    holds_entries = heading in NAME_SECTIONS or any(map(is_entry, section))
    for node in section:
        if holds_entries or operator_key_of(node):
            _read_item(reader, node)
        elif not reader.guess(node, file.position(section)):
            check_item(file, node)


def _read_item(reader: EntryReader, item: Node) -> None:
    if isinstance(item, Mapping) and (key := operator_key_of(item)):
        _read_operator_key(reader, item, key)
    else:
        reader.read(item)


def _read_operator_key(reader: EntryReader, mapping: Mapping, key: str) -> None:
    value = mapping[key]
    if declares(key, value):
        reader.read(value)
    elif not is_false(value):
        reader.read_key(mapping.key_nodes[key], value)
