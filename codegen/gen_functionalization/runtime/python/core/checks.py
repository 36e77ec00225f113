"""Eager's errors for a write, which the functional form does not raise."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

import torch

from ..compat.functorch import is_in_dual_level
from ..compat.sizes import depends_on_data, guard_or_false
from .geometry import same_sizes, sizes_agree

_NAMES = {
    torch.bool: "Bool",
    torch.uint8: "Byte",
    torch.int8: "Char",
    torch.int16: "Short",
    torch.int32: "Int",
    torch.int64: "Long",
    torch.float16: "Half",
    torch.bfloat16: "BFloat16",
    torch.float32: "Float",
    torch.float64: "Double",
    torch.complex64: "ComplexFloat",
    torch.complex128: "ComplexDouble",
}


class Unsupported(NotImplementedError):
    """The pass cannot do this right. Whoever knows the operator puts its name in front."""

    def naming(self, operator: str) -> NotImplementedError:
        what = "The function" if operator == "functionalize" else operator
        return NotImplementedError(f"{what} cannot be functionalized: {self}.")


def check_write(
    target: torch.Tensor, value: torch.Tensor, dtype: str, resizes: bool = False
) -> None:
    """`dtype` is a policy of the rules. With `resizes`, the shapes may differ."""
    # A CPU scalar may go anywhere.
    if value.device != target.device and (value.dim() > 0 or not value.is_cpu):
        raise RuntimeError(
            f"Expected the written tensor to be on {value.device}, but it is on {target.device}"
        )
    if value.dtype != target.dtype:
        _check_dtype(value.dtype, target.dtype, dtype)
    if (needs_no_resize if resizes else sizes_agree)(value.shape, target.shape):
        return
    if not resizes:
        raise RuntimeError(
            f"output with shape {list(target.shape)} doesn't match the broadcast shape"
            f" {list(value.shape)}"
        )
    if guard_or_false(target.numel() != 0):
        warnings.warn(
            "An output with one or more elements was resized since it had shape"
            f" {list(target.shape)}, which does not match the required output shape"
            f" {list(value.shape)}.",
            stacklevel=2,
        )


def needs_no_resize(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """For two shapes. Where data decides, only if they are equal whatever it is."""
    if any(map(depends_on_data, (*first, *second))):
        return same_sizes(first, second)
    return first == second


def _check_dtype(result: torch.dtype, target: torch.dtype, policy: str) -> None:
    if policy == "same" or (
        policy == "truth" and target not in (torch.bool, torch.uint8)
    ):
        raise RuntimeError(
            f"Expected the written tensor to have dtype {result}, but got {target} instead"
        )
    if policy == "cast" and not torch.can_cast(result, target):
        raise RuntimeError(
            f"result type {_NAMES.get(result, result)} can't be cast to the desired"
            f" output type {_NAMES.get(target, target)}"
        )


def self_overlap_error() -> RuntimeError:
    return RuntimeError(
        "unsupported operation: more than one element of the written-to tensor refers to a"
        " single memory location. Please clone() the tensor before performing the operation."
    )


def input_overlap_error() -> RuntimeError:
    return RuntimeError(
        "unsupported operation: some elements of the input tensor and the written-to tensor"
        " refer to a single memory location. Please clone() the tensor before performing the"
        " operation."
    )


def order_dependent_error() -> Unsupported:
    return Unsupported(
        "it updates windows that overlap, so eager's result depends on the order of its"
        " loops. Write to a clone() instead"
    )


def may_have_wider_tangent(result: torch.Tensor) -> bool:
    """A complex number times a tensor with no dimensions does that, but only out of place."""
    return result.is_complex() and not result.dim() and is_in_dual_level()
