"""Rules files and `functionalize:` keys -> one merged Rule per operator."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, Literal, NamedTuple, get_args, get_origin, get_type_hints

from ..diagnostics import Diagnostics, Position, suggest
from ..diagnostics.spelling import near_miss
from ..schema.model import Name
from ..schema.parser import SchemaError, parse_name
from .declarations import PlacedRule, Rule
from .tree import Mapping, Node, Scalar, Sequence, YamlFile, describe, is_null
from .vocabulary import DEVICE_KEYS, is_dispatch_key

_FILE_SHAPE = "a rules file has `version: 1` and a list under `rules:`"
_ROW_SHAPE = "a row has `op:` or `ops:`, then keys such as `mutates: [cache]`"
_BOOLEANS = {"true": True, "yes": True, "on": True}
_BOOLEANS |= {"false": False, "no": False, "off": False}

# The namespace of a name in a value until it is known which one has that operator.
_BARE = ""


class Row(NamedTuple):
    """Rules as one place gives them. `values` is None where they were faulty."""

    subjects: list[tuple[Name, Position]]
    values: dict[str, Any] | None

    def mentioned(self) -> Iterator[Name]:
        """The operators that the values name."""
        for value in (self.values or {}).values():
            if isinstance(value, Name):
                yield value
            elif isinstance(value, tuple):
                yield from (item for item in value if isinstance(item, Name))


class _BadRule(Exception):
    """Holds a message, a remedy and a node."""


def read_rules_file(file: YamlFile, namespace: str) -> list[Row]:
    rows = []
    for node, is_item in file.top_nodes():
        for item in [node] if is_item else _rows_of(file, node):
            if isinstance(item, Mapping) and ("op" in item) != ("ops" in item):
                rows.append(_read_row(file, item, namespace))
            elif not is_null(item):
                message = "the row needs exactly one of `op:` and `ops:`"
                file.error("bad-layout", message, _ROW_SHAPE, item)
    return rows


def read_values(
    file: YamlFile, node: Node, ignored: tuple[str, ...] = ()
) -> dict[str, Any] | None:
    """The keys of one row, or None once their faults are reported."""
    if is_null(node):
        return {}
    if not isinstance(node, Mapping):
        message = f"rules are a mapping, not {describe(node)}"
        file.error("bad-rule", message, "for example `mutates: [cache]`", node)
        return None
    values = {}
    is_faulty = node.is_faulty
    for key, value in node.items():
        if key in ignored:
            continue
        try:
            if key not in Rule._fields:
                known = f"the rules are {', '.join(Rule._fields)}"
                remedy = suggest(key, Rule._fields, known)
                raise _BadRule(f"unknown rule `{key}`", remedy, node.key_nodes[key])
            values[key] = _read_value(key, value)
            _check_free_text(file, key, value)
        except _BadRule as fault:
            file.error("bad-rule", *fault.args)
            is_faulty = True
    return None if is_faulty else values


class RuleBook:
    """Merges rows. A user's value replaces a built-in one, and may not clash."""

    def __init__(self, diagnostics: Diagnostics) -> None:
        self._diagnostics = diagnostics
        self._values: dict[Name, dict[str, Any]] = {}
        self._positions: dict[Name, Position] = {}
        self._given_at: dict[tuple[Name, str], Position] = {}

    def add_builtin(self, name: Name, values: dict[str, Any], at: Position) -> None:
        self._values.setdefault(name, {}).update(values)
        self._positions[name] = at

    def add(self, name: Name, values: dict[str, Any], at: Position) -> bool:
        """False if the row clashes with an earlier one of the user's."""
        merged = self._values.setdefault(name, {})
        for key, value in values.items():
            earlier = self._given_at.get((name, key))
            if earlier and merged[key] != value:
                message = f"`{key}` of {name} has another value at {earlier}"
                self._diagnostics.error("bad-rule", message, "keep one of them", at)
                return False
            merged[key] = value
            self._given_at[name, key] = at
        self._positions[name] = at
        return True

    def rules(self) -> dict[Name, PlacedRule]:
        return {
            name: PlacedRule(Rule(**self._values[name]), position)
            for name, position in self._positions.items()
        }


