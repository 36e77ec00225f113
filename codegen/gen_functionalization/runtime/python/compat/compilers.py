"""AOTAutograd and Inductor."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode

from .bindings import Overload

CompilerMode, CompilerTensor = FunctionalTensorMode, FunctionalTensor


def auto_functionalize(mode: Any, op: Overload, args: Sequence[Any]) -> Any:
    import torch._inductor.config as config
    from torch._higher_order_ops import auto_functionalize as module

    if config.enable_auto_functionalized_v2:
        return module.do_auto_functionalize_v2(mode, op, tuple(args), {})
    return module.do_auto_functionalize(mode, op, tuple(args), {})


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
