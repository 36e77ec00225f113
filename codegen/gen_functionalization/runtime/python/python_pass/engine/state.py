"""All that one running pass knows: its settings, its tensors, and what lies below it."""

from __future__ import annotations

import itertools
import threading
import weakref
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...compat.bindings import Overload
from ...compat.dispatch import (
    AHEAD_KEYS,
    AUTOCAST_KEYS,
    AUTOGRAD_KEYS,
    EXPORT_KEYS,
    PYTHON_KEYS,
    TRANSFORM_KEYS,
    VIEW_TRACKING_KEYS,
    ForceKeys,
    InferenceMode,
    NoTorchFunction,
    below_mode,
    excluded_keys,
    included_keys,
    mode_count,
    mode_pushed,
    mode_stack,
    no_dispatch,
)
from ...compat.functorch import is_exporting, is_functional_wrapper, is_tracing
from ...compat.tensors import is_zero_tensor, set_data, tensor_ref
from ...compat.tracing import SharedFakeMode
from ...compat.wrapper import is_on_lazy_device
from ...core.checks import Unsupported
from ...core.geometry import Geometry, geometry_of
from . import positions, putting_back, values
from .aliases import Owner, Place, Storage
from .externals import Externals, check_supported, is_opaque
from .handle import (
    Handle,
    make_alias_handle,
    make_handle,
    make_own_handle,
    make_zero_handle,
)
from .kernel_table import KernelTable
from .mode import Mode, running_passes
from .nodes import Node
from .steps import Step

aten = torch.ops.aten


