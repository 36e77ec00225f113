"""Operators: finding them, their schemas, and their kernels."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

from .bindings import _C, DispatchKey, Overload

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


def quickest_call(op: Overload) -> Callable[..., Any]:
    """For an aten operator that gets only tensors, its function in `torch` parses less."""
    schema = op._schema
    types = {str(a.type) for a in schema.arguments if not a.kwarg_only}
    function = getattr(_C._VariableFunctions, schema.name.removeprefix("aten::"), None)
    is_plain = types == {"Tensor"} and schema.overload_name in ("", "Tensor")
    is_plain = is_plain and all(
        a.has_default_value() for a in schema.arguments if a.kwarg_only
    )
    return function if function and is_plain else direct_call(op)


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
    if op is torch.ops.aten._assert_tensor_metadata.default:
        # It makes the same checks, and leaves symbolic sizes symbolic.
        return lambda *args, **kwargs: op._op_dk(DispatchKey.Meta, *args, **kwargs)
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


parse_schema: Callable[[str], Any] = _C.parse_schema


def schema_text(op: Overload) -> str:
    """PyTorch prints `Tensor!` in a way that it cannot read."""
    return re.sub(r"\(\$\d+! -> \)", "!", str(op._schema))


def plain_type(item: Any, alias: Any = None) -> str:
    """The type of an argument or a result as schema text, without its own annotation."""
    plain = _C.Argument("x", item.real_type, None, None, False, alias)
    return str(_C.FunctionSchema("f", "", [plain], [], False, False))[2:-9]


def numbered_arguments(schema: Any, written: Collection[int] = ()) -> list[str]:
    """The arguments as schema text: positional, without defaults, and named by number."""

    def text(index: int, argument: Any) -> str:
        sets = {f"alias::w{index}"}
        alias = _C._AliasInfo(True, sets, sets) if index in written else None
        return f"{plain_type(argument, alias)} arg{index}"

    return [text(*item) for item in enumerate(schema.arguments)]


class _Undefined(torch._ops.OpOverload):
    """A graph may outlive the definition of its operator. Calling that would crash."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return find(self._name)(*args, **kwargs)


def remove_operator(
    library: torch.library.Library, op: Overload, define_again: Callable[[], object]
) -> None:
    """Destroy the library that defines `op` alone, unless something else holds `op`.

    The dispatcher's entries point at their Python objects without owning them, and
    PyTorch forgets the whole packet here. So what has an entry still is put back.
    """
    packet, overload = op.overloadpacket, op._overloadname
    destroy(library)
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
        space = getattr(torch.ops, op.namespace)
        setattr(space, packet.__name__, packet)
        # 2.9 cannot destroy another library unless the name is listed too.
        space._dir[:] = dict.fromkeys([*space._dir, packet.__name__])


def composite_schemas(namespace: str) -> dict[str, Any]:
    names = _C._dispatch_get_registrations_for_dispatch_key("CompositeImplicitAutograd")
    found = {}
    for name in names:
        base, _, overload = name.partition(".")
        if base.startswith(f"{namespace}::"):
            with suppress(RuntimeError):  # a kernel may come before its operator
                found[name] = _C._get_schema(base, overload)
    return found


def functionalized_names(namespace: str) -> set[str]:
    """The operators that have a Functionalize kernel."""
    names = _C._dispatch_get_registrations_for_dispatch_key("Functionalize")
    return {name for name in names if name.startswith(f"{namespace}::")}


def dispatch_rules(name: str) -> Any:
    """Has `find(mode)`, and `register(mode, rule)`, whose result has `destroy()`.

    The public way gives the rule of a `custom_op` to its definition, which keeps it for good.
    """
    return torch._library.simple_registry.singleton.find(name).torch_dispatch_rules


def takes_numbers_as_tensors(op: Overload) -> bool:
    return bool(_C._should_allow_numbers_as_tensors(op._schema.name.partition("::")[2]))
