"""An exported graph is differentiated later, as it stands, so it has to say what eager did."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, fx

from .. import compat
from .tidying import ancestors, is_view


def without_gradients(op: compat.Overload, args: Any, kwargs: Any) -> Any:
    """The arguments for a call under no_grad: all but those it writes to are detached."""
    arguments = op._schema.arguments
    kept = {a.name for a in arguments if a.alias_info and a.alias_info.is_write}
    pairs = zip(arguments, args, strict=False)
    return (
        [value if a.name in kept else _detached(value) for a, value in pairs],
        {k: value if k in kept else _detached(value) for k, value in kwargs.items()},
    )


def _detached(argument: Any) -> Any:
    if isinstance(argument, (list, tuple)):
        return [*map(_detached, argument)]
    is_tracked = isinstance(argument, Tensor) and argument.requires_grad
    return argument.detach() if is_tracked else argument


def clone_what_is_saved(graph: fx.Graph, updates: Mapping[fx.Node, fx.Node]) -> None:
    """`updates` has the new value of each written placeholder.

    Where `mul_` or batch_norm wrote to an input, the functional form saves the old value for
    its derivative, and the write that follows the graph would spoil it.
    """
    tracked: set[fx.Node] = set()
    for node in graph.nodes:
        is_leaf = getattr(node.meta.get("val"), "requires_grad", False)
        if is_leaf or not tracked.isdisjoint(node.all_input_nodes):
            tracked.add(node)
    for placeholder, update in updates.items():
        aliases = [placeholder]
        for alias in aliases:
            aliases += [u for u in alias.users if getattr(u.target, "is_view", False)]
        saving = [
            (alias, user)
            for alias in aliases
            for user in alias.users
            if user in tracked and not is_view(user) and _saves(user, alias, tracked)
        ]
        writers = ancestors([update]) if saving else set()
        for alias, user in saving:
            if user in writers:
                with graph.inserting_before(user):
                    clone = graph.call_function(torch.ops.aten.clone.default, (alias,))
                clone.meta.update(user.meta, val=alias.meta["val"].detach().clone())
                user.replace_input_with(alias, clone)


def _saves(node: fx.Node, operand: fx.Node, tracked: set[fx.Node]) -> bool:
    if not hasattr(node.target, "_schema"):
        return False

    def example(each: fx.Node) -> Any:
        value = each.meta.get("val")
        if not isinstance(value, Tensor):
            return value
        is_inexact = value.is_floating_point() or value.is_complex()
        return value.detach().requires_grad_(is_inexact and each in tracked)

    values = {each: example(each) for each in node.all_input_nodes}
    saved: list[Tensor] = []
    hooks = torch.autograd.graph.saved_tensors_hooks(saved.append, lambda item: item)
    with hooks, values[operand].fake_mode, compat.python_dispatcher():
        args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
        node.target(*args, **kwargs)  # type: ignore[operator]
    return any(compat.is_alias_of(tensor, values[operand]) for tensor in saved)
