"""Every private PyTorch API that the runtime uses, so that a new release is mended here.

The exceptions are `op._schema` and `tensor._version`.
"""

from __future__ import annotations

import sys
import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import torch.utils._python_dispatch as python_dispatch
import torch.utils._pytree as pytree
from torch._functorch import pyfunctorch
from torch.utils.weak import WeakTensorKeyDictionary

_C: Any = torch._C
_functorch = _C._functorch

Overload = Any
KeySet = Any
DispatchKey = _C.DispatchKey

WeakTensorDict: Any = WeakTensorKeyDictionary
tree_map = pytree.tree_map
tree_leaves = pytree.tree_leaves
tree_flatten = pytree.tree_flatten
tree_unflatten = pytree.tree_unflatten


# Operators.

_found: dict[str, Overload] = {}


def find_or_none(name: str) -> Overload | None:
    """The operator `ns::base.overload`, if it is defined now."""
    if name in _found:
        return _found[name]
    namespace, _, local = name.partition("::")
    base, _, overload = local.partition(".")
    try:
        # Going through __getattr__ also reaches names that an attribute hides.
        space = vars(torch.ops).get(namespace)
        if not isinstance(space, torch._ops._OpNamespace):
            space = torch._ops._OpNamespace(namespace)
            vars(torch.ops).setdefault(namespace, space)
        packet: Any = vars(space).get(base)
        if not isinstance(packet, torch._ops.OpOverloadPacket):
            packet = _packet(space, base)
        op = vars(packet).get(overload or "default")
        if not isinstance(op, torch._ops.OpOverload):
            op = _overload(packet, overload or "default")
    except AttributeError:
        return None
    # Only aten's own operators can never be undefined again.
    if namespace == "aten" and not op._defined_in_python:
        _found[name] = op
    return op


def _packet(space: Any, base: str) -> Any:
    with _attribute_kept(space, base):
        return space.__getattr__(base)


def _overload(packet: Any, overload: str) -> Overload:
    with _attribute_kept(packet, overload):
        return packet.__getattr__(overload)


@contextmanager
def _attribute_kept(owner: Any, name: str) -> Iterator[None]:
    # A lookup caches its result as an attribute, over whatever had that name.
    before = {name: vars(owner)[name]} if name in vars(owner) else {}
    try:
        yield
    finally:
        vars(owner).update(before)


def find(name: str) -> Overload:
    op = _found.get(name) or find_or_none(name)
    if op is None:
        raise RuntimeError(
            f"{name} is not defined. Import or load the library that defines it first."
        )
    return op


def is_permanent(op: Overload) -> bool:
    return op is _found.get(name_of(op))


def direct_call(op: Overload) -> Callable[..., Any]:
    """`op` without its Python frame."""
    return op._op  # type: ignore[no-any-return]


def name_of(op: Overload) -> str:
    schema = op._schema
    return (
        f"{schema.name}.{schema.overload_name}" if schema.overload_name else schema.name
    )


def is_defined_as(name: str, schema: str) -> bool:
    base, _, overload = name.partition(".")
    try:
        defined = _C._get_schema(base, overload)
        return str(defined) == schema or _shape(defined) == _shape(
            _C.parse_schema(schema)
        )
    except RuntimeError:
        return False


def _shape(schema: Any) -> list[Any]:
    """What a kernel relies on; defaults and the letters of alias sets are not part of it."""

    def shape(item: Any) -> tuple[Any, ...]:
        alias = item.alias_info
        return str(item.type), item.kwarg_only, alias and alias.is_write

    arguments = [(a.name, *shape(a)) for a in schema.arguments]
    return [arguments, [shape(result) for result in schema.returns]]


def has_kernel(op: Overload, key: Any) -> bool:
    name = name_of(op)
    return bool(
        _C._dispatch_has_kernel(name)
        and _C._dispatch_has_kernel_for_dispatch_key(name, key)
    )


def composite_kernel(op: Overload) -> Callable[..., Any] | None:
    """The CompositeImplicitAutograd kernel that a call would run, in the current state."""
    key = DispatchKey.CompositeImplicitAutograd
    if not has_kernel(op, key):
        return None

    def run(*args: Any, **kwargs: Any) -> Any:
        if _C._dispatch_tls_is_dispatch_key_included(DispatchKey.PythonDispatcher):
            return op.decompose(*args, **kwargs)
        return op._op_dk(key, *args, **kwargs)

    return run


def default_kernel(op: Overload) -> Callable[..., Any] | None:
    """The kernel that serves backends without their own."""
    for key in (
        DispatchKey.CompositeExplicitAutogradNonFunctional,
        DispatchKey.CompositeExplicitAutograd,
    ):
        # Asking for a kernel that is not there crashes the process.
        if has_kernel(op, key):
            return lambda *args, **kwargs: op._op_dk(key, *args, **kwargs)
    return None


