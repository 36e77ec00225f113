"""One run of the pass: the dispatch state on either side of it, and the way into kernels."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from ... import compat
from ...compat import ForceKeys, NoTorchFunction, Overload, mode_count
from ...core.arguments import tensors_in
from ...core.checks import Unsupported
from ..engine.aliases import Place, Storage
from ..engine.externals import External, is_opaque
from ..engine.handle import Handle
from ..engine.kernel_table import KernelTable, has_aliases
from ..engine.views import Context
from . import escaped, host
from .epilogue import leave

_serials = itertools.count()


class Mode(compat.DispatchMode):
    def __init__(self, session: Session) -> None:
        super().__init__()
        self.session = session

    def __torch_dispatch__(
        self, func: Overload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        session = self.session
        with session.lock, session.kernel_keys(), NoTorchFunction():
            try:
                if session.decompositions and func in session.decompositions:
                    result = session.decomposed(func, args, kwargs or {})
                    if result is not NotImplemented:
                        return result
                return session.kernels[func](session, args, kwargs)
            except Unsupported as why:
                raise why.naming(compat.name_of(func)) from None


compat.never_compile(Mode.__torch_dispatch__)


class Session(Context):
    """Autograd runs above the pass, on the program's tensors, and is off below it."""

    _off_below = compat.AUTOGRAD_KEYS | compat.VIEW_TRACKING_KEYS

    def __init__(
        self,
        kernels: KernelTable,
        copies: bool,
        decompositions: Mapping[Overload, Callable[..., Any]],
    ) -> None:
        super().__init__(copies, decompositions)
        self.kernels = kernels
        self.is_active, self.serial = True, next(_serials)
        self._modes_below = mode_count()
        self._is_traced = compat.is_tracing() or compat.is_exporting()
        self.is_observed = self._modes_below > 0 or self._is_traced
        is_borrowing = any(
            getattr(m, "moves_values", False) for m in compat.mode_stack()
        )
        self.runs_on_memory = not (self._is_traced or is_borrowing)
        self.lock = threading.RLock()
        self.mode = Mode(self)
        self.stand_ins: dict[int, Handle] = {}
        self.has_hooks = False
        self._decomposing: set[Overload] = set()
        self._included = compat.included_keys() - compat.PYTHON_KEYS
        self._included_with_modes = self._included | compat.PYTHON_KEYS
        self._excluded = compat.excluded_keys() | compat.AUTOCAST_KEYS
        self._excluded_below = self._excluded | self._off_below

    # Dispatch states.

    def kernel_keys(self) -> Any:
        """The caller's keys, which PyTorch switches off inside a mode."""
        modes = mode_count()
        if not modes:
            return ForceKeys(self._included, self._excluded_below)
        if modes > self._modes_below and compat.is_tracing() and not self._is_traced:
            raise NotImplementedError(
                "functionalize: make_fx inside the function would record below the pass, and"
                " miss its inputs. Call make_fx on the functionalized function instead."
            )
        return ForceKeys(self._included_with_modes, self._excluded_below)

    @contextmanager
    def below(self, what: str) -> Iterator[None]:
        """A kernel's state, for code that the dispatcher did not call."""
        with (
            self.lock,
            compat.below_mode(self.mode),
            self.kernel_keys(),
            NoTorchFunction(),
        ):
            try:
                yield
            except Unsupported as why:
                raise why.naming(what) from None

    @contextmanager
    def above(self, tracks_views: bool = False) -> Iterator[None]:
        """The program's state from within a kernel. Autograd has seen the call already."""
        included = self._included_with_modes - compat.TRANSFORM_KEYS
        excluded = self._excluded | compat.AUTOGRAD_KEYS | compat.EXPORT_KEYS
        if not tracks_views:
            excluded = excluded | compat.VIEW_TRACKING_KEYS
        with compat.mode_pushed(self.mode), ForceKeys(included, excluded):
            yield

    @contextmanager
    def running(self) -> Iterator[None]:
        with compat.ExcludeKeys(compat.EXPORT_KEYS), host.HostMode(self), self.mode:
            yield

    def enter(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The program's arguments. Containers stay the caller's own."""
        with self.below("functionalize"):
            return (
                [self.stand_in(argument) for argument in args],
                {name: self.stand_in(argument) for name, argument in kwargs.items()},
            )

    def leave(self, outputs: list[Any]) -> list[Any]:
        return leave(self, outputs)

    def stand_in(self, argument: Any) -> Any:
        """A handle in place of an input, which also holds in other threads.

        A tensor that is more than its data, to autograd or to Python, stays itself and is
        treated like a captured one.
        """
        is_bare = type(argument) is Tensor and not vars(argument)
        if not is_bare or is_opaque(argument) or not compat.is_solitary(argument):
            return argument
        if (
            argument.requires_grad
            or argument.grad is not None
            or compat.has_tangent(argument)
        ):
            return argument
        return self.handle_of(argument)

    def handle_of(self, tensor: Tensor) -> Handle:
        external: External = self.externals.by_id.get(id(tensor)) or self.externals.add(
            tensor
        )
        if external.handle is None:
            external.handle = self.handle_like(tensor, external.place, shares=False)
            external.handle.external = external
            self.stand_ins[id(tensor)] = external.handle
        return external.handle

    # Programs inside kernels.

    def inline(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self.above():
            return function(*args, **kwargs)

    def decomposed(self, op: Overload, args: Any, kwargs: Any) -> Any:
        """NotImplemented if the decomposition declines, or is the one calling."""
        if op in self._decomposing:
            return NotImplemented
        self._decomposing.add(op)
        try:
            result = self.inline(self.decompositions[op], *args, **kwargs)
        finally:
            self._decomposing.remove(op)
        if result is NotImplemented or has_aliases(op) or compat.composite_kernel(op):
            return result
        taken = {self.locate(t)[0] for t in tensors_in([*args, *kwargs.values()])}

        def unaliased(item: Any) -> Any:
            # The operator promises fresh results, whatever its decomposition returns.
            if not isinstance(item, Tensor):
                return item
            storage = self.locate(item)[0]
            if storage in taken or storage.external is not None:
                return self.run(torch.ops.aten.clone.default, (item,), None)
            taken.add(storage)
            return item

        return compat.tree_map(unaliased, result)

    def run_unknown(self, op: Overload, args: Any, kwargs: Any) -> Any:
        """Decompose a composite. Anything else must be functional to do without a kernel."""
        composite, aliases = compat.composite_kernel(op), has_aliases(op)
        if composite is not None:
            devices = [tensor.device for tensor in tensors_in(args)[:1]]
            if aliases or not any(compat.has_backend_kernel(op, d) for d in devices):
                is_tracked = self._decomposing or compat.has_kernel(
                    op, "ADInplaceOrView"
                )
                with self.above(tracks_views=not is_tracked):
                    return composite(*args, **kwargs)
        if not aliases:
            return self.run(op, args, kwargs)
        # The decompositions of torch._decomp call prims, which are written in aten.
        if op.namespace == "prims" and (default := compat.default_kernel(op)):
            return self.inline(default, *args, **kwargs)
        if op.namespace == "aten":
            raise Unsupported(
                "this module has no kernel that fits it. Generate one for this PyTorch, with"
                " --aten and without --ops"
            )
        raise Unsupported(
            "it mutates or aliases its arguments, and no generated module has a kernel for it."
            " Generate one from its schema with gen-functionalization, and pass it in"
            " `libraries=`"
        )

    # Calls that do not come through the mode.

    def dispatch_outside(self, op: Overload, args: Any, kwargs: Any) -> Any:
        if not self.is_active:
            return escaped.dispatch(op, args, kwargs)
        with compat.below_mode(self.mode):
            return self.mode.__torch_dispatch__(op, (), args, kwargs)

    def on_host(self, tensor: Tensor, method: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not self.is_active:
            return escaped.on_host(tensor, method, args, kwargs)
        with self.below(method.__name__):
            return host.read(self, tensor, method, args, kwargs)

    def assign_data(self, tensor: Tensor, source: Tensor) -> None:
        if not self.is_active:
            escaped.assign_data(tensor, source)
            return
        with self.below("Tensor.data"):
            if torch.nn.parameter.is_lazy(tensor):
                # A lazy module gives its parameters their shapes, and fills them afterwards.
                with compat.without_modes():
                    blank = torch.empty(
                        source.shape, dtype=source.dtype, device=source.device
                    )
                compat.set_data(tensor, blank)
                return
            self.locate(tensor)
            if source.device != tensor.device:
                raise Unsupported(
                    "it moves a tensor to another device. Move the module before the call"
                )
            self.move(tensor, self.locate(source))

    # The end of the call.

    def real_of(self, handle: Handle) -> Tensor:
        with escaped.value_keys(), NoTorchFunction():
            return escaped.real_at(handle.place, self.is_private(handle.place[0]))

    def is_private(self, storage: Storage) -> bool:
        """Whether real views can stand for the program's, with no tracer or backend to see."""
        has_views = not self.copies or storage.device.type in _DEVICES_WITH_VIEWS
        return has_views and not self.is_observed

    def outputs_alias(self, storage: Storage) -> bool:
        return not self.copies or self.is_private(storage)

    def output_at(self, place: Place) -> Tensor:
        return escaped.real_at(place, self.outputs_alias(place[0]))

    def output_of(self, handle: Handle, value: Tensor) -> Tensor:
        return value

    def writing_back(self, storage: Storage) -> Any:
        return nullcontext()

    def close(self) -> None:
        self.is_active = False
        self.externals.clear()
        self.stand_ins.clear()
        self.handles = []


_DEVICES_WITH_VIEWS = ("cpu", "cuda", "meta", "mps", "xpu")
