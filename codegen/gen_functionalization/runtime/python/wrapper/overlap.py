"""Where the tensors under PyTorch's pass lie, for the rules on overlap.

A wrapper's value usually tells, since it is a view of its base's value. Where views are taken
as copies it does not, so there the wrapper's views are taken again, as views.
"""

from __future__ import annotations

from itertools import chain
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
from ..core.geometry import Geometry, geometry_of, is_strided
from ..core.overlap import Locate, Region, check_regions, items_share_elements


def check_overlap(policy: str, targets: list[Any], inputs: list[Any], /) -> None:
    if not check_regions(policy, targets, inputs, _locator([targets, inputs])):
        raise order_dependent_error()


def items_overlap(targets: list[Any], inputs: list[Any], /) -> bool:
    return items_share_elements(targets, inputs, _locator([targets, inputs]))


def regions_of(tensors: list[Tensor], /) -> list[Region | None]:
    wrappers = [wrapper_in(t) if is_strided(t) else None for t in tensors]
    groups: dict[int, list[tuple[int, Tensor]]] = {}
    for at, wrapper in enumerate(wrappers):
        if wrapper is not None:
            groups.setdefault(base_key(wrapper), []).append((at, wrapper))
    shared = {base: group for base, group in groups.items() if len(group) > 1}
    for at, wrapper in chain(*shared.values()):
        # From within a transform above it, only a call can bring a wrapper up to date.
        if tensors[at] is not wrapper and is_transformed(tensors[at]):
            tensors[at].clone()
        from_functional_wrapper(wrapper)
    regions = [*map(_region_of, tensors, wrappers)]
    for base, group in shared.items():
        if len({getattr(regions[at], "memory", None) for at, _ in group}) > 1:
            for at, wrapper in group:
                regions[at] = Region(base, _geometry_in_base(wrapper))
    return regions


def _locator(arguments: list[Any]) -> Locate:
    tensors = tensors_in(arguments)
    regions = dict(zip(map(id, tensors), regions_of(tensors), strict=True))
    return lambda tensor: regions[id(tensor)]


def _region_of(tensor: Tensor, wrapper: Tensor | None) -> Region | None:
    if not is_strided(tensor):
        return None
    if wrapper is None:
        return Region(id(owner_of(tensor)), geometry_of(tensor))
    if is_on_lazy_device(wrapper):
        return Region(id(wrapper), geometry_of(tensor))
    value = last_value(wrapper)
    memory = storage_key(layers_of(value)[-1].untyped_storage())
    return Region(memory, geometry_of(value))


class _CopiesAsViews(DispatchMode):
    def __torch_dispatch__(
        self, func: Overload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        view = find_or_none(name_of(func).replace("_copy", ""))
        return (view if view and view.is_view else func)(*args, **(kwargs or {}))


def _geometry_in_base(wrapper: Tensor) -> Geometry:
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
    return geometry_of(view)
