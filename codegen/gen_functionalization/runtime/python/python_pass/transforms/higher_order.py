"""Higher-order operators: run as part of the program, or kept whole for a graph."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from ...compat.bindings import tree_flatten, tree_leaves, tree_map, tree_unflatten
from ...compat.dispatch import AUTOCAST_KEYS, ExcludeKeys, mode_stack
from ...compat.functorch import is_batched, is_exporting, layers_of, transforms_depth
from ...compat.higher_order import (
    HigherOrderOperator,
    WithTorchFunction,
    carry_structure,
    eager_kernel,
    higher_order_operators,
    only_calls_its_body,
    without_write_hints,
    written_by_triton,
)
from ...compat.tracing import is_in_compiler, lacks_data
from ...core.arguments import tensors_in
from ...core.checks import Unsupported
from ...core.geometry import geometry_of
from ..boundary.running import RunningPass
from ..engine import values
from ..engine.subclasses import unwraps_above
from . import control_flow

Function = Callable[..., Any]


def call(op: Any, state: RunningPass, args: Any, kwargs: Any) -> Any:
    name = op.name()
    is_known = name in _KNOWN or only_calls_its_body(op)
    if not is_known and state.mode in mode_stack():
        # A transform or autograd may yet take it apart.
        return op(*args, **kwargs)
    try:
        with _as_program(state):
            if name == "flex_attention":
                return _with_autocast(op, state, args, kwargs)
            return _call(op, state, args, kwargs)
    except Unsupported as why:
        raise why.naming(name) from None


@contextmanager
def _as_program(state: RunningPass) -> Iterator[None]:
    """The call came from the program's torch function mode, or from its dispatch mode."""
    with ExitStack() as stack:
        if state.mode not in mode_stack():
            stack.enter_context(state.in_program(tracks_views=True))
            stack.enter_context(WithTorchFunction())
        yield


def _call(op: Any, state: RunningPass, args: Any, kwargs: Any) -> Any:
    name = op.name()
    if name in _CONTROL_FLOW:
        inlined, kept = _CONTROL_FLOW[name]
        kwargs = without_write_hints(kwargs)
        if _is_kept(state, name, tensors_in(args)):
            return kept(state, op, *args, **kwargs)
    elif name in _INLINED or only_calls_its_body(op):
        inlined = _INLINED.get(name, _call_body)
    elif name.startswith("auto_functionalized") and _has_kernel(state, args[0]):
        inlined = _eagerly
    elif name in _FUNCTIONAL:
        return _whole(state, op, args, kwargs)
    else:
        raise Unsupported(
            "the pass does not know what this higher-order operator writes. Call it outside"
            " the function, or wrap it in a custom operator"
        )
    with state.function_modes():
        return inlined(state, op, *args, **kwargs)


def _is_kept(state: RunningPass, name: str, tensors: list[Tensor]) -> bool:
    """With data at hand and no graph to build, Python's own control flow is exact."""
    if transforms_depth():
        return False
    with state.in_kernel(name):
        if transforms_depth():
            return False
        plain = [tensor for tensor in tensors if not unwraps_above(tensor, state)]
        if any(map(lacks_data, state.read(plain))):
            return True
        # Where PyTorch traces a scan over real tensors, it returns fake ones.
        is_traced = is_in_compiler() or is_exporting()
        return is_traced and not (name == "scan" and tensors)


def _has_kernel(state: RunningPass, mutation: Any) -> bool:
    """Whether the pass can do without PyTorch's wrapper around `mutation`."""
    is_higher_order = isinstance(mutation, HigherOrderOperator)
    return is_higher_order or state.settings.kernels.kernel_of(mutation) is not None


def _with_autocast(op: Any, state: RunningPass, args: Any, kwargs: Any) -> Any:
    device = args[0].device.type
    if device == "meta" or not torch.is_autocast_enabled(device):
        return _call(op, state, args, kwargs)
    dtype = torch.get_autocast_dtype(device)
    cast = [t if t.dtype is torch.float64 else t.to(dtype) for t in args[:3]]
    with ExcludeKeys(AUTOCAST_KEYS):
        return _call(op, state, (*cast, *args[3:]), kwargs)


def _whole(state: RunningPass, op: Any, args: Any, kwargs: Any) -> Any:
    """For an operator that writes nothing, and whose functions are none of the program's."""
    leaves, spec = tree_flatten((args, kwargs))
    structure = []
    # auto_functionalized finds each written argument by its position in a base.
    is_placed = op.name().startswith("auto_functionalized")
    places = [
        geometry_of(x) if is_placed and isinstance(x, Tensor) else None for x in leaves
    ]

    def function(*given: Any) -> Any:
        placed = [
            values.restrided(v, g) if g else v
            for v, g in zip(given, places, strict=True)
        ]
        args, kwargs = tree_unflatten(placed, spec)
        results, found = tree_flatten(op(*args, **kwargs))
        structure.append(found)
        return results

    results = control_flow.on_values(state, op.name(), function, leaves)
    return tree_unflatten(results, structure[0])


def _eagerly(state: RunningPass, op: Any, /, *args: Any, **kwargs: Any) -> Any:
    return eager_kernel(op)(*args, **kwargs)


def _call_body(state: RunningPass, op: Any, body: Any, /, *args: Any, **_: Any) -> Any:
    return body(*args)


