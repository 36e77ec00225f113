"""cond, while_loop, scan, map and flex_attention, kept in a graph with pure bodies."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...compat.bindings import tree_flatten
from ...compat.dispatch import without_modes
from ...compat.higher_order import indexing_by_scalars, with_autograd
from ...compat.threads import with_others_functions
from ...compat.tracing import trace_apart
from ...core.arguments import tensors_in
from ...core.checks import Unsupported
from ..boundary import escaped, recomputed
from ..boundary.running import RunningPass
from .bodies import Body, Closure, ItemOf, Layout, layout_of

Function = Callable[..., Any]


def on_values(
    state: RunningPass,
    name: str,
    function: Function,
    arguments: Sequence[Any],
    layouts: Sequence[Layout | None] = (),
) -> list[Any]:
    """`function` maps the values of `arguments` to a flat list, below the pass."""
    positions = [i for i, item in enumerate(arguments) if isinstance(item, Tensor)]
    constants = [None if isinstance(item, Tensor) else item for item in arguments]

    def on_tensors(*tensors: Any) -> list[Any]:
        filled = list(constants)
        for position, tensor in zip(positions, tensors, strict=True):
            filled[position] = tensor
        # A tracer needs it to record what it has assumed about sizes.
        with with_others_functions():
            return list(function(*filled))

    def forward(*tensors: Tensor) -> list[Any]:
        with state.in_kernel(name):
            results = on_tensors(*state.read(tensors))
            known = [*layouts, *[None] * len(results)]
            return [
                state.fresh(r, g.of(r) if g else None) if isinstance(r, Tensor) else r
                for r, g in zip(results, known, strict=False)
            ]

    def backward(saved: Sequence[Tensor], gradients: Sequence[Any]) -> Any:
        return _gradients(state, name, on_tensors, saved, gradients)

    tensors = [arguments[position] for position in positions]
    if state.has_autograd_above and recomputed.needs_gradient(tensors):
        return list(recomputed.apply(forward, backward, tensors))
    return forward(*tensors)


def _gradients(
    state: RunningPass, name: str, function: Function, saved: Any, gradients: Any
) -> Any:
    """PyTorch's derivative is traced on values, and that graph runs as part of the program."""
    needed = [tensor.requires_grad for tensor in saved]
    is_given = [gradient is not None for gradient in gradients]
    tensors = [*saved, *[gradient for gradient in gradients if gradient is not None]]

    def derivative(*values: Tensor) -> Any:
        inputs = [v.requires_grad_(n) for v, n in zip(values, needed, strict=False)]
        rest = iter(values[len(needed) :])
        weights = [next(rest) if given else None for given in is_given]
        with torch.enable_grad():
            return recomputed.gradients_of(function(*inputs), inputs, weights)

    if not state.is_active:
        tensors = [*map(escaped.settled, tensors)]
        return trace_apart(derivative, tensors)(*tensors)
    with state.in_kernel(name):
        values = state.read(tensors)
        with with_autograd():
            graph = trace_apart(derivative, values)
    with state.function_modes():
        return graph(*tensors)


def _run(
    closure: Closure,
    function: Function,
    own: Sequence[Any],
    layouts: Sequence[Layout | None],
) -> list[Any]:
    """`function(own, shared)` gives the results, and then the written tensors' new values."""
    closure.seal()
    results = on_values(
        closure.state,
        closure.name,
        lambda *values: function(values[: len(own)], values[len(own) :]),
        [*own, *closure.shared],
        layouts,
    )
    count = len(results) - len(closure.written)
    for index, new in zip(closure.written, results[count:], strict=True):
        target = closure.shared[index]
        is_parameter = target.is_leaf and target.requires_grad
        with torch.set_grad_enabled(torch.is_grad_enabled() and not is_parameter):
            target.copy_(new)
    return results[:count]


def _only_reads(*bodies: Body) -> None:
    if any(body.writes for body in bodies):
        raise Unsupported(
            "this function of it writes to a tensor from outside, which a graph cannot hold."
            " Write to a clone()"
        )


