"""Facts that no table holds, found by running an operator on fake tensors."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ...compat.dispatch import without_modes
from ...compat.fx_graphs import is_operator, quiet_fake_errors
from ...compat.sizes import statically_known_true
from ...core.arguments import is_differentiable, tensors_in
from .layouts import geometry
from .normalize import example, storage_of


def blank_like(tensor: Tensor) -> Tensor:
    """The same geometry on a storage of its own, in the fake mode that is active."""
    own = geometry(tensor)
    if not statically_known_true(own.offset == 0):
        return own.scratch(tensor.device)
    options: dict[str, Any] = {"dtype": own.dtype, "device": tensor.device}
    return own.with_bits(torch.empty_strided(own.size, own.stride, **options))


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
    if view is None and geometry(base).is_concrete:
        with without_modes():
            viewed = geometry(base).scratch(base.device)
            view = attempt(take, viewed)
    if view is None or storage_of(view) != storage_of(viewed):
        return None
    if not geometry(viewed).holds(geometry(view)):
        return None
    if viewed is base:
        return view  # type: ignore[no-any-return]
    if geometry(view).element_type != (base.dtype, False, False):
        return None
    return base.as_strided(view.shape, view.stride(), view.storage_offset())
