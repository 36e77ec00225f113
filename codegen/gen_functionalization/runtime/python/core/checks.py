"""Eager's errors for a write, which the functional form does not raise."""

from __future__ import annotations

import warnings
from typing import Any

import torch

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
        return NotImplementedError(f"{operator} cannot be functionalized: {self}.")


def check_dtype(result: torch.dtype, target: torch.dtype, policy: str) -> None:
    """For dtypes that differ. `policy` is "same", "cast" or "any"."""
    if policy == "same":
        raise RuntimeError(
            f"Expected the written tensor to have dtype {result}, but got {target} instead"
        )
    if policy == "cast" and not torch.can_cast(result, target):
        raise RuntimeError(
            f"result type {_NAMES.get(result, result)} can't be cast to the desired"
            f" output type {_NAMES.get(target, target)}"
        )


def check_device(result: torch.Tensor, target: torch.Tensor) -> None:
    """For devices that differ. A CPU scalar may go anywhere."""
    if result.dim() > 0 or result.device.type != "cpu":
        raise RuntimeError(
            f"Expected the written tensor to be on {result.device}, but it is on {target.device}"
        )


def broadcast_error(result: Any, target: Any) -> RuntimeError:
    return RuntimeError(
        f"output with shape {list(target)} doesn't match the broadcast shape {list(result)}"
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


def warn_resized(result: Any, target: Any) -> None:
    warnings.warn(
        f"An output with one or more elements was resized since it had shape {list(target)},"
        f" which does not match the required output shape {list(result)}.",
        stacklevel=2,
    )
