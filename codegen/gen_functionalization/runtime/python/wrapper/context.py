"""`ctx` for the kernels that `register()` runs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..compat.bindings import Overload
from ..compat.functorch import is_functional_wrapper, is_transformed
from ..compat.operators import composite_kernel
from ..compat.wrapper import (
    below_functionalization,
    from_functional_wrapper,
    is_base_wrapper,
    is_on_lazy_device,
    to_functional_wrapper,
    under_func_functionalize,
    wrapper_in,
)
from ..core.arguments import (
    as_list,
    as_result,
    map_tensors,
    paired,
    returned_arguments,
    tensors_in,
)
from ..core.checks import Unsupported, check_write, may_have_wider_tangent
from ..core.geometry import geometry_of, is_strided, same_sizes
from ..core.library import View, signature_of
from ..core.noise import draws_noise
from .overlap import check_overlap, items_overlap, regions_of
from .storing import store


class WrapperContext:
    """Kernels take and return PyTorch's wrappers, or the tensors of a compiler's `mode`."""

    check_overlap = staticmethod(check_overlap)
    items_overlap = staticmethod(items_overlap)
    regions_of = staticmethod(regions_of)

    def __init__(self, mode: Any = None) -> None:
        self._mode = mode

    def inline(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    def compute(self, op: Overload, /, *args: Any, **kwargs: Any) -> Any:
        is_custom = op.namespace != "aten"
        args, kwargs = map_tensors(
            _read_restrided if is_custom else _read, (args, kwargs)
        )
        with below_functionalization():
            results = op(*args, **kwargs)
            if draws_noise(op, args) and _is_transformed_below(args[0]):
                return args[0] * results[1], results[1]
            return _on_device_of(args, results) if is_custom else results

    def call(self, op: Overload, /, *args: Any, **kwargs: Any) -> Any:
        if self._mode is None:
            return map_tensors(_wrap, self.compute(op, *args, **kwargs))
        with self._mode:
            return op(*args, **kwargs)

    def copy(
        self, op: Overload, target: Tensor, source: Any, non_blocking: bool
    ) -> Any:
        old, new = map_tensors(_read, (target, source))
        if not (isinstance(new, Tensor) and _is_transformed_below(old, new)):
            return self.compute(op, old, new, non_blocking)
        with below_functionalization():
            always = torch.ones((), dtype=torch.bool, device=old.device)
            return torch.where(always, new.to(old.device, old.dtype), old)

    def write(
        self, targets: Any, values: Any, dtype: str, resizes: bool = False
    ) -> None:
        pairs = list(paired(targets, values))
        for target, value in pairs:
            if not is_functional_wrapper(target):
                raise RuntimeError(
                    "mutating a non-functional tensor with a functional tensor is not"
                    " allowed. Pass the mutated tensor to the function as an argument."
                )
            check_write(target, value, dtype, resizes)
            if value.shape != target.shape and not is_base_wrapper(target):
                target.resize_(value.shape)
            is_alike = (value.dtype, value.device) == (target.dtype, target.device)
            if not is_alike or may_have_wider_tangent(value):
                with below_functionalization():
                    value = value.to(target.device, target.dtype, copy=True)
            store(target, value)
        for target, _ in pairs:
            _read(target)

    def assign(
        self, targets: Any, results: Any, dtype: str, resizes: bool = False
    ) -> None:
        if self._mode is not None:
            targets, results = map_tensors(_wrapper_in, (targets, results))
        self.write(targets, map_tensors(_read, results), dtype, resizes)

    def decompose(self, op: Overload, *values: Any) -> Any:
        composite = composite_kernel(op)
        if composite is None:
            raise Unsupported(
                "it was declared with a CompositeImplicitAutograd kernel, but has none."
                " Register one, or take that key out of its entry and generate again"
            )
        args, kwargs = signature_of(op).split(values)
        results = as_list(op, composite(*args, **kwargs))
        for index, at in enumerate(returned_arguments(op._schema)):
            # Given a wrapper, some kernels return a new tensor and leave `out` alone.
            if at is not None and isinstance(values[at], Tensor):
                if results[index] is not values[at]:
                    self.assign(values[at], results[index], "cast", resizes=True)
                results[index] = values[at]
        return as_result(results)

    def view(self, record: View, *values: Any) -> Any:
        raise Unsupported(
            "Python cannot teach PyTorch's pass a new view. Either give it a"
            " `decomposition` rule that says it in PyTorch's views, or compile the C++"
            " with `gen-functionalization build` and load that library"
        )

    view_in_place = view

    def builtin(self, name: str, op: Overload, /, *args: Any) -> Any:
        raise Unsupported("it acts on storage, which is up to PyTorch's own kernel")

    def refuse(self, message: str) -> Any:
        raise NotImplementedError(message)


def _wrapper_in(tensor: Tensor) -> Tensor:
    wrapper = wrapper_in(tensor)
    return tensor if wrapper is None else wrapper


def _read(tensor: Tensor) -> Tensor:
    is_wrapper = is_functional_wrapper(tensor)
    return from_functional_wrapper(tensor) if is_wrapper else tensor


def _read_restrided(tensor: Tensor) -> Tensor:
    """Nothing says how a custom kernel treats strides, so it gets the wrapper's."""
    value = _read(tensor)
    if value is tensor or not is_strided(value):
        return value
    if is_on_lazy_device(value) or same_sizes(value.stride(), tensor.stride()):
        return value
    if geometry_of(tensor).may_overlap_itself:
        return value
    with below_functionalization():
        blank = value.new_empty_strided(tensor.shape, tensor.stride())
        return blank.slice_scatter(value)


def _wrap(value: Tensor) -> Tensor:
    is_wrapper = is_functional_wrapper(value)
    return value if is_wrapper else to_functional_wrapper(value)


def _on_device_of(args: Any, results: Any) -> Any:
    """The CPU fallback of a lazy backend leaves a list of results on the CPU."""
    lazy = [t.device for t in tensors_in(args) if is_on_lazy_device(t)]
    return map_tensors(lambda t: t.to(lazy[0]), results) if lazy else results


def _is_transformed_below(*values: Tensor) -> bool:
    """Under a compiler or on a lazy device, autograd has run already."""
    return under_func_functionalize() and any(
        value.requires_grad or is_transformed(value) for value in values
    )
