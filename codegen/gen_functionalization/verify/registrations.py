"""Notice when the program gives a watched operator a definition or a kernel.

The dispatcher tells Python nothing of that, and a new kernel can take every call away from
ours. So the functions through which it can happen are wrapped, in the watched process
alone, which ends with the command. The wrappers change no argument and no result.
"""

from __future__ import annotations

import ctypes
import functools
import inspect
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from importlib.machinery import ExtensionFileLoader
from typing import Any

import torch

from ..runtime.python.compat.dispatch import never_compile
from .interception import Function, Interception

# Each function, the position of the argument that names the operator (None: any may
# change), and whether our kernels must be out of its sight.
WRAPPED: tuple[tuple[Any, str, int | None, bool], ...] = (
    (torch.library.Library, "impl", 1, True),
    (torch.library, "get_kernel", 0, True),
    (torch._ops, "_get_packet", 0, False),  # the first look into torch.ops
    (ctypes.CDLL, "__init__", None, False),
    (ExtensionFileLoader, "exec_module", None, False),
)


def keep_in_front(interceptions: Sequence[Interception]) -> None:
    by_base: dict[str, list[Interception]] = defaultdict(list)
    for each in interceptions:
        by_base[_base_of(each.name)].append(each)
        each.refresh()

    def wrapped(function: Function, position: int | None, hides: bool) -> Function:
        @functools.wraps(function)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            concerned = interceptions
            if position is not None and position < len(args):
                with suppress(AttributeError):  # the function has its own complaint
                    concerned = by_base.get(_base_of(args[position]), [])
            for each in concerned if hides else ():
                each.withdraw()
            try:
                result = function(*args, **kwargs)
                if concerned and function.__name__ == "impl":
                    given = inspect.signature(function).bind(*args, **kwargs)
                    _note_kernel(concerned, given.arguments)
                return result
            finally:
                for each in concerned:
                    each.refresh()

        never_compile(wrapper)
        return wrapper

    for owner, name, position, hides in WRAPPED:
        setattr(owner, name, wrapped(getattr(owner, name), position, hides))


def _name_of(operator: Any) -> str:
    return operator if isinstance(operator, str) else str(operator.name())


def _base_of(operator: Any) -> str:
    """`add`, from `aten::add.out`."""
    return _name_of(operator).rpartition("::")[2].partition(".")[0]


def _note_kernel(concerned: Sequence[Interception], given: dict[str, Any]) -> None:
    library, name = given["self"], _name_of(given["op_name"])
    name = name if "::" in name else f"{library.ns}::{name}"
    key = given.get("dispatch_key") or library.dispatch_key
    for each in concerned:
        if each.name == name:
            takes_keys = given.get("with_keyset", False)
            each.note_python_kernel(library, key, given["fn"], takes_keys)
