"""Facts that no table holds, found by running an operator on fake tensors."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ...compat.dispatch import without_modes
from ...compat.fx_graphs import is_operator, proven, quiet_fake_errors
from ...compat.tensors import set_conj, set_neg, storage_key
from ...core.arguments import is_differentiable, tensors_in
from ...core.geometry import geometry_of
from . import layouts
from .normalize import example


def blank_like(tensor: Tensor) -> Tensor:
    """The same geometry on a storage of its own, in the fake mode that is active."""
    options: dict[str, Any] = {"dtype": tensor.dtype, "device": tensor.device}
    sizes, strides, offset = tensor.shape, tensor.stride(), tensor.storage_offset()
    if proven(offset == 0):
        blank = torch.empty_strided(sizes, strides, **options)
    else:
        length = offset + (
            0 if layouts.is_empty(tensor) else layouts.extent(sizes, strides)
        )
        blank = torch.empty(length, **options).as_strided(sizes, strides, offset)
    set_conj(blank, tensor.is_conj())
    set_neg(blank, tensor.is_neg())
    return blank


def storage_of(tensor: Tensor) -> int:
    return storage_key(tensor.untyped_storage())


def attempt(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The result, or None. A fake kernel is anybody's code, and may raise anything."""
    try:
        with quiet_fake_errors():
            return function(*args, **kwargs)
    except Exception:
        return None


def _run(node: Node, operands: dict[Node, Tensor]) -> Any:
    args, kwargs = torch.fx.node.map_arg(
        (node.args, node.kwargs), lambda n: operands[n] if n in operands else example(n)
    )
    return attempt(node.target, *args, **kwargs)  # type: ignore[arg-type]


def _blank_operands(node: Node) -> dict[Node, Tensor]:
    tensors = [n for n in node.all_input_nodes if isinstance(example(n), Tensor)]
    return {n: blank_like(example(n)) for n in tensors}


def may_return_view(node: Node) -> bool:
    operands = _blank_operands(node)
    results = tensors_in(_run(node, operands))
    storages = {storage_of(tensor) for tensor in (*operands.values(), *results)}
    return not results or len(storages) < len(operands) + len(results)


def saved_for_backward(node: Node, tracked: Collection[Node]) -> set[Node]:
    """The operands that autograd keeps if those in `tracked` require grad, and maybe `node`."""
    operands = _blank_operands(node)
    everything = {node, *operands}
    if not is_operator(node.target) or node.target._schema.is_mutable:  # type: ignore[union-attr]
        return everything
    for operand in tracked:
        operands[operand].requires_grad_(is_differentiable(operands[operand]))
    saved: set[int] = set()
    hooks = torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: saved.add(storage_of(tensor)), lambda packed: packed
    )
    with torch.enable_grad(), hooks:
        results = tensors_in(_run(node, operands))
    if not results:
        return everything if tensors_in(example(node)) else set()
    kept = {
        operand for operand, blank in operands.items() if storage_of(blank) in saved
    }
    return kept | {node for result in results if storage_of(result) in saved}


def custom_view(take: Callable[[Tensor], Any], base: Tensor) -> Tensor | None:
    """What `take` gives, if it is a view within `base`. It may have no fake kernel."""
    view, viewed = attempt(take, base), base
    if view is None and layouts.is_concrete(base):
        with without_modes():
            viewed = geometry_of(base).scratch(base.device)
            view = attempt(take, viewed)
    if view is None or storage_of(view) != storage_of(viewed):
        return None
    (start, end), (first, last) = layouts.span(viewed), layouts.span(view)
    if not (proven(start <= first) and proven(last <= end)):
        return None
    if not layouts.is_dense(viewed) and not _is_among(view, viewed):
        return None
    if viewed is base:
        return view  # type: ignore[no-any-return]
    if view.dtype is not base.dtype or layouts.has_bits(view):
        return None
    return base.as_strided(view.shape, view.stride(), view.storage_offset())


def _is_among(view: Tensor, base: Tensor) -> bool:
    """Whether `view` stays out of the gaps of `base`."""
    if view.dtype is not base.dtype or not all(map(layouts.is_concrete, (view, base))):
        return False
    inner, outer = geometry_of(view), geometry_of(base)
    with without_modes():
        cells = torch.zeros(outer.offset + outer.extent, dtype=torch.bool, device="cpu")
        cells.as_strided(outer.size, outer.stride, outer.offset).fill_(True)
        return bool(cells.as_strided(inner.size, inner.stride, inner.offset).all())
