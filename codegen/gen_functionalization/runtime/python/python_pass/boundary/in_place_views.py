"""In-place views on handles that autograd knows as views, or as the base of views.

For a tensor subclass, autograd finds a view again by replaying the calls that made it, and an
in-place view is never among them. So the view is taken out of place, and the Python object
is moved over to the result.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ...compat.dispatch import NoTorchFunction, no_dispatch, running_passes
from ...compat.functorch import forward_ad_is_on, has_tangent
from ...compat.operators import overloads_of
from ...compat.tensors import (
    base_of,
    is_alias_of,
    is_default_view,
    is_solitary,
    is_view,
    swap_contents,
)
from ...core.geometry import geometry_of
from ..engine.handle import Handle

_NAMES = (
    "as_strided",
    "squeeze",
    "swapaxes",
    "swapdims",
    "t",
    "transpose",
    "unsqueeze",
)


def _out_of_place_forms() -> dict[Any, Any]:
    forms = {}
    for name in _NAMES:
        method = getattr(Tensor, name)
        packet = getattr(torch.ops.aten, f"{name}_")
        forms[getattr(Tensor, f"{name}_")] = method
        for op in (packet, *overloads_of(packet)):
            forms[op] = getattr(torch.ops.aten, name)
    return forms


OUT_OF_PLACE = _out_of_place_forms()


def apply(func: Any, args: Any, kwargs: Any) -> Any:
    handle = args[0] if args else None
    if type(handle) is not Handle or not _needs_moving(handle):
        return func(*args, **kwargs)
    if (handle.is_conj() or handle.is_neg()) and not _acts_as_a_view(
        func, args, kwargs
    ):
        return func(*args, **kwargs)
    # Eager finds a view again by its strides, whichever mode changed those.
    with torch.enable_grad():
        view = OUT_OF_PLACE[func](*args, **kwargs)
    handle.was_a_base = handle.was_a_base or not is_view(handle)
    swap_contents(handle, view)
    handle.place, view.place = view.place, handle.place
    if handle.external is not None:
        handle.external.place, handle.external.replay = handle.place, None
    return handle


def has_nothing_to_detach(tensor: Tensor) -> bool:
    """For a base that `apply` has made a view, whose `detach_()` autograd would refuse."""
    is_moved = type(tensor) is Handle and tensor.was_a_base
    return is_moved and not (tensor.requires_grad or has_tangent(tensor))


def _needs_moving(handle: Handle) -> bool:
    owner = handle.place[0].owner
    if not (owner.is_active and owner.has_autograd_above):
        return False
    # To a pass inside its own, it is an outside tensor that changes when that call ends.
    passes = running_passes()
    if passes and passes[-1] is not owner:
        return False
    if not torch.is_grad_enabled():
        is_tracked = not torch.is_inference_mode_enabled() and forward_ad_is_on()
        return is_tracked and is_default_view(handle)
    # Eager has its own way with a leaf.
    is_parameter = handle.requires_grad and handle.is_leaf
    return not (is_parameter or is_solitary(handle))


def _acts_as_a_view(func: Any, args: Any, kwargs: Any) -> bool:
    """On a conj or neg bit, eager runs some of them on a copy, and the tensor stays as it is."""
    with no_dispatch(), NoTorchFunction():
        scratch = geometry_of(args[0]).scratch()
        view = OUT_OF_PLACE[func](scratch, *args[1:], **kwargs)
        try:
            func(scratch, *args[1:], **kwargs)
        except RuntimeError:
            return False
    return geometry_of(scratch).same_as(geometry_of(view))


def window(func: Any, args: Any, kwargs: Any) -> Any:
    """`as_strided`. Replayed from its argument, it would lose the gradient of what lies outside."""
    view, given = func(*args, **kwargs), args[0] if args else kwargs["input"]
    if type(view) is not Handle or not is_default_view(view):
        return view
    base, inner, outer = base_of(view), geometry_of(view), geometry_of(given)
    owner: Any = view.place[0].owner
    # A tracer would take a base that the program has not named for a constant.
    if not (
        owner.is_eager or type(base) is Handle or id(base) in owner.externals.by_id
    ):
        return view
    is_alike = geometry_of(base).element_type == inner.element_type
    # After set_, a view keeps a base that it has left.
    if base is given or not (is_alike and is_alias_of(base, view)):
        return view
    with NoTorchFunction():
        is_inside = outer.holds(inner)
    return view if is_inside else base.as_strided(*inner.key[:3])
