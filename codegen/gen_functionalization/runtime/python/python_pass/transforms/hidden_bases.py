"""The bases of a traced program's inputs, which autograd knows and the tracer does not.

After a write, autograd finds a view again by taking it from its base once more. It wants
only the history. A graph that saw the base would hold it as a constant, and write to that.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...compat.dispatch import no_dispatch
from ...compat.tensors import base_of, is_view
from ...core.arguments import map_tensors, tensors_in
from ...core.geometry import geometry_of
from ...core.library import View
from ..engine.aliases import Storage
from ..engine.nodes import Node
from ..engine.state import PassState


class HiddenBases(TorchFunctionMode):
    """A base stays hidden until the program itself names it."""

    def __init__(self, inputs: list[Tensor]) -> None:
        bases = [base_of(tensor) for tensor in inputs if is_view(tensor)]
        self.by_id = {id(base): base for base in bases}
        self._name(inputs)

    def _name(self, arguments: Any) -> None:
        for tensor in tensors_in(arguments):
            self.by_id.pop(id(tensor), None)

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        self._name([args, kwargs])
        return func(*args, **(kwargs or {}))

    def view(self, state: PassState, record: View, args: tuple[Any, ...]) -> Any:
        """The view's metadata alone. The next view in the chain comes here too."""
        base = args[record.base]
        with no_dispatch():
            views = record.op(*map_tensors(lambda t: geometry_of(t).scratch(), args))

        def without_data(view: Tensor) -> Tensor:
            node = Node(geometry_of(view), None)
            place = Storage(state, base.device, [node]), node
            handle = state.handle_like(base, place, shares=False)
            self.by_id[id(handle)] = handle
            return handle

        return map_tensors(without_data, views)
