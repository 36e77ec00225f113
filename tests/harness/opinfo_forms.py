"""The ways in which the sweep calls an OpInfo operator, as programs over tensors."""

from __future__ import annotations

import contextlib
import functools
import itertools
import random
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from .tensors import faithful_copy, is_dense, overlaps_itself, storage_id, tensors_in

WIDER = {
    torch.bool: torch.int64,
    torch.uint8: torch.int64,
    torch.int32: torch.int64,
    torch.float16: torch.float32,
    torch.bfloat16: torch.float32,
    torch.float32: torch.float64,
    torch.complex32: torch.complex64,
    torch.complex64: torch.complex128,
}
SAMPLES_DRAWN = 200
# In eager. The others call triu.
CRASH_ON_STRIDED_OUT = ("triu", "tril", "lu_unpack", "linalg.lu")


class Program(NamedTuple):
    """`around(fn)(*tensors)`, with the pass on `fn`. Run it on a faithful copy of `tensors`."""

    fn: Callable[..., Any]
    tensors: list[torch.Tensor]
    around: Callable[[Callable[..., Any]], Callable[..., Any]] = lambda fn: fn


class Sample(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@functools.cache
def operators() -> dict[str, Any]:
    """PyTorch's OpInfo entries by full name. The import takes seconds."""
    from torch.testing._internal import common_methods_invocations as database

    # Random operators reseed themselves through this; the harness seeds them instead.
    database.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)
    found = {op.full_name: op for op in database.op_db if op.supported_dtypes("cpu")}
    if torch.__version__.startswith("2.10."):  # its samples ask for a CUDA device
        del found["torch._scaled_mm_v2"]
    return found


def has_random_output(op: Any) -> bool:
    """OpInfo does not say so before 2.13."""
    return getattr(op, "has_nondeterministic_output", "empty" in op.name)


def samples_of(
    op: Any, dtype: torch.dtype | None, count: int, seed: int
) -> list[Sample]:
    """A seeded choice of samples. Without `dtype`, float32 or the next best."""
    supported = op.supported_dtypes("cpu")
    if dtype is None:
        preferred = (torch.float32, torch.int64, torch.complex64)
        choices = (*preferred, *sorted(supported, key=str))
        dtype = next(choice for choice in choices if choice in supported)
    if dtype not in supported:
        return []
    torch.manual_seed(seed)
    random.seed(seed)
    drawn = op.sample_inputs_func(op, "cpu", dtype, False)
    found = [_sample(s) for s in itertools.islice(drawn, SAMPLES_DRAWN)]
    if len(found) <= count:
        return found
    return [found[0], *random.Random(seed).sample(found[1:], count - 1)]


def error_samples_of(op: Any) -> list[Sample]:
    if op.error_inputs_func is None:
        return []
    return [_sample(error.sample_input) for error in op.error_inputs_func(op, "cpu")]


def _sample(sample: Any) -> Sample:
    return Sample((sample.input, *sample.args), sample.kwargs)


def _program(call: Callable[..., Any], args: Any, kwargs: Any) -> Program:
    leaves, spec = tree_flatten((args, kwargs))

    def fn(*tensors: torch.Tensor) -> Any:
        given = iter(tensors)
        filled = [next(given) if isinstance(x, torch.Tensor) else x for x in leaves]
        args, kwargs = tree_unflatten(filled, spec)
        return call(*args, **kwargs)

    return Program(fn, tensors_in(leaves))


def _eager_result(op: Any, sample: Sample) -> Any:
    args, kwargs = faithful_copy(tuple(sample))
    try:
        return op.op(*args, **kwargs)
    except Exception:
        return None


def _scattered(base: torch.Tensor) -> torch.Tensor:
    """A view with gaps and an offset, and with its dimensions in reverse order."""
    view = base.select(-1, 1)
    return view.permute(tuple(reversed(range(view.dim()))))


def _base_holding(tensor: torch.Tensor) -> torch.Tensor:
    base = torch.ones((*reversed(tensor.shape), 2), dtype=tensor.dtype)
    _scattered(base).copy_(tensor)
    return base


def _starts_dense(sample: Sample) -> bool:
    return isinstance(sample.args[0], torch.Tensor) and is_dense(sample.args[0])


def function(op: Any, samples: list[Sample]) -> Iterator[Program]:
    return (_program(op.op, *sample) for sample in samples)