def has_backend_kernel(op: Overload, device: torch.device) -> bool:
    return has_kernel(op, _C._dispatch_key_for_device(device.type))


def destroy(library: torch.library.Library) -> None:
    library._destroy()


def overloads_of(op: Any) -> list[Overload]:
    if isinstance(op, torch._ops.OpOverloadPacket):
        return [getattr(op, name) for name in op.overloads()]
    return [op] if isinstance(op, torch._ops.OpOverload) else []


# Dispatch state.

ForceKeys = _C._ForceDispatchKeyGuard
ExcludeKeys = _C._ExcludeDispatchKeyGuard
NoTorchFunction = _C.DisableTorchFunction
InferenceMode = _C._InferenceMode
mode_count: Callable[[], int] = _C._len_torch_dispatch_stack
included_keys: Callable[[], KeySet] = _C._dispatch_tls_local_include_set
excluded_keys: Callable[[], KeySet] = _C._dispatch_tls_local_exclude_set
without_modes = python_dispatch._disable_current_modes
disabled_torch_function = _C._disabled_torch_function_impl


def key_set(names: Iterable[str]) -> KeySet:
    keys = _C.DispatchKeySet(DispatchKey.Undefined)
    for name in names:
        keys = keys.add(getattr(DispatchKey, name))
    return keys


PYTHON_KEYS = key_set(["Python", "PythonTLSSnapshot"])
VIEW_TRACKING_KEYS = key_set(["ADInplaceOrView"])
AUTOGRAD_KEYS = key_set(
    ["AutogradFunctionality", "AutogradOther", "AutogradNestedTensor"]
)
AUTOCAST_KEYS = key_set(n for n in DispatchKey.__members__ if n.startswith("Autocast"))
TRANSFORM_KEYS = key_set(
    [
        "FuncTorchDynamicLayerFrontMode",
        "FuncTorchDynamicLayerBackMode",
        "FuncTorchVmapMode",
    ]
)
# What a value needs for its own sake, and a Python handler finds switched off.
VALUE_KEYS = key_set(["Functionalize", "Conjugate", "Negative", "ZeroTensor"])
# torch.export records calls at this key, above autograd and above any mode.
EXPORT_KEYS = key_set(["PreDispatch"])
_OBSERVER_KEYS = (
    PYTHON_KEYS | VIEW_TRACKING_KEYS | AUTOGRAD_KEYS | TRANSFORM_KEYS | EXPORT_KEYS
)


def silently() -> Any:
    """A guard under which no mode, subclass, transform or autograd sees a call."""
    return ExcludeKeys(_OBSERVER_KEYS)


def with_callers_autocast(op: Overload) -> Any:
    """A guard for a mode to call `op` under, so that its kernel meets autocast as in eager."""
    nesting = torch.autocast_increment_nesting() - 1
    torch.autocast_decrement_nesting()
    if not nesting or op.has_kernel_for_any_dispatch_key(AUTOCAST_KEYS):
        return nullcontext()
    with torch.overrides.enable_reentrant_dispatch():
        enabled = AUTOCAST_KEYS - excluded_keys()
    return ForceKeys(included_keys(), excluded_keys() - enabled)


def has_python_key(tensor: torch.Tensor) -> bool:
    return bool(_C._dispatch_keys(tensor).has(DispatchKey.Python))


def never_compile(function: Callable[..., Any]) -> None:
    """Keep Dynamo out of a function and its callees, without importing Dynamo."""
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(
        function.__code__, frames._FrameExecStrategy(skip, skip)
    )


class DispatchMode(python_dispatch.TorchDispatchMode):
    """A mode that may be entered in several threads at once.

    PyTorch saves and restores process-wide flags around a mode. With one history for all
    instances, the last to leave restores what the first one found.
    """

    _histories: tuple[deque[bool], ...] = (deque(), deque(), deque())
    _lock = threading.Lock()

    def __init__(self) -> None:
        (
            self.old_dispatch_mode_flags,
            self.old_non_infra_dispatch_mode_flags,
            self.old_without_ignore_compile_internals_dispatch_mode_flags,
        ) = self._histories

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __enter__(self) -> Any:
        with self._lock:
            return super().__enter__()  # type: ignore[no-untyped-call]

    def __exit__(self, *error: Any) -> None:
        with self._lock:
            super().__exit__(*error)  # type: ignore[no-untyped-call]


@contextmanager
def mode_pushed(mode: DispatchMode) -> Iterator[None]:
    _C._push_on_torch_dispatch_stack(mode)
    try:
        yield
    finally:
        _C._pop_torch_dispatch_stack(None)


def mode_stack() -> list[Any]:
    return [_C._get_dispatch_stack_at(i) for i in range(mode_count())]


