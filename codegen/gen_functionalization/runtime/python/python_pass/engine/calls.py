"""Functional operators: run on current values, with eager's strides on the results."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ... import compat
from ...core.arguments import tensors_in
from ...core.geometry import Geometry, geometry_of, same_sizes
from . import strides, values
from .externals import is_opaque
from .handle import (
    Handle,
)
from .state import State, map_items

aten = torch.ops.aten


_MAY_HOLD_TENSORS = (Tensor, list)


class Calls(State):
    def call(self, op: compat.Overload, /, *args: Any, **kwargs: Any) -> Any:
        """Run an operator that mutates nothing. Takes and returns tensors of the program."""
        if op in self.decompositions:
            result = self.decomposed(op, args, kwargs)
            if result is not NotImplemented:
                return result
        return self.run(op, args, kwargs)

    def compute(self, op: compat.Overload, /, *args: Any, **kwargs: Any) -> Any:
        """`call` for a result that only `write` will see: it returns bare values."""
        read = self.read
        if self.decompositions and op in self.decompositions:
            return read(self.call(op, *args, **kwargs))
        for name, argument in kwargs.items():
            if isinstance(argument, _MAY_HOLD_TENSORS):
                kwargs[name] = read(argument)
        return op(*[read(argument) for argument in args], **kwargs)

    def run(self, op: compat.Overload, args: Any, kwargs: Any) -> Any:
        if op.namespace == "aten":
            return self.run_aten(op, args, kwargs)
        # Nothing says how a custom kernel treats strides, so it gets eager's.
        read = self._read_restrided
        args, kwargs = [*map(read, args)], read(kwargs or {})
        with compat.with_callers_autocast(op):
            result = op(*args, **kwargs)
        return self._wrap(result, None)

    def run_aten(self, op: compat.Overload, args: Any, kwargs: Any) -> Any:
        is_contiguous = True
        operands = []
        for argument in args:
            if type(argument) is Handle:
                is_contiguous = is_contiguous and argument.place[1].geometry.contiguous
                argument = self.read(argument)
            elif isinstance(argument, _MAY_HOLD_TENSORS):
                is_contiguous = is_contiguous and self._all_contiguous(argument)
                argument = self.read(argument)
            operands.append(argument)
        call = compat.direct_call(op)
        result = call(*operands, **self.read(kwargs)) if kwargs else call(*operands)
        if is_contiguous or self._has_eagers_order(args):
            return (
                self.fresh(result)
                if type(result) is Tensor
                else self._wrap(result, None)
            )
        geometries = strides.eager_geometries(op, (args, kwargs or {}), self._geometry)
        return self._wrap(result, geometries and geometries[::-1])

    def _geometry(self, tensor: Tensor) -> Geometry:
        return (
            geometry_of(tensor)
            if is_opaque(tensor)
            else self.locate(tensor)[1].geometry
        )

    def _all_contiguous(self, argument: Any) -> bool:
        return all(
            is_opaque(t) or self._geometry(t).contiguous for t in tensors_in(argument)
        )

    def _has_eagers_order(self, args: Sequence[Any]) -> bool:
        """Whether the values' strides lead to the same result strides as eager's would."""
        nodes = [self.locate(t)[1] for t in tensors_in(args) if not is_opaque(t)]
        if all(values.has_strides(node.value, node.geometry) for node in nodes):
            return True
        return all(
            n.geometry.row_major and geometry_of(n.value).row_major for n in nodes
        )

    def _read_restrided(self, argument: Any) -> Any:
        if not isinstance(argument, Tensor):
            return map_items(self._read_restrided, argument)
        value = self.read(argument)
        return (
            value
            if is_opaque(value)
            else values.restrided(value, self._geometry(argument))
        )

    def _wrap(self, result: Any, geometries: list[Geometry] | None) -> Any:
        """`layouts` are eager's for the tensors in `result`, the first one last."""
        if not isinstance(result, Tensor):
            return map_items(lambda item: self._wrap(item, geometries), result)
        geometry = geometries.pop() if geometries else None
        fits = (
            geometry
            and geometry.dtype is result.dtype
            and same_sizes(geometry.size, result.shape)
        )
        return self.fresh(result, geometry if fits else None)

    def copy(
        self, op: compat.Overload, target: Tensor, source: Any, non_blocking: bool
    ) -> Any:
        """The value of `target` after `copy_`. `op` has no derivative or batching rule."""
        old, new = self.read(target), self.read(source)
        if not (isinstance(source, Tensor) and self.may_differentiate(target, source)):
            return op(old, new, non_blocking)
        if new.dtype is not old.dtype or new.device != old.device:
            new = aten._to_copy.default(new, dtype=old.dtype, device=old.device)
        always = aten.scalar_tensor.default(True, dtype=torch.bool, device=old.device)
        return aten.where.self(always, new, old)
