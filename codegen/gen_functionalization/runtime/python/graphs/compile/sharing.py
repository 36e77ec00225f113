"""The prologue of a compiled call: which inputs share memory, and one flat tensor for those.

Dynamo does not guard on this, so it is worked out on every call.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...compat.backends import (
    data_address,
    follows_its_base,
    inner_tensors,
    storage_address,
)
from ...compat.tensors import base_of
from ...core.geometry import geometry_of, is_strided
from ...core.overlap import overlapping_tensors
from ..hazards import Findings
from ..hazards.inputs import Inputs
from .epilogue import Window, window_of

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Link(NamedTuple):
    """Input `slot` takes its elements from input `source`.

    With `is_view` its gradient goes to the source too. Without a window it is the source.
    """

    slot: int
    source: int
    window: Window | None
    is_view: bool


class Sharing:
    """The check of each call. With `is_static`, Dynamo has fixed all sizes and strides."""

    def __init__(
        self,
        findings: Findings,
        relied_on: Inputs,
        examples: Sequence[Any],
        is_static: bool,
    ) -> None:
        self._written, self._rewritten = findings.written, findings.rewritten
        self._relied_on, self._is_static = relied_on, is_static
        # Aliases share a history and a version counter, even where they share no element.
        is_tied = findings.facts.is_differentiated and not any(
            storage.is_written_in_backward for storage in findings.replay.storages
        )
        self._is_tied = is_tied or bool(relied_on.addressed)
        tensors = {s: x for s, x in enumerate(examples) if isinstance(x, Tensor)}
        if any(isinstance(example, list) for example in examples):
            tensors = {}  # Compiled autograd's, which is compiled for each structure.
        self._wrappers = [s for s, x in tensors.items() if inner_tensors(x)[0] is not x]
        self._plain = [
            s for s, x in tensors.items() if s not in self._wrappers and is_strided(x)
        ]
        self._pinned = relied_on.pinned.intersection(tensors)
        self._flattened = relied_on.flattened.intersection(tensors)
        self.takes_inputs_as_they_are = not self._flattened
        can_share = bool(self._written) and len(tensors) > 1
        self.needs_checking = can_share or bool(self._pinned)
        self._last_apart: Any = None
        self._is_quick = len(self._plain) > 1 and not (self._wrappers or self._pinned)

    def quick_test(self) -> Callable[[Sequence[Any]], bool]:
        """Whether the inputs surely lie apart. Where it is false, `groups` decides."""
        if not self._is_quick:
            return lambda inputs: False
        pick, count = itemgetter(*self._plain), len(self._plain)
        written = sorted(self._written.intersection(self._plain))

        def are_apart(inputs: Sequence[Any]) -> bool:
            for slot in written:
                # Memory that PyTorch does not own may lie under several storages.
                if not inputs[slot].untyped_storage().resizable():
                    return False
            return len({*map(data_address, pick(inputs))}) == count

        return are_apart

    def groups(self, inputs: Sequence[Any]) -> list[list[int]] | None:
        """The inputs that have to reach the graph as one flat tensor for each storage.

        None if a write reaches another input, and no flat tensor can hold both.
        """
        parts = [(slot, inputs[slot]) for slot in self._plain]
        parts += [(s, t) for s in self._wrappers for t in inner_tensors(inputs[s])]
        parts = [(slot, tensor) for slot, tensor in parts if is_strided(tensor)]
        # The parameters of an optimizer may lie in one buffer, at the same places each step.
        places = [(data_address(t), t.storage_offset()) for _, t in parts]
        if self._is_static and places == self._last_apart:
            return []
        on_storage: dict[int, list[int]] = {}
        for slot in self._plain:
            on_storage.setdefault(storage_address(inputs[slot]), []).append(slot)
        groups = [
            group
            for group in on_storage.values()
            if len(group) > 1 and not self._written.isdisjoint(group)
            if self._is_tied or _reaches([(s, inputs[s]) for s in group], self._written)
        ]
        first = {slot: group[0] for group in groups for slot in group}
        written = {first.get(slot, slot) for slot in self._written}
        if written and _reaches([(first.get(s, s), t) for s, t in parts], written):
            return None
        moved = {slot for slot in self._pinned if inputs[slot].storage_offset()}
        groups += [
            [slot] for slot in sorted((self._flattened | moved).difference(first))
        ]
        self._last_apart = None if groups else places
        return groups

    def link(self, inputs: list[Any], groups: list[list[int]]) -> list[Link]:
        links = []
        for group in groups:
            is_whole = not self._relied_on.addressed.isdisjoint(group)
            has_history = not self._rewritten.isdisjoint(group)
            links += _link_group(inputs, group, is_whole, has_history)
        return links


def _reaches(parts: Sequence[tuple[int, Tensor]], written: Collection[int]) -> bool:
    """Whether a write to one slot reaches a tensor of another."""
    pairs = overlapping_tensors([tensor for _, tensor in parts])
    slots = ({parts[first][0], parts[second][0]} for first, second in pairs)
    return any(len(pair) > 1 and not pair.isdisjoint(written) for pair in slots)


def _link_group(
    inputs: list[Any], group: list[int], is_whole: bool, has_history: bool
) -> list[Link]:
    """Append a flat tensor for the group to `inputs`, and any bases that hold its history.

    The flat tensor spans the group, or with `is_whole` all of the storage.
    """
    slots = {id(inputs[slot]): slot for slot in reversed(group)}
    bases: dict[int, int] = {}
    for slot in sorted(slots.values()) if has_history else ():
        if (base := _base_with_history(inputs[slot])) is not None:
            if id(base) not in slots:
                slots[id(base)] = len(inputs)
                inputs.append(base)
            bases[slot] = slots[id(base)]
    geometries = {slot: geometry_of(inputs[slot]) for slot in sorted(slots.values())}

    dtypes = {geometry.dtype for geometry in geometries.values()}
    widths = [dtype.itemsize for dtype in dtypes]
    first = inputs[group[0]].detach()
    if is_whole:
        start, end = 0, first.untyped_storage().nbytes()
    else:
        spans = [g.span for g in geometries.values() if g.numel] or [(0, 0)]
        start, end = min(span[0] for span in spans), max(span[1] for span in spans)
        start -= start % max(widths)
    # Integers carry the bits of any other dtype unchanged.
    dtype = first.dtype if len(dtypes) == 1 else _INTEGERS[min(*widths, 8)]
    dtype = torch.uint8 if (end - start) % dtype.itemsize else dtype
    offset = start - geometries[group[0]].span[0]
    flat = len(inputs)
    count = (end - start) // dtype.itemsize
    inputs.append(Window((count,), (1,), offset, (dtype, False, False)).of(first))

    links = [
        Link(slot, flat, window_of(geometry, start), False)
        for slot, geometry in geometries.items()
        if slot not in bases
    ]
    links += [
        Link(slot, base, window_of(geometries[slot], geometries[base].span[0]), True)
        for slot, base in bases.items()
    ]
    repeated = [slot for slot in group if slot not in geometries]
    return links + [Link(s, slots[id(inputs[s])], None, True) for s in repeated]


def _base_with_history(tensor: Tensor) -> Tensor | None:
    """The base whose history a write to this view would change."""
    if not follows_its_base(tensor):
        return None
    base: Tensor = base_of(tensor)
    if tensor.requires_grad != base.requires_grad or (
        base.is_leaf and base.requires_grad
    ):
        return None
    is_on_it = storage_address(base) == storage_address(tensor)
    return base if is_on_it else None