def _cond(
    state: RunningPass, op: Any, pred: Any, if_true: Any, if_false: Any, operands: Any
) -> Any:
    if not _differs_by_item(state, pred):
        return if_true(*operands) if pred else if_false(*operands)
    before = {h.place[0]: h.place[0].generation for h in state.handles.alive()}
    results = if_true(*operands), if_false(*operands)
    before = dict.fromkeys(state.externals.storages.values(), 0) | before
    if any(s.written and s.generation != g for s, g in before.items()):
        raise Unsupported(
            "under vmap both branches run, so neither may write to a tensor from outside."
            " Write to a clone()"
        )
    chosen = pred.reshape(()).bool()
    return tree_map(lambda a, b: torch.where(chosen, a, b), *results)


def _differs_by_item(state: RunningPass, pred: Any) -> bool:
    """Whether Python cannot branch on it. Under a transform, a tracer's cannot either."""
    if not isinstance(pred, Tensor):
        return False
    layers = layers_of(pred)
    with state.in_kernel("cond"):
        layers += layers_of(state.read(layers[-1]))
        return is_in_compiler() or any(map(is_batched, layers))


def _while_loop(
    state: RunningPass,
    op: Any,
    goes_on: Function,
    step: Function,
    carry: Sequence[Any],
    additional: Sequence[Any],
    **_: Any,
) -> Any:
    steps: list[Sequence[Any]] = []
    is_stacked = op.name() != "while_loop"
    result = None
    while goes_on(*carry, *additional):
        result = step(*carry, *additional)
        carry = tree_leaves(result)
        if is_stacked:
            steps.append(carry)
    if is_stacked:
        return tuple(_stacked(steps or [carry]))
    if result is not None:
        return result
    clones = tuple(x.clone() if isinstance(x, Tensor) else x for x in carry)
    structure = carry_structure(step)
    return structure.unflatten(clones) if structure else clones


def _stacked(rows: Sequence[Sequence[Any]]) -> list[Any]:
    columns = zip(*rows, strict=True)
    return [None if column[0] is None else torch.stack(column) for column in columns]


def _scan(
    state: RunningPass, op: Any, combine: Function, init: Any, xs: Any, additional: Any
) -> Any:
    carry, rows = init, []
    for index in range(xs[0].shape[0]):
        result = combine(*carry, *[x[index] for x in xs], *additional)
        leaves, structure = tree_flatten(result)
        carry = leaves[: len(init)]
        rows.append(leaves[len(init) :])
    return structure.unflatten([*carry, *_stacked(rows)])


def _map(state: RunningPass, op: Any, step: Function, xs: Any, others: Any) -> Any:
    rows = []
    for index in range(xs[0].shape[0]):
        leaves, structure = tree_flatten(step(*[x[index] for x in xs], *others))
        rows.append(leaves)
    return structure.unflatten(_stacked(rows))


def _associative_scan(
    state: RunningPass, op: Any, combine: Function, xs: Any, additional: Any
) -> Any:
    rows = [[x[0] for x in xs]]
    structure = tree_flatten(list(xs))[1]
    for index in range(1, xs[0].shape[0]):
        result = combine(*rows[-1], *[x[index] for x in xs], *additional)
        leaves, structure = tree_flatten(result)
        rows.append(leaves)
    return structure.unflatten(_stacked(rows))


def _invoke_subgraph(
    state: RunningPass, op: Any, body: Any, identifier: Any, *operands: Any
) -> Any:
    return (
        body(list(operands)) if getattr(body, "_boxed_call", False) else body(*operands)
    )


def _triton(state: RunningPass, op: Any, /, *, kwargs: Any, **launch: Any) -> None:
    """A launch on copies of what the kernel writes. As in eager, autograd sees no write."""
    with torch.no_grad(), state.in_kernel(op.name()):
        given = state.read_restrided(dict(kwargs))
        names = written_by_triton(given, launch)
        if names:
            state.check_overlap("unchecked", [kwargs[name] for name in names], [])
        functional = higher_order_operators["triton_kernel_wrapper_functional"]
        results = functional(**launch, kwargs=given, tensors_to_clone=names)
        for name in names:
            state.write(kwargs[name], results[name], "same")


# Each as Python, and as a node of a graph.
_CONTROL_FLOW: dict[str, tuple[Function, Function]] = {
    "cond": (_cond, control_flow.cond),
    "while_loop": (_while_loop, control_flow.while_loop),
    "while_loop_stack_output": (_while_loop, control_flow.while_loop),
    "scan": (_scan, control_flow.scan),
    "map_impl": (_map, control_flow.map_items),
    "associative_scan": (_associative_scan, control_flow.associative_scan),
    "flex_attention": (_eagerly, control_flow.flex_attention),
}
# Those that need no node. Most only mark a region. The wrappers for autocast, grad mode, checkpoints and
# autograd.Function call their bodies themselves, and never come here.
_INLINED: dict[str, Function] = {
    "invoke_subgraph": _invoke_subgraph,
    "hints_wrapper": lambda _, op, body, args, kwargs, hints: body(*args, **kwargs),
    "strict_mode": lambda _, op, body, operands: body(*operands),
    "run_const_graph": lambda _, op, graph, args: graph(*args),
    "flat_apply": _eagerly,
    "triton_kernel_wrapper_mutation": _triton,
    "_export_tracepoint": lambda _, op, *args, **kwargs: args,
}
_FUNCTIONAL = {
    "aoti_call_delegate",
    "auto_functionalized",
    "auto_functionalized_v2",
    "call_torchbind",
    "executorch_call_delegate",
    "flex_attention_backward",
    "graphsafe_run_with_rng_state",
    "inline_asm_elementwise",
    "out_dtype",
    "print",
    "run_and_save_rng_state",
    "run_with_rng_state",
    "triton_kernel_wrapper_functional",
    "with_effects",
}
_KNOWN = {*_CONTROL_FLOW, *_INLINED, *_FUNCTIONAL}
