"""The strides that eager gives a result, where the values below are laid out otherwise."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ...compat.bindings import Overload, tree_flatten, tree_leaves, tree_unflatten
from ...compat.dispatch import no_dispatch
from ...core.geometry import CACHE_LIMIT, Geometry, geometry_of

_known: dict[Any, list[Geometry] | None] = {}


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
