"""YAML text -> light nodes that know their place.

PyYAML's own composer recurses without a bound, accepts duplicate keys and builds the
whole file at once, so nodes are built here from its event stream. Scalars stay text:
`on` and `1e3` are what they say.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import yaml
from yaml import ScalarEvent as Scalar

from ..diagnostics import Diagnostics, Position, split_lines
from .yaml_errors import explain

__all__ = ["Mapping", "Node", "Scalar", "Sequence", "YamlFile"]

MAX_DEPTH = 64
MAX_NODES = 1_000_000
MAX_ERRORS = 1_000
# A long text counts as one node for so many characters.
_CHARACTERS_PER_NODE = 32

_TOO_DEEP = f"the file is nested more than {MAX_DEPTH} deep", "flatten it"
_Parser = getattr(yaml, "CBaseLoader", yaml.BaseLoader)


class Sequence(list["Node"]):
    """`is_faulty` says that an error inside it is reported already."""

    start_mark: Any
    is_faulty = False


class Mapping(dict[str, "Node"]):
    """`key_nodes` holds the keys as they stand in the file."""

    start_mark: Any
    key_nodes: dict[str, Scalar]
    is_faulty = False


Node = Scalar | Sequence | Mapping


def is_null(node: Node) -> bool:
    return (
        isinstance(node, Scalar)
        and not node.style
        and node.value in ("", "~", "null", "Null", "NULL")
    )


def is_false(node: Node) -> bool:
    return isinstance(node, Scalar) and node.value.lower() in ("false", "no", "off")


def describe(node: Node) -> str:
    if isinstance(node, Scalar):
        return "nothing" if is_null(node) else f"`{node.value[:40]}`"
    return "a list" if isinstance(node, Sequence) else "a mapping"


class _Unreadable(Exception):
    """Holds the arguments of Diagnostics.error."""


class YamlFile:
    """One file, with the means to report on its nodes."""

    def __init__(self, path: str, text: str, diagnostics: Diagnostics) -> None:
        self.path = path
        self.text = text
        self.diagnostics = diagnostics
        self._lines: list[str] = []

    def position(self, node: Node | yaml.Event) -> Position:
        mark: Any = node.start_mark
        return Position(self.path, mark.line + 1, mark.column + 1)

    def position_in(self, node: Scalar, offset: int) -> Position:
        """Where a character of a scalar stands, through quotes and folded lines."""
        found = self.position(node)
        if self._line(found.line).startswith(node.value, found.column - 1):
            return found._replace(column=found.column + offset)
        wanted = "".join(node.value[: offset + 1].split())
        first = found.line + (node.style in ("|", ">"))
        start = found.column - 1 if first == found.line else 0
        matched = 0
        for number in range(first, node.end_mark.line + 2):  # type: ignore[union-attr]
            line = self._line(number)
            for column in range(start, len(line)):
                if matched == len(wanted):
                    break
                if line[column] == wanted[matched]:
                    matched += 1
                    found = Position(self.path, number, column + 1)
            start = 0
        past_end = offset >= len(node.value.rstrip()) and bool(wanted)
        return found._replace(column=found.column + past_end)

    def error(self, code: str, message: str, remedy: str, node: Node) -> None:
        self.diagnostics.error(code, message, remedy, self.position(node))

    def warning(self, code: str, message: str, remedy: str, node: Node) -> None:
        self.diagnostics.warning(code, message, remedy, self.position(node))

    def top_nodes(self) -> Iterator[tuple[Node, bool]]:
        """Each document, with False; or where that is a list, each item, with True.

        Items come as soon as they end, so a long list is never held in memory.
        """
        try:
            items = self.diagnostics.items
            seen, errors = len(items), 0
            for node, is_item in self._compose():
                yield node, is_item
                if len(items) > seen:
                    errors += sum(item.severity == "error" for item in items[seen:])
                    seen = len(items)
                if errors >= MAX_ERRORS:
                    message = f"gave up after {MAX_ERRORS:,} errors"
                    remedy = "mend those above, and check that this is the right file"
                    raise _Unreadable(
                        "file-limit", message, remedy, self.position(node)
                    )
        except _Unreadable as fault:
            self.diagnostics.error(*fault.args)
        except yaml.YAMLError as error:
            message, remedy, position = explain(error, self.path, self.text)
            # libyaml looks far ahead in brackets, so its own bound may come first.
            if "nesting depth" in message:
                self.diagnostics.error("file-limit", *_TOO_DEEP, position)
            else:
                self.diagnostics.error("yaml-syntax", message, remedy, position)

    def _compose(self) -> Iterator[tuple[Node, bool]]:
        next_event = _Parser(self.text).get_event
        anchors: dict[str, tuple[Node, int]] = {}
        # For each open collection: the one around it, its key there, its anchor, and
        # the count of nodes when it opened.
        stack: list[tuple[Any, Scalar | None, str | None, int]] = []
        parent: Any = None
        key: Scalar | None = None
        node: Any
        count = 0
        while True:
            node = event = next_event()
            kind = type(event)
            count += 1
            if kind is Scalar:
                size = len(event.value) // _CHARACTERS_PER_NODE
                count += size
                if event.anchor:
                    anchors[event.anchor] = event, size
            elif kind is yaml.MappingStartEvent or kind is yaml.SequenceStartEvent:
                self._check_limits(event, len(stack), count)
                stack.append((parent, key, event.anchor, count))
                if kind is yaml.MappingStartEvent:
                    parent = Mapping()
                    parent.key_nodes = {}
                else:
                    parent = Sequence()
                parent.start_mark, key = event.start_mark, None
                continue
            elif kind is yaml.MappingEndEvent or kind is yaml.SequenceEndEvent:
                node = parent
                parent, key, anchor, opened_at = stack.pop()
                if kind is yaml.MappingEndEvent:
                    if "<<" in node:
                        self._merge(node)
                elif parent is None:
                    continue
                if node.is_faulty and parent is not None:
                    parent.is_faulty = True
                if anchor:
                    anchors[anchor] = node, count - opened_at
            elif kind is yaml.AliasEvent:
                if event.anchor not in anchors:
                    raise self._unknown_alias(event)
                node, size = anchors[event.anchor]
                count += size
                self._check_limits(event, 0, count)
            elif kind is yaml.StreamEndEvent:
                return
            else:
                continue

            if key is not None:
                if key.value in parent:
                    self._repeat_key(parent, key)
                else:
                    parent[key.value] = node
                    parent.key_nodes[key.value] = key
                key = None
            elif type(parent) is Mapping:
                if type(node) is not Scalar:
                    message = f"a key must be text, not {describe(node)}"
                    remedy = "check the brackets and the indentation"
                    raise _Unreadable(
                        "yaml-syntax", message, remedy, self.position(node)
                    )
                key = node
            else:
                self._check_limits(event, 0, count)
                if len(stack) > 1:
                    parent.append(node)
                else:
                    yield node, parent is not None

    def _check_limits(self, event: yaml.Event, depth: int, count: int) -> None:
        if depth >= MAX_DEPTH:
            raise _Unreadable("file-limit", *_TOO_DEEP, self.position(event))
        if count > MAX_NODES:
            message = f"with aliases expanded, the file has over {MAX_NODES:,} nodes"
            remedy = "split it, or use fewer aliases"
            raise _Unreadable("file-limit", message, remedy, self.position(event))

    def _unknown_alias(self, event: yaml.AliasEvent) -> _Unreadable:
        message = f"the alias `*{event.anchor}` follows no complete anchor of that name"
        remedy = f"define `&{event.anchor}` first, or quote text that starts with `*`"
        return _Unreadable("yaml-syntax", message, remedy, self.position(event))

    def _repeat_key(self, mapping: Mapping, key: Scalar) -> None:
        first = self.position(mapping.key_nodes[key.value]).line
        message = f"the key `{key.value[:40]}` is given twice, first on line {first}"
        remedy = "keep one of them"
        if key.value in ("func", "op"):
            remedy = "start each entry with `- `"
        self.error("duplicate-key", message, remedy, key)
        mapping.is_faulty = True

    def _merge(self, mapping: Mapping) -> None:
        merged = mapping.pop("<<")
        for other in merged if isinstance(merged, Sequence) else [merged]:
            if not isinstance(other, Mapping):
                message = f"`<<` merges mappings, not {describe(other)}"
                position = self.position(mapping.key_nodes["<<"])
                raise _Unreadable("yaml-syntax", message, "write `<<: *name`", position)
            mapping.is_faulty |= other.is_faulty
            for name, value in other.items():
                if name not in mapping:
                    mapping[name] = value
                    mapping.key_nodes[name] = other.key_nodes[name]

    def _line(self, number: int) -> str:
        self._lines = self._lines or split_lines(self.text)
        return self._lines[number - 1] if number <= len(self._lines) else ""
