"""What rewriting an FX graph or an ExportedProgram needs from their internals."""

from __future__ import annotations

import copy
import inspect
import logging
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from typing import Any

import torch

from ..release import RUNNING
from .bindings import _C, Overload
from .dispatch import AUTOCAST_KEYS, without_modes

# Whether Inductor knows which operands of control flow its bodies write.
INDUCTOR_WRITES_IN_BODIES = RUNNING >= (2, 13)
# Whether it keeps the bits of what is written through `view(dtype)`, and does not convert them.
INDUCTOR_WRITES_BITS = RUNNING >= (2, 13)

is_any_autocast_enabled: Callable[[], bool] = _C._is_any_autocast_enabled

_FIXED_OFFSET = re.compile(r"L\['t\d+'\]\.storage_offset\(\) == \d+")


def is_operator(target: Any) -> bool:
    return isinstance(target, torch._ops.OpOverload)


def is_higher_order(target: Any) -> bool:
    return isinstance(target, torch._ops.HigherOrderOperator)


def is_fake_tensor(value: Any) -> bool:
    return type(value) is torch._subclasses.FakeTensor


def switches_mode(target: Any) -> bool:
    """Whether this call changes grad mode or autocast for the nodes after it."""
    modes: Any = torch.amp.autocast_mode
    return target in (
        _C._set_grad_enabled,
        torch.set_grad_enabled,
        modes._enter_autocast,
    )


def expression_of(size: Any) -> Any:
    """A number or a symbolic one, in a form that can be hashed."""
    if not isinstance(size, torch.SymInt):
        return size
    expression = size.node.expr
    return int(expression) if expression.is_number else expression


def has_data_dependent_symbols(value: Any) -> bool:
    from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

    symbolic = torch.Tensor | torch.SymInt | torch.SymFloat | torch.SymBool
    return isinstance(value, symbolic) and bool(free_unbacked_symbols(value))


def fake_mode_among(values: Iterable[Any]) -> Any:
    """Tracing with real tensors leaves a mode for each value. Then any of them will do."""
    modes = [value.fake_mode for value in values if is_fake_tensor(value)]
    modes.sort(key=lambda mode: mode.shape_env is None)
    return modes[0] if modes else torch._subclasses.FakeTensorMode()


@contextmanager
def trying_on_fakes(mode: Any) -> Iterator[None]:
    """Run operators in `mode`, and leave no guard or pending symbol in its ShapeEnv."""
    from torch._dispatch.python import enable_python_dispatcher

    with ExitStack() as stack:
        stack.enter_context(without_modes())
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        stack.enter_context(_C._DisableAutocast())
        if mode.shape_env is not None:
            stack.enter_context(enable_python_dispatcher())
            stack.enter_context(mode.shape_env.suppress_guards())
            stack.enter_context(mode.shape_env.ignore_fresh_unbacked_symbols())
        stack.enter_context(mode)
        yield


def auto_functionalized_version(target: Any) -> int | None:
    names = {"auto_functionalized": 1, "auto_functionalized_v2": 2}
    return names.get(target.name()) if is_higher_order(target) else None


def parts_of_bases(op: Any, kwargs: dict[str, Any], part: Any) -> dict[str, Any]:
    """The arguments that `auto_functionalized_v2` gives to `op`, or to one with that schema.

    Each written tensor is `part(number of its base, view or None, the view's arguments)`.
    """
    from torch._higher_order_ops import auto_functionalize as module

    aten = torch.ops.aten

    def described(info: Any) -> Any:
        if isinstance(info, list):
            return [described(item) for item in info]
        if isinstance(info, module.AsStridedViewInfo):
            window = info.size, info.stride, info.storage_offset
            return part(info.base_index, aten.as_strided.default, window)
        if isinstance(info, module.SliceViewInfo):
            bounds = info.dim, info.start, info.end, 1
            return part(info.base_index, aten.slice.Tensor, bounds)
        return info and part(info.base_index, None, ())

    rest = dict(kwargs)
    bases = rest.pop("_all_bases")
    names, types = module.get_mutable_args_from_schema(getattr(op, "_schema", op))
    infos = module.read_view_information_from_args(names, types, rest, bases)
    return rest | {name: described(info) for name, info in infos.items()}


def fresh_outs(node: Any) -> dict[str, list[Any]]:
    """Size, stride, dtype and device of each `out` that `auto_functionalized_v2` makes anew."""
    if auto_functionalized_version(node.target) != 2 or not is_operator(node.args[0]):
        return {}
    names = [a.name for a in node.args[0]._schema.arguments if a.is_write]
    return {
        name: [
            node.kwargs[f"_{name}_{x}"] for x in ("size", "stride", "dtype", "device")
        ]
        for name in names
        if f"_{name}_dtype" in node.kwargs
    }


