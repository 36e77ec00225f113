"""`masked_fill_` on elements that repeat, in two operators.

The general write has to find out which of the repeats changed, and takes twenty. Here the
mask says it: it is carried over to the flat storage, and that is filled.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from . import positions
from .nodes import Node
from .opaque import is_opaque
from .state import PassState
from .steps import positions_of

aten = torch.ops.aten


def masked_fill(kernel: Any, state: PassState, args: Any, kwargs: Any) -> Any:
    """For the overload that takes a number. `kernel` serves the other cases."""
    target, mask, number = args
    flat = _flat_form(state, target, mask)
    if flat is None:
        return kernel(state, args, kwargs)
    storage, node = state.locate(target)
    key = flat, node.geometry
    if storage.last_mask is None or storage.last_mask[0] != key:
        start = node.geometry.offset - flat.geometry.offset
        size, device = flat.geometry.size, storage.device
        nowhere = aten.zeros.default(size, dtype=torch.bool, device=device)
        storage.last_mask = key, nowhere, positions_of(node.geometry, device, start)
    _, nowhere, places = storage.last_mask
    chosen = aten.index_put.default(nowhere, [places], state.read(mask), True)
    filled = aten.masked_fill.Scalar(storage.read(flat), chosen, number)
    state.store(target, storage, flat, filled)
    return target


def _flat_form(state: PassState, target: Tensor, mask: Tensor) -> Node | None:
    """None where the general write is as short, or has more to look after."""
    if not state.below.is_traced or is_opaque(target) or getattr(target, "cut", None):
        return None
    storage, node = state.locate(target)
    size = node.geometry.size
    if not (node.geometry.is_concrete and node.geometry.overlaps_itself):
        return None
    pairs = zip(mask.shape[::-1], size[::-1], strict=False)
    fits = mask.dim() <= len(size) and all(n in (1, m) for n, m in pairs)
    if not fits or mask.dtype is not torch.bool or state.may_differentiate(target):
        return None
    return (
        positions.flat_host(storage, node.geometry) if len(storage.roots) == 1 else None
    )
