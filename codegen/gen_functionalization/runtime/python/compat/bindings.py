"""PyTorch's C++ bindings and containers, which have no usable types."""

from __future__ import annotations

from typing import Any

import torch
import torch.utils._pytree as pytree
from torch.utils.weak import WeakTensorKeyDictionary

_C: Any = torch._C
_functorch = _C._functorch

Overload = Any
KeySet = Any
DispatchKey = _C.DispatchKey

WeakTensorDict: Any = WeakTensorKeyDictionary
tree_map = pytree.tree_map
tree_leaves = pytree.tree_leaves
tree_flatten = pytree.tree_flatten
tree_unflatten = pytree.tree_unflatten
