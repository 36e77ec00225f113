"""One running pass: the way between the program's tensors and their values.

The program holds *handles* (handle.py), which have eager's metadata and no data, and tensors
from outside (externals.py). Each has a *place*: a storage, and a node in that storage's tree
of views (aliases.py). A node's *value* is a tensor below the pass. Kernels `read` values, call
functional operators on them, and make the results `fresh` handles or `store` them in a node.
"""

from __future__ import annotations

import itertools
import threading
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...compat.bindings import Overload
from ...compat.dispatch import (
    InferenceMode,
    NoTorchFunction,
    below_mode,
    mode_pushed,
    running_passes,
)
from ...compat.functorch import is_functional_wrapper
from ...compat.lazy_devices import DEVICES_WITH_VIEWS
from ...compat.tensors import is_zero_tensor, set_data
from ...compat.wrapper import is_on_lazy_device
from ...core.checks import Unsupported
from ...core.geometry import Geometry, geometry_of, is_strided
from . import positions, putting_back, values
from .aliases import Owner, Place, Storage
from .below import Below
from .externals import Externals
from .handle import (
    Handle,
    Handles,
    make_alias_handle,
    make_handle,
    make_own_handle,
    make_zero_handle,
)
from .kernel_table import KernelTable
from .mode import Mode
from .nodes import Node
from .opaque import is_opaque
from .steps import Step
from .streams import Streams

aten = torch.ops.aten


_ON_PLAIN_STORAGE = (Handle, Tensor, torch.nn.Parameter)

_serials = itertools.count()


class Settings(NamedTuple):
    """`copies` says that views are removed too."""

    kernels: KernelTable
    copies: bool
    decompositions: Mapping[Overload, Callable[..., Any]]
    # What serves a composite in place of its own kernel, before autograd takes it apart.
    composites: Mapping[Overload, Callable[..., Any]]


