"""Tell a slip of the finger from another project's word, and warn of the slip.

A file may hold anyone's keys, so what is passed over here cannot be an error.
"""

from __future__ import annotations

import re
from collections.abc import Collection
from functools import lru_cache

from ..diagnostics import Diagnostics
from ..diagnostics.spelling import letters_of, near_miss
from ..schema.tokens import word_set
from .declarations import Rule
from .rules import read_values
from .tree import Mapping, Node, Scalar, Sequence, YamlFile, is_null
from .vocabulary import (
    COMPOSITE_KEYS,
    ENTRY_KEYS,
    ENTRY_SHAPE,
    IGNORED_SECTIONS,
    NAME_SECTIONS,
    RULES_KEY,
    TAGS,
    is_dispatch_key,
    is_entry,
    unscoped_words,
)

# Other words for our keys, by their letters.
_SYNONYMS = {
    **dict.fromkeys(("rule", "rules", "functionalization"), RULES_KEY),
    **dict.fromkeys(("mutatesargs", "mutatedargs", "mutableargs"), "mutates"),
    **dict.fromkeys(("mutable", "mutation", "modifies", "writes"), "mutates"),
    **dict.fromkeys(("function", "schema", "signature"), "func"),
    "operator": "op",
}
_SECTION_SYNONYMS = word_set("kernels operators ops supported_operators supported_ops")
# Rules whose names another project may well use for something else.
_COMMON_WORDS = word_set(
    "builtin copy derive dtype layout leaks overlap resizes returns skip view"
)
_TIGHT_DASH = re.compile(r"(?:^|\s)-[A-Za-z_]")
_TIGHT_COLON = re.compile(r"(func|op):[^\s:]")
_DASH_REMEDY = "put a space after each `-`, and line the items up"


@lru_cache(maxsize=1024)
def meant_key(key: str) -> str | None:
    """The key of an entry or of its rules that `key` stands for."""
    meant = near_miss(key, (*ENTRY_KEYS, *Rule._fields, *_SYNONYMS))
    if meant == "op" and letters_of(key) not in ("op", "ops"):
        return None
    return meant and _SYNONYMS.get(meant, meant)


def check_key(file: YamlFile, owner: Mapping, key: str) -> None:
    """A key that nothing reads where it stands."""
    remedy = _remedy_for_key(file, owner, key)
    if remedy is not None:
        _warn(file, f"the key `{key[:60]}`", remedy, owner.key_nodes[key])
    else:
        _check_inside(file, owner[key])


def _remedy_for_key(file: YamlFile, owner: Mapping, key: str) -> str | None:
    if key.startswith("-"):
        return _DASH_REMEDY
    if any(is_dispatch_key(w) or _is_like_composite(w) for w in word_set(key)):
        return "indent it under the entry's `dispatch:`"
    meant = meant_key(key)
    if meant is None:
        return None
    if meant in ("func", "op") and is_entry(owner):
        # Projects name their kernel under `function:` or `operator:`.
        return "start each entry with `- func:`" if is_entry(owner[key]) else None
    if meant in ENTRY_KEYS:
        if meant == key:
            return "line it up with its entry's `func:`"
        return f"did you mean `{meant}:`?"
    if meant in _COMMON_WORDS and RULES_KEY not in owner:
        quiet = YamlFile(file.path, "", Diagnostics())
        as_rule = Mapping({meant: owner[key]})
        if not read_values(quiet, as_rule):
            return None
    return f"write it as `{meant}:`, indented under the entry's `{RULES_KEY}:`"


def _check_inside(file: YamlFile, node: Node) -> None:
    """Our keys, where they have slid under another project's."""
    if isinstance(node, Sequence):
        for item in node:
            _check_inside(file, item)
    elif isinstance(node, Mapping):
        for key, value in node.items():
            is_ours = key in (RULES_KEY, "mutates", "autogen", "tags", "dispatch")
            if is_ours or (key == "func" and is_entry(value)):
                _warn(file, f"`{key}:`", "check its indentation", node.key_nodes[key])
            else:
                _check_inside(file, value)


def remedy_for_headless(entry: Mapping) -> str:
    """For an entry that has neither `func:` nor `op:`."""
    for key, value in entry.items():
        meant = "func" if is_entry(value) else meant_key(key)
        if meant in ("func", "op"):
            return f"did you mean `{meant}:` for `{key[:60]}:`?"
    if entry and all(map(meant_key, entry)):
        return "if these keys belong to the entry above, remove the `- ` before them"
    return ENTRY_SHAPE


def check_dispatch(file: YamlFile, dispatch: Mapping) -> None:
    for key in dispatch:
        if fault := _fault_of_dispatch_key(key):
            _warn(file, *fault, dispatch.key_nodes[key])


