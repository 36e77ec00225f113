"""The pass inside AOTAutograd's tracing, for the tensors at risk alone.

Those are handles, and PyTorch's functionalization sees only their values, which never change.
Autograd records on the handles as it does in eager. Two Functions carry the gradient across,
between a handle and a plain tensor. The pass is never left, so the backward pass, which
AOTAutograd traces afterwards, runs on handles wherever the forward pass did.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from ...compat.backends import call_whole, recompute_positions, was_written
from ...compat.bindings import Overload, tree_map
from ...core.arguments import tensors_in
from ...core.geometry import geometry_of, is_strided
from ...core.library import signature_of
from ...core.overlap import Region, overlapping_pairs
from ...custom_ops.tracking import tracked
from ...python_pass.boundary.running import RunningPass
from ...python_pass.engine.handle import Handle
from ...python_pass.engine.state import Settings
from ...python_pass.engine.steps import Step
from ...python_pass.functionalize import settings_for
from ..options import Options
from ..unlisted import decompositions_for
from .edges import Edges
from .epilogue import Epilogue, with_history
from .sharing import Link


class Interface(NamedTuple):
    """How a mended graph is called. A slot is a position among `count` inputs."""

    count: int  # type: ignore[assignment]
    # The slots that the graph takes. Without them, it keeps its own inputs and results, as
    # the body of an operator must, and holds its epilogue.
    passed: Sequence[int] | None = None
    links: Sequence[Link] = ()
    # Inputs of which it gets a copy, since its backward pass may read them.
    copied: frozenset[int] = frozenset()
    # Sizes and floats that it is compiled for.
    numbers: Mapping[int, Any] = MappingProxyType({})


class Session:
    """One compile of a mended graph. Its nodes hold only literals, and find the rest here."""

    def __init__(self, options: Options, operators: set[Any], is_static: bool) -> None:
        self.options, self.is_static = options, is_static
        libraries, _, decompositions, preserve = options
        table = {**decompositions_for(operators, libraries), **(decompositions or {})}
        self.settings = settings_for(
            tuple(libraries), "mutations", table, preserve or ()
        )
        self.interfaces: list[Interface] = []
        self.epilogue: Epilogue | None = None
        # The pass, while a node runs under it. That node may raise.
        self.entered = ExitStack()

    def add(self, interface: Interface) -> tuple[int, str]:
        """The arguments of `begin`. The second is for the cache key."""
        self.interfaces.append(interface)
        return len(self.interfaces) - 1, repr(interface)

    @contextmanager
    def tracing(self) -> Iterator[None]:
        has_grad = torch.is_grad_enabled()
        with ExitStack() as stack:
            stack.callback(_session.reset, _session.set(self))
            # An inference tensor has no version, which tells how it was written.
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.set_grad_enabled(has_grad))
            for library in self.options.libraries:
                if library.has_custom_operators:
                    stack.enter_context(tracked(library))
            stack.push(self.entered)
            yield


_session: ContextVar[Session] = ContextVar("session")


@fx.node.has_side_effect
def begin(number: int, description: str) -> Mending:
    return Mending(_session.get(), _session.get().interfaces[number])


@fx.node.has_side_effect
def mend(mending: Mending, method: str, *args: Any) -> Any:
    return getattr(mending, method)(*args)


class SelectivePass(RunningPass):
    is_differentiated_later = False

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        # AOTAutograd's first run has no tracer, and must do just what its second does.
        self.is_eager, self.is_observed, self.shortcuts = False, True, {}

    def run(self, op: Overload, args: Any, kwargs: Any) -> Any:
        if op not in self.settings.composites:
            return super().run(op, args, kwargs)
        result = call_whole(op, *self.read_restrided((tuple(args), kwargs or {})))
        return tree_map(lambda r: self.fresh(r) if isinstance(r, Tensor) else r, result)

    # PyTorch's functionalization refuses a custom view, so it gets the copying form.

    def take(self, step: Step, base: Tensor) -> Tensor:
        return step.forward(base, _is_custom(step))

    def take_all(self, whole: Step, steps: list[Step], base: Tensor) -> list[Tensor]:
        if _is_custom(whole):
            return [self.take(step, base) for step in steps]
        return super().take_all(whole, steps, base)

    def put_back(self, step: Step, base: Tensor, view: Tensor) -> Tensor:
        return step.inverse(base, view, _is_custom(step))

    def dispatch_outside(self, op: Overload, args: Any, kwargs: Any) -> Any:
        """A derivative may write to a tensor that it made with no handle in sight."""
        values = signature_of(op).flatten(tuple(args), kwargs)
        pairs = zip(op._schema.arguments, values, strict=True)
        first = tensors_in([v for a, v in pairs if a.alias_info])[:1]
        owner: Any = next((t.place[0].owner for t in first if type(t) is Handle), self)
        if first and type(first[0]) is not Handle:
            owner = None

        def own(item: Any) -> Any:
            is_foreign = type(item) is Handle and item.place[0].owner is not owner
            return _plain(item) if is_foreign else item

        args, kwargs = tree_map(own, (args, kwargs))
        if owner is None:
            return op(*args, **kwargs)
        return RunningPass.dispatch_outside(owner, op, args, kwargs)


def _is_custom(step: Step) -> bool:
    return not step.view.name.startswith("aten::")


def _plain(handle: Any) -> Any:
    """Its value as a tensor of its own, with eager's strides where a value can have them."""
    if type(handle) is not Handle:
        return handle
    state: Any = handle.place[0].owner
    with state.in_kernel("functionalize"):
        value, geometry = state.read_restrided(handle), state.geometry_of(handle)
        is_regular = not (geometry.may_overlap_itself or any(geometry.key[4:]))
        return value.detach() if is_regular else value.clone()


