"""Mappings whose keys are operators, and whose values are a backend's options for them.

Such a mapping looks like one of sections, and an option may be called `values` or `size`
as an operator is. So the keys decide together: by one that can only be an operator, or
by a majority that is not all everyday words. An operator's options are never searched.
"""

from __future__ import annotations

import re

from ..schema.tokens import word_set
from .installed import aten_names
from .tree import Mapping, Node, Scalar, Sequence, is_null
from .vocabulary import (
    IGNORED_SECTIONS,
    NAME_SECTIONS,
    RULES_KEY,
    is_entry,
    naming_key,
    naming_node,
)

# Operators of aten that are as likely to be the name or the value of an option.
_EVERYDAY = word_set(
    """alias all any broadcast chunk clone contiguous copy count data detach diff empty
    equal eye fill full gradient index indices inner item log max mean min mode norm
    normal numel ones outer pad random range real repeat round select set sign size slice
    sort split stack std stride sum t take tile to trace type uniform values var view
    where zero zeros"""
)
_HEADINGS = NAME_SECTIONS | IGNORED_SECTIONS | {"rules", RULES_KEY}
_NAME = re.compile(r"(\w+::)?[A-Za-z_]\w*(\.\w+)?", re.ASCII)
_ONLY_AN_OPERATOR = re.compile(r"[.:]|^_|_$")
_SETTING = re.compile(r"(?i)true|false|yes|no|on|off|[-+.\d]+")


def operator_keys(mapping: Mapping) -> list[str]:
    """Empty for a mapping of anything else. aten may lack some of them."""
    keys = [
        key
        for key, value in mapping.items()
        if (_NAME.fullmatch(key) or is_entry(mapping.key_nodes[key]))
        and key not in _HEADINGS
        and not _is_heading(key, value)
    ]
    is_certain = any(_is_certain(mapping, key) for key in keys)
    shapes = {_shape(mapping[key]) for key in keys if _is_telling(mapping, key)}
    # Settings such as `version: 2` may stand among the operators.
    alike = [key for key in keys if _shape(mapping[key]) in shapes]
    return alike if is_certain or _are_mostly_operators(alike) else []


def operator_key_of(item: Node) -> str | None:
    """For a list's item such as `- add.out: {kernel: add}`."""
    if not isinstance(item, Mapping) or not item or naming_key(item):
        return None
    key, value = next(iter(item.items()))
    has_options = len(item) == 1 and isinstance(value, Mapping) and _in_aten(key)
    return key if has_options or _is_telling(item, key) else None


def holds_operators(node: Node) -> bool:
    if isinstance(node, Sequence):
        words = [item.value for item in node if isinstance(item, Scalar)]
        has_entries = any(is_entry(item) or operator_key_of(item) for item in node)
        return has_entries or (
            _are_mostly_operators(words) and any(map(_is_uncommon, words))
        )
    if not isinstance(node, Mapping):
        return False
    return bool(operator_keys(node)) or any(
        holds_operators(each) if key in NAME_SECTIONS else any(map(is_entry, each))
        for key, each in node.items()
        if isinstance(each, Sequence)
    )


def declares(key: str, value: Node) -> bool:
    """Whether the value gives the schema of the operator that the key names."""
    text = naming_node(value)
    if not isinstance(text, Scalar) or not is_entry(text):
        return False
    name = text.value.partition("(")[0].strip()
    return key in (name, name.rpartition("::")[2])


def _is_heading(key: str, value: Node) -> bool:
    """`softmax:` may head a family of operators."""
    if not _in_aten(key):
        return holds_operators(value)
    if isinstance(value, Mapping):
        family = (f"{key}.", f"{key}_")
        return any(_in_aten(each) and each.startswith(family) for each in value)
    return not _ONLY_AN_OPERATOR.search(key) and holds_operators(value)


def _is_certain(mapping: Mapping, key: str) -> bool:
    return (
        (_in_aten(key) and _ONLY_AN_OPERATOR.search(key) is not None)
        or is_entry(mapping.key_nodes[key])
        or declares(key, mapping[key])
    )


def _is_telling(mapping: Mapping, key: str) -> bool:
    is_setting = _shape(mapping[key]) == "setting"
    return _is_certain(mapping, key) or (_is_uncommon(key) and not is_setting)


def _shape(value: Node) -> str:
    if isinstance(value, Scalar) and not is_null(value):
        return "setting" if _SETTING.fullmatch(value.value) else "text"
    return "list" if isinstance(value, Sequence) else "options"


def _are_mostly_operators(words: list[str]) -> bool:
    return 2 * sum(map(_in_aten, words)) > len(words)


def _is_uncommon(word: str) -> bool:
    return word not in _EVERYDAY and _in_aten(word)


def _in_aten(word: str) -> bool:
    return word.removeprefix("aten::").removesuffix(".default") in aten_names()
