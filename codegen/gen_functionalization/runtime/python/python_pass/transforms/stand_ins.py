"""Under a transform, the program's captured tensors are replaced as it uses them."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from ... import compat
from ..boundary.containers import holds_no_tensors
from ..boundary.host import DETACH_IN_PLACE
from ..boundary.running import RunningPass
from ..engine.handle import Handle
from .cuts import Cut

_REQUIRES_GRAD = vars(Tensor.__base__)["requires_grad"].__get__
_OF_THE_REAL_TENSOR = {
    vars(Tensor.__base__)[name].__get__ for name in ("grad", "grad_fn", "is_leaf")
}


class StandIns(TorchFunctionMode):
    """Swaps captured tensors for handles: functorch's wrappers cannot reach the dispatcher."""

    def __init__(self, state: RunningPass) -> None:
        self._state = state

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in _OF_THE_REAL_TENSOR:
            return func(*args)
        args, kwargs = compat.tree_map(
            self._stand_in, (args, kwargs or {}), is_leaf=holds_no_tensors
        )
        if func in DETACH_IN_PLACE and type(args[0]) is Handle:
            args[0].cut = Cut(True, args[0].place[1])
        if func == _REQUIRES_GRAD and type(args[0]) is Handle and not func(*args):
            with self._state.in_kernel("requires_grad"):
                return self._state.read(args[0]).requires_grad
        return func(*args, **kwargs)

    def _stand_in(self, argument: Any) -> Any:
        state = self._state
        if isinstance(argument, slice):
            return slice(
                *map(self._stand_in, (argument.start, argument.stop, argument.step))
            )
        if not isinstance(argument, Tensor):
            return argument
        innermost = compat.layers_of(argument)[-1]
        # Those of a pass inside the program are not captured either.
        owner = innermost.place[0].owner if type(innermost) is Handle else None
        if owner is not None and owner.is_active and owner.serial >= state.serial:
            return argument
        known = state.externals.by_id.get(id(argument))
        if known is not None and known.handle is not None:
            return known.handle
        if compat.could_be_active_wrapper(argument):
            raise NotImplementedError(
                "functionalize: between two functorch transforms, a captured tensor cannot be"
                " told from one of the inner transform. Pass it as an argument."
            )
        with state.in_kernel("functionalize"):
            return state.stand_in(argument)
