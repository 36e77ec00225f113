"""AOTAutograd's forward or backward graph, as a compiler of the user's own is promised it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx

from ...compat.backends import (
    boxed,
    fake_mode_of,
    interpret,
    is_symbolic,
    symbolic_tracing,
)
from ...compat.dispatch import without_modes
from ...core.geometry import geometry_of, is_strided
from ...python_pass.engine.values import restrided
from ..hazards.accesses import ORIGIN
from ..options import Options

aten = torch.ops.aten
Function = Callable[..., Any]


def compile_functional(
    compiler: Function, options: Options, graph: fx.GraphModule, fakes: Sequence[Any]
) -> Function:
    """`compiler` gets real tensors, as from Dynamo, unless sizes are symbolic."""
    _tidy(graph)
    if options.remove == "mutations_and_views":
        graph = _without_views(graph, options)
    if any(map(is_symbolic, fakes)):
        return _checked(compiler(graph, fakes))
    writes = graph.graph.find_nodes(op="call_function", target=aten.copy_.default)
    written = {write.args[0] for write in writes}
    placeholders = graph.graph.find_nodes(op="placeholder")
    compiled: list[Function] = []

    def example(node: fx.Node, item: Any) -> Any:
        if not isinstance(item, Tensor):
            return item
        return item.detach().clone() if node in written else item.detach()

    def call(inputs: list[Any]) -> Any:
        if not compiled:
            with without_modes():
                function = compiler(graph, [*map(example, placeholders, inputs)])
            compiled.append(_checked(function))
        return compiled[0](inputs)

    call._boxed_call = True  # type: ignore[attr-defined]
    return call


def _checked(function: Any) -> Function:
    if not callable(function):
        raise TypeError(
            f"the compiler given to backend() returned {function!r}, not a function"
        )
    return boxed(function)


def _tidy(module: fx.GraphModule) -> None:
    """Drop the aliases that only autograd needed, and give each node a line and a module."""
    modules: dict[Any, Any] = {}
    for node in [node for node in module.graph.nodes if node.op == "call_function"]:
        meta, operands = node.meta, node.all_input_nodes
        if node.target in (aten.detach.default, aten.alias.default):
            node.replace_all_uses_with(operands[0])
            module.graph.erase_node(node)
            continue
        # A view is written back only when its base is next read.
        is_late = "scatter" in node.name and "scatter" not in str(
            meta.get("source_fn_stack")
        )
        if is_late and len(operands) > 1 and operands[1].stack_trace:
            meta.update({k: v for k, v in operands[1].meta.items() if k in ORIGIN})
        known = (each.meta.get("nn_module_stack") for each in (node, *operands))
        found = [meta.get("fwd_nn_module_stack"), *known, modules.get(node.stack_trace)]
        if stack := next(filter(None, found), None):
            meta["nn_module_stack"] = modules[node.stack_trace] = stack
    module.recompile()


def _without_views(graph: fx.GraphModule, options: Options) -> fx.GraphModule:
    """Its results keep their strides, which the other graph and the caller count on."""
    values = [node.meta["val"] for node in graph.graph.find_nodes(op="placeholder")]
    results: Any = fx.map_arg(
        graph.graph.output_node().args[0], lambda n: n.meta.get("val")
    )
    layouts = [geometry_of(each) if _is_strided(each) else None for each in results]
    wanted = [None if each is None or each.contiguous else each for each in layouts]
    pure = options._replace(decompositions=None).functionalize(interpret)

    def run(*inputs: Any) -> list[Any]:
        pairs = zip(pure(graph, inputs), wanted, strict=True)
        return [restrided(result, like) if like else result for result, like in pairs]

    mode = fake_mode_of(values)
    with torch.inference_mode(False), torch.no_grad(), symbolic_tracing(mode):
        fakes = [apart(value) if _is_strided(value) else value for value in values]
        # Without a table, some releases record detach as an alias.
        result: fx.GraphModule = make_fx(run, decomposition_table={})(*fakes)
    result.graph.eliminate_dead_code()
    result.recompile()
    return result


def _is_strided(value: Any) -> bool:
    return isinstance(value, Tensor) and is_strided(value)


def apart(fake: Any, keeps_offset: bool = True) -> Tensor:
    """A fake like this one, on a storage of its own and without history."""
    geometry = geometry_of(fake)
    with fake.fake_mode, torch.inference_mode(False), torch.no_grad():
        if not keeps_offset or (
            isinstance(geometry.offset, int) and not geometry.offset
        ):
            blank = torch.empty_strided(
                geometry.size, geometry.stride, dtype=fake.dtype, device=fake.device
            )
            return geometry.with_bits(blank)
        return geometry.scratch(fake.device).detach()
