"""`ctx`: what a kernel can ask of the Python pass."""

from __future__ import annotations

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import checks
from .. import torch_private as private
from ..library import Signature, View
from . import geometry, overlap, storage_kernels, strides, values
from .aliases import Node, Place, Storage
from .externals import Externals, check_supported, is_opaque
from .handle import (
    Handle,
    make_alias_handle,
    make_handle,
    make_own_handle,
    make_zero_handle,
)
from .layout import Layout, layout_of, same_sizes
from .steps import Step, plan_steps

aten = torch.ops.aten


class Context(ABC):
    """Kernels run in the caller's dispatch state, so what they call is below the pass."""

    def __init__(
        self, copies: bool, decompositions: Mapping[Any, Callable[..., Any]]
    ) -> None:
        self.copies, self.decompositions = copies, decompositions
        self.externals = Externals(self)
        self.handles: list[weakref.ref[Handle]] = []
        self._prune_at = 1024

    # Tensors of the program and their values.

    def locate(self, tensor: Tensor) -> Place:
        if type(tensor) is Handle and tensor.place[0].owner is self:
            return tensor.place
        known = self.externals.by_id.get(id(tensor))
        return (known or self.externals.add(tensor)).place

    def read(self, argument: Any) -> Any:
        """The current value of a tensor, or of each in a container. Others pass through."""
        if type(argument) is Handle:
            storage, node = argument.place
            if storage.owner is self:
                return (
                    node.value
                    if node.seen == storage.generation
                    else storage.read(node)
                )
        if isinstance(argument, Tensor):
            if is_opaque(argument):
                return argument
            storage, node = self.locate(argument)
            return storage.read(node)
        return _map_items(self.read, argument)

    def fresh(self, value: Tensor, layout: Layout | None = None) -> Tensor:
        """A tensor for the program, on a storage of its own."""
        if value.layout is not torch.strided or value.is_nested or value.is_quantized:
            if is_opaque(value):
                return value
            check_supported(value)
        if layout is None:
            node = Node(layout_of(value), value)
        else:
            node = Node(layout, values.conformed(value, layout))
        node.seen = 0
        storage = Storage(self, value.device, [node])
        if private.is_zero_tensor(value):
            node.value = aten.zeros.default(
                value.shape, dtype=value.dtype, device=value.device
            )
            return self._tracked(make_zero_handle(storage, node))
        if value.dtype is torch.int64:
            return self._tracked(make_own_handle(storage, node))
        return self._tracked(make_handle(storage, node))

    def _tracked(self, handle: Handle) -> Handle:
        self.handles.append(weakref.ref(handle))
        if len(self.handles) > self._prune_at:
            self.handles = [ref for ref in self.handles if ref() is not None]
            self._prune_at = 1024 + 2 * len(self.handles)
        return handle

    def handle_like(self, base: Tensor, place: Place, shares: bool = True) -> Handle:
        """An inference tensor exactly if `base` is, and on its storage if it `shares`."""
        if base.is_inference() != torch.is_inference_mode_enabled():
            with private.InferenceMode(base.is_inference()):
                return self.handle_like(base, place, shares)
        if shares and type(base) in _ON_PLAIN_STORAGE:
            return self._tracked(make_alias_handle(base, *place))
        return self._tracked(make_own_handle(*place))

    def move(self, tensor: Tensor, place: Place, step: Step | None = None) -> None:
        """Point an existing tensor at other elements; `step` is the view that led there."""
        storage, node = place
        if type(tensor) is Handle and tensor.place[0].owner is self:
            external = tensor.external
            shares = storage is tensor.place[0]
            private.set_data(tensor, self.handle_like(tensor, place, shares))
            tensor.place = place
        else:
            external = self.externals.by_id[id(tensor)]
            external.disguise(node.layout)
        if external is not None:
            external.place = place
            if step is None:
                external.replay = None
            elif external.replay is not None:
                external.replay.append(step)

    # Functional operators.

    def call(self, op: private.Overload, /, *args: Any, **kwargs: Any) -> Any:
        """Run an operator that mutates nothing. Takes and returns tensors of the program."""
        if op in self.decompositions:
            result = self.decomposed(op, args, kwargs)
            if result is not NotImplemented:
                return result
        return self.run(op, args, kwargs)

    def compute(self, op: private.Overload, /, *args: Any, **kwargs: Any) -> Any:
        """`call` for a result that only `write` will see: it returns bare values."""
        read = self.read
        if self.decompositions and op in self.decompositions:
            return read(self.call(op, *args, **kwargs))
        for name, argument in kwargs.items():
            if isinstance(argument, _MAY_HOLD_TENSORS):
                kwargs[name] = read(argument)
        return op(*[read(argument) for argument in args], **kwargs)

    def run(self, op: private.Overload, args: Any, kwargs: Any) -> Any:
        if op.namespace != "aten":
            # Nothing says how a custom kernel treats strides, so it gets eager's.
            read = self._read_restrided
            return self._wrap(op(*map(read, args), **read(kwargs or {})), None)
        is_contiguous = True
        operands = []
        for argument in args:
            if type(argument) is Handle:
                is_contiguous = is_contiguous and argument.place[1].layout.contiguous
                argument = self.read(argument)
            elif isinstance(argument, _MAY_HOLD_TENSORS):
                is_contiguous = is_contiguous and self._all_contiguous(argument)
                argument = self.read(argument)
            operands.append(argument)
        result = op(*operands, **self.read(kwargs)) if kwargs else op(*operands)
        if is_contiguous or self._has_eagers_order(args):
            return (
                self.fresh(result)
                if type(result) is Tensor
                else self._wrap(result, None)
            )
        layouts = strides.eager_layouts(op, (args, kwargs or {}), self._layout)
        return self._wrap(result, layouts and layouts[::-1])

    def _layout(self, tensor: Tensor) -> Layout:
        return layout_of(tensor) if is_opaque(tensor) else self.locate(tensor)[1].layout

    def _all_contiguous(self, argument: Any) -> bool:
        return all(
            is_opaque(t) or self._layout(t).contiguous for t in tensors_in([argument])
        )

    def _has_eagers_order(self, args: Sequence[Any]) -> bool:
        """Whether the values' strides lead to the same result strides as eager's would."""
        nodes = [self.locate(t)[1] for t in tensors_in(args) if not is_opaque(t)]
        if all(values.has_strides(node.value, node.layout) for node in nodes):
            return True
        return all(n.layout.row_major and layout_of(n.value).row_major for n in nodes)

    def _read_restrided(self, argument: Any) -> Any:
        if not isinstance(argument, Tensor):
            return _map_items(self._read_restrided, argument)
        value = self.read(argument)
        return (
            value
            if is_opaque(value)
            else values.restrided(value, self._layout(argument))
        )

    def _wrap(self, result: Any, layouts: list[Layout] | None) -> Any:
        """`layouts` are eager's for the tensors in `result`, the first one last."""
        if not isinstance(result, Tensor):
            return _map_items(lambda item: self._wrap(item, layouts), result)
        layout = layouts.pop() if layouts else None
        fits = (
            layout
            and layout.dtype is result.dtype
            and same_sizes(layout.size, result.shape)
        )
        return self.fresh(result, layout if fits else None)

    def copy(
        self, op: private.Overload, target: Tensor, source: Any, non_blocking: bool
    ) -> Any:
        """The value of `target` after `copy_`. `op` has no derivative or batching rule."""
        old, new = self.read(target), self.read(source)
        if not (isinstance(source, Tensor) and self.may_differentiate(target, source)):
            return op(old, new, non_blocking)
        if new.dtype is not old.dtype or new.device != old.device:
            new = aten._to_copy.default(new, dtype=old.dtype, device=old.device)
        always = aten.scalar_tensor.default(True, dtype=torch.bool, device=old.device)
        return aten.where.self(always, new, old)

    # Mutations.

    def check_overlap(self, policy: str, targets: list[Any], inputs: list[Any]) -> None:
        if len(targets) == 1 and isinstance(targets[0], Tensor):
            storage, node = self.locate(targets[0])
            if node.layout.overlaps_itself:
                overlap.check_target(policy, node.layout)
            for source in tensors_in(inputs):
                if type(source) is Handle or not is_opaque(source):
                    other_storage, other = self.locate(source)
                    if other_storage is storage:
                        overlap.check_input(policy, node.layout, other.layout)
            return
        written = [self.locate(target) for target in tensors_in(targets)]
        for _, node in written:
            if node.layout.overlaps_itself:
                overlap.check_target(policy, node.layout)
        places = [
            *written,
            *(self.locate(t) for t in tensors_in(inputs) if not is_opaque(t)),
        ]
        for first, second in overlap.overlapping_pairs(places):
            if second < len(written):
                raise checks.Unsupported(
                    "two of the tensors that it writes to overlap. Give each its own memory"
                )
            if first < len(written):
                overlap.check_input(
                    policy, places[first][1].layout, places[second][1].layout
                )

    def items_overlap(self, targets: list[Any], inputs: list[Any]) -> bool:
        """Whether one index of some lists writes what another index reads or writes."""
        if len(targets[0]) < 2:
            return False
        items = [
            (
                position < len(targets),
                index if isinstance(argument, list) else None,
                tensor,
            )
            for position, argument in enumerate([*targets, *inputs])
            for index, tensor in enumerate(tensors_in([argument]))
        ]
        pairs = overlap.overlapping_pairs([self.locate(item[2]) for item in items])
        return any(items[i][0] and items[i][1] != items[j][1] for i, j in pairs)

    def write(self, target: Any, value: Any, dtype: str) -> None:
        """Make `value` the contents of `target`. `dtype` is the policy if theirs differ."""
        if not isinstance(target, Tensor):
            for pair in _paired(target, value):
                self.write(*pair, dtype)
            return
        storage, node = self.locate(target)
        layout = node.layout
        if value.shape != layout.size:
            raise checks.broadcast_error(value.shape, layout.size)
        if value.device != storage.device:
            checks.check_device(value, target)
            value = aten._to_copy.default(value, device=storage.device)
        if value.dtype is not layout.dtype:
            checks.check_dtype(value.dtype, layout.dtype, dtype)
            value = aten._to_copy.default(value, dtype=layout.dtype)
        self.store(target, storage, node, values.conformed(value, layout))

    def assign(
        self, target: Any, result: Any, dtype: str, resizes: bool = False
    ) -> None:
        """`write` for a result of `call`. With `resizes`, the target takes its shape."""
        if not isinstance(target, Tensor) or result is None:
            for pair in _paired(target, result):
                self.assign(*pair, dtype, resizes)
            return
        value = self.read(result)
        if resizes and value.shape != target.shape:
            if value.dtype is not target.dtype:
                checks.check_dtype(value.dtype, target.dtype, dtype)
            if private.surely(target.numel() != 0):
                checks.warn_resized(value.shape, target.shape)
            storage_kernels.resize_for(self, target, self._layout(result))
        self.write(target, value, dtype)

    # Views.

    def view(self, record: View, *args: Any) -> Any:
        base = args[record.base]
        places = self._take_view(record, args)[0]
        if record.outputs == "one":
            return self.handle_like(base, places[0])
        handles = [self.handle_like(base, place) for place in places]
        return handles if record.outputs == "list" else tuple(handles)

    def view_in_place(self, record: View, *args: Any) -> Any:
        base = args[record.base]
        places, steps = self._take_view(record, args)
        self.move(base, places[0], steps[0] if steps else None)
        returns_nothing = record.in_place and not record.op.overload._schema.returns
        return None if returns_nothing else base

    def _take_view(
        self, record: View, args: tuple[Any, ...]
    ) -> tuple[list[Place], list[Step] | None]:
        storage, parent = self.locate(args[record.base])
        others = args[: record.base] + args[record.base + 1 :]
        if record.layout == "strides" or record.inverse == "storage":
            # A view's other tensors count as they are now, whatever is written later.
            others = self._read_restrided(others)
        steps = plan_steps(record, others, parent.layout, storage.device)
        if steps is None:
            operands = record.copy.signature.split(args)
            copies = self.run(record.copy.overload, *operands)
            return [self.locate(copy) for copy in tensors_in([copies])], None
        if len(steps) == 1 and not steps[0].by_geometry:
            value = self.take(steps[0], storage.read(parent))
            return [(storage, storage.child(parent, steps[0], value))], steps
        if any(step.by_geometry for step in steps):
            return [
                (storage, geometry.node_at(storage, s.layout)) for s in steps
            ], steps
        whole = Step(record, others, parent.layout, parent.layout)
        pieces = self.take_all(whole, steps, storage.read(parent))
        nodes = [
            storage.child(parent, *pair) for pair in zip(steps, pieces, strict=True)
        ]
        return [(storage, node) for node in nodes], steps

    # Kernels that are other programs.

    def decompose(self, op: private.Overload, *args: Any) -> Any:
        positional, keywords = Signature(op).split(args)
        return self.run_unknown(op, positional, keywords)

    def builtin(self, name: str, op: private.Overload, *args: Any) -> Any:
        return storage_kernels.BUILTINS[name](self, op, *args)

    def refuse(self, message: str) -> Any:
        raise NotImplementedError(message)

    # What the session around the kernels provides, or changes under a transform.

    is_active: bool
    # Whether a dispatch mode or a tensor subclass lies below the pass.
    is_observed: bool
    # Whether operators are simply run: not recorded in a graph, nor transformed.
    runs_on_memory: bool
    serial: int
    has_autograd_above = True

    @abstractmethod
    def inline(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run `function` above the pass, on tensors of the program."""

    @abstractmethod
    def decomposed(self, op: private.Overload, args: Any, kwargs: Any) -> Any: ...

    @abstractmethod
    def run_unknown(self, op: private.Overload, args: Any, kwargs: Any) -> Any: ...

    @abstractmethod
    def dispatch_outside(self, op: private.Overload, args: Any, kwargs: Any) -> Any: ...

    @abstractmethod
    def on_host(
        self, tensor: Tensor, method: Any, /, *args: Any, **kwargs: Any
    ) -> Any: ...

    @abstractmethod
    def assign_data(self, tensor: Tensor, source: Tensor) -> None: ...

    @abstractmethod
    def real_of(self, handle: Handle) -> Tensor: ...

    def initial_value(self, real: Tensor) -> Tensor:
        return real

    def take(self, step: Step, base: Tensor) -> Tensor:
        return step.forward(base, self.copies)

    def take_all(self, whole: Step, steps: list[Step], base: Tensor) -> list[Tensor]:
        outputs = whole.outputs(base, self.copies)
        return [
            values.conformed(v, s.layout) for v, s in zip(outputs, steps, strict=True)
        ]

    def put_back(self, step: Step, base: Tensor, view: Tensor) -> Tensor:
        return step.inverse(base, view, self.copies)

    def store(
        self, target: Tensor, storage: Storage, node: Node, value: Tensor
    ) -> None:
        geometry.write(storage, node, value)

    def may_differentiate(self, *tensors: Tensor) -> bool:
        """A graph traced from tensors that require grad is likely to be trained."""
        return not self.runs_on_memory and any(t.requires_grad for t in tensors)

    def is_differentiated_below(self, value: Tensor) -> bool:
        return False


_ON_PLAIN_STORAGE = (Handle, Tensor, torch.nn.Parameter)
_MAY_HOLD_TENSORS = (Tensor, list)


def _map_items(function: Callable[[Any], Any], container: Any) -> Any:
    kind = type(container)
    if kind is list or kind is tuple:
        return kind([function(item) for item in container])
    if kind is dict:
        return {key: function(item) for key, item in container.items()}
    return container


def tensors_in(arguments: Sequence[Any]) -> list[Tensor]:
    found = []
    for argument in arguments:
        if isinstance(argument, Tensor):
            found.append(argument)
        elif type(argument) in (list, tuple):
            found += tensors_in(argument)
    return found


def _paired(targets: Any, results: Any) -> list[tuple[Any, Any]]:
    """The items of a list argument with their results. An absent tensor has none."""
    if targets is None or results is None:
        return []
    if len(targets) != len(results):
        raise RuntimeError(
            f"Expected {len(results)} tensors to write to, got {len(targets)}"
        )
    return list(zip(targets, results, strict=True))
