"""Read a backend's operator list, a list of accepted findings, and the primitives."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from ..diagnostics import Diagnostics, Position
from ..reader.rules import read_rules_file
from ..reader.source import read_text
from ..reader.tree import Mapping, Node, Scalar, Sequence, YamlFile, describe, is_null
from ..resources import resource_dir
from ..schema.model import ATEN, Name
from ..schema.parser import SchemaError, parse_name

# Other sections, such as symint and ir_gen, say how a kernel is made, not that one exists.
KERNEL_SECTIONS = ("supported", "full_codegen", "autograd", "official")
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
            named = node.get("backend") if isinstance(node, Mapping) else None
            key = named.value if isinstance(named, Scalar) else key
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
    for title in KERNEL_SECTIONS:
        section = document.get(title)
        if isinstance(section, Sequence):
            yield from section
        elif section is not None and not is_null(section):
            message = f"`{title}` must be a list, not {describe(section)}"
            file.error("bad-layout", message, _SHAPE, section)


def _name_of(file: YamlFile, item: Node) -> Name | None:
    node = item.get("op", item.get("func", item)) if isinstance(item, Mapping) else item
    if not isinstance(node, Scalar) or is_null(node):
        file.error("bad-entry", f"{describe(node)} names no operator", _SHAPE, node)
        return None
    try:
        return parse_name(node.value.partition("(")[0].strip(), ATEN)
    except SchemaError:
        file.error("bad-entry", f"{describe(node)} is no operator name", _SHAPE, node)
        return None
