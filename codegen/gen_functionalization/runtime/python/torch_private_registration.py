"""The private PyTorch APIs that only `register()` and the variants use."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode

from . import torch_private as private
from .torch_private import KeySet, Overload

_C: Any = torch._C
_functorch = _C._functorch

CompilerMode, CompilerTensor = FunctionalTensorMode, FunctionalTensor


# Schemas and registrations.

parse_schema: Callable[[str], Any] = _C.parse_schema


def numbered_arguments(schema: Any, written: Collection[int] = ()) -> list[str]:
    """The arguments as schema text: positional, without defaults, and named by number."""

    def text(index: int, argument: Any) -> str:
        sets = {f"alias::w{index}"}
        alias = _C._AliasInfo(True, sets, sets) if index in written else None
        plain = _C.Argument(f"arg{index}", argument.real_type, None, None, False, alias)
        return str(_C.FunctionSchema("f", "", [plain], [], False, False))[2:-7]

    return [text(*item) for item in enumerate(schema.arguments)]


class _Undefined(torch._ops.OpOverload):
    """A graph may outlive the definition of its operator. Calling that would crash."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return private.find(self._name)(*args, **kwargs)


def undefine(
    library: torch.library.Library, op: Overload, define_again: Callable[[], object]
) -> None:
    """Destroy the library that defines `op` alone, unless something else holds `op`.

    The dispatcher's entries point at their Python objects without owning them, and
    PyTorch forgets the whole packet here. So what has an entry still is put back.
    """
    packet, overload = op.overloadpacket, op._overloadname
    private.destroy(library)
    # Once collected, it would forget the packet again, whoever has defined it since.
    torch.library._defs.difference_update(library._op_defs)
    library._op_defs.clear()
    if _C._dispatch_has_kernel(op._name):
        define_again()
    else:
        op.__class__ = _Undefined
        vars(packet).pop(overload, None)
        packet._dir[:] = [name for name in packet._dir if name != overload]
    if _C._jit_get_schemas_for_operator(op._schema.name):
        torch._ops._refresh_packet(packet)
        setattr(getattr(torch.ops, op.namespace), packet.__name__, packet)


def kernel_origin(name: str, key: str) -> str | None:
    """The file that registered the active kernel. The operator may be undefined."""
    line = rf"^{key}(?:\[alias\])?: (?:registered at (.*?):\d+ ::)?"
    found = re.search(line, _C._dispatch_dump(name), re.MULTILINE)
    return (found[1] or "").replace("\\", "/") if found else None


def composite_schemas(namespace: str) -> dict[str, Any]:
    names = _C._dispatch_get_registrations_for_dispatch_key("CompositeImplicitAutograd")
    found = {}
    for name in names:
        base, _, overload = name.partition(".")
        if base.startswith(f"{namespace}::"):
            with suppress(RuntimeError):  # a kernel may come before its operator
                found[name] = _C._get_schema(base, overload)
    return found


def has_derivative(op: Overload, device: torch.device) -> bool:
    """Whether more than PyTorch's fallback serves the operator's Autograd key."""
    from torch._library.custom_ops import OPDEFS

    if definition := OPDEFS.get(private.name_of(op)):
        return definition._backward_fn is not None
    own = f"Autograd{_C._dispatch_key_for_device(device.type)}"
    keys = ("Autograd", own)
    return any(kernel_origin(private.name_of(op), key) is not None for key in keys)


def has_dispatch_rule(name: str, mode: type) -> bool:
    entry = torch._library.simple_registry.singleton.find(name)
    return entry.torch_dispatch_rules.find(mode) is not None


def takes_numbers_as_tensors(op: Overload) -> bool:
    return bool(_C._should_allow_numbers_as_tensors(op._schema.name.partition("::")[2]))


# Autograd.

SingleLevelFunction: Any = torch.autograd.function._SingleLevelFunction
below_autograd = _C._AutoDispatchBelowAutograd
forward_ad_enabled = torch.autograd.forward_ad._set_fwd_grad_enabled
is_forward_ad_enabled: Callable[[], bool] = _C._is_fwd_grad_enabled


def is_inside_function_forward() -> bool:
    """An autograd Function turns both modes off there, and no_grad only one."""
    is_off = not (torch.is_grad_enabled() or is_forward_ad_enabled())
    return is_off and not torch.is_inference_mode_enabled()


def after_autograd(keys: KeySet) -> KeySet:
    return keys & _C._after_autograd_keyset


def device_keys_in(keys: KeySet) -> KeySet:
    return keys & _C._dispatch_keyset_full_after(private.DispatchKey.BackendSelect)


def backend_keys(device: torch.device) -> KeySet:
    return private.key_set([_C._dispatch_key_for_device(device.type)])


