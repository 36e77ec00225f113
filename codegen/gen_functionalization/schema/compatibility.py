"""Whether every call of one schema is still a call of another, with the same meaning."""

from __future__ import annotations

from .defaults import default_value
from .model import Argument, Schema, Type

_CONCRETE = {
    "SymInt": "int",
    "SymBool": "bool",
    "DeviceIndex": "int",
}


def breaking_difference(old: Schema, new: Schema) -> str | None:
    """The first way in which a caller of `old` fails or is misled by `new`."""
    for number, was in enumerate(old.arguments):
        now = new.argument(was.name)
        if now is None:
            return f"`{was.name}` is gone"
        if not was.keyword_only and now.keyword_only:
            return f"`{was.name}` is now keyword-only"
        if not was.keyword_only and new.arguments.index(now) != number:
            return f"`{was.name}` has moved"
        if difference := _argument_difference(was, now):
            return difference
    for now in new.arguments:
        if old.argument(now.name) is None and now.default is None:
            return f"the new argument `{now.name}` has no default"
    if _results(old) != _results(new):
        return "its returns differ"
    names = [result.name for result in new.returns]
    for number, result in enumerate(old.returns):
        if result.name and result.name in names and names[number] != result.name:
            return f"its return `{result.name}` has moved"
    return None


def _argument_difference(was: Argument, now: Argument) -> str | None:
    if not _accepts(now.type, was.type):
        return f"`{was.name}` is now `{now.type}`"
    if was.is_written != now.is_written:
        return f"it {'now' if now.is_written else 'no longer'} writes to `{was.name}`"
    if was.default is None:
        return None
    if now.default is None:
        return f"`{was.name}` has lost its default"
    if default_value(was) != default_value(now):
        return f"the default of `{was.name}` has changed"
    return None


def _accepts(wide: Type, narrow: Type) -> bool:
    wide_base, narrow_base = (_CONCRETE.get(t.base, t.base) for t in (wide, narrow))
    is_number = narrow_base in ("int", "float", "bool", "complex")
    if wide_base != narrow_base and not (wide_base == "Scalar" and is_number):
        return False
    left = list(narrow.suffixes)
    for suffix in wide.suffixes:
        # `int[2]` takes what `int[]` does, and also a single number.
        if left and (left[0] == suffix or (left[0] == "[]" and suffix != "?")):
            left.pop(0)
        elif suffix != "?":
            return False
    return not left


def _results(schema: Schema) -> list[object]:
    results: list[object] = []
    for result in schema.returns:
        base = _CONCRETE.get(result.type.base, result.type.base)
        aliased = schema.aliased_by(result)
        if base != "NoneType" or len(schema.returns) > 1:
            results.append((base, result.type.suffixes, aliased and aliased.name))
    return results
