"""Where values are laid out otherwise than eager's tensors.

Most kernels take any strides, and only their results must be given eager's. A few must get
eager's strides themselves.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from ...compat.bindings import Overload, tree_flatten, tree_leaves, tree_unflatten
from ...compat.dispatch import no_dispatch
from ...compat.operators import composite_kernel, default_kernel, has_kernel, name_of
from ...core.geometry import CACHE_LIMIT, Geometry, geometry_of
from ...core.library import signature_of

_STRIDE_TAGS = {torch.Tag.needs_exact_strides, torch.Tag.needs_fixed_stride_order}
_UNTAGGED = (
    "aten::_grouped_mm",
    "aten::_int_mm",
    "aten::_scaled_dot_product_fused_attention_overrideable",
    "aten::_scaled_dot_product_fused_attention_overrideable_backward",
)

_known: dict[Any, list[Geometry] | None] = {}


@cache
def always_matter(op: Overload) -> bool:
    """For an aten operator. One that only accelerators have takes few layouts, as a rule."""
    has_cpu_kernel = has_kernel(op, "CPU") or default_kernel(op) or composite_kernel(op)
    is_tagged = not _STRIDE_TAGS.isdisjoint(op.tags)
    return is_tagged or not has_cpu_kernel or name_of(op) in _UNTAGGED


@cache
def may_matter(op: Overload) -> bool:
    """Random numbers are drawn in the order of memory."""
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    return op.namespace == "aten" and (is_random or always_matter(op))


def draws_numbers(op: Overload, args: Any, kwargs: Any) -> bool:
    if torch.Tag.nondeterministic_seeded not in op.tags:
        return False
    names = [argument.name for argument in op._schema.arguments]
    given = zip(names, signature_of(op).flatten(tuple(args), kwargs), strict=True)
    switches = ("dropout", "dropout_p", "train", "training")
    return all(value for name, value in given if name in switches)


def eager_geometries(
    op: Overload,
    arguments: Any,
    geometry_for: Callable[[torch.Tensor], Geometry],
) -> list[Geometry] | None:
    """Layouts of the tensors that `op` returns, in order; None where Meta cannot tell."""
    leaves, spec = tree_flatten(arguments)
    leaves = [geometry_for(x) if isinstance(x, torch.Tensor) else x for x in leaves]
    key: Any = None
    if all(x.is_concrete for x in leaves if isinstance(x, Geometry)):
        key = (op, spec, *[0.0 if isinstance(x, float) else x for x in leaves])
    try:
        return _known[key]
    except TypeError:
        key = None
    except KeyError:
        pass
    geometries = _on_meta(op, leaves, spec)
    if key is not None:
        if len(_known) >= CACHE_LIMIT:
            _known.clear()
        _known[key] = geometries
    return geometries


def _on_meta(op: Overload, leaves: list[Any], spec: Any) -> list[Geometry] | None:
    def on_meta(leaf: Any) -> Any:
        if isinstance(leaf, torch.device):
            return torch.device("meta")
        if isinstance(leaf, torch.Generator):
            return None
        return leaf.scratch() if isinstance(leaf, Geometry) else leaf

    with no_dispatch():
        args, kwargs = tree_unflatten([on_meta(leaf) for leaf in leaves], spec)
        try:
            results = tree_leaves(op(*args, **kwargs))
        except Exception:
            # The real call succeeded, so this one lacks a kernel or needs data.
            return None
    return [
        geometry_of(result) for result in results if isinstance(result, torch.Tensor)
    ]
