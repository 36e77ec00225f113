"""The end of a call: plain outputs, inputs written back, and nothing of the pass left.

All final values are computed first, since they may read the inputs. Then each changed input
is written, once. Last come the outputs that are views of inputs, taken from the real tensors.
"""

from __future__ import annotations

from typing import Any, TypeGuard

import torch
from torch import Tensor

from ...compat.dispatch import without_modes
from ...compat.functorch import has_tangent
from ...core.geometry import Geometry, geometry_of
from ..engine import write_back
from ..engine.aliases import External, Place
from ..engine.handle import Handle
from ..engine.state import PassState
from ..engine.subclasses import inner_tensors
from . import escaped
from .outputs import Outputs, has_history

aten = torch.ops.aten


def leave(state: PassState, outputs: list[Any]) -> list[Any]:
    """`outputs` are the leaves of the program's result."""
    try:
        slots = [slot for output in outputs for slot in inner_tensors(output)]
        epilogue = _Epilogue(state, list(state.externals.by_id.values()))
        plain = epilogue.run([*outputs, *[getattr(*slot) for slot in slots]])
        for slot, inner in zip(slots, plain[len(outputs) :], strict=True):
            setattr(*slot, inner)
        return plain[: len(outputs)]
    finally:
        release(state)


def release(state: PassState) -> None:
    """Let go of the outside tensors. It may be repeated, if it was cut short."""
    for external in state.externals.by_id.values():
        external.restore_metadata()
        if type(external.handle) is Handle:
            external.handle.external = None
    for storage in state.externals.storages.values():
        storage.sinks, storage.parts, storage.external = {}, None, None
    state.close()


class _Epilogue:
    def __init__(self, state: PassState, externals: list[External]) -> None:
        self._state, self._externals = state, externals

    def _is_ours(self, item: Any) -> TypeGuard[Handle]:
        return type(item) is Handle and item.place[0].owner is self._state

    def run(self, outputs: list[Any]) -> list[Any]:
        state, externals = self._state, self._externals
        holders = [e.tensor if e.handle is None else e.handle for e in externals]
        gradients = [holder.grad if holder.is_leaf else None for holder in holders]
        wanted = {id(t): t for t in (*outputs, *gradients) if self._is_ours(t)}
        for external in externals:
            if external.handle is not None and has_history(external.handle):
                wanted[id(external.handle)] = external.handle
            elif external.handle is not None:
                wanted.pop(id(external.handle), None)
        with state.in_kernel("functionalize"):
            plain = Outputs(state, self._settle(list(wanted.values())))
        state.is_active = False

        for external in externals:
            if external.handle is not None:
                plain.hand_back(external)
        for external, gradient in zip(externals, gradients, strict=True):
            if self._is_ours(gradient):
                external.tensor.grad = plain.of(gradient)
            elif gradient is not None and external.handle is not None:
                external.tensor.grad = gradient
        results = [plain.of(item) if self._is_ours(item) else item for item in outputs]
        for handle in reversed(state.handles.alive()):
            if not state.has_real_views(handle.place[0]):
                continue
            if not plain.replaces(handle) or handle.external is not None:
                escaped.make_plain(handle)
        return results

    def _settle(self, wanted: list[Handle]) -> list[tuple[Handle, Tensor]]:
        state, externals = self._state, self._externals
        state.externals.check_independent()
        for external in externals:
            external.restore_metadata()
        storages = list(state.externals.storages.values())
        updates = [
            u for s in storages if s.written for u in write_back.pending_updates(s)
        ]
        moved = dict.fromkeys(filter(write_back.moves_storage, externals))
        places = [handle.place for handle in wanted] + [e.place for e in moved]
        # Everything is computed before the first write, but for views of what is written.
        late = dict.fromkeys(
            p for p in places if p[0].external is not None and self._aliases(p)
        )
        reals = {p: self._real(p) for p in places if p not in late}
        for update in updates:
            with state.writing_back(update.storage):
                write_back.write_data(update)
        for external in externals:
            if _missed_a_write(external):
                torch.autograd.graph.increment_version(external.real)
        needed = {storage for storage, _ in late}
        for storage in storages:
            for root, external in storage.sinks.items():
                self._bind(external, (storage, root), storage in needed)
        reals |= {place: self._real(place) for place in late}
        for external in externals:
            source = reals[external.place] if external in moved else None
            write_back.write_metadata(external, source)
        state.streams.finish()
        return [(h, state.output_of(h, reals[h.place])) for h in wanted]

    def _aliases(self, place: Place) -> bool:
        return self._state.outputs_alias(place[0])

    def _real(self, place: Place) -> Tensor:
        if not self._state.has_autograd_above:
            return place[0].read(place[1])
        return escaped.real_at(place, self._aliases(place))

    def _bind(self, external: External, place: Place, is_needed: bool) -> None:
        """From now on the outside tensor's own memory stands for this root."""
        state, (storage, root), real = self._state, place, external.real
        changes = external.place != place
        if state.has_real_views(storage):
            # Outputs are views of the tensor itself, so that autograd knows. But holding one
            # with a history could close a cycle through its grad_fn.
            holders = [real] if external.handle is None else [real, external.handle]
            has_history_after = any(t.requires_grad or has_tangent(t) for t in holders)
            is_itself = is_needed and not (changes or has_history_after)
            root.value = _laid_out(
                real if is_itself else escaped.detached(real), root.geometry
            )
            escaped.bind_root(storage, root, root.value)
        elif is_needed:
            own = aten.alias.default(real) if changes or real.requires_grad else real
            escaped.bind_root(storage, root, _laid_out(own, root.geometry))
        elif changes and root.value is real and external.is_addressable:
            with without_modes():
                root.value = real.data


def _laid_out(real: Tensor, geometry: Geometry) -> Tensor:
    """A flat root is wider than the outside tensor that gave it."""
    if geometry.same_as(geometry_of(real)):
        return real
    with escaped.value_keys(tracks_views=True):
        view: Tensor = aten.as_strided.default(real, *geometry.key[:3])
    return view


def _missed_a_write(external: External) -> bool:
    """The program's writes were counted on the handle, and the write-back is not counted."""
    if external.handle is None or not external.is_addressable:
        return False
    return not external.real.is_inference() and external.handle._version > 0