def owner_of(tensor: Tensor) -> Tensor:
    """The tensor that holds the history of a view."""
    return tensor if tensor._base is None else tensor._base


def has_tangent(tensor: Tensor) -> bool:
    """From an Autograd kernel, where a transform's wrapper is of the current level."""
    if not private.tracks_gradient(tensor):
        return private.has_tangent(tensor)
    top = _functorch.peek_interpreter_stack()
    if top is None or top.key() != _functorch.TransformType.Jvp:
        return False
    return torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None


def share_version(first: Tensor, second: Tensor) -> bool:
    """Whether they count their writes together, as a tensor and its `detach()` do."""
    before = first._version, second._version
    torch.autograd.graph.increment_version(second)
    is_shared = first._version != before[0]
    _C._autograd._unsafe_set_version_counter((second,), before[1:])
    return is_shared


def apply_at_this_level(function: Any, *args: Any) -> Any:
    """Apply a `SingleLevelFunction` from an Autograd kernel, also under torch.func."""
    was_allowed = _functorch.get_single_level_autograd_function_allowed()
    _functorch.set_single_level_autograd_function_allowed(True)
    try:
        return function.apply(*args)
    finally:
        _functorch.set_single_level_autograd_function_allowed(was_allowed)


@contextmanager
def autograd_on() -> Iterator[None]:
    """From inside a device's kernel, where callers may have switched it off."""
    needed = private.AUTOGRAD_KEYS | private.VIEW_TRACKING_KEYS | private.VALUE_KEYS
    with torch.inference_mode(False), torch.enable_grad():
        excluded = (private.excluded_keys() - needed) | private.FUNCTIONALIZE_KEYS
        with private.ForceKeys(private.included_keys(), excluded):
            yield


# vmap.

vmap_level: Callable[[], int] = _functorch.current_level
unwrap_batched: Callable[[Tensor, int], tuple[Tensor, int | None]]
unwrap_batched = _functorch._unwrap_batched
add_batch_dim: Callable[[Tensor, int, int], Tensor] = _functorch._add_batch_dim


def below_vmap() -> Any:
    return _C._ExcludeDispatchKeyGuard(private.key_set(["FuncTorchBatched"]))


# PyTorch's FunctionalTensorWrapper.


def below_functionalization() -> Any:
    return _C._ExcludeDispatchKeyGuard(private.FUNCTIONALIZE_KEYS)


def under_func_functionalize() -> bool:
    top = _functorch.peek_interpreter_stack()
    return top is not None and top.key() == _functorch.TransformType.Functionalize


def wrapper_in(tensor: Tensor) -> Tensor | None:
    """The wrapper that a tensor is, or holds under a compiler or a transform."""
    if isinstance(tensor, FunctionalTensor):
        return tensor.elem
    return next(filter(private.is_functional_wrapper, private.layers_of(tensor)), None)


is_base_wrapper: Callable[[Tensor], bool] = torch._is_functional_tensor_base


def replace_value(wrapper: Tensor, value: Tensor) -> None:
    if value.device.type == "xla":
        torch._propagate_xla_data(torch._from_functional_tensor(wrapper), value)
    torch._functionalize_replace(wrapper, value)
    torch._functionalize_commit_update(wrapper)
    torch._functionalize_sync(wrapper)


def count_recorded_write(tensor: Tensor) -> None:
    """Tell the compiler that autograd has seen a write to the tensor."""
    if (wrapper := wrapper_in(tensor)) is not None:
        with private.NoTorchFunction(), torch.enable_grad():
            torch._functionalize_replace(
                wrapper, torch._from_functional_tensor(wrapper)
            )


def view_chain(wrapper: Tensor) -> list[tuple[Any, ...]] | None:
    """Each view from the base on: its name, its output's number if any, its arguments.

    None if some view is not one of PyTorch's own.
    """
    chain = []
    for view in _C._functionalization.get_view_meta_sequence(wrapper):
        if not hasattr(view, "as_tuple"):
            return None
        fields = [
            field
            for field in view.as_tuple()
            if not isinstance(field, bool | _C._functionalization.InverseReturnMode)
        ]
        chain.append((type(view).__name__.removesuffix("_ViewMeta"), *fields))
    return chain


def is_on_lazy_device(tensor: Tensor) -> bool:
    return tensor.device.type in ("lazy", "xla")


def share_memory(first: Tensor, second: Tensor) -> bool:
    """Looks through functorch's wrappers. Lazy tensors have no memory to share."""
    first, second = private.layers_of(first)[-1], private.layers_of(second)[-1]
    return all(
        not is_on_lazy_device(t) and t.layout is torch.strided for t in (first, second)
    ) and private.is_alias_of(first, second)


# Compilers.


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
