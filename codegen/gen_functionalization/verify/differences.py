"""How two outcomes of a call differ, beyond what rounding explains."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

# A call's results and its tensor arguments afterwards, by the words that name them.
Outcome = dict[str, Any]


def difference(got: Outcome, wanted: Outcome) -> str | None:
    for label, value in wanted.items():
        if how := _of_values(got.get(label), value):
            return f"{label} {how}"
    return None


def _of_values(got: Any, wanted: Any) -> str | None:
    if isinstance(got, Tensor) and isinstance(wanted, Tensor):
        return _of_tensors(got, wanted)
    if isinstance(got, list | tuple) and isinstance(wanted, list | tuple):
        if len(got) != len(wanted):
            return f"has {len(got)} items, and in eager {len(wanted)}"
        return next(filter(None, map(_of_values, got, wanted)), None)
    if isinstance(got, float) and isinstance(wanted, float):
        if math.isclose(got, wanted, rel_tol=1e-5) or repr(got) == repr(wanted):
            return None
    elif type(got) is type(wanted) and (
        type(got) not in (bool, int, str) or got == wanted
    ):
        return None
    return f"is {_brief(got)}, and in eager {_brief(wanted)}"


def _of_tensors(got: Tensor, wanted: Tensor) -> str | None:
    if (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
        return f"is {_brief(got)}, and in eager {_brief(wanted)}"
    got, wanted = _numbers(got), _numbers(wanted)
    is_close = got == wanted
    if wanted.is_floating_point():
        # Another kernel may sum in another order, so the largest errors follow the typical size.
        tolerance = torch.finfo(wanted.dtype).eps ** (2 / 3)
        got, wanted = got.double(), wanted.double()
        typical = (
            wanted[wanted.isfinite() & (wanted != 0)].abs().median().nan_to_num().item()
        )
        is_close = torch.isclose(got, wanted, tolerance, tolerance * typical, True)
    if is_close.all():
        return None
    at = int((~is_close).flatten().byte().argmax())
    ours, theirs = got.flatten()[at].item(), wanted.flatten()[at].item()
    return f"has {ours:.7g} at element {at}, where eager has {theirs:.7g}"


def _numbers(tensor: Tensor) -> Tensor:
    if tensor.is_quantized:
        return tensor.dequantize()
    tensor = tensor.to_dense()
    if tensor.is_complex():
        return torch.view_as_real(tensor.resolve_conj())
    # Few kernels know the narrow floats and the wide unsigned integers.
    if tensor.dtype.itemsize == 1 and tensor.dtype not in (torch.int8, torch.bool):
        return tensor.view(torch.uint8)
    return tensor


def _brief(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"a {value.dtype} tensor of shape {list(value.shape)}"
    return repr(value)[:80]
