"""Tensor subclasses that wrap other tensors, such as DTensor.

Such a subclass turns each call into calls on its inner tensors. Where it does so above the
pass, those are ordinary tensors of the program, and always current.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ...compat.tracing import is_users_wrapper
from ...core.checks import Unsupported
from .aliases import Owner
from .handle import Handle


class UnwrapFirst(Unsupported):
    """Makes the mode hand the call to the subclass."""

    def __init__(self, tensor: Tensor) -> None:
        super().__init__(
            f"it takes a {type(tensor).__name__}, which is only supported in operators. Pass"
            " its inner tensors"
        )


def inner_tensors(tensor: Any) -> list[tuple[Tensor, str]]:
    """Where a wrapper holds its plain tensors: the object, and the name of the attribute."""
    kind = type(tensor)
    if kind is Tensor or kind is Handle or not is_users_wrapper(tensor):
        return []
    if hasattr(tensor, "__tensor_flatten__"):
        names = tensor.__tensor_flatten__()[0]
    else:
        names = [*getattr(tensor, "__dict__", ()), *getattr(kind, "__slots__", ())]
    found: list[tuple[Tensor, str]] = []
    for name in names:
        if isinstance(inner := getattr(tensor, name, None), Tensor):
            found += inner_tensors(inner) or [(tensor, name)]
    return found


def unwraps_above(tensor: Tensor, owner: Owner) -> bool:
    """A tracer or a transform knows an input only as a whole, so that one stays below."""
    inner = [getattr(*slot) for slot in inner_tensors(tensor)]
    if any(type(t) is Handle and t.place[0].owner is owner for t in inner):
        return True
    return bool(inner) and owner.is_eager and hasattr(tensor, "__tensor_flatten__")