def qualified(values: dict[str, Any], place: Callable[[Name], Name]) -> dict[str, Any]:
    """The values, with `place` giving each bare operator name its namespace."""

    def placed(value: Any) -> Any:
        if isinstance(value, Name):
            return place(value) if value.namespace == _BARE else value
        return tuple(map(placed, value)) if isinstance(value, tuple) else value

    return {key: placed(value) for key, value in values.items()}


def words_of(key: str) -> tuple[str, ...]:
    """The fixed words that a rule takes."""
    literals = [each for each in _field_types()[key] if get_origin(each) is Literal]
    return tuple(word for each in literals for word in get_args(each))


def _rows_of(file: YamlFile, document: Node) -> list[Node]:
    if is_null(document):
        return []
    if not isinstance(document, Mapping):
        message = f"expected rules, found {describe(document)}"
        file.error("bad-layout", message, _FILE_SHAPE, document)
        return []
    for key in document:
        if key not in ("version", "rules"):
            remedy = suggest(key, ("version", "rules"), _FILE_SHAPE)
            node = document.key_nodes[key]
            file.error("bad-layout", f"unknown key `{key}`", remedy, node)
    version = document.get("version")
    if version is not None and getattr(version, "value", None) != "1":
        message = f"this generator reads rules of version 1, not {describe(version)}"
        file.error("bad-layout", message, "upgrade gen-functionalization", version)
        return []
    rows = document.get("rules")
    if isinstance(rows, Sequence):
        return rows
    if rows is not None and not is_null(rows):
        message = f"`rules:` takes a list, not {describe(rows)}"
        file.error("bad-layout", message, "start each row with `- op: `", rows)
    return []


def _read_row(file: YamlFile, row: Mapping, namespace: str) -> Row:
    key = "op" if "op" in row else "ops"
    subjects = []
    for node in _items(row[key]):
        try:
            subjects.append((_read_name(key, node, namespace), file.position(node)))
        except _BadRule as fault:
            file.error("bad-rule", *fault.args)
    return Row(subjects, read_values(file, row, ignored=(key,)))


@cache
def _field_types() -> dict[str, tuple[Any, ...]]:
    """Rule's annotations are the one statement of what each key takes."""
    return {key: get_args(hint) for key, hint in get_type_hints(Rule).items()}


def _read_value(key: str, node: Node) -> object:
    types = _field_types()[key]
    if get_origin(types[0]) is tuple:
        if get_args(types[0])[0] is Name:
            return tuple(_read_name(key, item, _BARE) for item in _items(node))
        return tuple(_read_text(key, item) for item in _items(node))
    text = _read_text(key, node)
    if key == "skip" and text.lower() in _BOOLEANS:
        return "a rule skips it" if _BOOLEANS[text.lower()] else None
    words = tuple(_BOOLEANS) if bool in types else words_of(key)
    if bool in types and text.lower() in words:
        return _BOOLEANS[text.lower()]
    if str in types or text in words:
        return text
    if Name in types:
        return _read_name(key, node, _BARE)
    choices = "true or false" if bool in types else f"one of {', '.join(words)}"
    remedy = suggest(text, words, f"it takes {choices}")
    raise _BadRule(f"`{key}` cannot be {describe(node)}", remedy, node)


def _check_free_text(file: YamlFile, key: str, node: Node) -> None:
    """These two rules take any text, so a slip in it would pass."""
    for item in _items(node):
        text = getattr(item, "value", "")
        if key == "skip" and text.lower() != "false" and near_miss(text, ["false"]):
            message = f"`{text}` is read as the reason to skip the operator"
            file.warning("likely-slip", message, "did you mean `false`?", item)
        elif key == "refunctionalize" and not is_dispatch_key(text):
            remedy = suggest(text, DEVICE_KEYS, "name a key such as `XLA` or `Lazy`")
            file.warning("likely-slip", f"`{text}` is no backend's key", remedy, item)


def _items(node: Node) -> list[Node]:
    return node if isinstance(node, Sequence) else [node]


def _read_text(key: str, node: Node) -> str:
    if not isinstance(node, Scalar) or is_null(node) or not node.value.strip():
        message = f"`{key}` takes text, not {describe(node)}"
        raise _BadRule(message, "give it a value, or leave it out", node)
    return str(node.value.strip())


def _read_name(key: str, node: Node, namespace: str) -> Name:
    try:
        return parse_name(_read_text(key, node), namespace)
    except SchemaError as error:
        message = f"`{key}` takes an operator's name: {error.message}"
        raise _BadRule(message, error.remedy, node) from None
