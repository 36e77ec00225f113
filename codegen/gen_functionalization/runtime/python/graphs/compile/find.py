"""`find_hazards`: the backend's analysis, for a program that is then only run in eager."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, fx

from ...compat.backends import (
    copy_source,
    forgetting_compiles,
    module_like,
    named_backend,
)
from ...compat.bindings import tree_map
from ...core.geometry import geometry_of, is_strided
from ...core.library import Library
from ..hazards import Hazard, look
from ..hazards.inputs import Inputs
from ..hazards.screening import needs_watching
from .compilers import watch
from .epilogue import with_history


class _Seen(BaseException):
    """Ends a compile before any code is generated."""


def find_hazards(
    fn: Callable[..., Any], args: Any, kwargs: Any, libraries: Sequence[Library]
) -> list[Hazard]:
    """The program runs on copies of its arguments. What else its graphs write is put back."""
    hazards: list[Hazard] = []
    originals: dict[int, tuple[Tensor, Tensor]] = {}

    def backend(graph: fx.GraphModule, examples: Sequence[Any]) -> Any:
        note_frame()
        findings = look(graph, examples, libraries)
        found = [*findings.hazards, *Inputs(findings, examples, False).hazards]
        if not found and needs_watching(findings.replay):
            found = _under_inductor(graph, examples)
        hazards.extend(found)
        nodes = findings.replay.inputs
        attributes = [
            attrgetter(str(n.target))(graph) for n in nodes if n.op == "get_attr"
        ]

        def run(*inputs: Any) -> Any:
            for tensor in map([*inputs, *attributes].__getitem__, findings.written):
                if (
                    id(tensor) not in originals
                    and not geometry_of(tensor).overlaps_itself
                ):
                    originals[id(tensor)] = tensor.data, tensor.detach().clone()
            return graph(*inputs)

        return run

    args, kwargs = _copied((args, kwargs))
    try:
        with forgetting_compiles() as note_frame, torch.random.fork_rng(devices=[]):
            torch.compile(fn, backend=backend, dynamic=False)(*args, **kwargs)
    finally:
        for tensor, values in reversed(originals.values()):
            tensor.copy_(values)
    return list(dict.fromkeys(hazards))


def _under_inductor(module: fx.GraphModule, examples: Sequence[Any]) -> list[Hazard]:
    graph = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    graph.output(graph.graph_copy(module.graph, copies))
    for node in module.graph.find_nodes(op="placeholder"):
        copy_source(copies[node], node)
    found: list[Hazard] = []

    def stop(graph: fx.Graph) -> None:
        raise _Seen

    inductor = named_backend("inductor")
    watch(inductor, found.extend, stop, None)
    with suppress(_Seen):
        inductor(module_like(module, graph), examples)
    return found


def _copied(arguments: Any) -> Any:
    """With the same aliases among them."""
    storages: dict[Any, Any] = {}
    copies: dict[int, Tensor] = {}

    def copy(item: Any) -> Any:
        if type(item) not in (Tensor, torch.nn.Parameter) or not is_strided(item):
            return item
        if id(item) not in copies:
            storage = item.untyped_storage()
            if storage not in storages:
                storages[storage] = storage.clone()
            geometry = geometry_of(item)
            tensor = item.new_empty(0).set_(
                storages[storage], geometry.offset, *geometry.key[:2]
            )
            tensor = geometry.with_bits(tensor).requires_grad_(item.requires_grad)
            copies[id(item)] = (
                tensor if item.is_leaf else with_history(tensor.detach(), tensor)
            )
        return copies[id(item)]

    return tree_map(copy, arguments)
