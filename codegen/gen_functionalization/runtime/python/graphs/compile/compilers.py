"""Hand a graph to the compiler that the user chose, by way of PyTorch's AOTAutograd."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from torch import fx

from ...compat.backends import (
    add_inductor_pass,
    named_backend,
    over_aot_autograd,
)
from ...custom_ops.registration import fingerprint
from ..hazards import Hazard, inductor
from ..options import Options
from .functional import compile_functional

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
            each_graph = functools.partial(compile_functional, function, self.options)
            function = over_aot_autograd(each_graph, self.keep_input_mutations)
        return function(graph, examples)  # type: ignore[no-any-return]

    def _function(self) -> Any:
        if isinstance(self.chosen, str):
            return named_backend(self.chosen, **self.settings)
        return functools.partial(self.chosen, **self.settings)

    def _reinplace(self, graph: fx.Graph) -> None:
        from ..reinplace import reinplace

        reinplace(graph, self.options.libraries, ())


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
        from ..reinplace.inductor import concerns_control_flow

        hazards, copies = list(inductor.guard(graph)), list(inductor.copies(graph))
        found([*hazards, *copies])
        if copies or concerns_control_flow(graph):
            reinplace(graph)

    add_inductor_pass(backend, "joint_custom_pre_pass", inductor.note_results, key)
    add_inductor_pass(backend, "joint_custom_post_pass", after_folding, key)
    add_inductor_pass(backend, "post_grad_custom_post_pass", before_reinplacing, key)