def inplace(op: Any, samples: list[Sample]) -> Iterator[Program]:
    for sample in samples if op.inplace_variant else ():
        if _starts_dense(sample) and not overlaps_itself(sample.args[0]):
            yield _program(op.inplace_variant, *sample)


def on_view(call: Callable[..., Any], samples: list[Sample]) -> Iterator[Program]:
    def call_on_view(base: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
        return call(_scattered(base), *args, **kwargs)

    for (first, *rest), kwargs in filter(_starts_dense, samples):
        yield _program(call_on_view, (_base_holding(first), *rest), kwargs)


def inplace_on_view(op: Any, samples: list[Sample]) -> Iterator[Program]:
    return on_view(op.inplace_variant, samples if op.inplace_variant else [])


def function_on_view(op: Any, samples: list[Sample]) -> Iterator[Program]:
    return on_view(op.op, samples)


def _out_form(make_outs: Callable[[list[torch.Tensor]], list[torch.Tensor]]) -> Form:
    def form(op: Any, samples: list[Sample]) -> Iterator[Program]:
        for sample in samples if op.supports_out else ():
            result = _eager_result(op, sample)
            results = tensors_in(result)
            if results and all(map(is_dense, results)):
                outs = make_outs(results)
                out = outs[0] if isinstance(result, torch.Tensor) else tuple(outs)
                yield _program(op.op, sample.args, {**sample.kwargs, "out": out})

    return form


def _filled(like: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
    return torch.full(like.shape, 7).to(dtype or like.dtype)


def _wider(results: list[torch.Tensor]) -> list[torch.Tensor]:
    """Indices stay int64 beside a value that is widened, or every call would raise."""
    if any(result.dtype in WIDER for result in results):
        return [_filled(result, WIDER.get(result.dtype)) for result in results]
    return [
        _filled(r, torch.complex128 if r.dtype == torch.float64 else torch.float64)
        for r in results
    ]


def write_through(op: Any, samples: list[Sample]) -> Iterator[Program]:
    """Write to every output, if the operator ever returns an alias: copies must stay so."""
    for sample in samples if returns_an_alias(op, samples) else ():
        results = tensors_in(_eager_result(op, sample))
        if results and all(map(is_dense, results)):
            overlapping = [overlaps_itself(result) for result in results]
            call = functools.partial(_call_and_write, op.op, overlapping)
            yield _program(call, *sample)


def returns_an_alias(op: Any, samples: list[Sample]) -> bool:
    for sample in samples:
        args, kwargs = faithful_copy(tuple(sample))
        given = {storage_id(tensor) for tensor in tensors_in((args, kwargs))}
        with contextlib.suppress(Exception):
            if given & set(map(storage_id, tensors_in(op.op(*args, **kwargs)))):
                return True
    return False


def _call_and_write(
    call: Callable[..., Any], overlapping: list[bool], /, *args: Any, **kwargs: Any
) -> Any:
    result = call(*args, **kwargs)
    for tensor, overlaps in zip(tensors_in(result), overlapping, strict=True):
        if overlaps:
            tensor.fill_(3)  # any other write would depend on the order of elements
        elif tensor.dtype == torch.bool:
            tensor.logical_not_()
        else:
            tensor.add_(1)
    return result


def out_strided(op: Any, samples: list[Sample]) -> Iterator[Program]:
    form = _out_form(lambda results: [_scattered(_base_holding(r)) for r in results])
    return form(op, [] if op.name in CRASH_ON_STRIDED_OUT else samples)


def error_inputs(op: Any, samples: list[Sample]) -> Iterator[Program]:
    return function(op, error_samples_of(op))


Form = Callable[[Any, list[Sample]], Iterator[Program]]

FORMS: dict[str, Form] = {
    "function": function,
    "inplace": inplace,
    "inplace_on_view": inplace_on_view,
    "out": _out_form(lambda results: [_filled(r) for r in results]),
    "out_empty": _out_form(lambda results: [r.new_empty(0) for r in results]),
    "out_wider": _out_form(_wider),
    "write_through": write_through,
    "function_on_view": function_on_view,
    "out_strided": out_strided,
    "out_integer": _out_form(lambda rs: [_filled(r, torch.int64) for r in rs]),
    "error_inputs": error_inputs,
}
