"""What is private to torch.export."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch._export.utils import _is_preservable_cia_op
from torch._higher_order_ops import auto_functionalize
from torch._library.fake_class_registry import maybe_to_fake_obj
from torch.export._remove_effect_tokens_pass import _remove_effect_tokens
from torch.export._trace import _ignore_backend_decomps
from torch.export.exported_program import _get_updated_range_constraints
from torch.fx.experimental import proxy_tensor

# For guards, which are text. A transform's wrapper, a subclass and a fake have no address.
IS_AUTOCAST_ON = "torch._C._is_any_autocast_enabled()"
HAS_ADDRESS = (
    "type({0}) in (torch.Tensor, torch.nn.Parameter) and torch._C._has_storage({0})"
    " and not ({0}.is_meta or torch._is_functional_tensor({0})) and {0}.numel()"
)

updated_ranges = _get_updated_range_constraints


def guards_of(program: Any) -> list[str]:
    """The program's own list of the expressions that `module()` checks."""
    return program._guards_code  # type: ignore[no-any-return]


def keep_guards(source: Any, result: Any) -> None:
    """A loaded program has these only as text, which tracing it again does not find."""
    result._guards_code = list(dict.fromkeys(source._guards_code + result._guards_code))


def without_effect_tokens(program: Any) -> Any:
    if not program.graph_signature.input_tokens:
        return program
    return _remove_effect_tokens(copy.deepcopy(program))


def copy_of_module(program: Any) -> torch.fx.GraphModule:
    """With the names of the nodes, which a copy changes where they are Python's own."""
    graph = copy.deepcopy(program.graph)
    for new, old in zip(graph.nodes, program.graph.nodes, strict=True):
        new.name = old.name
    module = torch.fx.GraphModule(program.graph_module, graph)
    module.meta.update(program.graph_module.meta)
    return module


def reserve_names(graph: Any) -> None:
    """After nodes were renamed, so that a later pass does not give their names out again."""
    graph._graph_namespace._used_names.update(node.name for node in graph.nodes)


def attributes_of(module: torch.nn.Module) -> list[dict[str, Any]]:
    """Where a forward may assign: the buffers, and the module's own attributes."""
    return [module._buffers, vars(module)]


def is_kept_whole(target: Any) -> bool:
    """Whether it is a composite that `run_decompositions({})` does not take apart."""
    return isinstance(target, torch._ops.OpOverload) and _is_preservable_cia_op(target)


def can_auto_functionalize(target: Any) -> bool:
    return auto_functionalize.can_auto_functionalize(target)


def fake_object(real: Any, fake_mode: Any) -> Any:
    return maybe_to_fake_obj(fake_mode, real)


@contextmanager
def tracing_with(fake_mode: Any) -> Iterator[None]:
    """As in torch.export, composites keep sizes symbolic and choose no library by device."""
    with (
        torch._guards.tracing(torch._guards.TracingContext(fake_mode)),
        fake_mode,
        enable_python_dispatcher(),
        _ignore_backend_decomps(),
    ):
        yield


def is_being_recorded(tensor: Tensor) -> bool:
    mode = proxy_tensor.get_proxy_mode()
    # A real tensor becomes a constant of the graph on its first use.
    return mode is not None and (
        type(tensor) is Tensor or proxy_tensor.has_proxy_slot(tensor, mode.tracer)
    )


def node_of(value: Any) -> Any:
    """The node that stands for a value in the graph being traced."""
    mode: Any = proxy_tensor.get_proxy_mode()
    slot = proxy_tensor.get_proxy_slot(value, mode.tracer)
    return (slot.proxy if isinstance(value, Tensor) else slot.force()).node
