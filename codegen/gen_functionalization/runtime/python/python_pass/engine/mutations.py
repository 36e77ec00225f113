"""Mutations: eager's checks, and the write of a functional result."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ... import compat
from ...core.arguments import tensors_in
from ...core.checks import (
    Unsupported,
    broadcast_error,
    check_device,
    check_dtype,
    warn_resized,
)
from . import overlap, storage_kernels, values
from .calls import Calls
from .externals import is_opaque
from .handle import (
    Handle,
)

aten = torch.ops.aten


class Mutations(Calls):
    # Set by `check_overlap` for the `write` that follows, so that eager's own errors come first.
    _is_defined = True

    def check_overlap(self, policy: str, targets: list[Any], inputs: list[Any]) -> None:
        self._is_defined = True
        if len(targets) == 1 and isinstance(targets[0], Tensor):
            storage, node = self.locate(targets[0])
            # Eager returns at once from a copy onto itself.
            if node.geometry.overlaps_itself and not (
                policy == "copy" and any(source is targets[0] for source in inputs)
            ):
                self._is_defined &= overlap.check_target(policy, node.geometry)
            is_one = len(inputs) == 1 and type(inputs[0]) is Handle
            for source in inputs if is_one else tensors_in(inputs):
                if type(source) is Handle or not is_opaque(source):
                    other_storage, other = self.locate(source)
                    if other_storage is storage:
                        overlap.check_input(policy, node.geometry, other.geometry)
            return
        written = [self.locate(target) for target in tensors_in(targets)]
        for _, node in written:
            if node.geometry.overlaps_itself:
                self._is_defined &= overlap.check_target(policy, node.geometry)
        places = [
            *written,
            *(self.locate(t) for t in tensors_in(inputs) if not is_opaque(t)),
        ]
        for first, second in overlap.overlapping_pairs(places):
            if second < len(written):
                raise Unsupported(
                    "two of the tensors that it writes to overlap. Give each its own memory"
                )
            if first < len(written):
                overlap.check_input(
                    policy, places[first][1].geometry, places[second][1].geometry
                )

    def items_overlap(self, targets: list[Any], inputs: list[Any]) -> bool:
        """Whether one index of some lists writes what another index reads or writes."""
        if len(targets[0]) < 2:
            return False
        items = [
            (
                position < len(targets),
                index if isinstance(argument, list) else None,
                tensor,
            )
            for position, argument in enumerate([*targets, *inputs])
            for index, tensor in enumerate(tensors_in(argument))
        ]
        pairs = overlap.overlapping_pairs([self.locate(item[2]) for item in items])
        return any(items[i][0] and items[i][1] != items[j][1] for i, j in pairs)

    def write(self, target: Any, value: Any, dtype: str) -> None:
        """Make `value` the contents of `target`. `dtype` is the policy if theirs differ."""
        if not isinstance(target, Tensor):
            for pair in _paired(target, value):
                self.write(*pair, dtype)
            return
        storage, node = self.locate(target)
        geometry = node.geometry
        if value.shape != geometry.size:
            raise broadcast_error(value.shape, geometry.size)
        if value.device != storage.device:
            check_device(value, target)
            value = aten._to_copy.default(value, device=storage.device)
        if value.dtype is not geometry.dtype:
            check_dtype(value.dtype, geometry.dtype, dtype)
            value = aten._to_copy.default(value, dtype=geometry.dtype)
        if not self._is_defined:
            self._is_defined = True
            raise Unsupported(
                "it updates windows that overlap, so eager's result depends on the order of its"
                " loops. Write to a clone() instead"
            )
        self.store(target, storage, node, values.conformed(value, geometry))

    def assign(
        self, target: Any, result: Any, dtype: str, resizes: bool = False
    ) -> None:
        """`write` for a result of `call`. With `resizes`, the target takes its shape."""
        if not isinstance(target, Tensor) or result is None:
            for pair in _paired(target, result):
                self.assign(*pair, dtype, resizes)
            return
        value = self.read(result)
        if resizes and value.shape != target.shape:
            if value.dtype is not target.dtype:
                check_dtype(value.dtype, target.dtype, dtype)
            if compat.surely(target.numel() != 0):
                warn_resized(value.shape, target.shape)
            storage_kernels.resize_for(self, target, self._geometry(result))
        self.write(target, value, dtype)


def _paired(targets: Any, results: Any) -> list[tuple[Any, Any]]:
    """The items of a list argument with their results. An absent tensor has none."""
    if targets is None or results is None:
        return []
    if len(targets) != len(results):
        raise RuntimeError(
            f"Expected {len(results)} tensors to write to, got {len(targets)}"
        )
    return list(zip(targets, results, strict=True))
