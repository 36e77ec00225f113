"""Operators that the runtime defines: variants, their derivatives, and in-place forms."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..compat.autograd import device_keys_in
from ..compat.bindings import DispatchKey, KeySet
from ..compat.dispatch import never_compile
from ..compat.functorch import add_batch_dim, below_vmap, unwrap_batched, vmap_level
from ..compat.operators import find, find_or_none, is_defined_as, remove_operator
from ..core.arguments import map_tensors, tensors_in, with_tensors
from ..core.library import Function, Op, name_in

# A composite registration would show a backend the views and mutations inside.
# Backends that are not listed reach these kernels through their CPU fallback.
DEVICE_KEYS = ("CPU", "CUDA", "HIP", "HPU", "MPS", "MTIA", "XPU", "PrivateUse1")

# What compilers know of an operator also holds for those derived from it.
_INHERITED_TAGS = (
    "cudagraph_unsafe",
    "data_dependent_output",
    "dynamic_output_shape",
    "flexible_layout",
    "needs_contiguous_strides",
    "needs_exact_strides",
    "needs_fixed_stride_order",
    "nondeterministic_seeded",
)

lock = threading.RLock()

# A library that is collected takes its registrations with it.
_libraries: dict[str, torch.library.Library] = {}


def inherited_tags(source: str) -> list[Any]:
    op = find_or_none(source)
    inherited = [tag for tag in (op.tags if op else ()) if tag.name in _INHERITED_TAGS]
    return [torch.Tag.pt2_compliant_tag, *inherited]


def derived_name(name: str, suffix: str) -> str:
    """These names are the runtime's own. Inductor's code cannot call one that begins `__`."""
    namespace, _, local = name.partition("::")
    base, dot, overload = local.partition(".")
    return f"{namespace}::_generated_{base}_{suffix}{dot}{overload}"


def is_defined(schema: str) -> bool:
    """Raises if the name is taken by another operator."""
    name = name_in(schema)
    op = find_or_none(name)
    if op is not None and not is_defined_as(name, schema):
        raise RuntimeError(
            f"The generated module needs the operator `{schema}`, but `{op._schema}` is"
            " defined already. List that operator in the YAML and generate again: it"
            " will be used if it fits, and another name taken if not."
        )
    return op is not None


def define(schema: str, tags: Sequence[Any]) -> torch.library.Library:
    """The result takes the kernels, and lives until `undefine`."""
    name = name_in(schema)
    namespace, _, local = schema.partition("::")
    library = torch.library.Library(namespace, "FRAGMENT")
    library.define(local, tags=tags)
    _libraries[name] = library
    return library


def undefine(name: str, define_again: Callable[[], object]) -> None:
    """An operator that a loaded library has come to use stays defined."""
    if library := _libraries.pop(name, None):
        remove_operator(library, find(name), define_again)


def taking_values(op: Op, function: Function) -> Function:
    """A kernel for the dispatcher, from a function of one list with every argument."""

    def kernel(*args: Any, **kwargs: Any) -> Any:
        return function(list(op.signature.flatten(args, kwargs)))

    never_compile(kernel)
    return kernel


def add_kernels(
    library: torch.library.Library,
    op: Op,
    *,
    compute: Function,
    fake: Function,
    autograd: Function,
) -> None:
    """For a functional operator. Each function takes the list of its arguments."""
    for key in DEVICE_KEYS:
        library.impl(op.name, taking_values(op, compute), key)
    torch.library.register_fake(op.name, taking_values(op, fake), lib=library)
    library.impl(op.name, taking_values(op, autograd), "Autograd")
    batched = taking_values(op, lambda values: _once_per_sample(op, values))
    library.impl(op.name, batched, "FuncTorchBatched")
    if not any(str(a.type) == "Tensor" for a in op.overload._schema.arguments):
        without = _also_without_tensors(op, taking_values(op, compute))
        library.impl(op.name, without, "BackendSelect", with_keyset=True)


def _also_without_tensors(op: Op, kernel: Function) -> Function:
    """A call with only optional tensors may give the dispatcher no device to go by."""

    def select(keys: KeySet, /, *args: Any, **kwargs: Any) -> Any:
        keys = device_keys_in(keys)
        if keys.highestPriorityTypeId() == DispatchKey.Undefined:
            return kernel(*args, **kwargs)
        return op.overload.redispatch(keys, *args, **kwargs)

    return select


def _once_per_sample(op: Op, values: list[Any]) -> Any:
    """vmap's own fallback takes neither lists nor optional results."""
    level = vmap_level()
    unwrapped = [unwrap_batched(t, level) for t in tensors_in(values)]
    sizes = [tensor.shape[dim] for tensor, dim in unwrapped if dim is not None]
    with below_vmap():
        if not sizes:
            return op(*values)
        if sizes[0] == 0:
            raise NotImplementedError(f"vmap of {op.name} needs at least one sample.")
        samples = []
        for index in range(sizes[0]):
            sample = [t if d is None else t.select(d, index) for t, d in unwrapped]
            samples.append(op(*with_tensors(values, sample)))
        if any(_numbers_in(sample) != _numbers_in(samples[0]) for sample in samples):
            raise NotImplementedError(
                f"vmap of {op.name} gives results that are no tensors, and that differ."
            )
        columns = zip(*map(tensors_in, samples), strict=True)
        stacked: list[Tensor] = [torch.stack(column) for column in columns]
    batched = [add_batch_dim(tensor, 0, level) for tensor in stacked]
    return with_tensors(samples[0], batched)


def _numbers_in(result: Any) -> Any:
    return map_tensors(lambda _: None, result)