class PassState(Owner):
    """Autograd runs above the pass, on the program's tensors, and is off below it."""

    has_autograd_above = True
    # Whether autograd may run on a traced graph. It does not on one that holds its backward.
    is_differentiated_later = True
    # Whether a graph of real tensors has a size that it may not have when it runs.
    has_sizes_from_data = False
    has_hooks = False
    # A view that was just taken, at the end of a long chain of them.
    deep_view: Handle | None = None
    # Set by `check_overlap` for the `write` that follows, so eager's errors come first.
    write_is_defined, write_is_uniform = True, False

    def __init__(self, settings: Settings) -> None:
        self.settings, self.copies = settings, settings.copies
        self.is_active, self.serial = True, next(_serials)
        self.lock, self.mode = threading.RLock(), Mode(self)
        below = self.below = Below(self.has_autograd_above)
        # Whether a tracer, a dispatch mode or a tensor subclass sees the calls.
        self.is_observed = below.modes > 0 or below.is_traced
        # Whether operators are simply run: not recorded in a graph, nor transformed.
        self.is_eager = self.has_autograd_above and not (
            below.is_traced or below.moves_values
        )
        is_direct = self.is_eager and not (self.is_observed or settings.decompositions)
        self.shortcuts = settings.kernels.shortcuts if is_direct else {}
        self.externals, self.handles, self.streams = (
            Externals(self),
            Handles(),
            Streams(),
        )
        self.decomposing: set[Overload] = set()

    # Dispatch states.

    def kernel_keys(self) -> Any:
        return self.below.kernel_keys()

    @contextmanager
    def in_kernel(self, what: str) -> Iterator[None]:
        """A kernel's state, for code that the dispatcher did not call."""
        with (
            self.lock,
            below_mode(self.mode),
            self.kernel_keys(),
            NoTorchFunction(),
        ):
            try:
                self.streams.follow()
                yield
            except Unsupported as why:
                raise why.naming(what) from None

    @contextmanager
    def in_program(self, tracks_views: bool = False) -> Iterator[None]:
        """The program's state from within a kernel. Autograd has seen the call already."""
        with mode_pushed(self.mode), self.below.program_keys(tracks_views):
            yield

    def inline(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self.in_program():
            return function(*args, **kwargs)

    @abstractmethod
    def handle_of(self, tensor: Tensor) -> Handle: ...

    @abstractmethod
    def decomposed(self, op: Overload, args: Any, kwargs: Any) -> Any: ...

    # Tensors and values.

    def geometry_of(self, tensor: Tensor) -> Geometry:
        return self.locate(tensor)[1].geometry

    def read_restrided(self, argument: Any) -> Any:
        if not isinstance(argument, Tensor):
            return map_items(self.read_restrided, argument)
        if is_opaque(argument):
            return argument
        value, geometry = self.read(argument), self.geometry_of(argument)
        if self.below.moves_values and not geometry.contiguous:
            value = values.repacked(value)
        return values.restrided(value, geometry)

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
        return map_items(self.read, argument)

    def fresh(self, value: Tensor, geometry: Geometry | None = None) -> Tensor:
        """A tensor for the program, on a storage of its own."""
        if value.is_quantized or not is_strided(value):
            return value
        if type(value) is not Tensor or is_functional_wrapper(value):
            self.stop_shortcuts()
        if geometry is None:
            geometry = geometry_of(value)
        else:
            value = values.conformed(value, geometry)
        node = Node(geometry, value, seen=0)
        storage = Storage(self, value.device, [node])
        if is_zero_tensor(value):
            node.value = aten.zeros.default(
                value.shape, dtype=value.dtype, device=value.device
            )
            return self.handles.add(make_zero_handle(storage, node))
        if geometry.dtype is torch.int64:
            return self.handles.add(make_own_handle(storage, node))
        return self.handles.add(make_handle(storage, node))

    def stop_shortcuts(self) -> None:
        """For a value that is not plain: any other may come to be computed from it."""
        self.shortcuts = {}

    def handle_like(self, base: Tensor, place: Place, shares: bool = True) -> Handle:
        """An inference tensor exactly if `base` is, and on its storage if it `shares`."""
        if base.is_inference() != torch.is_inference_mode_enabled():
            with InferenceMode(base.is_inference()):
                return self.handle_like(base, place, shares)
        if shares and type(base) in _ON_PLAIN_STORAGE:
            return self.handles.add(
                make_alias_handle(base, *place, self.below.no_dispatch)
            )
        return self.handles.add(make_own_handle(*place))

    def move(self, tensor: Tensor, place: Place, step: Step | None = None) -> None:
        """Point an existing tensor at other elements; `step` is the view that led there."""
        storage, node = place
        if type(tensor) is Handle and tensor.place[0].owner is self:
            external = tensor.external
            shares = storage is tensor.place[0]
            set_data(tensor, self.handle_like(tensor, place, shares))
            tensor.place = place
            if storage.on_memory is not None:
                storage.on_memory.add(tensor)
        else:
            external = self.externals.by_id[id(tensor)]
            for outer in running_passes():
                if outer.has_autograd_above and not outer.is_observed:
                    outer.externals.keep_metadata(tensor)
            external.show_metadata(node.geometry)
        if external is not None:
            external.place = place
            if step is None:
                external.replay = None
            elif external.replay is not None:
                external.replay.append(step)

    # What changes under a transform.

    def take(self, step: Step, base: Tensor) -> Tensor:
        return step.forward(base, self.copies)

    def take_all(self, whole: Step, steps: list[Step], base: Tensor) -> list[Tensor]:
        # A lazy backend's fallback leaves a list of results on the CPU.
        if is_on_lazy_device(base):
            return [self.take(step, base) for step in steps]
        outputs = whole.outputs(base, self.copies)
        return [
            values.conformed(v, s.geometry) for v, s in zip(outputs, steps, strict=True)
        ]

    def put_back(self, step: Step, base: Tensor, view: Tensor) -> Tensor:
        if self.has_sizes_from_data and step.infers_a_size:
            everywhere = aten.scalar_tensor.default(
                True, dtype=torch.bool, device=base.device
            )
            filled: Tensor = aten.masked_scatter.default(base, everywhere, view)
            return values.conformed(filled, step.base)
        return step.inverse(base, view, self.copies)

    def put_back_all(self, base: Tensor, views: list[Node]) -> Tensor:
        if len(views) == 1 or not self.has_autograd_above:
            for view in views:
                base = self.put_back(view.step, base, view.value)
            return base
        return putting_back.put_back_all(self.put_back, base, views, self.is_eager)

    def store(
        self, target: Tensor, storage: Storage, node: Node, value: Tensor
    ) -> None:
        # The CPU's streams run nothing, so only an observer could tell them apart.
        has_streams = self.is_eager and (self.is_observed or not value.is_cpu)
        if has_streams and storage.device not in self.streams:
            self.streams.watch(storage.device)
        positions.write(storage, node, value, self.write_is_uniform)

    def may_differentiate(self, *tensors: Tensor) -> bool:
        """A graph traced from tensors that require grad is likely to be trained."""
        return not self.is_eager and any(t.requires_grad for t in tensors)

    def is_differentiated_below(self, value: Tensor) -> bool:
        return False

    def keeps_derivatives(self, tensor: Tensor) -> bool:
        """Whether a graph will be asked for the gradient of this outside tensor."""
        return False

    def has_real_views(self, storage: Storage) -> bool:
        """Whether real views can stand for the program's, with no tracer or backend to see."""
        has_views = not self.copies or storage.device.type in DEVICES_WITH_VIEWS
        return has_views and not self.is_observed

    def outputs_alias(self, storage: Storage) -> bool:
        return not self.copies or self.has_real_views(storage)

    def output_of(self, handle: Handle, value: Tensor) -> Tensor:
        return value

    def writing_back(self, storage: Storage) -> Any:
        return nullcontext()

    def close(self) -> None:
        self.is_active = False
        self.externals.clear()
        if self.below.fake_mode:
            self.below.fake_mode.close()
        self.handles, self.deep_view = Handles(), None


def map_items(function: Callable[[Any], Any], container: Any) -> Any:
    kind = type(container)
    if kind is list or kind is tuple:
        return kind([function(item) for item in container])
    if kind is dict:
        return {key: function(item) for key, item in container.items()}
    return container
