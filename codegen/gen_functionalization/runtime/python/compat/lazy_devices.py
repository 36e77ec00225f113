"""Lazy devices, whose tensors have no memory, and what torch_xla 2.9 gets wrong."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch

# Any other backend may rely on the pass to keep views and mutations away.
DEVICES_WITH_VIEWS = ("cpu", "cuda", "meta", "mps", "xpu")


def is_lazy_device(device: torch.device) -> bool:
    return device.type in ("lazy", "xla")


def misreads_views(device: torch.device) -> bool:
    """XLA's as_strided, as_strided_scatter and diagonal can address the wrong elements."""
    return device.type == "xla"


def device_decompositions() -> dict[Any, Callable[..., Any]]:
    """For calls that a loaded backend refuses, although eager takes them."""
    if "torch_xla" not in sys.modules:
        return {}
    scans = torch.ops.aten.cumsum.default, torch.ops.aten.cumprod.default
    return dict.fromkeys(scans, _scan_of_nothing)


def _scan_of_nothing(tensor: torch.Tensor, dim: int, dtype: Any = None) -> Any:
    if tensor.device.type != "xla" or (tensor.dim() and tensor.numel()):
        return NotImplemented
    like = torch.empty_like(tensor, device="meta").cumsum(dim, dtype=dtype)
    return tensor.to(like.dtype, copy=True)