def schema_in(holder: Any) -> Any:
    """Of the control flow in an `auto_functionalized_v2`, from its argument `_op_schema`."""
    return holder.unflatten([]).schema


def write_hints(op: Any, written: Iterable[int]) -> dict[str, str]:
    """Later releases must be told which operands the body of a `while_loop` writes."""
    if "mutated_arg_indices" not in inspect.signature(op.__call__).parameters:
        return {}
    return {"mutated_arg_indices": ",".join(map(str, written))}


def is_inductor_compiling() -> bool:
    state = sys.modules.get("torch._inductor.virtualized")
    return bool(
        state and isinstance(state.V.fake_mode, torch._subclasses.FakeTensorMode)
    )


def is_compiler_running() -> bool:
    """Whether the caller is a compiler under AOTAutograd, whose graphs never record."""
    context = torch._guards.TracingContext.try_get()
    return context is not None and context.fw_metadata is not None


def is_inductor_pattern(target: Any) -> bool:
    """A function that stands for several pure operators, which Inductor has fused."""
    return hasattr(target, "_inductor_lowering_function")


def inductor_has_kernels_for(tensor: Any) -> bool:
    """For other tensors it calls aten, also to take a view."""
    from torch._inductor.lowering import unsupported_input_tensor

    is_plain = not (tensor.is_complex() or tensor.is_neg())
    return is_plain and not unsupported_input_tensor(tensor)


def as_inductor_fallback(op: Overload) -> Any:
    """A target that Inductor's passes do not know, and that it lowers to a call of `op`."""
    from torch._inductor.lowering import fallback_handler

    lowering: Any = fallback_handler(op, add_to_fallback_set=False)
    lowering._inductor_lowering_function = True
    return lowering


def lower_scans(module: Any) -> None:
    """To `while_loop`, as Inductor would do last."""
    from torch._inductor.fx_passes.post_grad import decompose_scan_to_while_loop

    decompose_scan_to_while_loop(module)


def may_autocast(op: Overload) -> bool:
    return bool(op.has_kernel_for_any_dispatch_key(AUTOCAST_KEYS))


def mutating_program(program: Any, module: Any, signature: Any) -> Any:
    """`program` with another graph, in the dialect that `torch.export.export` returns."""
    from torch._export.verifier import TrainingIRVerifier

    # The calls of submodules name nodes that are gone.
    calls = [
        copy.copy(entry) if entry.fqn == "" else type(entry)(entry.fqn, None)
        for entry in program.module_call_graph
    ]
    result = torch.export.ExportedProgram(
        module,
        module.graph,
        signature,
        dict(program.state_dict),
        dict(program.range_constraints),
        calls,
        program.example_inputs,
        dict(program.constants),
        verifiers=[TrainingIRVerifier],
    )
    result._guards_code = [*program._guards_code]
    return result


@contextmanager
def quiet_fake_errors() -> Iterator[None]:
    """FakeTensorMode logs the traceback of a kernel that fails, even if the caller copes."""
    log = logging.getLogger("torch._subclasses.fake_tensor")
    was_disabled, log.disabled = log.disabled, True
    try:
        yield
    finally:
        log.disabled = was_disabled


def checks_inputs(node: Any) -> bool:
    """Whether it is the call with which an exported program's `module()` begins."""
    return bool(node.op == "call_module" and node.target == "_guards_fn")


def size_guards(values: Sequence[Any]) -> list[str]:
    """What symbolic tracing assumed of these inputs but for offsets, with `L['t0']` the first."""
    from torch._dynamo.source import LocalSource

    symbolic = {
        f"t{position}": value
        for position, value in enumerate(values)
        if isinstance(value, torch.SymInt)
        or (is_fake_tensor(value) and value._has_symbolic_sizes_strides)
    }
    if not symbolic:
        return []
    first = next(iter(symbolic.values()))
    sizes = (
        first.node if isinstance(first, torch.SymInt) else first.fake_mode
    ).shape_env
    sources = [LocalSource(name) for name in symbolic]
    guards = sizes.produce_guards(list(symbolic.values()), sources, ignore_static=False)
    return [guard for guard in guards if not _FIXED_OFFSET.fullmatch(guard)]


@lru_cache(maxsize=256)
def _compiled_guards(guards: str) -> Any:
    from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP

    return eval(f"lambda L: {guards}", dict(SYMPY_INTERP))


def guards_hold(guards: str, values: Sequence[Any]) -> bool:
    if not guards:
        return True
    try:
        return bool(
            _compiled_guards(guards)({f"t{i}": v for i, v in enumerate(values)})
        )
    except (IndexError, AttributeError):  # another rank, or no tensor
        return False


def codegen_of(graph: Any) -> Any:
    return graph._codegen
