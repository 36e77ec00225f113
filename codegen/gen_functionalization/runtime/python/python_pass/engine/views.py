"""Views: a new tensor on the same storage, or the same tensor at another place."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ...core.arguments import tensors_in
from ...core.library import View
from . import calls, positions
from .aliases import Place
from .state import PassState
from .steps import Step, plan_steps

_WIDEST = {
    bool: torch.bool,
    int: torch.int64,
    float: torch.float64,
    complex: torch.complex128,
}


def view(state: PassState, record: View, *args: Any) -> Any:
    base = args[record.base]
    if not isinstance(base, Tensor):
        # A number that C++ had wrapped, as the derivative of `x * 1j` conjugates.
        dtype = _WIDEST[type(base)]
        base = calls.call(
            state, torch.ops.aten.scalar_tensor.default, base, dtype=dtype
        )
        args = (*args[: record.base], base, *args[record.base + 1 :])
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
    steps = plan_steps(record, others, parent.geometry, storage.device)
    if steps is None:
        operands = record.copy.signature.split(args)
        copies = calls.run(state, record.copy.overload, *operands)
        return [state.locate(copy) for copy in tensors_in(copies)], None
    if len(steps) == 1 and not steps[0].by_geometry:
        # Taking the view that was last written again needs no write-back.
        node = storage.pending.get(parent)
        if node is None or node.step is not steps[0]:
            value = state.take(steps[0], storage.read(parent))
            node = storage.child(parent, steps[0], value)
        return [(storage, node)], steps
    if any(step.by_geometry for step in steps):
        return [(storage, positions.node_at(storage, s.geometry)) for s in steps], steps
    whole = Step(record, others, parent.geometry, parent.geometry)
    pieces = state.take_all(whole, steps, storage.read(parent))
    nodes = [storage.child(parent, *pair) for pair in zip(steps, pieces, strict=True)]
    return [(storage, node) for node in nodes], steps
