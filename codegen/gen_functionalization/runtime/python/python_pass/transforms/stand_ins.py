"""Under a transform, the program's captured tensors are replaced as it uses them."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...compat.bindings import tree_map
from ...compat.functorch import could_be_active_wrapper, layers_of
from ..boundary.containers import holds_no_tensors
from ..boundary.host import DETACH_IN_PLACE
from ..boundary.running import RunningPass
from ..engine.handle import Handle
from .cuts import Cut

_REQUIRES_GRAD = vars(Tensor.__base__)["requires_grad"].__get__
_OF_THE_VALUE = {_REQUIRES_GRAD, Tensor.register_hook}
_OF_THE_REAL_TENSOR = {
    vars(Tensor.__base__)[name].__get__ for name in ("grad", "grad_fn", "is_leaf")
}


def _has_left(tensor: Tensor) -> bool:
    """A pass inside the program asks about its own handles as it ends."""
    return type(tensor) is Handle and not tensor.place[0].owner.is_active


class StandIns(TorchFunctionMode):
    """Swaps captured tensors for handles: functorch's wrappers cannot reach the dispatcher."""

    def __init__(self, state: RunningPass) -> None:
        self._state = state

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in _OF_THE_REAL_TENSOR or (func == _REQUIRES_GRAD and _has_left(*args)):
            return func(*args)
        args, kwargs = tree_map(
            self._stand_in, (args, kwargs or {}), is_leaf=holds_no_tensors
        )
        if func in DETACH_IN_PLACE and type(args[0]) is Handle:
            self._detach_in_place(args[0])
        if func in _OF_THE_VALUE and self._is_ours(args[0]):
            return self._on_value(func, *args, **kwargs)
        return func(*args, **kwargs)

    def _detach_in_place(self, handle: Handle) -> None:
        owner: Any = handle.place[0].owner
        if self._state.serial == owner.serial:
            owner.detach_in_place(handle)
        else:
            handle.cut = Cut(True, handle.place[1])

    def _is_ours(self, tensor: Tensor) -> bool:
        is_own = type(tensor) is Handle and tensor.place[0].owner is self._state
        return is_own and not tensor.requires_grad

    def _on_value(self, func: Any, handle: Handle, *args: Any, **kwargs: Any) -> Any:
        """Autograd runs below, perhaps below several passes."""
        value: Any = handle
        with ExitStack() as stack:
            while type(value) is Handle and not value.requires_grad:
                storage, node = value.place
                owner: Any = storage.owner
                stack.enter_context(owner.in_kernel("requires_grad"))
                value = owner.read(value)
                if func is Tensor.register_hook:
                    # Views with values from before the last write would bypass the hook.
                    node.stamp += 1
                    storage.generation += 1
            return func(value, *args, **kwargs)

    def _stand_in(self, argument: Any) -> Any:
        state = self._state
        if isinstance(argument, slice):
            return slice(
                *map(self._stand_in, (argument.start, argument.stop, argument.step))
            )
        if not isinstance(argument, Tensor):
            return argument
        innermost = layers_of(argument)[-1]
        # Those of a pass inside the program are not captured either.
        owner = innermost.place[0].owner if type(innermost) is Handle else None
        if owner is not None and owner.is_active and owner.serial >= state.serial:
            return argument
        known = state.externals.by_id.get(id(argument))
        if known is not None and known.handle is not None:
            return known.handle
        if could_be_active_wrapper(argument):
            raise NotImplementedError(
                "functionalize: between two functorch transforms, a captured tensor cannot be"
                " told from one of the inner transform. Pass it as an argument."
            )
        with state.in_kernel("functionalize"):
            return state.stand_in(argument)
