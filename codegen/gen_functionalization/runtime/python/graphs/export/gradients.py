"""An exported graph is differentiated later, as it stands, so it has to say what eager did.

PyTorch's functional graph forgets no_grad, takes a write through `detach()` for one that
autograd sees, and spells `copy_` with an operator that has no derivative. Under our pass these
come out right, for the tensors that require grad while it traces.
"""

from __future__ import annotations

import operator
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, fx

from ...compat.bindings import Overload
from ...compat.exporting import tracing_with
from ...compat.tensors import is_alias_of
from ...compat.tracing import tracer_drops_detach
from .accesses import UNSAFE_VIEWS, Accesses, Write
from .nodes import ancestors, has_tag, is_view, name_of_target, results_of, take_origin

_DETACHING = _DETACH, _RETYPE = (
    torch.ops.aten.detach.default,
    torch.ops.aten.view_copy.dtype,
)
_CUTTING = (*_DETACHING, torch.ops.aten.detach_.default, torch.ops.aten.view.dtype)


def _cuts(node: fx.Node) -> bool:
    """Whether it is an alias that autograd does not connect with its base."""
    return node.target in _CUTTING or name_of_target(node) in UNSAFE_VIEWS


def unseen_writes(source: Accesses) -> list[Write]:
    """Those that autograd does not record."""
    return [
        write
        for write in source.writes
        if write.call in source.without_grad
        or any(map(_cuts, source.views[write.target]))
    ]


def written_unsafe_views(source: Accesses) -> set[fx.Node]:
    """In the captured graph."""
    calls = (call for call in source.calls if name_of_target(call) in UNSAFE_VIEWS)
    return {source.originals[call] for call in calls if source.is_written(call)}


def _copies_inside(source: Accesses) -> list[fx.Node]:
    """The calls of `copy_` whose target is no input."""
    return [
        call
        for call, target in source.writes
        if call.target is torch.ops.aten.copy_.default
        and source.root(target).op != "placeholder"
    ]


def inputs_that_reach_a_stop(source: Accesses, state: Collection[str]) -> set[str]:
    """The user's inputs whose gradient the graph has to mind, since a later call may want it.

    Those that are written are left out, as a cache would then be traced with a history.
    """
    stops = [c for c in source.calls if c in source.without_grad or _cuts(c)]
    writes = [call for call, _ in source.writes] if stops else _copies_inside(source)
    reached = ancestors(stops + writes)
    return {
        name
        for name, node in source.inputs.items()
        if name not in state and node in reached and torch.is_grad_enabled()
        if _is_inexact(node.meta.get("val")) and not source.is_written(node)
    }


def needs_the_pass(source: Accesses, state: Collection[str]) -> bool:
    """Whether PyTorch's functional graph may have other gradients than eager."""
    if not torch.is_grad_enabled():
        return False
    graph = source.output.graph
    given = (node for name, node in source.inputs.items() if name not in state)
    tracked = _tracked(graph)
    possible = _tracked(graph, (n for n in given if _is_inexact(n.meta.get("val"))))
    lost = [*source.without_grad, *_copies_inside(source)]
    lost += [c for c in source.calls if c.target is _DETACH and tracer_drops_detach()]
    if any(possible.intersection(call.all_input_nodes) for call in lost):
        return True
    if possible and (unseen_writes(source) or written_unsafe_views(source)):
        return True
    # Out of place, any other write may save an input that is overwritten afterwards.
    return any(
        source.root(target).op == "placeholder"
        or not has_tag(call, torch.Tag.pointwise)
        for call, target in source.writes
        if call in tracked
    )


def without_gradients(op: Overload, args: Any, kwargs: Any) -> Any:
    """The arguments for a call under no_grad: all but those it writes to are detached."""
    arguments = op._schema.arguments
    kept = {a.name for a in arguments if a.is_write}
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


def _tracked(graph: fx.Graph, assumed: Iterable[fx.Node] = ()) -> set[fx.Node]:
    """The nodes that may require grad."""
    tracked = set(assumed)
    for node in graph.nodes:
        value = node.meta.get("val")
        is_cut = node.target in _DETACHING or (
            isinstance(value, Tensor) and not _is_inexact(value)
        )
        is_reached = not (is_cut or tracked.isdisjoint(node.all_input_nodes))
        if is_reached or getattr(value, "requires_grad", False):
            tracked.add(node)
    return tracked


def _is_inexact(item: Any) -> bool:
    return isinstance(item, Tensor) and (item.is_floating_point() or item.is_complex())


def detach_results(graph: fx.Graph, positions: Iterable[int], remove: str) -> None:
    """These have no history in eager, but a decomposition of batch_norm gives them one."""
    tracked, results = _tracked(graph), results_of(graph)
    for position in positions:
        node = results[position]
        # An operator with several results knows which of them have a gradient.
        if node in tracked and node.target is not operator.getitem:
            with graph.inserting_after(node):
                results[position] = (
                    graph.call_function(_DETACH, (node,))
                    if remove == "mutations"
                    else graph.call_function(_RETYPE, (node, node.meta["val"].dtype))
                )
            results[position].meta["val"] = node.meta["val"].detach()
            take_origin(results[position], node)
    graph.output_node().args = (tuple(results),)


def clone_what_is_saved(graph: fx.Graph, updates: Mapping[fx.Node, fx.Node]) -> None:
    """`updates` has the new value of each written placeholder.

    Where `mul_` or batch_norm wrote to an input, the functional form saves the old value for
    its derivative, and the write that follows the graph would spoil it.
    """
    tracked = _tracked(graph)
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
        return value.detach().requires_grad_(each in tracked)

    values = {each: example(each) for each in node.all_input_nodes}
    saved: list[Tensor] = []
    hooks = torch.autograd.graph.saved_tensors_hooks(saved.append, lambda item: item)
    with hooks, tracing_with(values[operand].fake_mode):
        args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
        node.target(*args, **kwargs)  # type: ignore[operator]
    return any(is_alias_of(tensor, values[operand]) for tensor in saved)
