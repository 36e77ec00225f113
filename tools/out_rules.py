"""Find the out= forms that eager does not run as "call the functional form and store it"."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from harness.aten_calls import operator
from harness.recorded_calls import Call
from harness.tensors import difference, faithful_copy, storage_id, tensors_in

from .mutation_calls import (
    functional_results,
    mutations,
    outs_of,
    retyped,
    seeded,
    with_outs,
    working_calls,
)
from .rule_files import Rule, RuleFile

# An input dtype, a wider `out`, and a tolerance that tells their roundings apart.
WIDENINGS = (
    (torch.float16, torch.float32, 1e-6),
    (torch.float32, torch.float64, 1e-12),
)


def candidates() -> list[str]:
    """Without those whose values are uninitialised memory."""
    return [n for n in mutations() if outs_of(operator(n)) and "empty" not in n]


def derive(name: str) -> Rule | None:
    calls = [call for call in working_calls(name, 4) if _first_out(name, call).numel()]
    if not calls:
        return None
    if _reads_out(name, calls):
        return {"derive": True}
    shape_taker = _shape_taker(name, calls)
    rule = {
        "takes_dtype": _dtype_taker(name, calls),
        "takes_shape": shape_taker,
    }
    if not shape_taker:
        rule["stores"] = _stores(name, calls)
        rule["resizes"] = None if _resizes(name, calls) else False
    return {key: value for key, value in rule.items() if value is not None} or None


def _first_out(name: str, call: Call) -> Tensor:
    return tensors_in(call[outs_of(operator(name))[0]])[0]


def _changing_outs(name: str, call: Call, change: Callable[[Tensor], Tensor]) -> Call:
    outs = {key: call[key] for key in outs_of(operator(name))}
    return call | tree_map_only(Tensor, change, outs)


def _left_by_eager(name: str, call: Call) -> Tensor | None:
    call = faithful_copy(call)
    try:
        seeded(operator(name), call)
    except Exception:
        return None
    return _first_out(name, call)


def _result(name: str, call: Call) -> Tensor | None:
    """What the functional form has for the first `out`."""
    mutation, first = mutations()[name], outs_of(operator(name))[0]
    (index,) = (write.result for write in mutation.writes if write.argument == first)
    try:
        return tensors_in(functional_results(mutation, call, False)[index])[0]
    except Exception:
        return None


def _gives(got: Tensor | None, want: Tensor, tolerance: float = 1e-6) -> bool:
    return got is not None and not difference(
        got.to(want.dtype), want, tolerance=tolerance
    )


def _reads_out(name: str, calls: list[Call]) -> bool:
    """Whether eager adds the result to what `out` held."""
    for call in calls:
        result = _result(name, call)
        left = _left_by_eager(name, _changing_outs(name, call, torch.ones_like))
        if left is None or not left.is_floating_point():
            return False
        if _gives(result, left) or not _gives(result, left - 1, 1e-4):
            return False
    return True


def _stores(name: str, calls: list[Call]) -> str | None:
    if any(_returns_an_input(name, call) for call in _in_other_dtypes(calls)):
        return "clone"
    if mutations()[name].writes[0].stores:
        return None
    if any(_keeps_shape(name, call) for call in calls):
        return "reshaped"
    layouts = [pair for call in calls for pair in _are_contiguous(name, call)]
    if all(eagers for eagers, _ in layouts) and not all(ours for _, ours in layouts):
        return "contiguous"
    return None


def _in_other_dtypes(calls: list[Call]) -> Iterator[Call]:
    for call in calls:
        first = tensors_in(call)[0].dtype
        for dtype in {first, torch.float32, torch.int64, torch.complex64}:
            yield retyped(call, first, dtype)


def _returns_an_input(name: str, call: Call) -> bool:
    inputs = {k: v for k, v in call.items() if k not in outs_of(operator(name))}
    inputs = faithful_copy(inputs)
    with contextlib.suppress(Exception):
        results = tensors_in(operator(mutations()[name].functional.name)(**inputs))
        given = set(map(storage_id, tensors_in(inputs)))
        return any(storage_id(r) in given and r.numel() for r in results)
    return False


def _keeps_shape(name: str, call: Call) -> bool:
    padded = _changing_outs(name, call, lambda out: out.new_zeros(1, *out.shape, 1))
    left, result = _left_by_eager(name, padded), _result(name, call)
    if left is None or result is None or left.shape != _first_out(name, padded).shape:
        return False
    return _gives(result.flatten(), left.flatten())


def _are_contiguous(name: str, call: Call) -> Iterator[tuple[bool, bool]]:
    """Eager's resized `out`, and the functional result, for inputs in three layouts."""

    def transposed(tensor: Tensor) -> Tensor:
        return tensor.mT.contiguous().mT if tensor.dim() > 1 else tensor

    def channels_last(tensor: Tensor) -> Tensor:
        return (
            tensor.movedim(1, -1).contiguous().movedim(-1, 1)
            if tensor.dim() > 2
            else tensor
        )

    for laid_out in (Tensor.contiguous, transposed, channels_last):
        other = _changing_outs(
            name, tree_map_only(Tensor, laid_out, call), lambda out: out.new_empty(0)
        )
        left, result = _left_by_eager(name, other), _result(name, other)
        if left is not None and result is not None and left.shape == result.shape:
            yield left.is_contiguous(), result.is_contiguous()