def _split(closure: Closure, shared: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """A loop carries the shared tensors that it writes."""
    rest = [item for i, item in enumerate(shared) if i not in closure.written]
    return [shared[index] for index in closure.written], rest


def _joined(closure: Closure, written: Sequence[Any], rest: Sequence[Any]) -> list[Any]:
    shared = list(rest)
    for index, item in zip(closure.written, written, strict=True):
        shared.insert(index, item)
    return shared


def cond(
    state: RunningPass, op: Any, pred: Any, if_true: Any, if_false: Any, operands: Any
) -> Any:
    flat, spec = tree_flatten(tuple(operands))
    closure = Closure(state, op, flat)

    def add(function: Function) -> Body:
        return closure.add(lambda *flat: function(*spec.unflatten(flat)), ())

    def pure(body: Body) -> Function:
        def branch(*shared: Any) -> Any:
            results, written = closure.call(body, (), shared)
            return (*results, *written)

        return branch

    first, second = add(if_true), add(if_false)
    if first.structure.num_leaves != second.structure.num_leaves:
        raise RuntimeError(
            "The branches of cond must return the same number of results"
        )

    def function(own: Any, shared: Any) -> Any:
        return op(own[0], pure(first), pure(second), tuple(shared))

    results = _run(closure, function, [pred], first.results)
    return first.structure.unflatten(results)


def while_loop(
    state: RunningPass,
    op: Any,
    goes_on: Function,
    step: Function,
    carry: Any,
    additional: Any,
    **_: Any,
) -> Any:
    closure, count = Closure(state, op, additional), len(carry)
    test, body = (closure.add(function, carry) for function in (goes_on, step))
    _only_reads(test)

    def call(which: Body, values: Any) -> Any:
        end = count + len(closure.written)
        shared = _joined(closure, values[count:end], values[end:])
        return closure.call(which, values[:count], shared)

    def pure_step(*values: Any) -> Any:
        results, written = call(body, values)
        return (*results, *written)

    def function(own: Any, shared: Any) -> Any:
        written, rest = _split(closure, shared)
        return op(
            lambda *values: call(test, values)[0][0],
            pure_step,
            (*map(_packed, (*own, *written)),),
            tuple(rest),
        )

    is_stacked = op.name() != "while_loop"
    results = _run(closure, function, carry, () if is_stacked else body.results)
    return body.structure.unflatten(results)


def _packed(value: Any) -> Any:
    """A carry starts with the strides that the body gives it."""
    if not isinstance(value, Tensor) or value.is_contiguous():
        return value
    return value.clone(memory_format=torch.contiguous_format)


def scan(
    state: RunningPass, op: Any, combine: Function, init: Any, xs: Any, additional: Any
) -> Any:
    closure, count = Closure(state, op, additional), len(init)
    body = closure.add(combine, [*init, *[ItemOf(x) for x in xs]])

    def pure(*values: Any) -> Any:
        carried = count + len(closure.written)
        end = carried + len(xs)
        rest = values[end : end + len(closure.shared) - len(closure.written)]
        shared = _joined(closure, values[count:carried], rest)
        own = (*values[:count], *values[carried:end])
        results, written = closure.call(body, own, shared)
        return [*results[:count], *written, *results[count:]]

    def function(own: Any, shared: Any) -> Any:
        written, rest = _split(closure, shared)
        carry = [*map(_packed, (*own[:count], *written))]
        # Its derivative can only save a size that is an operand.
        sizes = {str(n): n for t in tensors_in([own, shared]) for n in t.shape}
        rest += [n for n in sizes.values() if isinstance(n, torch.SymInt)]
        results = op(pure, carry, list(own[count:]), tuple(rest))
        return (*results[:count], *results[len(carry) :], *results[count : len(carry)])

    results = _run(closure, function, [*init, *xs], body.results[:count])
    return body.structure.unflatten(results)


def _without_writes(closure: Closure, op: Any, body: Body, xs: Any) -> Any:
    _only_reads(body)
    count = len(body.own)

    def pure(*values: Any) -> Any:
        return closure.call(body, values[:count], values[count:])[0]

    results = _run(closure, lambda own, rest: op(pure, [*own], [*rest]), xs, ())
    return body.structure.unflatten(results)


def map_items(state: RunningPass, op: Any, step: Function, xs: Any, others: Any) -> Any:
    closure = Closure(state, op, others)
    body = closure.add(step, [ItemOf(x) for x in xs])
    return _without_writes(closure, op, body, xs)


def associative_scan(
    state: RunningPass, op: Any, combine: Function, xs: Any, additional: Any
) -> Any:
    closure = Closure(state, op, additional)
    body = closure.add(combine, [ItemOf(x) for x in (*xs, *xs)])
    return _without_writes(closure, op, body, xs)


def flex_attention(
    state: RunningPass,
    op: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Function,
    block_mask: Any,
    scale: float,
    options: Any,
    score_buffers: Any = (),
    mask_buffers: Any = (),
) -> Any:
    with without_modes():
        score = torch.empty((), dtype=query.dtype, device=query.device)
        index = torch.empty((), dtype=torch.int32, device=query.device)
    scores, masks = Closure(state, op, score_buffers), Closure(state, op, mask_buffers)
    with indexing_by_scalars():
        modify = scores.add(score_mod, [score, *[index] * 4])
        mask = masks.add(block_mask[-1], [index] * 4)
    _only_reads(modify, mask)
    blocks = len(block_mask) - 1

    def function(own: Any, shared: Any) -> Any:
        return op(
            *own[:3],
            lambda *values: scores.call(modify, values[:5], values[5:])[0][0],
            (
                *own[3 : 3 + blocks],
                lambda *values: masks.call(mask, values[:4], values[4:])[0][0],
            ),
            scale,
            options,
            tuple(shared),
            tuple(own[3 + blocks :]),
        )

    own = [query, key, value, *block_mask[:-1], *masks.shared]
    return tuple(_run(scores, function, own, [layout_of(query)]))