@lru_cache(maxsize=1024)
def _fault_of_dispatch_key(key: str) -> tuple[str, str] | None:
    words = unscoped_words(key)
    if all(map(is_dispatch_key, words)):
        return None
    for word in sorted(words - COMPOSITE_KEYS):
        if _is_like_composite(word):
            meant = near_miss(word, COMPOSITE_KEYS) or "CompositeImplicitAutograd"
            return f"the dispatch key `{word[:60]}`", f"did you mean `{meant}`?"
    if meant_key(key) or key.startswith("-"):
        return f"the key `{key[:60]}`", "it is no dispatch key; check its indentation"
    return None


@lru_cache(maxsize=1024)
def _is_like_composite(word: str) -> bool:
    letters = letters_of(word)
    has_half = "compositeimp" in letters or "implicitauto" in letters
    is_old = word in ("Math", "Composite")
    return has_half or is_old or near_miss(word, COMPOSITE_KEYS) is not None


def check_tags(file: YamlFile, tags: Scalar) -> None:
    for fault in _faults_of_tags(tags.value):
        _warn(file, *fault, tags)


@lru_cache(maxsize=1024)
def _faults_of_tags(listed: str) -> list[tuple[str, str]]:
    words = unscoped_words(listed)
    # Spaces part tags too, so `inplace view` is two of them.
    phrases = {phrase.strip() for phrase in listed.split(",") if " " in phrase.strip()}
    faults = []
    for tag in sorted(words | phrases):
        if (meant := near_miss(tag, TAGS)) and meant not in words:
            remedy = _DASH_REMEDY if tag.startswith("-") else f"did you mean `{meant}`?"
            faults.append((f"the tag `{tag}`", remedy))
    return faults


def check_heading(file: YamlFile, sections: Mapping, heading: str) -> None:
    """For a file of sections, whose unknown lists may still name operators."""
    section, key = sections[heading], sections.key_nodes[heading]
    if is_null(section) or _is_flag(section):
        return
    meant = near_miss(heading, IGNORED_SECTIONS | NAME_SECTIONS)
    if meant in IGNORED_SECTIONS:
        message = f"the operators under `{heading}:` are read like any others"
        file.warning("likely-slip", message, f"did you mean `{meant}:`?", key)
    elif remedy := _remedy_for_heading(file, sections, heading):
        _warn(file, f"`{heading[:60]}:`", remedy, key)
    elif meant and not _holds_lists(section):
        _warn(file, f"`{heading}:`", "start each entry with `- `", key)


def _remedy_for_heading(file: YamlFile, sections: Mapping, heading: str) -> str | None:
    section = sections[heading]
    meant = meant_key(heading)
    if isinstance(section, Sequence):
        # A device, `ops` or `view` may well head a list of operators.
        is_list_key = meant in ("mutates", "itemwise", "refunctionalize", "tags")
        if not is_list_key or any(map(is_entry, section)):
            return None
    if heading.startswith("-") or _TIGHT_DASH.match(getattr(section, "value", "")):
        return _DASH_REMEDY
    if is_entry(section):
        return "did you mean `- func:`?" if meant else "start each entry with `- func:`"
    if isinstance(section, Mapping) and meant != "dispatch":
        return None
    return _remedy_for_key(file, sections, heading)


def _holds_lists(node: Node) -> bool:
    if isinstance(node, Mapping):
        return not node or any(map(_holds_lists, node.values()))
    return isinstance(node, Sequence)


def _is_flag(node: Node) -> bool:
    return isinstance(node, Scalar) and node.value.lower() in ("true", "false")


def check_item(file: YamlFile, item: Node) -> None:
    """An item that is passed over, in a list under an unknown heading."""
    if isinstance(item, Mapping):
        if any(is_entry(v) or meant_key(k) in ("func", "op") for k, v in item.items()):
            _warn(file, "the entry", remedy_for_headless(item), item)
    elif isinstance(item, Sequence):
        if any(map(is_entry, item)):
            _warn(file, "a list inside a list", ENTRY_SHAPE, item)
    elif remedy := spacing_remedy(item.value):
        _warn(file, f"`{item.value[:60]}`", remedy, item)


def spacing_remedy(text: str) -> str | None:
    """For text that YAML has run together, because a space is missing."""
    if match := _TIGHT_COLON.match(text):
        return f"put a space after `{match[1]}:`"
    return _DASH_REMEDY if _TIGHT_DASH.search(text) else None


def check_backend_key(
    file: YamlFile, document: Mapping, key: str, read: Collection[str]
) -> None:
    """A top-level key that `audit` does not read; `read` are those that it does."""
    meant = near_miss(key, {*read, *NAME_SECTIONS, *IGNORED_SECTIONS})
    if key in _SECTION_SYNONYMS and isinstance(document[key], Sequence):
        meant = "supported"
    if meant in read:
        remedy = _DASH_REMEDY if key.startswith("-") else f"did you mean `{meant}:`?"
        _warn(file, f"the key `{key}`", remedy, document.key_nodes[key])


def _warn(file: YamlFile, subject: str, remedy: str, node: Node) -> None:
    file.warning("likely-slip", f"{subject} is ignored", remedy, node)
