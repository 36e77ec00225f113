"""Run a captured graph so that each new node takes the metadata of the one that it came from."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import fx

from ...compat.dispatch import NoTorchFunction
from ...compat.operators import composite_kernel
from .gradients import without_gradients

_DROPOUTS = {
    getattr(torch.ops.aten, f"{kind}dropout").default
    for kind in ("", "alpha_", "feature_", "feature_alpha_")
}
# They take their graphs as they are, and not as part of the program.
_OPAQUE = ("auto_functionalized", "flex_attention", "flat_apply", "run_const_graph")


class Replay(fx.Interpreter):
    """`optional` are composites that stay whole in each call that neither aliases nor writes.

    `unsafe_views` are calls whose results need a history apart from their base's.
    `observe` is given each node of the outermost graph, with its result.
    """

    def __init__(
        self,
        module: fx.GraphModule,
        optional: frozenset[Any],
        unsafe_views: Collection[fx.Node],
        observe: Callable[[fx.Node, Any], None] = lambda node, result: None,
    ) -> None:
        super().__init__(module)
        self._optional, self._observe, self.extra_traceback = optional, observe, False
        self._unsafe_views = unsafe_views

    def run_node(self, n: fx.Node) -> Any:
        self._observe(n, result := super().run_node(n))
        return result

    def fetch_args_kwargs_from_env(self, n: fx.Node) -> Any:
        args, kwargs = super().fetch_args_kwargs_from_env(n)
        if (
            n in self._unsafe_views
            and torch.is_grad_enabled()
            and args[0].requires_grad
        ):
            args = (args[0].detach().copy_(args[0]), *args[1:])
        return args, kwargs

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if not hasattr(target, "_schema"):
            if not getattr(target, "__name__", "").startswith(_OPAQUE):
                args = [*map(self._as_function, args)]
            return target(*args, **kwargs)
        if not torch.is_grad_enabled():
            args, kwargs = without_gradients(target, args, kwargs)
        if target in _DROPOUTS and not (args[1] and args[2]):
            # Eager returns the input. The kernel that PyTorch traces returns a clone.
            return args[0]
        try:
            return target(*args, **kwargs)
        except NotImplementedError as error:
            kernel = composite_kernel(target) if target in self._optional else None
            if kernel is None or "preserve=" not in str(error):
                raise
        with NoTorchFunction():
            return kernel(*args, **kwargs)

    def _as_function(self, item: Any) -> Any:
        if not isinstance(item, fx.GraphModule):
            return item
        return lambda *args: Replay(item, self._optional, self._unsafe_views).run(*args)
