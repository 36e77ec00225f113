"""What rewriting an FX graph or an ExportedProgram needs from their internals."""

from __future__ import annotations

import copy
import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from typing import Any

import torch

from .bindings import _C, Overload
from .dispatch import without_modes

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


def proven(condition: Any) -> bool:
    """A condition on sizes; true only if it holds for all of them. It adds no guard."""
    if isinstance(condition, bool):
        return condition
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(condition)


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


def parts_of_bases(op: Overload, kwargs: dict[str, Any], part: Any) -> dict[str, Any]:
    """The arguments that `auto_functionalized_v2` gives to `op`.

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
    names, types = module.get_mutable_args(op)
    infos = module.read_view_information_from_args(names, types, rest, bases)
    return rest | {name: described(info) for name, info in infos.items()}


def mutating_program(
    program: Any, module: Any, signature: Any, guards: list[str]
) -> Any:
    """`program` with another graph, in the dialect that `torch.export.export` returns.

    `guards` are conditions that `module()` checks, on inputs named `L['name']`.
    """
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
    result._guards_code = [*program._guards_code, *guards]
    return result


def input_sources(program: Any) -> list[str]:
    """How a guard names each user input, in the order of the placeholders."""
    import torch.utils._pytree as pytree

    spec = program.call_spec.in_spec
    args, kwargs = pytree.tree_unflatten(range(spec.num_leaves), spec)
    names = program.module_call_graph[0].signature.forward_arg_names
    names = names or [f"arg_{i}" for i in range(len(args))]
    paths = pytree.tree_leaves_with_path(dict(zip(names, args, strict=False)) | kwargs)
    return [f"L{pytree.keystr(path)}" for path, _ in paths]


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
