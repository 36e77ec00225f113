"""The strides that eager gives a result, where the values below are laid out otherwise."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from .. import torch_private as private
from ..layout import CACHE_LIMIT, Layout, layout_of

_known: dict[Any, list[Layout] | None] = {}


def eager_layouts(
    op: private.Overload, arguments: Any, layout_for: Callable[[torch.Tensor], Layout]
) -> list[Layout] | None:
    """Layouts of the tensors that `op` returns, in order; None where Meta cannot tell."""
    leaves, spec = private.tree_flatten(arguments)
    leaves = [layout_for(x) if isinstance(x, torch.Tensor) else x for x in leaves]
    key: Any = None
    if all(x.is_concrete for x in leaves if isinstance(x, Layout)):
        key = (op, spec, *[0.0 if isinstance(x, float) else x for x in leaves])
    try:
        return _known[key]
    except TypeError:
        key = None
    except KeyError:
        pass
    layouts = _on_meta(op, leaves, spec)
    if key is not None:
        if len(_known) >= CACHE_LIMIT:
            _known.clear()
        _known[key] = layouts
    return layouts


def _on_meta(op: private.Overload, leaves: list[Any], spec: Any) -> list[Layout] | None:
    def on_meta(leaf: Any) -> Any:
        if isinstance(leaf, torch.device):
            return torch.device("meta")
        if isinstance(leaf, torch.Generator):
            return None
        return leaf.scratch() if isinstance(leaf, Layout) else leaf

    with private.silently():
        args, kwargs = private.tree_unflatten([on_meta(leaf) for leaf in leaves], spec)
        try:
            results = private.tree_leaves(op(*args, **kwargs))
        except Exception:
            # The real call succeeded, so this one lacks a kernel or needs data.
            return None
    return [layout_of(result) for result in results if isinstance(result, torch.Tensor)]
