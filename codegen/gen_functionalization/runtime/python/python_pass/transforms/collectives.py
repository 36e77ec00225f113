"""The operators of torch.distributed, which write late, and mostly without saying so."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...compat.bindings import Overload
from ...compat.distributed import unboxed_work, work_followed_by
from ...compat.operators import default_kernel, find, name_of
from ...core.arguments import map_tensors, tensors_in
from ...core.checks import Unsupported
from ...core.library import signature_of
from ..boundary.running import RunningPass
from ..engine import values
from ..engine.kernel_table import Handler

aten = torch.ops.aten
_FUNCTIONAL = "_c10d_functional"


def handler_for(op: Overload) -> Handler | None:
    name = op._schema.name.partition("::")[2]
    if op.namespace == "c10d" and name.endswith("_") and "barrier" not in name:
        return partial(_receive if name.startswith("recv") else _collective, op)
    if op.namespace not in (_FUNCTIONAL, f"{_FUNCTIONAL}_autograd", "_dtensor"):
        return None
    if name in _BY_NAME:
        return partial(_BY_NAME[name], op)
    return partial(_in_place if op._schema.is_mutable else _functional, op)


def _buffer_for(state: RunningPass, target: Tensor) -> Tensor:
    """Memory of its own, with the target's values and strides."""
    value = state.read(target)
    placed = values.restrided(value, state.geometry_of(target))
    buffer: Tensor = aten.clone.default(value) if placed is value else placed
    return buffer


def _start(op: Overload, state: RunningPass, args: Any, kwargs: Any) -> Any:
    """Each c10d operator fills its first argument. Gives its result, and what it fills."""
    buffers = map_tensors(partial(_buffer_for, state), args[0])
    others = [state.read_restrided(argument) for argument in args[1:]]
    result = op(buffers, *others, **state.read_restrided(kwargs or {}))
    return result, [*zip(tensors_in(args[0]), tensors_in(buffers), strict=True)]


def _fill(state: RunningPass, target: Tensor, value: Tensor) -> None:
    state.check_overlap("unchecked", [target], [])
    state.write(target, value, "same")


def _collective(op: Overload, state: RunningPass, args: Any, kwargs: Any) -> Any:
    """Every rank starts collectives in one order, so waiting at once cannot block for good."""
    result, filled = _start(op, state, args, kwargs)
    has_tensors = isinstance(result, tuple)
    work = unboxed_work(result[-1] if has_tensors else result)
    if work is not None:
        work.wait()
    for target, buffer in filled:
        _fill(state, target, buffer)
    return (args[0], result[-1]) if has_tensors else result


def _receive(op: Overload, state: RunningPass, args: Any, kwargs: Any) -> Any:
    """The sender may be waiting for this rank's own send, so the write comes with `wait`."""
    result, filled = _start(op, state, args, kwargs)

    def arrive() -> None:
        if state.is_active:
            with state.in_kernel(name_of(op)):
                for target, buffer in filled:
                    _fill(state, target, buffer)
        else:
            for target, buffer in filled:
                target.data.copy_(buffer)
        filled.clear()

    return work_followed_by(result, arrive)


def _wait_for(tensor: Tensor) -> Any:
    return find(f"{_FUNCTIONAL}::wait_tensor")(tensor)


def _functional(op: Overload, state: RunningPass, args: Any, kwargs: Any) -> Any:
    """The program may take views before it waits, and those may be copies here."""
    results = state.run(op, args, kwargs)
    if state.is_eager:
        for result in tensors_in(results):
            _wait_for(state.read(result))
    return results


def _wait(op: Overload, state: RunningPass, args: Any, kwargs: Any) -> Any:
    """It returns its argument, which a graph must use only after this node."""
    (tensor,) = args
    waited = op(state.read(tensor))
    storage, node = state.locate(tensor)
    if not state.is_eager and storage.external is None:
        _fill(state, tensor, waited)
    elif not state.is_eager:
        node.value = waited
    return tensor


def _in_place(op: Overload, state: RunningPass, args: Any, kwargs: Any) -> Any:
    """`all_reduce_`, or `all_gather_into_tensor_out`, through its functional form."""
    given = [*signature_of(op).flatten(tuple(args), kwargs)]
    has_out = op._schema.name.endswith("_out")
    target = given.pop() if has_out else given[0]
    name = op._schema.name.removesuffix("_out").removesuffix("_")
    results = find(name)(*map(state.read_restrided, given))
    for tensor, result in zip(tensors_in(target), tensors_in(results), strict=True):
        waited = _wait_for(result)
        if waited.shape != tensor.shape:
            waited = aten.view_copy.default(waited, tensor.shape)
        _fill(state, tensor, waited)
    return target


def _wrap(op: Overload, state: RunningPass, args: Any, kwargs: Any) -> Any:
    """Its result holds the program's tensor, so that views and writes reach that."""
    kernel: Any = default_kernel(op)
    return state.inline(kernel, *args)


def _refuse(op: Overload, state: RunningPass, args: Any, kwargs: Any) -> Any:
    raise Unsupported(
        "it fills its argument at a time that the pass cannot see. Use"
        " torch.distributed.irecv"
    )


_BY_NAME = {
    "wait_tensor": _wait,
    "_wrap_tensor_autograd": _wrap,
    "isend": lambda op, state, args, kwargs: state.run(op, args, kwargs),
    "irecv": _refuse,
    "batch_p2p_ops": _refuse,
}