_ON_PLAIN_STORAGE = (Handle, Tensor, torch.nn.Parameter)
_DEVICES_WITH_VIEWS = ("cpu", "cuda", "meta", "mps", "xpu")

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
    _off_below = AUTOGRAD_KEYS | VIEW_TRACKING_KEYS

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.kernels, self.copies = settings.kernels, settings.copies
        self.decompositions = settings.decompositions
        self.is_active, self.serial = True, next(_serials)
        self.lock = threading.RLock()
        self.mode = Mode(self)

        # What lies below the pass.
        self._modes_below = mode_count()
        self._is_traced = is_tracing() or is_exporting()
        # Whether that is a dispatch mode or a tensor subclass.
        self.is_observed = self._modes_below > 0 or self._is_traced
        # Whether operators are simply run: not recorded in a graph, nor transformed.
        is_borrowing = any(getattr(m, "moves_values", False) for m in mode_stack())
        self.runs_on_memory = not (self._is_traced or is_borrowing)
        self._included = included_keys() - PYTHON_KEYS - AHEAD_KEYS
        self._included_with_modes = self._included | PYTHON_KEYS
        self._excluded = excluded_keys() | AUTOCAST_KEYS
        self._excluded_below = self._excluded | self._off_below

        is_direct = self.runs_on_memory and not (
            self.is_observed or self.decompositions
        )
        is_direct = is_direct and self.has_autograd_above
        self.shortcuts = self.kernels.shortcuts if is_direct else {}
        self.idle_keys: list[Any] = []

        self.idle_guards: tuple[Any, Any] | None = None
        if self.has_autograd_above:
            keys = ForceKeys(self._included, self._excluded_below)
            self.idle_guards = keys, NoTorchFunction()
        is_shared = self._is_traced and SharedFakeMode.is_useful()
        self.fake_mode = SharedFakeMode() if is_shared else None
        self.silence = no_dispatch()
        # Whether a graph of real tensors has a size that it may not have when it runs.
        self.has_sizes_from_data = False

        # The program's tensors.
        self.externals = Externals(self)
        self.stand_ins: dict[int, Handle] = {}
        self.handles: list[weakref.ref[Handle]] = []
        self._prune_at = 1024
        # In a graph, a view that is taken twice is one node.
        self.taken: weakref.WeakValueDictionary[tuple[Node, Step], Node]
        self.taken = weakref.WeakValueDictionary()
        self.has_hooks = False
        # A view that was just taken, at the end of a long chain of them.
        self.deep_view: Handle | None = None

        # The kernel that is running.
        self.decomposing: set[Overload] = set()
        # Set by `check_overlap` for the `write` that follows, so eager's errors come first.
        self.write_is_defined = True
        self.write_is_uniform = False

    # Dispatch states.

    def kernel_keys(self) -> Any:
        """The caller's keys, which PyTorch switches off inside a mode."""
        modes = mode_count()
        if not modes:
            return ForceKeys(self._included, self._excluded_below)
        if modes > self._modes_below and is_tracing() and not self._is_traced:
            raise NotImplementedError(
                "functionalize: make_fx inside the function would record below the pass, and"
                " miss its inputs. Call make_fx on the functionalized function instead."
            )
        return ForceKeys(self._included_with_modes, self._excluded_below)

    def new_guards(self) -> tuple[Any, Any]:
        return self.kernel_keys(), NoTorchFunction()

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
                yield
            except Unsupported as why:
                raise why.naming(what) from None

    @contextmanager
    def in_program(self, tracks_views: bool = False) -> Iterator[None]:
        """The program's state from within a kernel. Autograd has seen the call already."""
        included = self._included_with_modes - TRANSFORM_KEYS
        excluded = self._excluded | AUTOGRAD_KEYS | EXPORT_KEYS
        if not tracks_views:
            excluded = excluded | VIEW_TRACKING_KEYS
        with mode_pushed(self.mode), ForceKeys(included, excluded):
            yield

    def inline(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self.in_program():
            return function(*args, **kwargs)

    @abstractmethod
    def decomposed(self, op: Overload, args: Any, kwargs: Any) -> Any: ...

    # Tensors and values.

    def geometry_of(self, tensor: Tensor) -> Geometry:
        return (
            geometry_of(tensor)
            if is_opaque(tensor)
            else self.locate(tensor)[1].geometry
        )

    def read_restrided(self, argument: Any) -> Any:
        if not isinstance(argument, Tensor):
            return map_items(self.read_restrided, argument)
        value = self.read(argument)
        return (
            value
            if is_opaque(value)
            else values.restrided(value, self.geometry_of(argument))
        )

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
        if value.layout is not torch.strided or value.is_nested or value.is_quantized:
            if is_opaque(value):
                return value
            check_supported(value)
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
            return self.tracked(make_zero_handle(storage, node))
        if geometry.dtype is torch.int64:
            return self.tracked(make_own_handle(storage, node))
        return self.tracked(make_handle(storage, node))

    def stop_shortcuts(self) -> None:
        """For a value that is not plain: any other may come to be computed from it."""
        self.shortcuts = {}

    def tracked(self, handle: Handle) -> Handle:
        self.handles.append(tensor_ref(handle))
        if len(self.handles) > self._prune_at:
            self.handles = [ref for ref in self.handles if ref() is not None]
            self._prune_at = 1024 + 2 * len(self.handles)
        return handle

    def handle_like(self, base: Tensor, place: Place, shares: bool = True) -> Handle:
        """An inference tensor exactly if `base` is, and on its storage if it `shares`."""
        if base.is_inference() != torch.is_inference_mode_enabled():
            with InferenceMode(base.is_inference()):
                return self.handle_like(base, place, shares)
        if shares and type(base) in _ON_PLAIN_STORAGE:
            return self.tracked(make_alias_handle(base, *place, self.silence))
        return self.tracked(make_own_handle(*place))

    def move(self, tensor: Tensor, place: Place, step: Step | None = None) -> None:
        """Point an existing tensor at other elements; `step` is the view that led there."""
        storage, node = place
        if type(tensor) is Handle and tensor.place[0].owner is self:
            external = tensor.external
            shares = storage is tensor.place[0]
            set_data(tensor, self.handle_like(tensor, place, shares))
            tensor.place = place
        else:
            external = self.externals.by_id[id(tensor)]
            for outer in running_passes():
                if outer.has_autograd_above and not outer.is_observed:
                    outer.externals.keep_metadata(tensor)
            external.disguise(node.geometry)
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
        return putting_back.put_back_all(
            self.put_back, base, views, self.runs_on_memory
        )

    def store(
        self, target: Tensor, storage: Storage, node: Node, value: Tensor
    ) -> None:
        positions.write(storage, node, value, self.write_is_uniform)

    def may_differentiate(self, *tensors: Tensor) -> bool:
        """A graph traced from tensors that require grad is likely to be trained."""
        return not self.runs_on_memory and any(t.requires_grad for t in tensors)

    def is_differentiated_below(self, value: Tensor) -> bool:
        return False

    def keeps_derivatives(self, tensor: Tensor) -> bool:
        """Whether a graph will be asked for the gradient of this outside tensor."""
        return False

    def is_private(self, storage: Storage) -> bool:
        """Whether real views can stand for the program's, with no tracer or backend to see."""
        has_views = not self.copies or storage.device.type in _DEVICES_WITH_VIEWS
        return has_views and not self.is_observed

    def outputs_alias(self, storage: Storage) -> bool:
        return not self.copies or self.is_private(storage)

    def output_of(self, handle: Handle, value: Tensor) -> Tensor:
        return value

    def writing_back(self, storage: Storage) -> Any:
        return nullcontext()

    def close(self) -> None:
        self.is_active = False
        self.externals.clear()
        self.stand_ins.clear()
        self.handles, self.deep_view = [], None


def map_items(function: Callable[[Any], Any], container: Any) -> Any:
    kind = type(container)
    if kind is list or kind is tuple:
        return kind([function(item) for item in container])
    if kind is dict:
        return {key: function(item) for key, item in container.items()}
    return container
