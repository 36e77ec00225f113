"""Hand a graph to the compiler that the user chose, by way of PyTorch's AOTAutograd."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx

from ...compat.backends import (
    add_inductor_pass,
    boxed,
    fake_mode_of,
    interpret,
    is_symbolic,
    named_backend,
    over_aot_autograd,
    symbolic_tracing,
)
from ...compat.dispatch import without_modes
from ...core.geometry import geometry_of, is_strided
from ...custom_ops.registration import fingerprint
from ...python_pass.engine.values import restrided
from ..hazards import Hazard, inductor
from ..options import Options

Function = Callable[..., Any]

_log = logging.getLogger("gen_functionalization")


def report(hazards: Iterable[Hazard]) -> None:
    for hazard in hazards:
        _log.info("Mended: %s", hazard)


class Compiler(NamedTuple):
    """`settings` are the `mode` and `options` that torch.compile was given."""

    chosen: str | Function
    settings: dict[str, Any]
    options: Options
    keep_input_mutations: bool

    @property
    def is_inductor(self) -> bool:
        return self.chosen == "inductor"

    @property
    def is_pytorchs(self) -> bool:
        """Whether it takes Dynamo's graph, and runs AOTAutograd by itself."""
        names = "inductor", "aot_", "cudagraphs"
        return isinstance(self.chosen, str) and self.chosen.startswith(names)

    def cache_key(self) -> str | None:
        """Stands for our code. The user's decompositions have none."""
        libraries, _, decompositions, preserve = self.options
        if decompositions:
            return None
        return repr([*map(fingerprint, libraries), *map(str, preserve or ())])

    def reset(self) -> None:
        is_named = isinstance(self.chosen, str)
        getattr(self._function() if is_named else self.chosen, "reset", lambda: None)()

    def __call__(
        self, graph: fx.GraphModule, examples: Sequence[Any], is_watched: bool
    ) -> Function:
        function = self._function()
        if self.is_inductor and is_watched:
            key = f"{self.cache_key()} {inductor.LARGE_BYTES}"
            watch(function, report, self._reinplace, key)
        if not self.is_pytorchs:
            each_graph = functools.partial(self._compile_functional, function)
            function = over_aot_autograd(each_graph, self.keep_input_mutations)
        return function(graph, examples)  # type: ignore[no-any-return]

    def _function(self) -> Any:
        if isinstance(self.chosen, str):
            return named_backend(self.chosen, **self.settings)
        return functools.partial(self.chosen, **self.settings)

    def _reinplace(self, graph: fx.Graph) -> None:
        from ..reinplace import reinplace

        reinplace(graph, self.options.libraries, ())

    def _compile_functional(
        self, function: Function, graph: fx.GraphModule, fakes: Sequence[Any]
    ) -> Function:
        """The user's function gets real tensors, as from Dynamo, unless sizes are symbolic."""
        for node in graph.graph.nodes:
            if "fwd_nn_module_stack" in node.meta:
                node.meta.setdefault(
                    "nn_module_stack", node.meta["fwd_nn_module_stack"]
                )
        if self.options.remove == "mutations_and_views":
            graph = _without_views(graph, self.options)
        if any(map(is_symbolic, fakes)):
            return _checked(function(graph, fakes))
        written = {
            node.args[0]
            for node in graph.graph.nodes
            if node.target is torch.ops.aten.copy_.default
        }
        placeholders = graph.graph.find_nodes(op="placeholder")
        compiled: list[Function] = []

        def example(node: fx.Node, item: Any) -> Any:
            if not isinstance(item, Tensor):
                return item
            return item.detach().clone() if node in written else item.detach()

        def call(inputs: list[Any]) -> Any:
            if not compiled:
                examples = [*map(example, placeholders, inputs)]
                with without_modes():
                    compiled.append(_checked(function(graph, examples)))
                del examples
            return compiled[0](inputs)

        call._boxed_call = True  # type: ignore[attr-defined]
        return call


def _checked(function: Any) -> Function:
    if not callable(function):
        raise TypeError(
            f"the compiler given to backend() returned {function!r}, not a function"
        )
    return boxed(function)


def watch(
    backend: Any,
    found: Callable[[list[Hazard]], None],
    reinplace: Callable[[fx.Graph], None],
    key: str | None,
) -> None:
    """Give Inductor the passes that mend its own hazards. They tell `found` of each."""

    def after_folding(graph: fx.Graph) -> None:
        found(list(inductor.keep_results_apart(graph)))

    def before_reinplacing(graph: fx.Graph) -> None:
        from ..reinplace.inductor import concerns_a_loop

        hazards = list(inductor.Writes(graph).guard())
        copies = list(inductor.Writes(graph).copies())
        found([*hazards, *copies])
        if copies or concerns_a_loop(graph):
            reinplace(graph)

    add_inductor_pass(backend, "joint_custom_pre_pass", inductor.note_results, key)
    add_inductor_pass(backend, "joint_custom_post_pass", after_folding, key)
    add_inductor_pass(backend, "post_grad_custom_post_pass", before_reinplacing, key)


def _without_views(graph: fx.GraphModule, options: Options) -> fx.GraphModule:
    """Its results keep their strides, which the other graph and the caller count on."""
    values = [node.meta["val"] for node in graph.graph.find_nodes(op="placeholder")]
    wanted: Any = fx.map_arg(
        graph.graph.output_node().args[0], lambda n: n.meta.get("val")
    )
    pure = options._replace(decompositions=None).functionalize(interpret)

    def run(*inputs: Any) -> list[Any]:
        return [
            restrided(result, geometry_of(like)) if _is_strided(like) else result
            for result, like in zip(pure(graph, inputs), wanted, strict=True)
        ]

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
