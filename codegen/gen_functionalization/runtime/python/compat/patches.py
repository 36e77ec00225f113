"""The two changes to PyTorch's Python that `register()` holds. Each returns its undoing."""

from __future__ import annotations

import gc
import sys
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

import torch

from .bindings import _C, DispatchKey
from .registrations import process_wide


def hide_functionalize_kernels(is_hidden: Callable[[str], bool]) -> Callable[[], None]:
    """Compile and export stop using `auto_functionalized` for an operator that has one."""
    has_kernel = _C._dispatch_has_kernel_for_dispatch_key

    def has_visible_kernel(name: str, key: Any) -> bool:
        is_asked = key in ("Functionalize", DispatchKey.Functionalize)
        return bool(has_kernel(name, key)) and not (is_asked and is_hidden(name))

    _C._dispatch_has_kernel_for_dispatch_key = has_visible_kernel
    return lambda: setattr(_C, "_dispatch_has_kernel_for_dispatch_key", has_kernel)


def replace_func_functionalize(replacement: Callable[..., Any]) -> Callable[[], None]:
    """`torch.func.functionalize(fn, remove=...)` becomes `replacement(original, fn, remove)`.

    Its code changes, and not its name, so this reaches names that were imported earlier.
    The same is done to the functions that it has returned so far.
    """
    function: Any = torch.func.functionalize
    original = FunctionType(function.__code__, function.__globals__)

    def wrap(fn: Any, remove: str) -> Any:
        # PyTorch's own graph passes rely on its wrappers.
        caller = sys._getframe(2).f_globals.get("__name__", "")
        if caller.startswith(("torch._higher_order_ops", "torch._subclasses")):
            return original(fn, remove=remove)
        return replacement(original, fn, remove)

    process_wide().wrap = wrap
    changes = [(function, function.__code__, _functionalize.__code__)]
    new = _returned_earlier(None, False).__code__
    for old in function.__code__.co_consts:
        if isinstance(old, CodeType) and old.co_freevars == new.co_freevars:
            # The search takes a while, so it is made only if something else holds the code.
            holders = gc.get_referrers(old) if sys.getrefcount(old) > 3 else ()
            changes += [(f, old, new) for f in holders if type(f) is FunctionType]
    for each, _, code in changes:
        each.__code__ = code

    def undo() -> None:
        for each, code, _ in changes:
            each.__code__ = code

    return undo


# The code of these two runs with PyTorch's globals, where only `torch` is ours too.


def _functionalize(func: Any, *, remove: str = "mutations") -> Any:
    return vars(torch.library)["_gen_functionalization_1"].wrap(func, remove)


def _returned_earlier(func: Any, reapply_views: bool) -> Any:
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        remove = "mutations" if reapply_views else "mutations_and_views"
        return torch.func.functionalize(func, remove=remove)(*args, **kwargs)

    return wrapped
