"""Views: a new tensor on the same storage, or the same tensor at another place."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ...core.arguments import tensors_in
from ...core.library import View
from . import calls, opaque, positions
from .aliases import Place, Storage
from .handle import Handle
from .nodes import Node
from .opaque import is_opaque
from .state import PassState
from .steps import IndexedStep, Step, is_simple
from .view_steps import steps_of

_LONGEST_CHAIN = 32

_WIDEST = {
    bool: torch.bool,
    int: torch.int64,
    float: torch.float64,
    complex: torch.complex128,
}


def view(state: PassState, record: View, *args: Any) -> Any:
    base = args[record.base]
    if type(base) is Handle and base.place[0].owner is state and is_simple(record):
        storage, parent = base.place
        steps = steps_of(record, args[1:], parent.geometry, storage.device)
        assert steps is not None
        node = _child(state, storage, parent, steps[0])
        handle = state.handle_like(base, (storage, node))
        handle.depth = base.depth + 1
        if handle.depth > _LONGEST_CHAIN or (node.parent is not parent and base.depth):
            state.deep_view = handle
        return handle
    if not isinstance(base, Tensor):
        # A number that C++ had wrapped, as the derivative of `x * 1j` conjugates.
        dtype = _WIDEST[type(base)]
        base = calls.call(
            state, torch.ops.aten.scalar_tensor.default, base, dtype=dtype
        )
        args = (*args[: record.base], base, *args[record.base + 1 :])
    if is_opaque(base):
        return opaque.view(state, record, args)
    places = _take_view(state, record, args)[0]
    if record.outputs == "one":
        return state.handle_like(base, places[0])
    handles = [state.handle_like(base, place) for place in places]
    return handles if record.outputs == "list" else tuple(handles)


def view_in_place(state: PassState, record: View, *args: Any) -> Any:
    base = args[record.base]
    places, steps = _take_view(state, record, args)
    state.move(base, places[0], steps[0] if steps else None)
    returns_nothing = record.in_place and not record.op.overload._schema.returns
    return None if returns_nothing else base


def _take_view(
    state: PassState, record: View, args: tuple[Any, ...]
) -> tuple[list[Place], list[Step] | None]:
    storage, parent = state.locate(args[record.base])
    others = args[: record.base] + args[record.base + 1 :]
    if record.layout == "strides" or record.inverse == "storage":
        storage.is_addressed = True
    if record.layout == "strides":
        # A view's other tensors count as they are now, whatever is written later.
        others = state.read_restrided(others)
    steps = steps_of(record, others, parent.geometry, storage.device)
    if steps is None:
        operands = record.copy.signature.split(args)
        copies = calls.run(state, record.copy.overload, *operands)
        return [state.locate(copy) for copy in tensors_in(copies)], None
    if len(steps) == 1 and not steps[0].by_geometry:
        return [(storage, _child(state, storage, parent, steps[0]))], steps
    if any(step.by_geometry for step in steps):
        is_written = positions.is_being_written(storage)
        node_at = positions.node_to_write if is_written else positions.node_at
        return [(storage, node_at(storage, s.geometry)) for s in steps], steps
    whole = Step(record, others, parent.geometry, parent.geometry)
    pieces = state.take_all(whole, steps, storage.read(parent))
    nodes = [storage.child(parent, *pair) for pair in zip(steps, pieces, strict=True)]
    return [(storage, node) for node in nodes], steps


def _child(state: PassState, storage: Storage, parent: Node, step: Step) -> Node:
    newer = storage.pending.get(parent)
    # Taking a view that was written to again needs no write-back.
    if newer is not None and (node := newer.by_step.get(step)) is not None:
        return node
    if storage.flat is not None and (newer := storage.pending.get(storage.flat)):
        node = newer.in_order[0]
        if type(node.step) is IndexedStep and node.geometry is step.geometry:
            return node
    if positions.is_being_written(storage) and parent.seen != storage.generation:
        # Reading the base would undo the flat form of the storage, only to make it again.
        if not step.invertible:
            return Node(step.geometry, None, parent, step)
        if any(not link.step.invertible for link in parent.path()[1:]):
            return positions.node_to_write(storage, step.geometry)
    above = parent.parent
    if (
        above is not None
        and above.parent is not None
        and _ends_a_long_chain(parent, step)
    ):
        node = positions.node_at(storage, step.geometry)
        storage.read(node)
        storage.forget(parent.path()[1:])
        return node
    if state.is_eager and not state.is_observed:
        return Node(step.geometry, None, parent, step)  # taken if it is ever read
    if not state.is_eager and (node := storage.taken.get((parent, step))):
        return node
    value = state.take(step, storage.read_for(parent, step))
    if step.geometry.depends_on_data:
        step = step.with_sizes_of(value)
    node = storage.child(parent, step, value)
    if not state.is_eager:
        storage.taken[parent, step] = node
    return node


def _ends_a_long_chain(parent: Node, step: Step) -> bool:
    """Each link costs time in every write, and one that was written to holds old values."""
    path = parent.path()
    if not (step.invertible and step.geometry.is_concrete):
        return False
    if len(path) > _LONGEST_CHAIN:
        return True
    holders = [node for node in path[1:] if node.writes and node.value is not None]
    return step.geometry.is_large and len(holders) > 1
