"""The steps that one call of a view makes, found by running it on a tensor with no data."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ...compat.bindings import tree_leaves, tree_map
from ...compat.dispatch import no_dispatch
from ...compat.lazy_devices import misreads_views
from ...compat.sizes import symbolic_view_kernel, with_symbolic_kernels
from ...compat.tensors import is_alias_of
from ...core.checks import Unsupported
from ...core.geometry import CACHE_LIMIT, Geometry, geometry_of
from ...core.library import View
from . import bounds, opaque, xla_steps
from .steps import ALIAS, SELECT, SLICE, Step


def steps_of(
    view: View, others: tuple[Any, ...], base: Geometry, device: torch.device
) -> list[Step] | None:
    """A step for each output, or None if eager returns a copy for this geometry."""
    key: Any = (view, *others)
    if list in map(type, others):
        key = (view, *[tuple(a) if type(a) is list else a for a in others])
    if is_for_xla := misreads_views(device):
        key = (key, "xla")
    try:
        return base.views[key]  # type: ignore[no-any-return]
    except TypeError:
        key = None
    except KeyError:
        if any(isinstance(leaf, torch.Tensor) for leaf in tree_leaves(others)):
            key = None
    steps = _steps_of(view, others, base, device)
    if is_for_xla and steps:
        steps = [xla_steps.adapted(step) for step in steps]
    if key is not None and len(base.views) < CACHE_LIMIT:
        base.views[key] = steps
    return steps


def _steps_of(
    view: View, others: tuple[Any, ...], base: Geometry, device: torch.device
) -> list[Step] | None:
    if view.inverse == "none":
        raise opaque.refusal("takes a view as")
    if view.inverse == "identity":
        # Forward AD's views only work with autograd around them, and that has run.
        return [Step(ALIAS, (), base, base)]
    if base.is_concrete and not any(
        type(x) is torch.SymInt for x in tree_leaves(others)
    ):
        return _probed_steps(view, others, base, device)
    if view.name in (SELECT.name, SLICE.name) and bounds.depend_on_data(base, others):
        geometry = bounds.geometry_of_cut(base, *others)
        steps: list[Step] | None = [Step(view, others, base, geometry)]
    else:
        kernel = symbolic_view_kernel(view.name)
        with with_symbolic_kernels():
            steps = _probed_steps(view, others, base, device, kernel)
    # The strides of symbols cannot always show it.
    if not (view.may_overlap or view.layout == "strides" or base.overlaps_itself):
        for step in steps or ():
            step.geometry.overlaps_itself = False
    return steps


def _probed_steps(
    view: View,
    others: tuple[Any, ...],
    base: Geometry,
    device: torch.device,
    kernel: Any = None,
) -> list[Step] | None:
    with no_dispatch():
        try:
            metas = tree_map(_on_meta, others)
            outputs, aliases = _probe(view, base.scratch(), metas, kernel)
        except (RuntimeError, TypeError):
            # A custom view may have no Meta kernel, or read the values of an argument.
            if view.name.startswith("aten::") or not base.is_concrete:
                raise
            outputs, aliases = _probe(view, base.scratch(device), others)
    if outputs and not any(aliases):
        return None
    if not all(aliases):
        raise Unsupported(
            "only some of its outputs are views here. Give it a `decomposition` rule"
        )
    geometries = [geometry_of(output) for output in outputs]
    if view.outputs == "one":
        return [Step(view, others, base, geometries[0])]
    if view.inverse in ("select_piece", "slice_piece"):
        return _pieces(view, others, base, geometries)
    return [Step(view, others, base, each, i) for i, each in enumerate(geometries)]


def _on_meta(argument: Any) -> Any:
    return (
        geometry_of(argument).scratch()
        if isinstance(argument, torch.Tensor)
        else argument
    )


def _probe(
    view: View, base: torch.Tensor, others: Sequence[Any], kernel: Any = None
) -> tuple[list[torch.Tensor], list[bool]]:
    result = (kernel or view.op)(*others[: view.base], base, *others[view.base :])
    if view.in_place:
        result = base
    outputs = [result] if view.outputs == "one" else list(result)
    # Python's Meta kernels for aten do not all keep the storage.
    is_known = view.name.startswith("aten::")
    return outputs, [is_known or is_alias_of(out, base) for out in outputs]


def _pieces(
    view: View, others: Sequence[Any], base: Geometry, geometries: list[Geometry]
) -> list[Step]:
    """Each output as a view of its own, so that replaying one costs one operator."""
    names = [argument.name for argument in view.op.overload._schema.arguments]
    del names[view.base]
    dim = others[names.index("dim")]
    if view.inverse == "select_piece":
        return [Step(SELECT, (dim, i), base, each) for i, each in enumerate(geometries)]
    # The last piece of an even split may be longer when a graph runs.
    lengths = [x for name, x in zip(names, others, strict=True) if name != "dim"]
    is_even = len(lengths) == 1 and isinstance(lengths[0], int | torch.SymInt)
    steps, start = [], 0
    for geometry in geometries:
        is_last = is_even and len(geometries) > 1 and geometry is geometries[-1]
        end = start + (geometries[0] if is_last else geometry).size[dim]
        steps.append(Step(SLICE, (dim, start, end, 1), base, geometry))
        start = end
    return steps
