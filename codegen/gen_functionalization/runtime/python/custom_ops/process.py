"""What the registered modules of a process do together, whichever output each is from.

They stand in one shared list. While it is not empty, `torch.func.functionalize` comes
here: a module that holds aten runs the function under the Python pass, with the kernels
of them all, and otherwise it runs on PyTorch's wrappers.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from ..compat.bindings import tree_leaves
from ..compat.dispatch import never_compile
from ..compat.patches import hide_functionalize_kernels, replace_func_functionalize
from ..compat.registrations import kernel_owner, process_wide
from ..core.library import Function, Library
from ..wrapper.shared_inputs import with_shared_inputs


class Member(NamedTuple):
    """`hidden` names the operators whose Functionalize kernel compilers are not to see.

    `hand_over(fn, remove, libraries, inputs)` gives `fn` under the pass, or else None.
    """

    library: Library
    hidden: frozenset[str]
    hand_over: Function | None


def join(member: Member) -> Callable[[], None]:
    """Returns the way to leave."""
    shared = process_wide()

    def leave() -> None:
        with shared.lock:
            shared.members = [each for each in shared.members if each is not member]
            while shared.patches and not shared.members:
                shared.patches.pop()()

    with shared.lock:
        shared.members = [*vars(shared).get("members", ()), member]
        if len(shared.members) == 1:
            shared.patches = [
                hide_functionalize_kernels(_is_hidden),
                replace_func_functionalize(_functionalized),
            ]
    return leave


def _is_hidden(name: str) -> bool:
    is_listed = any(name in member.hidden for member in process_wide().members)
    return is_listed and kernel_owner(name, "Functionalize") == "python"


def _functionalized(pytorchs: Function, fn: Function, remove: str) -> Function:
    @functools.wraps(fn, updated=())
    def functionalized(*args: Any, **kwargs: Any) -> Any:
        members = process_wide().members
        inputs = tree_leaves((args, kwargs))
        hand_over = next((m.hand_over for m in members[::-1] if m.hand_over), None)
        # The aten C++ mends PyTorch's wrappers themselves.
        if not members or kernel_owner("aten::t_", "Functionalize") == "cpp":
            return pytorchs(fn, remove=remove)(*args, **kwargs)
        pure = hand_over and hand_over(fn, remove, [m.library for m in members], inputs)
        pure = pure or pytorchs(with_shared_inputs(fn, inputs), remove=remove)
        return pure(*args, **kwargs)

    never_compile(functionalized)
    # This also checks `remove`.
    vars(functionalized).update(vars(pytorchs(fn, remove=remove)))
    return functionalized
