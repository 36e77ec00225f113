"""Inputs of `torch.func.functionalize` that share memory.

PyTorch wraps each input by itself, so a write to one is not seen through another. In a call
with such inputs, a mode notes which one each operator wrote to. Just before another is
used, that one takes the shared elements over.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..compat.autograd import owner_of
from ..compat.bindings import tree_leaves
from ..compat.dispatch import NoTorchFunction
from ..compat.functorch import layers_of, transforms_cleared
from ..compat.operators import overloads_of
from ..compat.wrapper import (
    base_key,
    from_functional_wrapper,
    innermost_value,
    is_on_lazy_device,
    is_wrapped_below,
    replace_value,
    share_memory,
    wrapper_in,
    write_count,
)
from ..core.arguments import tensors_in
from ..core.geometry import Geometry, geometry_of
from ..core.overlap import overlapping_tensors

Pairs = list[tuple[int, int]]


def with_shared_inputs(fn: Callable[..., Any], inputs: list[Any]) -> Any:
    """`fn`, for a call with these inputs."""
    tensors = [layers_of(x)[-1] if isinstance(x, Tensor) else None for x in inputs]
    tensors = [None if t is None or is_on_lazy_device(t) else t for t in tensors]
    pairs = list(overlapping_tensors(tensors, guards=False))

    def program(*args: Any, **kwargs: Any) -> Any:
        mode = _SharedInputs(inputs, tree_leaves((args, kwargs)), pairs)
        with mode:
            result = fn(*args, **kwargs)
        mode.finish(tensors_in(tree_leaves(result)))
        return result

    return program if pairs else fn


class _SharedInputs(TorchFunctionMode):
    """Inputs go by their positions."""

    def __init__(self, inputs: list[Any], wrappers: list[Any], pairs: Pairs) -> None:
        self._inputs, self._wrappers = inputs, wrappers
        self._overlapping: dict[int, list[int]] = {}
        for first, second in pairs:
            self._overlapping.setdefault(first, []).append(second)
            self._overlapping.setdefault(second, []).append(first)
        self._positions = {base_key(wrappers[at]): at for at in self._overlapping}
        # For each input, those whose writes it has not seen, the latest last.
        self._unseen: dict[int, dict[int, None]] = {at: {} for at in self._overlapping}

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        tensors = self._caught_up(tensors_in((args, kwargs)))
        before = {at: write_count(self._wrappers[at]) for at, _ in tensors}
        is_custom = any(op.namespace != "aten" for op in overloads_of(func))
        # A custom kernel finds the overlap by itself, but only on the caller's memory.
        is_hidden = is_custom and not all(self._is_callers(*pair) for pair in tensors)
        result = func(*args, **(kwargs or {}))
        written = [at for at in before if write_count(self._wrappers[at]) != before[at]]
        in_conflict = before if is_hidden else [] if is_custom else written
        for at in written:
            for other in self._overlapping[at]:
                if other in in_conflict:
                    raise _refusal("one operator writes to one and uses the other")
                self._unseen[other].pop(at, None)
                self._unseen[other][at] = None
        return result

    def finish(self, results: list[Tensor]) -> None:
        """PyTorch writes back each input that has changed. An alias of one sees that."""
        shared = [self._wrappers[at] for at in self._overlapping]
        copies = [
            t for at, t in self._on_inputs(results) if not self._is_callers(at, t)
        ]
        self._caught_up([*filter(write_count, shared), *copies])

    def _on_inputs(self, tensors: list[Tensor]) -> list[tuple[int, Tensor]]:
        """Each that is one of the overlapping inputs or a view of one, after its position."""
        with NoTorchFunction():
            keys = [w is not None and base_key(w) for w in map(wrapper_in, tensors)]
        pairs = zip(keys, tensors, strict=True)
        return [(self._positions[key], t) for key, t in pairs if key in self._positions]

    def _is_callers(self, at: int, tensor: Tensor) -> bool:
        return share_memory(innermost_value(tensor), self._inputs[at])

    def _caught_up(self, tensors: list[Tensor]) -> list[tuple[int, Tensor]]:
        pairs = self._on_inputs(tensors)
        for at, _ in pairs:
            for other in self._unseen[at]:
                self._take_over(at, other)
            self._unseen[at].clear()
        return pairs

    def _take_over(self, at: int, other: int) -> None:
        inputs = self._inputs[at], self._inputs[other]
        if any(map(is_wrapped_below, inputs)) or not share_memory(*inputs):
            raise _refusal("a transform or a NumPy array hides how")
        own, others = geometries = [geometry_of(tensor) for tensor in inputs]
        with transforms_cleared():
            old, new = (from_functional_wrapper(self._wrappers[i]) for i in (at, other))
            is_detached = owner_of(inputs[0]) is not owner_of(inputs[1])
            if own.element_type != others.element_type or (
                is_detached and (old.requires_grad or new.requires_grad)
            ):
                raise _refusal(
                    "they differ in dtype, or in what autograd knows of them"
                )
            start = torch.sym_min(own.offset, others.offset)
            end = torch.sym_max(*(each.offset + each.extent for each in geometries))
            mine, theirs = (_indices(each, start, old.device) for each in geometries)
            flat = old.new_zeros(end - start).index_put((mine,), old)
            replace_value(self._wrappers[at], flat.index_put((theirs,), new)[mine])


def _indices(geometry: Geometry, start: int, device: torch.device) -> Tensor:
    first = geometry.offset - start
    numbers = torch.arange(first, first + geometry.extent, device=device)
    return torch.as_strided_copy(numbers, geometry.size, geometry.stride)


def _refusal(why: str) -> NotImplementedError:
    return NotImplementedError(
        f"functionalize: the program writes to one of two inputs that share memory, and {why}."
        " Pass their base as the only input, or clone one of them."
    )
