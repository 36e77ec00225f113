"""In-place views on handles that autograd knows as views, or as the base of views.

For a tensor subclass, autograd finds a view again by replaying the calls that made it, and an
in-place view is never among them. So the view is taken out of place, and the Python object
is moved over to the result.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ... import compat
from ..engine.handle import Handle

_NAMES = (
    "as_strided",
    "squeeze",
    "swapaxes",
    "swapdims",
    "t",
    "transpose",
    "unsqueeze",
)


def _out_of_place_forms() -> dict[Any, Any]:
    forms = {}
    for name in _NAMES:
        method = getattr(Tensor, name)
        packet = getattr(torch.ops.aten, f"{name}_")
        forms[getattr(Tensor, f"{name}_")] = method
        for op in (packet, *compat.overloads_of(packet)):
            forms[op] = getattr(torch.ops.aten, name)
    return forms


OUT_OF_PLACE = _out_of_place_forms()


def apply(func: Any, args: Any, kwargs: Any) -> Any:
    handle = args[0] if args else None
    if type(handle) is not Handle or not _needs_moving(handle):
        return func(*args, **kwargs)
    view = OUT_OF_PLACE[func](*args, **kwargs)
    compat.swap_contents(handle, view)
    handle.place, view.place = view.place, handle.place
    if handle.external is not None:
        handle.external.place = handle.place
    return handle


def _needs_moving(handle: Handle) -> bool:
    owner = handle.place[0].owner
    if not (owner.is_active and owner.has_autograd_above and torch.is_grad_enabled()):
        return False
    # Eager has its own way with a leaf, and with some of these on a conj or neg bit.
    if (handle.requires_grad and handle.is_leaf) or handle.is_conj() or handle.is_neg():
        return False
    return not compat.is_solitary(handle)
