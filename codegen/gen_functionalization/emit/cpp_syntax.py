"""C++ spellings of names, strings and types. A user's text stays text."""

from __future__ import annotations

import re
import zlib
from collections import Counter
from collections.abc import Iterable

from ..schema.model import ATEN, Name, Schema, Type

_KEYWORDS = """
    alignas alignof and and_eq asm auto bitand bitor bool break case catch char char8_t
    char16_t char32_t class co_await co_return co_yield compl concept const const_cast
    consteval constexpr constinit continue decltype default delete do double
    dynamic_cast else enum explicit export extern false float for friend goto if inline
    int long mutable namespace new noexcept not not_eq nullptr operator or or_eq private
    protected public register reinterpret_cast requires return short signed sizeof
    static static_assert static_cast struct switch template this thread_local throw true
    try typedef typeid typename typeof union unsigned using virtual void volatile
    wchar_t while xor xor_eq
"""
_MACROS = "assert errno far i386 linux near sparc stderr stdin stdout sun unix"
_OURS = """
    at c10 call detail device_of dtype_of dtype_or its_default kernels layout_of outputs
    records result std the_view torch with_dtype_of with_shape_of
"""
_RESERVED = frozenset(f"{_KEYWORDS} {_MACROS} {_OURS}".split())

# Longer names with a capital or an underscore in front may be macros.
_SAFE = re.compile(r"[a-z][A-Za-z0-9_]*|[A-Z][a-z0-9_]?")
_NEEDS_ESCAPE = re.compile(r'[^ -~]|["\\]|(?<=\?)\?')

_SCALARS = {
    "Tensor": "at::Tensor",
    "Scalar": "at::Scalar",
    "ScalarType": "at::ScalarType",
    "SymInt": "c10::SymInt",
    "bool": "bool",
    "float": "double",
    "int": "int64_t",
    "str": "std::string",
}
_BY_VALUE = ("ScalarType", "SymInt", "bool", "float", "int")


def string(text: str | Name | Schema) -> str:
    text = str(text)
    is_usual = text.isascii() and text.isprintable() and "??" not in text
    if not is_usual or '"' in text or "\\" in text:
        text = _NEEDS_ESCAPE.sub(_escaped, text)
    return f'"{text}"'


def _escaped(match: re.Match[str]) -> str:
    if match[0] in '"\\?':
        return "\\" + match[0]
    return "".join(f"\\{byte:03o}" for byte in match[0].encode(errors="replace"))


def braces(items: Iterable[object]) -> str:
    return f"{{{', '.join(map(str, items))}}}"


def namespace_of(module: str) -> str:
    safe = _ascii(module)
    return f"gen_functionalization::{safe}{'_' if safe in _RESERVED else ''}"


def _ascii(text: str) -> str:
    return text if text.isascii() else re.sub(r"[^\w]", "_", text, flags=re.ASCII)


def argument_names(schema: Schema) -> dict[str, str]:
    chosen = {a.name: a.name for a in schema.arguments}
    for name in chosen:
        if name in _RESERVED or not _SAFE.fullmatch(name):
            free = f"arg_{_ascii(name)}"
            while free in chosen.values():
                free += "_"
            chosen[name] = free
    return chosen


def function_names(names: Iterable[Name], with_aten: bool = True) -> dict[Name, str]:
    """Names that collide once joined each get a hash of their own spelling."""
    joined = {name: _joined(name, with_aten) for name in names}
    uses = Counter(joined.values())
    return {
        name: text if uses[text] == 1 else f"{text}_{stable_hash(name):08x}"
        for name, text in joined.items()
    }


def _joined(name: Name, with_aten: bool) -> str:
    text = _ascii(name.local.replace(".", "_"))
    if name.namespace == ATEN and not with_aten:
        return text if text not in _RESERVED else f"op_{text}"
    text = f"{_ascii(name.namespace)}_{text}"
    return text if text[0].islower() and text not in _RESERVED else f"op_{text}"


def stable_hash(name: Name) -> int:
    return zlib.crc32(str(name).encode())


def parameter_type(of: Type) -> str:
    """A type with no plain C++ spelling is taken boxed."""
    item = _SCALARS.get(of.base)
    shape = tuple("?" if suffix == "?" else "[]" for suffix in of.suffixes)
    if item is None or shape not in ((), ("?",), ("[]",)):
        return "const c10::IValue&"
    if shape == ("[]",):
        return f"c10::ArrayRef<{item}>"
    spelled = f"std::optional<{item}>" if shape else item
    return spelled if of.base in _BY_VALUE else f"const {spelled}&"
