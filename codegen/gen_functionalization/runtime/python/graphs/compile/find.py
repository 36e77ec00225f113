"""`find_hazards`: the backend's analysis, for a program that is then only run in eager."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, fx

from ...compat.backends import (
    copy_source,
    forgetting_compiles,
    inner_tensors,
    module_like,
    named_backend,
)
from ...compat.bindings import tree_leaves
from ...compat.tensors import set_data
from ...core.arguments import tensors_in
from ...core.geometry import is_strided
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
    """Afterwards the arguments, and the tensors that its graphs wrote, are as they were."""
    hazards: list[Hazard] = []
    # Each tensor, where it lay, and its values.
    originals: dict[int, tuple[Tensor, Tensor, Tensor]] = {}

    def remember(tensors: Any) -> None:
        for tensor in (t for each in tensors_in(tensors) for t in inner_tensors(each)):
            if id(tensor) not in originals and is_strided(tensor):
                originals[id(tensor)] = tensor, tensor.data, tensor.detach().clone()

    def backend(graph: fx.GraphModule, examples: Sequence[Any]) -> Any:
        note_frame()
        findings = look(graph, examples, libraries)
        inputs = [*examples, *findings.replay.attributes]
        found = [*findings.hazards, *Inputs(findings, inputs, False).hazards]
        if not found and needs_watching(findings.replay):
            found = _under_inductor(graph, examples)
        hazards.extend(found)

        def run(*arguments: Any) -> Any:
            inputs = [*arguments, *findings.replay.attributes]
            remember([inputs[slot] for slot in findings.written if slot < len(inputs)])
            # A history cannot be put back, so another tensor on that memory takes the write.
            for slot in findings.rewritten.intersection(range(len(arguments))):
                inputs[slot] = with_history(inputs[slot].data, inputs[slot])
            return graph(*inputs[: len(arguments)])

        return run

    remember(tree_leaves((args, kwargs)))
    try:
        with forgetting_compiles() as note_frame, torch.random.fork_rng(devices=[]):
            torch.compile(fn, backend=backend, dynamic=False)(*args, **kwargs)
    finally:
        for tensor, place, values in reversed(originals.values()):
            set_data(tensor, place)
            _restore(place, values)
    return list(dict.fromkeys(hazards))


def _restore(place: Tensor, values: Tensor) -> None:
    """Of a dimension that is expanded, the first index has all."""
    first = tuple(slice(None) if stride else slice(1) for stride in place.stride())
    with torch.inference_mode(place.is_inference()):
        place[first].copy_(values[first])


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
