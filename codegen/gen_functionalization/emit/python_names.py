"""Python names for operators and their arguments, which never collide."""

from __future__ import annotations

import builtins
from collections import Counter
from collections.abc import Iterable
from functools import cache
from zlib import crc32

from ..analysis.plan import Plan
from ..schema.model import ATEN, Name, Schema
from ..schema.tokens import word_set
from .python_syntax import is_identifier, string

_LONGEST_CONSTANT = 60

# What a kernel's body refers to, besides its own records.
_IN_KERNELS = frozenset(
    {"aten", "ctx", "float", "getattr", "ops", "result", "runtime", "torch"}
)
_IN_MODULE = _IN_KERNELS.union(
    vars(builtins),
    # Builtins that only an interpreter with `site` has.
    word_set("copyright credits exit help license quit"),
    word_set("""LEAKS REPLACED add_back_views backend export find_hazards for_kernels
        functionalize library lift_state refunctionalize register reinplace typing"""),
)


class Names:
    """The module-level names of one plan."""

    def __init__(self, plan: Plan) -> None:
        self._taken = set(_IN_MODULE)
        copies = [name for name, v in plan.variants.items() if v.role == "copy"]
        # The copying functions are public, so they choose first.
        self.copies = {name: self._claim(_spelled(name)) for name in copies}
        self.kernels = {
            op.name: self._claim(_spelled(op.name), "_kernel")
            for op in plan.operators
            if op.kernel is not None or op.decomposition
        }
        self.views = {name: self._claim(_constant(name)) for name in plan.views}
        self.variants = {name: self._claim(_constant(name)) for name in plan.variants}
        self.decompositions = {
            op.name: self._claim(f"{_spelled(op.name)}_decomposition")
            for op in plan.operators
            if op.decomposition
        }
        self.short_copies = self._short_names(copies)
        self._in_kernels = _IN_KERNELS.union(
            self.views.values(), self.variants.values(), self.decompositions.values()
        )

    def _claim(self, wanted: str, suffix: str = "_") -> str:
        is_dunder = wanted.startswith("__") and wanted.endswith("__")
        name, number = wanted, 1
        if name in self._taken or is_dunder or not is_identifier(name):
            name = wanted + suffix
        while name in self._taken:
            number += 1
            name = f"{wanted}{suffix}{number}"
        self._taken.add(name)
        return name

    def _short_names(self, copies: list[Name]) -> dict[str, str]:
        """Each custom copying function without its namespace, where that is unambiguous."""
        short = {n: _spelled(n._replace(namespace=ATEN)) for n in copies}
        uses = Counter(short.values())
        return {
            text: self.copies[name]
            for name, text in short.items()
            if uses[text] == 1 and text not in self._taken and is_identifier(text)
        }

    def parameters(self, schema: Schema, *own: str) -> dict[str, str]:
        """Argument name -> parameter name, in a function that also refers to `own`."""
        return parameters(schema, self._in_kernels, own)


def parameters(
    schema: Schema, reserved: frozenset[str] = frozenset(), own: Iterable[str] = ()
) -> dict[str, str]:
    chosen = {a.name: a.name for a in schema.arguments}
    for name in chosen:
        if name in reserved or name in own or not is_identifier(name):
            free = name + "_"
            while free in reserved or free in own or free in chosen.values():
                free += "_"
            chosen[name] = free
    return chosen


def _spelled(name: Name) -> str:
    local = name.local.replace(".", "_")
    return local if name.namespace == ATEN else f"{name.namespace}_{local}"


def _constant(name: Name) -> str:
    """Short enough to leave room on its line."""
    text = _spelled(name).upper()
    if len(text) <= _LONGEST_CONSTANT:
        return text
    return f"{text[: _LONGEST_CONSTANT - 9]}_{crc32(str(name).encode()):08X}"


@cache
def overload(name: Name) -> str:
    """The expression for an operator that the process has defined."""
    text = "aten" if name.namespace == ATEN else _attribute("ops", name.namespace)
    parts = (name.namespace, name.base, name.overload or "default")
    # Attributes of a namespace or a packet, such as `name`, hide operators of that name.
    if name.namespace != ATEN and not all(map(_is_plain_attribute, parts)):
        return f"runtime.find({string(str(name))})"
    return _attribute(_attribute(text, parts[1]), parts[2])


def _is_plain_attribute(name: str) -> bool:
    hidden = ("name", "op", "overloads", "import_module", "load_library")
    return is_identifier(name) and name not in hidden and not name.startswith("__")


def _attribute(owner: str, name: str) -> str:
    if is_identifier(name):
        return f"{owner}.{name}"
    return f"getattr({owner}, {string(name)})"
