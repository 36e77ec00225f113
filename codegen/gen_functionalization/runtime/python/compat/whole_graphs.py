"""Dynamo, Inductor and export, as `backend` and `export` need them."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ..release import RUNNING
from .bindings import _C

storage_address: Callable[[Tensor], int] = _C._storage_address
NoAutocast = _C._DisableAutocast
is_any_autocast_enabled: Callable[[], bool] = _C._is_any_autocast_enabled
negated_view: Callable[[Tensor], Tensor] = torch._neg_view
next_sequence_number: Callable[[], int] = _C._autograd._get_sequence_nr


def sequence_number(grad_fn: Any) -> int:
    return int(grad_fn._sequence_nr())


def follows_its_base(tensor: Tensor) -> bool:
    """Whether it is a view whose gradient goes straight to its base."""
    if not tensor._is_view() or tensor._backward_hooks:
        return False
    kinds = _C._autograd.CreationMeta
    kind = _C._autograd._get_creation_meta(tensor)
    return bool(kind in (kinds.DEFAULT, kinds.MULTI_OUTPUT_NODE))


def new_fake_mode() -> Any:
    from torch._subclasses import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    return FakeTensorMode(shape_env=ShapeEnv())


def fake_mode_of(values: Any) -> Any:
    """That of the running compile, or else of `values`. None if there is neither."""
    return torch._guards.detect_fake_mode(values)


def number_in(fake: Tensor) -> Any:
    """What `item()` gives, where Dynamo passes a Python float as a tensor."""
    return getattr(fake, "item_memo", None)


def put_number_in(fake: Any, number: Any) -> None:
    fake.item_memo = number


@contextmanager
def compiling_with(fake_mode: Any) -> Iterator[None]:
    """Make `fake_mode` the one that compilers find. None hides that of Dynamo."""
    guards = torch._guards
    context = guards.TracingContext.try_get()
    if fake_mode is None:
        context = None
    elif context is None or context.fake_mode is not fake_mode:
        context = guards.TracingContext(fake_mode)
    with guards.tracing(context):
        yield


def python_dispatcher() -> Any:
    """Under this guard composites run in Python, where they keep sizes symbolic."""
    from torch._dispatch.python import enable_python_dispatcher

    return enable_python_dispatcher()


def graph_being_traced() -> Any:
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    mode: Any = get_proxy_mode()
    return mode.tracer.graph


def is_being_recorded(tensor: Tensor) -> bool:
    from torch.fx.experimental.proxy_tensor import get_proxy_mode, has_proxy_slot

    mode = get_proxy_mode()
    if mode is None:
        return False
    # A real tensor becomes a constant of the graph on its first use.
    return type(tensor) is Tensor or has_proxy_slot(tensor, mode.tracer)


def node_of(value: Any) -> Any:
    """The node that stands for a value in the graph being traced."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot

    mode: Any = get_proxy_mode()
    slot = get_proxy_slot(value, mode.tracer)
    return (slot.proxy if isinstance(value, Tensor) else slot.force()).node


def named_compiler(name: str, settings: dict[str, Any]) -> Callable[..., Any]:
    """`settings` are the `mode` and `options` that torch.compile was given."""
    mode, options = settings.get("mode"), settings.get("options")
    if name == "inductor":
        return torch._TorchCompileInductorWrapper(mode, options, None)
    return torch._TorchCompileWrapper(name, mode, options, None)


def resolve_bits_for_inductor(module: Any) -> None:
    """Before 2.13, it can lose the conj or neg bit of a value that it copies or slices."""
    aten = torch.ops.aten
    computed = {
        aten._conj.default: aten._conj_physical.default,
        aten._neg_view.default: aten.neg.default,
    }
    if RUNNING < (2, 13):
        for node in module.graph.nodes:
            node.target = computed.get(node.target, node.target)
        module.recompile()


def recompile_limit() -> int:
    import torch._dynamo

    return int(torch._dynamo.config.recompile_limit)


def without_effect_tokens(program: Any) -> Any:
    from torch.export._remove_effect_tokens_pass import _remove_effect_tokens

    if not program.graph_signature.input_tokens:
        return program
    return _remove_effect_tokens(copy.deepcopy(program))


def keep_input_guards(source: Any, result: Any) -> None:
    """A loaded program has these only as text, which tracing it again does not find."""
    result._guards_code = list(dict.fromkeys(source._guards_code + result._guards_code))


def updated_ranges(graph: Any, ranges: Any) -> Any:
    from torch.export.exported_program import _get_updated_range_constraints

    return _get_updated_range_constraints(graph, ranges)


def symbolic_context_of(tensor: Tensor) -> Any:
    """Which of its sizes the running compile has made symbolic. None if it has not seen it."""
    context = torch._guards.TracingContext.try_get()
    return None if context is None else context.tensor_to_context.get(tensor)


def reserve_names(graph: Any) -> None:
    """After nodes were renamed, so that a later pass does not give their names out again."""
    graph._graph_namespace._used_names.update(node.name for node in graph.nodes)


def fake_object(real: Any, fake_mode: Any) -> Any:
    from torch._library.fake_class_registry import maybe_to_fake_obj

    return maybe_to_fake_obj(fake_mode, real)


def can_auto_functionalize(op: Any) -> bool:
    from torch._higher_order_ops.auto_functionalize import can_auto_functionalize

    return bool(can_auto_functionalize(op))


def for_any_device() -> Any:
    """Under this guard composites choose no library by device or size, as in torch.export."""
    from torch.export._trace import _ignore_backend_decomps

    return _ignore_backend_decomps()


def inner_tensors(tensor: Any) -> list[Tensor]:
    """Those that hold the data of a wrapper subclass. A plain tensor holds its own."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return [tensor]
    parts = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
    return [
        t for part in parts if isinstance(part, Tensor) for t in inner_tensors(part)
    ]
