"""OpInfo's gradient checks for in-place and view operators, applied to a view.

PyTorch holds eager's derivatives to finite differences, so the sweep compares with eager's:
of first order, and of second order and forward mode where OpInfo says that they exist.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.autograd import forward_ad

from .opinfo_forms import (
    Form,
    Program,
    Sample,
    inplace_on_view,
    on_view,
    returns_an_alias,
)
from .tensors import faithful_copy, is_dense, overlaps_itself, tensors_in

Function = Callable[..., Any]


def _is_inexact(tensor: torch.Tensor) -> bool:
    return is_dense(tensor) and (tensor.is_floating_point() or tensor.is_complex())


def _direction(like: torch.Tensor) -> torch.Tensor:
    """The same on each run, and it leaves the program's random stream alone."""
    generator = torch.Generator().manual_seed(like.numel())
    return torch.randn(like.shape, dtype=like.dtype, generator=generator)


def _pulled_back(
    results: list[torch.Tensor], leaves: list[torch.Tensor], again: bool
) -> list[torch.Tensor]:
    total = sum((t * t * _direction(t)).sum().real for t in results if t.requires_grad)
    options = {"create_graph": again, "materialize_grads": True}
    return list(torch.autograd.grad(total, leaves, **options))


def _backward(fn: Function, count: int, order: int, *tensors: torch.Tensor) -> Any:
    """With respect to the first `count` arguments that can have a gradient."""
    leaves = [t.requires_grad_() for t in tensors if _is_inexact(t)][:count]
    for tensor in tensors:
        tensor.requires_grad_(any(tensor is leaf for leaf in leaves))
    inputs = [t.clone() if t.requires_grad else t for t in tensors]
    found = [_pulled_back(tensors_in((fn(*inputs), inputs)), leaves, order > 1)]
    if order > 1:
        found.append(_pulled_back(found[0], leaves, False))
    return found


def _forward(fn: Function, *tensors: torch.Tensor) -> Any:
    with forward_ad.dual_level():
        inputs = [
            forward_ad.make_dual(t, _direction(t)).clone() if _is_inexact(t) else t
            for t in tensors
        ]
        duals = map(forward_ad.unpack_dual, tensors_in((fn(*inputs), inputs)))
        return [torch.zeros_like(p) if t is None else t.clone() for p, t in duals]


def _runs_in_eager(program: Program) -> bool:
    try:
        program.around(program.fn)(*faithful_copy(program.tensors))
    except Exception:
        return False
    return True


def _around(check: Function, *options: int) -> Callable[[Function], Function]:
    return lambda fn: functools.partial(check, fn, *options)


def _with_derivatives(op: Any, programs: Iterator[Program]) -> Iterator[Program]:
    orders = (2, 1) if op.supports_gradgrad else (1,)
    for program in programs if op.supports_autograd else ():
        # Some arguments, such as weights, refuse to be differentiated.
        counts = (len(program.tensors), 1)
        arounds = [_around(_backward, n, order) for n in counts for order in orders]
        backward = (program._replace(around=around) for around in arounds)
        if accepted := next(filter(_runs_in_eager, backward), None):
            yield accepted
        forward = program._replace(around=_around(_forward))
        if op.supports_forward_ad and _runs_in_eager(forward):
            yield forward


def inplace_gradients(op: Any, samples: list[Sample]) -> Iterator[Program]:
    return _with_derivatives(op, inplace_on_view(op, samples))


def view_gradients(op: Any, samples: list[Sample]) -> Iterator[Program]:
    """As the view is, and with a write through it where autograd allows one."""
    if not returns_an_alias(op, samples):
        return

    def written(*args: Any, **kwargs: Any) -> Any:
        return [view.mul_(3) for view in tensors_in(op.op(*args, **kwargs))]

    def is_defined(program: Program) -> bool:
        views = tensors_in(program.fn(*faithful_copy(program.tensors)))
        return not any(map(overlaps_itself, views))

    plain, writing = list(on_view(op.op, samples)), on_view(written, samples)
    yield from _with_derivatives(op, iter(plain))
    pairs = zip(plain, writing, strict=True)
    defined = (w for p, w in pairs if _runs_in_eager(p) and is_defined(p))
    yield from _with_derivatives(op, defined)


GRADIENT_FORMS: dict[str, Form] = {
    "inplace_gradients": inplace_gradients,
    "view_gradients": view_gradients,
}
