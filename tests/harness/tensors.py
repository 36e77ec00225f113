"""Copying, locating and comparing tensors."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

ERROR_FAMILIES = (IndexError, TypeError, ValueError, AssertionError, RuntimeError)


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested


def storage_id(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata if is_dense(tensor) else id(tensor)


def faithful_copy(tree: Any) -> Any:
    """Copy the tensors with their strides, offsets, conj and neg bits and aliasing."""
    storages: dict[int, torch.UntypedStorage] = {}

    def copy(tensor: torch.Tensor) -> torch.Tensor:
        if not is_dense(tensor) or tensor.is_quantized:
            return tensor.detach().clone()
        key = storage_id(tensor)
        if key not in storages:
            storages[key] = tensor.untyped_storage().clone()
        result = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        result.set_(
            storages[key], tensor.storage_offset(), tensor.shape, tensor.stride()
        )
        torch._C._set_conj(result, tensor.is_conj())
        torch._C._set_neg(result, tensor.is_neg())
        return result

    return tree_map_only(torch.Tensor, copy, tree)


def addresses(tensor: torch.Tensor) -> list[int]:
    """The offset of each element in the storage, counted in elements."""
    found = [tensor.storage_offset()]
    for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
        found = [start + i * stride for start in found for i in range(size)]
    return found


def overlaps_itself(tensor: torch.Tensor) -> bool:
    if not is_dense(tensor) or tensor.is_contiguous():
        return False
    return len(set(addresses(tensor))) < tensor.numel()


def overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    if storage_id(a) != storage_id(b):
        return False
    return not _bytes_of(a).isdisjoint(_bytes_of(b))


def _bytes_of(tensor: torch.Tensor) -> set[int]:
    width = tensor.element_size()
    return {a * width + byte for a in addresses(tensor) for byte in range(width)}


def difference(
    got: Any, want: Any, *, values: bool = True, tolerance: float = 1e-4
) -> str | None:
    """Say how two pytrees differ, if they do."""
    got, want = tree_leaves(got), tree_leaves(want)
    if len(got) != len(want):
        return f"{len(got)} values, not {len(want)}"
    for index, (a, b) in enumerate(zip(got, want, strict=True)):
        if found := _leaf_difference(a, b, values, tolerance):
            return f"{found} (number {index})"
    return None


def _leaf_difference(got: Any, want: Any, values: bool, tolerance: float) -> str | None:
    if not isinstance(want, torch.Tensor):
        same = type(got) is type(want) and (got == want or repr(got) == repr(want))
        return None if same else f"{got!r}, not {want!r}"
    if type(got) is not type(want):
        return f"a {type(got).__name__}, not a {type(want).__name__}"
    if torch._is_functional_tensor(got):
        return "a tensor that is still wrapped"
    for fact in ("dtype", "shape", "layout", "device"):
        if getattr(got, fact) != getattr(want, fact):
            return f"{fact} {getattr(got, fact)}, not {getattr(want, fact)}"
    if not values:
        return None
    got, want = _comparable(got), _comparable(want)
    if torch.equal(got, want):
        return None
    inexact = want.is_floating_point() or want.is_complex()
    if inexact and torch.allclose(got, want, tolerance, tolerance, equal_nan=True):
        return None
    return "wrong values"


def _comparable(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.detach()
    if tensor.is_quantized:
        return tensor.dequantize()
    if tensor.dtype == torch.complex32:
        tensor = tensor.to(torch.complex64)
    return tensor.to_dense().resolve_conj().resolve_neg()


def describe(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:160]}"


def error_difference(got: Exception | None, want: Exception | None) -> str | None:
    """Errors agree if an `except` clause for eager's family would catch both."""
    if want is None:
        return None if got is None else f"raises {describe(got)}"
    if got is None:
        return f"no error, where eager raises {describe(want)}"
    family = next((f for f in ERROR_FAMILIES if isinstance(want, f)), type(want))
    refused = type(got) is NotImplementedError and type(want) is not type(got)
    if refused or not isinstance(got, family):
        return f"raises {describe(got)}, where eager raises {describe(want)}"
    return None


def scaled_difference(got: list[torch.Tensor], want: list[torch.Tensor]) -> str | None:
    """Allows the rounding of a sum taken in another order, whose terms may cancel."""
    found = difference(got, want, tolerance=0)
    if not found or not found.startswith("wrong values"):
        return found
    finite = (_comparable(t).abs().nan_to_num(0, 0) for t in want if t.numel())
    largest = max(t.max().item() for t in finite)
    for index, (a, b) in enumerate(zip(got, want, strict=True)):
        if found := _leaf_difference(a, b, values=False, tolerance=0):
            return f"{found} (number {index})"
        a, b = _comparable(a), _comparable(b)
        if not torch.allclose(a, b, rtol=0, atol=1e-6 * largest, equal_nan=True):
            return f"wrong values (number {index})"
    return None
