"""Where the tensors under PyTorch's pass lie, for the rules on overlap.

A wrapper's value usually tells, since it is a view of its base's value. Where views are taken
as copies it does not, so there the wrapper's views are taken again, as views.
"""

from __future__ import annotations

from collections import Counter
from typing import Any

import torch
from torch import Tensor

from ..compat.autograd import owner_of
from ..compat.bindings import Overload
from ..compat.compilers import untraced
from ..compat.dispatch import DispatchMode
from ..compat.functorch import is_transformed, layers_of, transforms_cleared
from ..compat.operators import find_or_none, name_of
from ..compat.tensors import storage_key
from ..compat.wrapper import (
    base_key,
    base_value,
    from_functional_wrapper,
    is_on_lazy_device,
    last_value,
    only_mode,
    replay_views,
    share_memory,
    wrapper_in,
)
from ..core.arguments import tensors_in
from ..core.checks import Unsupported, order_dependent_error
from ..core.geometry import geometry_of, is_strided
from ..core.overlap import Locate, Region, check_regions, items_share_elements


def check_overlap(policy: str, targets: list[Any], inputs: list[Any], /) -> None:
    if not check_regions(policy, targets, inputs, _locator([targets, inputs])):
        raise order_dependent_error()


def items_overlap(targets: list[Any], inputs: list[Any], /) -> bool:
    return items_share_elements(targets, inputs, _locator([targets, inputs]))


def regions_of(tensors: list[Tensor], /) -> list[Region | None]:
    """Those that are alone on their memory get none, which spares a tracer its guards."""
    places = _places(tensors)
    counts = Counter(memory for memory, _ in places)
    return [_region(m, like) if counts[m] > 1 else None for m, like in places]


def _locator(arguments: list[Any]) -> Locate:
    tensors = tensors_in(arguments)
    places = dict(zip(map(id, tensors), _places(tensors), strict=True))
    return lambda tensor: _region(*places[id(tensor)])


def _region(memory: int, like: Tensor) -> Region | None:
    return Region(memory, geometry_of(like)) if is_strided(like) else None


def _places(tensors: list[Tensor]) -> list[tuple[int, Tensor]]:
    """For each tensor its memory, and a tensor with the geometry that it has there."""
    places = [(id(owner_of(tensor)), tensor) for tensor in tensors]
    groups: dict[int, dict[int, Tensor]] = {}
    for at, tensor in enumerate(tensors):
        if is_strided(tensor) and (wrapper := wrapper_in(tensor)) is not None:
            groups.setdefault(base_key(wrapper), {})[at] = wrapper
    for base, group in groups.items():
        for at, wrapper in group.items():
            if len(group) > 1:
                # From within a transform above it, only a call brings a wrapper up to date.
                if tensors[at] is not wrapper and is_transformed(tensors[at]):
                    tensors[at].clone()
                from_functional_wrapper(wrapper)
            value = last_value(wrapper)
            if is_on_lazy_device(value):
                places[at] = id(wrapper), wrapper
            else:
                places[at] = storage_key(layers_of(value)[-1].untyped_storage()), value
        if len({places[at][0] for at in group}) > 1:
            for at, wrapper in group.items():
                places[at] = base, _view_in_base(wrapper)
    return places


class _CopiesAsViews(DispatchMode):
    def __torch_dispatch__(
        self, func: Overload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        view = find_or_none(name_of(func).replace("_copy", ""))
        return (view if view and view.is_view else func)(*args, **(kwargs or {}))


def _view_in_base(wrapper: Tensor) -> Tensor:
    base = base_value(wrapper)
    geometry = geometry_of(base)
    with transforms_cleared(), untraced(), only_mode(_CopiesAsViews()):
        if geometry.is_concrete:
            base = torch.empty_strided(
                base.shape, base.stride(), dtype=base.dtype, device="meta"
            )
        view = replay_views(wrapper, base := layers_of(base)[-1])
    if view.shape != wrapper.shape or not share_memory(view, base):
        raise Unsupported(
            "two of its tensors have one base, and may overlap. Pass a clone() of one"
        )
    return view