@contextmanager
def below_mode(mode: DispatchMode) -> Iterator[None]:
    """Suspend `mode` and the modes above it, if it is on this thread's stack."""
    stack = mode_stack()
    suspended = stack[stack.index(mode) :] if mode in stack else []
    for _ in suspended:
        _C._pop_torch_dispatch_stack(None)
    try:
        yield
    finally:
        for each in suspended:
            _C._push_on_torch_dispatch_stack(each)


def in_backward() -> bool:
    return bool(_C._current_graph_task_id() != -1)


# functorch.

transforms_depth: Callable[[], int] = _functorch.get_dynamic_layer_stack_depth
transforms_cleared = pyfunctorch.temporarily_clear_interpreter_stack
transforms_restored = pyfunctorch.temporarily_restore_interpreter_stack
is_transformed: Callable[[torch.Tensor], bool] = _functorch.is_functorch_wrapped_tensor
tracks_gradient: Callable[[torch.Tensor], bool] = _functorch.is_gradtrackingtensor
is_batched: Callable[[torch.Tensor], bool] = _functorch.is_batchedtensor
transform_level: Callable[[torch.Tensor], int] = _functorch.maybe_get_level
unwrap_if_dead: Callable[[torch.Tensor], torch.Tensor] = _functorch.unwrap_if_dead
is_functional_wrapper: Callable[[torch.Tensor], bool] = torch._is_functional_tensor
forward_ad_is_on: Callable[[], bool] = _C._is_fwd_grad_enabled
function_apply: Any = vars(_C._FunctionBase)["apply"]
# The class through which a custom Function reaches that: 2.14 no longer goes through Python.
_FUNCTION = torch.autograd.Function
_APPLIES_DIRECTLY = vars(_FUNCTION)["apply"] is function_apply


def hook_function_apply(hook: Callable[..., Any] | None) -> None:
    """`hook(cls, *args)` runs in place of the built-in `apply`, until this gets None."""
    owner: Any = _FUNCTION if _APPLIES_DIRECTLY else _FUNCTION.__base__
    if hook is not None:
        owner.apply = classmethod(hook)
    elif _APPLIES_DIRECTLY:
        owner.apply = function_apply
    elif "apply" in vars(owner):
        del owner.apply


def layers_of(tensor: torch.Tensor) -> list[torch.Tensor]:
    """A tensor, and what each of functorch's wrappers around it holds."""
    layers = [tensor]
    while is_transformed(layers[-1]):
        layers.append(_functorch.get_unwrapped(layers[-1]))
    return layers


def could_be_active_wrapper(tensor: torch.Tensor) -> bool:
    """Whether a transform on the stack has the level and the kind of this wrapper."""
    stack, level = _functorch.get_interpreter_stack() or [], transform_level(tensor)
    if not 0 < level <= len(stack):
        return False
    kind, kinds = stack[level - 1].key(), _functorch.TransformType
    if tracks_gradient(tensor):
        return kind in (kinds.Grad, kinds.Jvp)
    return bool(kind == (kinds.Vmap if is_batched(tensor) else kinds.Functionalize))


def has_tangent(tensor: torch.Tensor) -> bool:
    forward_ad = torch.autograd.forward_ad
    if forward_ad._current_level < 0 or is_transformed(tensor):
        return False
    # Unpacking takes a view, which needs autograd and which nothing else should see.
    with ForceKeys(VIEW_TRACKING_KEYS, PYTHON_KEYS), NoTorchFunction():
        return forward_ad.unpack_dual(tensor).tangent is not None


def is_tracing() -> bool:
    return _C._get_dispatch_mode(_C._TorchDispatchModeKey.PROXY) is not None


def is_exporting() -> bool:
    return bool(_C._dispatch_tls_is_dispatch_key_included(DispatchKey.PreDispatch))


def lazy_size_tracing() -> Any:
    """Under this guard a tracer records only the size arithmetic that an operator uses."""
    tracing = sys.modules.get("torch.fx.experimental.proxy_tensor")
    return (
        tracing.maybe_enable_thunkify() if tracing and mode_count() else nullcontext()
    )


# Tensors.

make_wrapper: Callable[..., Any] = torch.Tensor._make_wrapper_subclass
set_conj: Callable[[torch.Tensor, bool], None] = _C._set_conj
set_neg: Callable[[torch.Tensor, bool], None] = _C._set_neg
is_alias_of: Callable[[torch.Tensor, torch.Tensor], bool] = _C._is_alias_of
is_zero_tensor: Callable[[torch.Tensor], bool] = torch.Tensor._is_zerotensor
ZERO_KEYS = key_set(["ZeroTensor"])
forbid_raw_access: Callable[[torch.Tensor], None] = _C._set_throw_on_mutable_data_ptr
make_subclass: Callable[..., Any] = torch.Tensor._make_subclass
get_data: Callable[[torch.Tensor], torch.Tensor] = vars(_C.TensorBase)["data"].__get__
data_setter: Callable[..., None] = vars(_C.TensorBase)["data"].__set__


