"""AOTAutograd and Inductor."""

from __future__ import annotations

import inspect
import keyword
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode

from .bindings import Overload, tree_map
from .operators import has_kernel
from .wrapper import innermost_value

CompilerMode, CompilerTensor = FunctionalTensorMode, FunctionalTensor


def is_auto_functionalized(op: Overload) -> bool:
    from torch._higher_order_ops.auto_functionalize import can_auto_functionalize

    return can_auto_functionalize(op) and not has_kernel(op, "Functionalize")


def auto_functionalize(mode: Any, op: Overload, args: Sequence[Any]) -> Any:
    import torch._inductor.config as config
    from torch._higher_order_ops import auto_functionalize as module

    if config.enable_auto_functionalized_v2:
        return module.do_auto_functionalize_v2(mode, op, tuple(args), {})
    return module.do_auto_functionalize(mode, op, tuple(args), {})


def keeps_overlap_of_targets() -> bool:
    """The first version of `auto_functionalized` copies each written argument by itself."""
    import torch._inductor.config

    if not torch.compiler.is_exporting():
        return bool(torch._inductor.config.enable_auto_functionalized_v2)
    config = sys.modules.get("torch._export.config")
    return getattr(config, "enable_auto_functionalized_v2_for_export", False)


def can_be_keyword(name: str) -> bool:
    """`auto_functionalized` passes arguments by name, to functions with names of their own."""
    from torch._higher_order_ops.auto_functionalize import auto_functionalized_v2

    handler = auto_functionalized_v2.python_key_table[FakeTensorMode]
    own = inspect.signature(handler).parameters.get(name)
    return not (
        keyword.iskeyword(name) or (own and own.kind is own.POSITIONAL_OR_KEYWORD)
    )


def is_tracing_for_inductor() -> bool:
    state = sys.modules.get("torch._inductor.virtualized")
    if state is None:
        return False
    return state.V.aot_compilation is True or isinstance(
        state.V.fake_mode, FakeTensorMode
    )


def fake_tensors() -> Any:
    return FakeTensorMode(allow_non_fake_inputs=True)


@contextmanager
def untraced() -> Iterator[None]:
    """For a call on the compiler's fake tensors that is to leave no trace."""
    from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing

    mode = torch._guards.active_fake_mode()
    sizes = mode and mode.shape_env
    no_symbols = sizes.ignore_fresh_unbacked_symbols() if sizes else nullcontext()
    with disable_proxy_modes_tracing(), no_symbols:
        yield


def hints(value: Any) -> Any:
    """With an example in place of each symbolic number, and no guard on it."""

    def example(item: Any) -> Any:
        is_symbolic = isinstance(item, torch.SymInt | torch.SymFloat | torch.SymBool)
        return (
            (2 if item.node.hint is None else item.node.hint) if is_symbolic else item
        )

    return tree_map(example, value)


def keep_copy_between(first: Tensor, second: Tensor) -> None:
    """If one was traced as a copy of the other, make it a copy that Inductor does not drop."""
    from torch.fx.experimental import proxy_tensor

    aten, tracing = torch.ops.aten, proxy_tensor.get_proxy_mode()
    copied = {aten.clone.default: 0, aten.copy.default: 1}

    def origin(tensor: Tensor) -> tuple[Any, Any]:
        """The node that it is a view or a copy of, and the last copy on the way."""
        value, copy = innermost_value(tensor), None
        slot: Any = tracing and proxy_tensor.get_proxy_slot(value, tracing.tracer, None)
        node = slot.proxy.node if slot else None
        while node and (
            node.target in copied or getattr(node.target, "is_view", False)
        ):
            copy = copy or (node if node.target in copied else None)
            node = node.args[copied.get(node.target, 0)]
        return node, copy

    (node, copy), (other_node, other_copy) = origin(first), origin(second)
    # Inductor leaves an input's memory alone unless the program writes to it.
    if node is None or node is not other_node or node.op == "placeholder":
        return
    if copy is not other_copy and (kept := copy or other_copy):
        source = kept.args[copied[kept.target]]
        if repr(source.meta["val"]) == repr(kept.meta["val"]):
            kept.target, kept.args = torch.ops.prims.clone.default, (source,)


def has_symbolic_start(tensor: Tensor) -> bool:
    """Whether `auto_functionalized` would rebuild this view from a symbolic offset.

    Inductor takes that offset for 0, and so writes to the wrong elements.
    """
    from torch._higher_order_ops import auto_functionalize as module
    from torch.fx.experimental.symbolic_shapes import is_concrete_int

    base = module.get_base(tensor)
    if base is None or is_concrete_int(tensor.storage_offset()):
        return False
    if module.is_alias(base, tensor):
        return False
    as_slice = module.try_use_slice(base, tensor)
    return as_slice is None or not is_concrete_int(as_slice[1])


def edit_cache_tag(edit: Callable[[str], str]) -> None:
    """The public setting holds in one thread only, so the default changes too."""
    config: Any = torch.compiler.config
    entry = config._config["cache_key_tag"]
    wanted, default = edit(config.cache_key_tag), entry.env_value_default
    entry.env_value_default = edit(default if isinstance(default, str) else "")
    if config.cache_key_tag != wanted:
        config.cache_key_tag = wanted
