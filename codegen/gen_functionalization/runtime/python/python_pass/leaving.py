"""The end of a call: plain outputs, inputs written back, and nothing of the pass left."""

from __future__ import annotations

from collections import Counter
from functools import partial
from typing import TYPE_CHECKING, Any, TypeGuard

import torch
from torch import Tensor

from .. import torch_private as private
from . import escaped, values, write_back
from .aliases import Place
from .externals import External
from .handle import Handle
from .layout import Layout, layout_of

if TYPE_CHECKING:
    from .session import Session

aten = torch.ops.aten


class _Export(torch.autograd.Function):
    """Gives a plain tensor the place of a handle in the autograd graph."""

    @staticmethod
    def forward(ctx: Any, handle: Handle, boxed: list[Tensor]) -> Tensor:
        ctx.set_materialize_grads(False)
        return boxed[0]

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        return gradients[0], None

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        return escaped.settled(tangents[0])


def leave(session: Session, outputs: list[Any]) -> list[Any]:
    """`outputs` are the leaves of the program's result."""
    externals = list(session.externals.by_id.values())
    try:
        return _Departure(session, externals).run(outputs)
    finally:
        for external in externals:
            external.undisguise()
            if external.handle is not None:
                external.handle.external = None
        for storage in session.externals.storages.values():
            storage.sinks, storage.external = {}, None
        session.close()


class _Departure:
    def __init__(self, session: Session, externals: list[External]) -> None:
        self._session, self._externals = session, externals
        self._reals: dict[int, Tensor] = {}

    def _is_ours(self, item: Any) -> TypeGuard[Handle]:
        return type(item) is Handle and item.place[0].owner is self._session

    def run(self, outputs: list[Any]) -> list[Any]:
        session, externals = self._session, self._externals
        holders = [e.tensor if e.handle is None else e.handle for e in externals]
        gradients = [t.grad if t.requires_grad and t.is_leaf else None for t in holders]
        wanted = {id(t): t for t in (*outputs, *gradients) if self._is_ours(t)}
        for external in externals:
            if external.handle is not None and _has_history(external.handle):
                wanted[id(external.handle)] = external.handle
            elif external.handle is not None:
                wanted.pop(id(external.handle), None)
        with session.below("functionalize"):
            self._settle(list(wanted.values()))
        session.is_active = False

        uses = Counter(handle.place[0] for handle in wanted.values())
        exported = {
            key: self._export(handle, uses[handle.place[0]] > 1)
            for key, handle in wanted.items()
        }
        for external, gradient in zip(externals, gradients, strict=True):
            if external.handle is not None:
                _pass_on_autograd_state(external, exported.get(id(external.handle)))
                exported[id(external.handle)] = external.tensor
            if self._is_ours(gradient):
                external.tensor.grad = exported[id(gradient)]
        for reference in reversed(session.handles):
            handle = reference()
            if handle is None or id(handle) in exported or handle.external is not None:
                continue
            if session.is_private(handle.place[0]):
                escaped.make_plain(handle)
        return [exported[id(item)] if self._is_ours(item) else item for item in outputs]

    def _settle(self, wanted: list[Handle]) -> None:
        session, externals = self._session, self._externals
        session.externals.check_independent()
        for external in externals:
            external.undisguise()
        storages = list(session.externals.storages.values())
        updates = [
            u for s in storages if s.written for u in write_back.pending_updates(s)
        ]
        moved = [e for e in externals if write_back.moves_storage(e)]
        places = [handle.place for handle in wanted] + [e.place for e in moved]
        # Everything is computed before the first write, but for views of what is written.
        late = [p for p in places if p[0].external is not None and self._aliases(p)]
        reals = {p: self._real(p) for p in places if p not in late}
        for update in updates:
            with session.writing_back(update.storage):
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
        self._reals = {id(h): session.output_of(h, reals[h.place]) for h in wanted}

    def _aliases(self, place: Place) -> bool:
        return self._session.outputs_alias(place[0])

    def _real(self, place: Place) -> Tensor:
        return self._session.output_at(place)

    def _bind(self, external: External, place: Place, is_needed: bool) -> None:
        """From now on the outside tensor's own memory stands for this root."""
        session, (storage, root), real = self._session, place, external.real
        changes = external.place != place
        if session.is_private(storage):
            # Holding the tensor itself could close a cycle through its grad_fn.
            root.value = _laid_out(escaped.twin(real), root.layout)
            escaped.bind_root(storage, root, root.value)
        elif is_needed:
            own = aten.alias.default(real) if changes or real.requires_grad else real
            escaped.bind_root(storage, root, _laid_out(own, root.layout))
        elif changes and root.value is real and external.is_addressable:
            with private.without_modes():
                root.value = real.data

    def _export(self, handle: Handle, is_shared: bool) -> Tensor:
        session, real, storage = self._session, self._reals[id(handle)], handle.place[0]
        if real.is_inference() and not handle.is_inference():
            with private.InferenceMode(False):
                real = real.clone()
        if not _has_history(handle) and not handle.requires_grad:
            return real
        is_private = session.is_private(storage)
        if is_private and handle.is_leaf and not private.has_tangent(handle):
            # Other outputs send their gradients here, so it has to stay itself.
            return handle
        # Autograd refuses later writes to a Function's view, which is right for an alias:
        # its history is not tied to that of the tensors it shares memory with.
        is_alias = is_shared or (
            storage.external is not None and handle.external is None
        )
        with escaped.value_keys(tracks_views=is_private):
            if is_private:
                plain = aten.alias.default(real) if is_alias else escaped.twin(real)
            else:
                plain = (
                    values.repacked(real)
                    if session.copies
                    else aten.alias.default(real)
                )
        with torch.enable_grad():
            result: Tensor = _Export.apply(handle, [plain])  # type: ignore[no-untyped-call]
        return result


def _laid_out(real: Tensor, layout: Layout) -> Tensor:
    """A flat root is wider than the outside tensor that gave it."""
    if layout.same_as(layout_of(real)):
        return real
    with escaped.value_keys(tracks_views=True):
        view: Tensor = aten.as_strided.default(real, *layout.key[:3])
    return view


def _missed_a_write(external: External) -> bool:
    """The program's writes were counted on the handle, and the write-back is not counted."""
    if external.handle is None or not external.is_addressable:
        return False
    return not external.real.is_inference() and external.handle._version > 0


def _has_history(handle: Handle) -> bool:
    return handle.grad_fn is not None or private.has_tangent(handle)


def _pass_on_autograd_state(external: External, exported: Tensor | None) -> None:
    """An input that autograd did not follow may have been drawn into it."""
    tensor, handle = external.tensor, external.handle
    assert handle is not None
    if exported is not None:
        with torch.enable_grad():
            tensor.copy_(exported)
    elif handle.requires_grad:
        tensor.requires_grad_()
        forward = partial(torch.autograd.backward, tensor)
        handle.register_hook(forward)  # type: ignore[no-untyped-call]