def set_data(tensor: torch.Tensor, data: torch.Tensor) -> None:
    # Export's tracer would answer PyTorch's type check with NotImplemented.
    with ExcludeKeys(EXPORT_KEYS):
        data_setter(tensor, data)


def put_on_storage(tensor: torch.Tensor, storage: Any) -> None:
    """Through the Meta kernel, which takes any device and symbolic sizes, and touches no data."""
    geometry = tensor.storage_offset(), tensor.shape, tensor.stride()
    with silently():
        set_storage = torch.ops.aten.set_.source_Storage_storage_offset
        set_storage._op_dk(DispatchKey.Meta, tensor, storage, *geometry)


def storage_key(storage: Any) -> int:
    return int(storage._cdata)


def base_of(view: torch.Tensor) -> Any:
    return view._base


def is_ordinary_view(tensor: torch.Tensor) -> bool:
    """Not taken under no_grad, in a custom Function, or as one of several outputs."""
    kinds = _C._autograd.CreationMeta
    return (
        tensor._is_view() and _C._autograd._get_creation_meta(tensor) == kinds.DEFAULT
    )


def take_again(view: torch.Tensor, base: torch.Tensor) -> torch.Tensor:
    """The same view of another base."""
    return view._view_func_unsafe(base)  # type: ignore[no-any-return]


def stored_grad(tensor: torch.Tensor) -> torch.Tensor | None:
    """`.grad` without the warning about tensors that are no leaves."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return tensor.grad


def is_solitary(tensor: torch.Tensor) -> bool:
    """Whether autograd knows of no other tensor or node that refers to it."""
    return not is_view(tensor) and is_only_held_by_python(tensor)


def python_key_is_off() -> bool:
    return bool(_C._dispatch_tls_is_dispatch_key_excluded(DispatchKey.Python))


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._is_view()


def is_only_held_by_python(tensor: torch.Tensor) -> bool:
    return bool(_C.TensorBase._use_count(tensor) == 1)


def swap_contents(a: torch.Tensor, b: torch.Tensor) -> None:
    a.__class__, b.__class__ = b.__class__, a.__class__
    _C._swap_tensor_impl(a, b)


def surely(condition: Any) -> bool:
    """A condition on sizes; false where it depends on data that tracing does not have."""
    if isinstance(condition, bool):
        return condition
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    return guard_or_false(condition)


# Re-functionalization.

FUNCTIONALIZE_KEYS = key_set(["Functionalize"])

BACKEND_KEYS = tuple(
    name
    for name in DispatchKey.__members__
    if f"Sparse{name}" in DispatchKey.__members__
)


def to_functional_wrapper(tensor: torch.Tensor) -> torch.Tensor:
    return torch._to_functional_tensor(tensor)


def from_functional_wrapper(wrapper: torch.Tensor) -> torch.Tensor:
    vars(torch)["_sync"](wrapper)
    return torch._from_functional_tensor(wrapper)


@contextmanager
def only_mode(mode: DispatchMode) -> Iterator[None]:
    """From inside a backend's kernel, let `mode` be the first to see each call."""
    above = FUNCTIONALIZE_KEYS | AUTOGRAD_KEYS | VIEW_TRACKING_KEYS | AUTOCAST_KEYS
    with (
        ForceKeys(included_keys(), (excluded_keys() | above) - PYTHON_KEYS),
        NoTorchFunction(),
        mode_pushed(mode),
    ):
        yield


@contextmanager
def functionalization_on() -> Iterator[None]:
    """Let wrappers reach PyTorch's pass, with views as copies, and nothing above it.

    Factories go straight to the backend, whose kernel may rely on the pass being on.
    """
    included = included_keys() - FUNCTIONALIZE_KEYS
    excluded = excluded_keys() | AUTOGRAD_KEYS | VIEW_TRACKING_KEYS | PYTHON_KEYS
    excluded = excluded - FUNCTIONALIZE_KEYS
    reapplied_views = _C._functionalization_reapply_views_tls()
    try:
        with ForceKeys(included, excluded):
            _set_reapply_views(False)
            yield
    finally:
        _set_reapply_views(reapplied_views)


def _set_reapply_views(reapply: bool) -> None:
    # The only setters also switch the key, and enabling refuses if it is on already.
    with ForceKeys(included_keys() - FUNCTIONALIZE_KEYS, excluded_keys()):
        if reapply:
            torch._enable_functionalization(reapply_views=True)
        else:
            torch._disable_functionalization()
