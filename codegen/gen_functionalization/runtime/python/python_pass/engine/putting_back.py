"""Put several views back into their base, with few operators."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from .nodes import Node
from .steps import SLICE, Step

aten = torch.ops.aten

_FEWEST_TO_JOIN = 3


def put_back_all(
    put_back: Callable[[Step, Tensor, Tensor], Tensor],
    base: Tensor,
    views: list[Node],
    joins_any: bool,
) -> Tensor:
    """Neighbours that one list operator wrote go back as one slice. With `joins_any`, all do."""
    for run in _runs(views, joins_any):
        first, last = run[0].step, run[-1].step
        if len(run) < _FEWEST_TO_JOIN:
            for view in run:
                base = put_back(view.step, base, view.value)
            continue
        dim = first.interval.axis[0]
        join = aten.cat.default if first.view.name == SLICE.name else aten.stack.default
        stop = last.others[2] if first.view.name == SLICE.name else last.interval.stop
        # Only the inverse of this step is used, which needs no geometry of its own.
        whole = Step(
            SLICE, (dim, first.interval.start, stop, 1), first.base, first.base
        )
        base = put_back(whole, base, join([view.value for view in run], dim))
    return base


def _runs(views: list[Node], joins_any: bool) -> Iterator[list[Node]]:
    run = views[:1]
    for view in views[1:]:
        before, step = run[-1].step, view.step
        is_next = (
            before.interval.stop == step.interval.start and step.interval.axis[1] == 1
        )
        is_alike = before.view.name == step.view.name
        is_wanted = joins_any or (view.is_list_item and run[-1].is_list_item)
        if is_next and is_alike and is_wanted:
            run.append(view)
        else:
            yield run
            run = [view]
    yield run
