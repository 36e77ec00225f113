"""`deepcopy` and pickling. Like eager's, they copy a storage once, so aliases stay aliases."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import Tensor

from ...compat.dispatch import no_dispatch
from ...compat.tensors import tensor_ref
from ...compat.wrapper import is_wrapped_below
from ...core.geometry import make_geometry, same_sizes
from ..engine import positions
from ..engine.aliases import Storage
from ..engine.handle import attributes_of
from ..engine.nodes import Node
from ..engine.state import PassState


def deep_copy(state: PassState, tensor: Tensor, memo: dict[Any, Any]) -> Tensor:
    if not tensor.is_leaf:
        raise RuntimeError("Only leaves of the autograd graph support deepcopy")
    with state.in_kernel("deepcopy"):
        storage, node = state.locate(tensor)
        whole = _whole(storage, node)
        source = state.handle_like(tensor, (storage, whole or node), shares=False)
    if whole is None or storage not in memo:
        memo[storage] = source.detach().clone()
    clone = memo[storage]
    if whole is not None:
        with state.in_kernel("deepcopy"):
            storage, root = state.locate(clone)
            is_root = root.geometry.same_as(node.geometry)
            node = root if is_root else positions.node_at(storage, node.geometry)
            clone = state.handle_like(clone, (storage, node))
    clone.requires_grad_(tensor.requires_grad).grad = copy.deepcopy(tensor.grad, memo)
    vars(clone).update(copy.deepcopy(attributes_of(tensor), memo))
    return clone  # type: ignore[no-any-return]


def for_pickling(state: PassState, tensor: Tensor) -> Tensor | None:
    """A plain tensor, on one storage with those for its aliases. None if there can be none."""
    storage, node = state.locate(tensor)
    if storage.external is not None and not storage.written:
        memory = storage.external.origin[1].value
    elif (whole := _whole(storage, node)) is not None:
        memory = storage.read(whole)
    else:
        return None
    if type(memory) not in (Tensor, torch.nn.Parameter) or is_wrapped_below(memory):
        return None
    with no_dispatch():
        if storage.external is None or storage.written:
            memory = _snapshot(storage, memory)
        plain = node.geometry.view_of(memory.detach()).detach()
    vars(plain).update(attributes_of(tensor))
    return plain.requires_grad_(tensor.requires_grad)


def _snapshot(storage: Storage, value: Tensor) -> Tensor:
    """One for all aliases, for as long as the pickler holds it and nothing is written."""
    generation, reference = storage.snapshot or (-1, None)
    memory = reference() if reference and generation == storage.generation else None
    if memory is None:
        memory = value.clone().untyped_storage()
        storage.snapshot = storage.generation, tensor_ref(memory)
    return value.new_empty(0).set_(memory)


def _whole(storage: Storage, node: Node) -> Node | None:
    """A view of all of the storage. None where the pass cannot see that much."""
    own, external = node.geometry, storage.external
    if own.is_empty or (external and not external.is_addressable):
        return None
    for each in (node, node.path()[0]):
        is_all = same_sizes(each.geometry.span, (0, storage.nbytes))
        if each.geometry.dense and is_all and not any(each.geometry.element_type[1:]):
            return each
    count = storage.nbytes // own.dtype.itemsize
    key = torch.Size([count]), (1,), 0, own.dtype, False, False
    return positions.node_at(storage, make_geometry(key))
