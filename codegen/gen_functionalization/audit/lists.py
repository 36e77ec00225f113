"""Read a backend's operator list, a list of accepted findings, and the primitives."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

from ..diagnostics import Diagnostics, Position
from ..diagnostics.spelling import near_miss
from ..reader.keyed import operator_key_of, operator_keys
from ..reader.rules import read_rules_file
from ..reader.slips import check_backend_key, remedy_for_headless, spacing_remedy
from ..reader.source import read_text
from ..reader.tree import (
    Mapping,
    Node,
    Scalar,
    Sequence,
    YamlFile,
    describe,
    is_false,
    is_null,
)
from ..reader.vocabulary import (
    DEVICE_KEYS,
    IGNORED_SECTIONS,
    NAME_SECTIONS,
    naming_node,
)
from ..resources import resource_dir
from ..schema.model import ATEN, Name
from ..schema.parser import SchemaError, parse_name

# Other sections, such as symint and ir_gen, say how a kernel is made, not that one exists.
KERNEL_SECTIONS = ("supported", "full_codegen", "autograd", "official", ATEN)
_READ_KEYS = ("backend", *KERNEL_SECTIONS)
_ONLY_A_NAME = re.compile(r"(aten::)?\w+(\.\w+)?", re.ASCII)
_SHAPE = "list operators such as `- add.Tensor`, alone or under `supported:`"


class Backend(NamedTuple):
    """`key` is its dispatch key, if the file names one."""

    key: str | None
    kernels: dict[Name, Position]


def read_backend(paths: list[str], diagnostics: Diagnostics) -> Backend:
    key = None
    kernels: dict[Name, Position] = {}
    for file in _open(paths, diagnostics):
        errors, count = len(diagnostics.errors), 0
        for node, is_item in file.top_nodes():
            if isinstance(node, Mapping) and "backend" in node:
                key = _backend_key(file, node["backend"]) or key
            for item in [node] if is_item else _items_of(file, node):
                if name := _name_of(file, item):
                    kernels.setdefault(name, file.position(item))
                    count += 1
        if count == 0 and len(diagnostics.errors) == errors:
            message = "the file lists no kernels"
            diagnostics.error("no-operators", message, _SHAPE, Position(file.path))
    return Backend(key, kernels)


def read_accepted(paths: list[str], diagnostics: Diagnostics) -> dict[str, Position]:
    """Names or globs, each with its namespace."""
    accepted = {}
    for file in _open(paths, diagnostics):
        for node, is_item in file.top_nodes():
            if is_item and isinstance(node, Scalar) and not is_null(node):
                pattern = node.value if "::" in node.value else f"{ATEN}::{node.value}"
                accepted[pattern] = file.position(node)
            elif not is_null(node):
                message = f"expected a list of operator names, not {describe(node)}"
                remedy = "`audit --format accept` prints such a list"
                file.error("bad-layout", message, remedy, node)
    return accepted


def read_primitives(diagnostics: Diagnostics) -> dict[Name, tuple[Name, ...]]:
    """Operators whose default kernel leaks beyond remedy, with what it calls."""
    path = str(resource_dir("yaml") / "primitive_leaks.yaml")
    return {
        name: tuple(call._replace(namespace=ATEN) for call in row.mentioned())
        for file in _open([path], diagnostics)
        for row in read_rules_file(file, ATEN)
        for name, _ in row.subjects
    }


def _open(paths: list[str], diagnostics: Diagnostics) -> Iterator[YamlFile]:
    for path in paths:
        if (text := read_text(path, diagnostics)) is not None:
            yield YamlFile(path, text, diagnostics)


def _items_of(file: YamlFile, document: Node) -> Iterator[Node]:
    if not isinstance(document, Mapping):
        if not is_null(document):
            message = f"expected a list or sections, not {describe(document)}"
            file.error("bad-layout", message, _SHAPE, document)
        return
    operators = {*operator_keys(document)}
    for title in KERNEL_SECTIONS:
        section = document.get(title)
        if isinstance(section, Sequence):
            yield from section
        elif isinstance(section, Mapping) and (keys := operator_keys(section)):
            yield from (section.key_nodes[k] for k in keys if not is_false(section[k]))
        elif section is not None and not is_null(section):
            message = f"`{title}` must be a list, not {describe(section)}"
            remedy = spacing_remedy(getattr(section, "value", "")) or _SHAPE
            if title == ATEN:  # Unlike the others, it may be a setting.
                file.warning("likely-slip", message, remedy, section)
            else:
                file.error("bad-layout", message, remedy, section)
    for title, section in document.items():
        if title in _READ_KEYS or title in NAME_SECTIONS or title in IGNORED_SECTIONS:
            continue
        if title in operators:
            yield from [] if is_false(section) else [document.key_nodes[title]]
            continue
        named = (
            [*filter(_names_a_kernel, section)] if isinstance(section, Sequence) else []
        )
        if named and near_miss(title, IGNORED_SECTIONS) is None:
            yield from named
        else:
            check_backend_key(file, document, title, _READ_KEYS)


def _names_a_kernel(item: Node) -> bool:
    """`func: cat.out` can only say that the backend has aten's operator of that name."""
    node = item.get("func") if isinstance(item, Mapping) else None
    return isinstance(node, Scalar) and _ONLY_A_NAME.fullmatch(node.value) is not None


def _backend_key(file: YamlFile, node: Node) -> str | None:
    if not isinstance(node, Scalar):
        message = f"`backend` is ignored: it takes a dispatch key, not {describe(node)}"
        file.warning("likely-slip", message, "write one such as `backend: XLA`", node)
        return None
    # Devices are a letter apart (XPU, NPU), and only these two have rules of their own.
    meant = near_miss(node.value, ("Lazy", "XLA"))
    if meant is not None and node.value not in DEVICE_KEYS:
        message = f"`{node.value}` is no dispatch key, so no rule for one applies"
        file.warning("likely-slip", message, f"did you mean `{meant}`?", node)
    return str(node.value)


def _name_of(file: YamlFile, item: Node) -> Name | None:
    node = naming_node(item)
    if isinstance(item, Mapping) and (key := operator_key_of(item)):
        node = item.key_nodes[key]
    if not isinstance(node, Scalar) or is_null(node):
        remedy = remedy_for_headless(node) if isinstance(node, Mapping) else _SHAPE
        message = f"{describe(node)} names no operator"
        file.error("bad-entry", message, remedy, node)
        return None
    try:
        return parse_name(node.value.partition("(")[0].strip(), ATEN)
    except SchemaError:
        remedy = spacing_remedy(node.value) or _SHAPE
        file.error("bad-entry", f"{describe(node)} is no operator name", remedy, node)
        return None