def _handle(state: SelectivePass, tensor: Any) -> Any:
    if type(tensor) is Handle or not (
        isinstance(tensor, Tensor) and is_strided(tensor)
    ):
        return tensor
    with state.in_kernel("functionalize"):
        return state.fresh(tensor.detach(), geometry_of(tensor))


class _Adopt(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, state: SelectivePass) -> Any:
        ctx.set_materialize_grads(False)
        return _handle(state, tensor)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        return _plain(gradients[0]), None


class _Release(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, handle: Handle) -> Any:
        ctx.set_materialize_grads(False)
        ctx.state = handle.place[0].owner
        return _plain(handle)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        return _handle(ctx.state, gradients[0])


class Mending:
    """One run of a mended graph. Its nodes call the public methods."""

    def __init__(self, session: Session, interface: Interface) -> None:
        self._session, self._interface = session, interface
        self._state = SelectivePass(session.settings)
        self._edges = Edges(self._state, interface.count, self.running, self.value_of)
        self._inputs: dict[int, Tensor] = {}
        self._read: list[Tensor] = []
        self._lent: list[tuple[Tensor, Tensor, Any]] = []

    def running(self) -> Any:
        return self._state.running()

    def enter(self) -> None:
        self._session.entered.enter_context(self.running())

    def exit(self) -> None:
        self._session.entered.close()

    def adopt(self, item: Any) -> Any:
        if isinstance(item, list | tuple):
            return type(item)(map(self.adopt, item))
        if type(item) is Handle or not (isinstance(item, Tensor) and is_strided(item)):
            return item
        if not item.requires_grad:
            return _handle(self._state, item)
        with torch.enable_grad():
            return _Adopt.apply(item, self._state)  # type: ignore[no-untyped-call]

    def read(self, handle: Tensor) -> Any:
        """For a node that is taken to write nothing. `finish` checks that."""
        self._read.append(self.value_of(handle))
        return self._read[-1]

    def value_of(self, item: Any) -> Any:
        if type(item) is Handle and item.requires_grad and torch.is_grad_enabled():
            return _Release.apply(item)  # type: ignore[no-untyped-call]
        return _plain(item)

    def take_input(self, slot: int, tensor: Tensor) -> Tensor:
        self._inputs[slot] = tensor
        handle: Tensor = self.adopt(tensor)
        return self._edges.add_input(slot, handle, is_root=True)

    def take_link(self, index: int, tensor: Tensor) -> Tensor:
        """An input that lies in another. Only its history comes from `tensor`."""
        slot, source, window, is_view = self._interface.links[index]
        handle = self._edges.tensors[source]
        history = self.adopt(tensor) if tensor.requires_grad and not is_view else None
        with self.running(), torch.enable_grad():
            if window is not None:
                handle = window.of(handle) if is_view else window.of(handle).data
            if history is not None:
                handle = with_history(handle, history)
        return self._edges.add_input(slot, handle, is_root=False)

    def lend(self, *handles: Tensor) -> list[Tensor]:
        """Copies for PyTorch to write to. Those that overlap are views of one copy."""
        places = [self._edges.place_of(handle) for handle in handles]
        pairs = overlapping_pairs([Region(*place) for place in places])
        shared = {places[first][0] for first, _ in pairs}
        shared |= {storage for storage, geometry in places if geometry.overlaps_itself}
        wholes: dict[Any, Tensor] = {}
        lent = []
        for handle, (storage, geometry) in zip(handles, places, strict=True):
            if storage not in shared:
                lent.append(self._copy_of(handle))
                continue
            if storage not in wholes:
                wholes[storage] = self._copy_of(self._edges.all_of(storage, handle))
            lent.append(geometry.view_of(wholes[storage]))
        return lent

    def _copy_of(self, handle: Tensor) -> Tensor:
        value = self.value_of(handle)
        if geometry_of(value).dense:
            copy = value.clone()
        else:
            copy = torch.slice_scatter(value.new_empty_strided(*_layout(value)), value)
        self._lent.append((handle, copy, copy.grad_fn))
        return copy  # type: ignore[no-any-return]

    def take_back(self) -> None:
        for handle, copy, grad_fn in self._lent:
            if was_written(copy) is not False:
                value = self.adopt(copy)
                with (
                    self.running(),
                    torch.set_grad_enabled(copy.grad_fn is not grad_fn),
                ):
                    handle.copy_(value)
        self._lent.clear()

    def finish(self, *results: Any) -> list[Any]:
        if any(map(was_written, self._read)):
            raise NotImplementedError(
                "functionalize: a call writes to a tensor that has aliases at risk, and"
                " its schema does not say so. Pass the operator's generated module in"
                " libraries=, or pass the call a clone()."
            )
        writable = {
            slot
            for slot, tensor in self._inputs.items()
            if slot not in self._interface.copied
            and (tensor.is_leaf or not tensor.requires_grad)
        }
        epilogue, values, writes = self._edges.finish(results, writable)
        with torch.no_grad():
            for slot, value in writes.items():
                self._inputs[slot].copy_(value)
        recompute_positions()
        if self._interface.passed is not None:
            self._session.epilogue = self._session.epilogue or epilogue
            return values
        inputs = [self._inputs.get(slot) for slot in range(self._interface.count)]
        return list(epilogue(inputs, values))


def _layout(tensor: Tensor) -> tuple[Any, Any]:
    return tensor.shape, tensor.stride()
