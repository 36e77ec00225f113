"""Giving a wrapper its new value, where PyTorch would take it back to the base wrongly.

Its inverses of `unfold` and `expand` lose the other elements, so such a write goes to the base by
position. Under `torch.func.functionalize` autograd runs below, on the values, so a write that
eager's autograd does not see has to leave the base's history as it was.
"""

from __future__ import annotations

import torch
from torch import Tensor

from ..compat.functorch import layers_of
from ..compat.wrapper import (
    base_value,
    below_functionalization,
    from_functional_wrapper,
    replace_base,
    replace_value,
    replay_views,
    under_func_functionalize,
    view_names,
)
from .history import with_history_of

_REPEATING = {"expand", "unfold"}
_UNSEEN = {"detach", "view_dtype"}
_ON_STORAGE = {"as_strided", "as_strided_"}
# A tensor of positions cannot be taken through these.
_REINTERPRETING = {
    "view_dtype",
    "view_as_real",
    "view_as_complex",
    "_conj",
    "_neg_view",
}


def store(target: Tensor, value: Tensor) -> None:
    views = view_names(target)
    old = base_value(target) if under_func_functionalize() else None
    if old is not None and not any(layer.grad_fn for layer in layers_of(old)):
        old = None
    is_unseen = not torch.is_grad_enabled() or bool(views & _UNSEEN)
    with below_functionalization():
        if views & _REPEATING and not views & (_ON_STORAGE | _REINTERPRETING):
            base = base_value(target)
            numbers = torch.arange(base.numel(), device=base.device)
            positions = replay_views(target, torch.view_copy(numbers, base.shape))
            replace_base(target, base.put(positions, value))
        elif old is not None and views & _ON_STORAGE and not is_unseen:
            # PyTorch's write-back has a wrong derivative there. That of `copy` raises.
            own = from_functional_wrapper(target)
            replace_value(target, torch.ops.aten.copy.default(own, value))
        else:
            replace_value(target, value)
        if (
            old is not None
            and is_unseen
            and (new := base_value(target)).shape == old.shape
        ):
            with torch.enable_grad():
                replace_base(target, with_history_of(old, new))
                from_functional_wrapper(target)
