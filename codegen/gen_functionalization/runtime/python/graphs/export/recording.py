"""Trace a function under the pass, on fake tensors whose storages are its own.

The pass then has nothing to write back, and the function returns the new values itself.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.fx.traceback as fx_traceback
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx

from ...compat.dispatch import mode_stack
from ...compat.exporting import tracing_with
from ...core.geometry import geometry_of
from ...python_pass.engine.aliases import Place
from ...python_pass.engine.mode import Mode
from ..options import Options


class Recording:
    """The running pass."""

    def __init__(self) -> None:
        self._state = [m for m in mode_stack() if isinstance(m, Mode)][-1].state

    def tensor_for(self, value: Tensor, requires_grad: bool) -> Tensor:
        """Never a leaf, so that the program may write to it."""
        state = self._state
        with state.in_kernel("functionalize"):
            tensor: Tensor = state.fresh(value)
            if not requires_grad:
                return tensor
            memory = state.handle_like(value, state.locate(tensor), False)
        return _WithHistory.apply(tensor.requires_grad_(), [memory])  # type: ignore[no-untyped-call, no-any-return, unused-ignore]

    def place_of(self, tensor: Tensor) -> Place:
        with self._state.in_kernel("functionalize"):
            return self._state.locate(tensor)  # type: ignore[no-any-return]

    def value_of(self, item: Any) -> Any:
        """What stands for a tensor of the program in the graph."""
        with self._state.in_kernel("functionalize"):
            return self._state.read(item)


class _WithHistory(torch.autograd.Function):
    """No backward pass is traced. The pass only has to know which tensors have a history."""

    @staticmethod
    def forward(ctx: Any, history: Tensor, memory: list[Tensor]) -> Tensor:
        return memory[0]


def record(
    function: Callable[[Recording, Sequence[Any]], list[Any]],
    fakes: Sequence[Any],
    options: Options,
    fake_mode: Any,
) -> fx.GraphModule:
    def flat(*values: Any) -> list[Any]:
        results: list[Any] = []
        options.functionalize(lambda: results.extend(function(Recording(), values)))()
        return results

    # Tensors made in inference mode have no version, which tells how they were written.
    has_grad = torch.is_grad_enabled()
    with (
        torch.inference_mode(False),
        torch.set_grad_enabled(has_grad),
        tracing_with(fake_mode),
        fx_traceback.preserve_node_meta(),
    ):
        # Without a table, some releases record detach as an alias.
        graph: fx.GraphModule = make_fx(flat, decomposition_table={})(*fakes)
    return graph


def fake_like(value: Any) -> Tensor:
    """On a storage of its own, and without history."""
    geometry, device = geometry_of(value), value.device
    with value.fake_mode, torch.inference_mode(False), torch.no_grad():
        if not (isinstance(geometry.offset, int) and geometry.offset == 0):
            return geometry.scratch(device).detach()
        fake = torch.empty_strided(*geometry.key[:2], dtype=value.dtype, device=device)
        return geometry.with_bits(fake)
