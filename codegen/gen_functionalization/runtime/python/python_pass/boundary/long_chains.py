"""Keep autograd's record of a long chain of views short.

For a tensor subclass, each view holds its own copy of all the calls that led to it. For a
plain tensor it holds one `as_strided`, and here a handle gets the same.
"""

from __future__ import annotations

from typing import Any

from ...compat.bindings import Overload
from ...compat.dispatch import DispatchMode, mode_pushed
from ...compat.functorch import has_tangent, transforms_depth
from ...compat.tensors import base_of
from ...core.geometry import geometry_of
from ..engine.handle import Handle
from ..engine.state import PassState


def shortened(state: PassState, result: Any) -> Any:
    """`result`, or the same view taken straight from its base."""
    view, state.deep_view = state.deep_view, None
    if view is None or result is not view or transforms_depth():
        return result
    base = base_of(view)
    # A gradient may be asked for at any link of the chain.
    if base is None or view.requires_grad or has_tangent(view):
        return result
    geometry, whole = view.place[1].geometry, geometry_of(base)
    if geometry.element_type != whole.element_type or not whole.is_concrete:
        return result
    with mode_pushed(_Answer(state, view)):
        return base.as_strided(*geometry.key[:3])


class _Answer(DispatchMode):
    """Only autograd sees the call."""

    def __init__(self, state: PassState, view: Handle) -> None:
        super().__init__()
        self._state, self._view = state, view

    def __torch_dispatch__(
        self, func: Overload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        with self._state.in_kernel("a view"):
            handle = self._state.handle_like(self._view, self._view.place)
        handle.cut = self._view.cut
        return handle