def _resizes(name: str, calls: list[Call]) -> bool:
    for call in calls:
        left = _left_by_eager(
            name, _changing_outs(name, call, lambda t: t.new_empty(0))
        )
        if left is not None and left.numel():
            return True
    return False


def _inputs_of_type(name: str, *types: str) -> list[str]:
    arguments = operator(name)._schema.arguments
    return [a.name for a in arguments if str(a.real_type) in types and not a.alias_info]


def _shape_taker(name: str, calls: list[Call]) -> str | None:
    larger = [
        _changing_outs(name, c, lambda t: t.new_zeros(2, *t.shape)) for c in calls
    ]

    def explains(argument: str, call: Call) -> bool:
        shape, left = _first_out(name, call).shape, _left_by_eager(name, call)
        if left is None or left.shape != shape or call[argument].shape != shape[1:]:
            return False
        return _gives(
            _result(name, call | {argument: call[argument].expand(shape)}), left
        )

    tensors = _inputs_of_type(name, "Tensor")[:1]
    return next((a for a in tensors if all(explains(a, call) for call in larger)), None)


def _dtype_taker(name: str, calls: list[Call]) -> str | None:
    """The argument that, with the dtype of a wider `out`, best gives eager's values."""
    if _inputs_of_type(name, "Optional[ScalarType]") == ["dtype"]:
        return None  # the rule `dtype: argument` is for these
    probes = _widened(name, calls)

    def misses(argument: str | None) -> int:
        count = 0
        for call, left, tolerance in probes:
            given = call.get(argument)
            taken: Any = (
                given.to(left.dtype) if isinstance(given, Tensor) else left.dtype
            )
            count += not _gives(
                _result(name, call | {argument: taken}), left, tolerance
            )
        return count

    arguments = _inputs_of_type(name, "Optional[ScalarType]")
    arguments += _inputs_of_type(name, "Tensor")[:1]
    return min([None, *arguments], key=misses) if misses(None) else None


def _widened(name: str, calls: list[Call]) -> list[tuple[Call, Tensor, float]]:
    """Calls with the first widening that eager accepts, what it leaves, the tolerance."""
    first, probes = outs_of(operator(name))[0], []
    for narrow, wide, tolerance in WIDENINGS:
        for call in calls:
            with contextlib.suppress(Exception):
                own = next(t.dtype for t in tensors_in(call) if t.is_floating_point())
                is_float8 = own.itemsize == 1
                other = with_outs(
                    name, call if is_float8 else retyped(call, own, narrow)
                )
                if other[first].is_floating_point():
                    other[first] = other[first].to(wide)
                    if (left := _left_by_eager(name, other)) is not None:
                        probes.append((other, left, tolerance))
        if probes:
            break
    return probes


FILE = RuleFile(
    ("derive", "resizes", "stores", "takes_dtype", "takes_shape"),
    "aten_outs.yaml",
    "The out= forms that do more than store the result of their functional form.",
    candidates,
    derive,
)
