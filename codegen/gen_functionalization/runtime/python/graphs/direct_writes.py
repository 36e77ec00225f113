"""Respell the writes to parts of a large input, so that Inductor does not copy the rest.

Inductor fuses a chain of scatters into kernels over the whole tensor, but it does an
`index_put` on the input itself in place. `reinplace` finds which elements each write
reaches, and the pass traces its graph again with one `index_put` for each.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from ..compat.fx_graphs import is_operator
from ..compat.sizes import example_of, surely
from ..core.geometry import Geometry, geometry_of
from ..core.library import signature_of
from ..python_pass.engine.aliases import Storage
from . import tidying
from .options import Options
from .reinplace.analysis import rewrite
from .reinplace.normalize import copy_of
from .reinplace.table import table_for
from .tracing import Recording, Replay, fake_like, trace

aten = torch.ops.aten

# In elements. To copy fewer costs less than a kernel for each write.
LARGE = 1 << 16


def with_direct_writes(
    module: fx.GraphModule, written: dict[int, int], options: Options, fake_mode: Any
) -> fx.GraphModule:
    """An equal functional graph. `written` maps results to the inputs that they replace."""
    values = _examples(module)
    large = [i for i in written.values() if _is_large(geometry_of(values[i]))]
    scatters = table_for(tuple(options.libraries)).scatters
    names = map(tidying.name_of_target, module.graph.nodes)
    if not large or scatters.keys().isdisjoint(names):
        return module
    try:
        return _retraced(module, written, large, options, fake_mode)
    except Exception as error:
        # The graph that we have is right, so this is no reason to fail.
        warnings.warn(
            "functionalize: Inductor may copy a large input on each call, since the writes"
            f" to it could not be put in place: {error}",
            stacklevel=2,
        )
        return module


def _retraced(
    module: fx.GraphModule,
    written: dict[int, int],
    large: list[int],
    options: Options,
    fake_mode: Any,
) -> fx.GraphModule:
    table = table_for(tuple(options.libraries))
    rewritten = rewrite(module, _writing_back(module.graph, written), table, {}, False)
    # Dynamo does not guard on offsets.
    if any(each.offset is not None for each in rewritten.inputs.values()):
        return module
    in_place = fx.GraphModule(module, rewritten.graph)

    def run(recording: Recording, fakes: Sequence[Any]) -> list[Any]:
        inputs = [
            recording.tensor_for(f) if isinstance(f, Tensor) else f for f in fakes
        ]
        results = _Replay(in_place, recording, [inputs[i] for i in large]).run(*inputs)
        return [recording.value_of(result, restrided=True) for result in results]

    options = for_program(options._replace(remove="mutations"), in_place)
    fakes = [fake_like(value, fake_mode) for value in _examples(module)]
    result = trace(run, fakes, options, fake_mode)
    tidying.remove_aliases(result.graph, options.libraries)
    tidying.remove_dead_nodes(result)
    return result


def _examples(module: fx.GraphModule) -> list[Any]:
    return [node.meta["val"] for node in module.graph.find_nodes(op="placeholder")]


def _count(geometry: Geometry) -> int:
    return math.prod(example_of(size, LARGE) for size in geometry.size)


def _is_large(geometry: Geometry) -> bool:
    return geometry.dense and _count(geometry) >= LARGE


def _writing_back(functional: fx.Graph, written: dict[int, int]) -> fx.Graph:
    graph = copy_of(functional)
    inputs, results = graph.find_nodes(op="placeholder"), tidying.results_of(graph)
    for position, slot in written.items():
        arguments = inputs[slot], results[position]
        with graph.inserting_before(graph.output_node()):
            results[position] = graph.call_function(aten.copy_.default, arguments)
        results[position].meta["val"] = inputs[slot].meta["val"]
    graph.output_node().args = (tuple(results),)
    return graph


class _Replay(Replay):
    def __init__(
        self, module: fx.GraphModule, recording: Recording, bases: list[Tensor]
    ) -> None:
        super().__init__(module, recording)
        self._bases: dict[Storage, Tensor] = {recording.storage_of(b): b for b in bases}

    def get_attr(self, target: Any, args: Any, kwargs: Any) -> Any:
        value = super().get_attr(target, args, kwargs)
        return aten.lift_fresh(value) if isinstance(value, Tensor) else value

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is aten.lift_fresh_copy.default:
            return args[0].clone()
        view = args[0] if args and is_operator(target) else None
        is_dense = isinstance(view, Tensor) and view.layout is torch.strided
        base = self._bases.get(self.recording.storage_of(args[0])) if is_dense else None
        if base is not None and target is aten.clone.default:
            return target(_kept_copy(args[0]), **kwargs)
        if base is not None and _writes_first_alone(target):
            values = signature_of(target).flatten(args, kwargs)
            if self._write(base, target, *values):
                return view
        return super().call_function(target, args, kwargs)

    def _write(self, base: Tensor, op: Any, view: Tensor, *others: Any) -> bool:
        """False for a write that is best left as it is."""
        whole, part = map(self.recording.geometry_of, (base, view))
        if view is base or part.key[3:] != whole.key[3:]:
            return False
        accumulate = False
        if op is aten.index_put_.default and not any(map(_is_mask, others[0])):
            indices, values, accumulate = others
            positions = aten.index(_positions(part, whole, base.device), indices)
        elif op is aten.index_copy_.default and view.dim() == others[2].dim() > 0:
            dim, index, values = others
            positions = _positions(part, whole, base.device).index_select(dim, index)
        elif 2 * _count(part) <= _count(whole):
            positions, values = _positions(part, whole, base.device), view.clone()
            positional, keywords = signature_of(op).split([values, *others])
            op(*positional, **keywords)
        else:
            return False
        coordinates = [
            positions * 0 if surely(size == 1) else positions // stride % size
            for size, stride in zip(whole.size, whole.stride, strict=True)
        ]
        aten.index_put_(base, coordinates, _kept_copy(values), accumulate)
        return True


def _writes_first_alone(op: Any) -> bool:
    """To its elements, and not in an order that its strides decide."""
    first, *others = (argument.is_write for argument in op._schema.arguments)
    tags = torch.Tag.inplace_view, torch.Tag.nondeterministic_seeded
    is_plain = op.namespace == "aten" and not any(tag in op.tags for tag in tags)
    return bool(is_plain and first and not any(others))


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _positions(part: Geometry, whole: Geometry, device: torch.device) -> Tensor:
    """How far from the first element of `whole` each element of `part` lies."""
    positions = torch.zeros((), dtype=torch.int64, device=device)
    for size, stride in zip(part.size, part.stride, strict=True):
        positions = positions[..., None] + torch.arange(size, device=device) * stride
    return positions + (part.offset - whole.offset)  # type: ignore[no-any-return]


def _kept_copy(tensor: Tensor) -> Tensor:
    """Inductor drops a clone, and would then read the input while it writes to it."""
    return tensor.flip([])
