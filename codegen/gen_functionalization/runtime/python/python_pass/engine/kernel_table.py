"""Which function serves each operator, worked out on first use."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ...compat.bindings import Overload
from ...compat.operators import composite_kernel, has_kernel, is_defined_as, name_of
from ...core.library import Kernel, Library, Signature
from . import opaque, shortcuts

Handler = Callable[[Any, Any, Any], Any]

# How C++ asks about a fake tensor, or one with symbolic sizes. They are no operators of a graph.
_SCATTERS = ("aten::select_scatter", "aten::slice_scatter", "aten::diagonal_scatter")
_QUERIES: dict[str, Callable[[torch.Tensor], Any]] = {
    "prim::device": lambda tensor: tensor.device,
    "aten::size": lambda tensor: [*map(int, tensor.shape)],
    "aten::stride": lambda tensor: [*map(int, tensor.stride())],
}


class KernelTable(dict[Overload, Handler]):
    """A handler takes `ctx`, and the arguments as the dispatcher passes them.

    `special` gives the handlers that come before any library's.
    """

    def __init__(
        self, libraries: tuple[Library, ...], special: Callable[[Any], Handler | None]
    ) -> None:
        self._special = special
        # By `id`, since an operator's hash is a call into Python.
        self.shortcuts: dict[int, shortcuts.Shortcut] = {}
        self._libraries = [
            (library, library.foreign) for library in reversed(libraries)
        ]

    def __missing__(self, op: Overload) -> Handler:
        handler = self[op] = self._special(op) or self.bind(op)
        return handler

    def kernel_of(self, op: Overload) -> Kernel | None:
        library = self._library_of(name_of(op))
        return None if library is None else library.kernels[name_of(op)]

    def _library_of(self, name: str) -> Library | None:
        for library, foreign in self._libraries:
            if name in library.kernels and name not in foreign:
                return library
        return None

    def bind(self, op: Overload) -> Handler:
        name = name_of(op)
        if (library := self._library_of(name)) is not None:
            kernel = library.kernels[name]
            if not is_defined_as(name, kernel.schema):
                raise RuntimeError(
                    f"{name} was generated from `{kernel.schema}`, but is defined as"
                    f" `{op._schema}`. Correct the YAML and generate again."
                )
            function, signature = _counting_writes(op, kernel.function), Signature(op)
            if shortcut := shortcuts.for_view(op, library):
                self.shortcuts[id(op)] = shortcut
            return _with_flat_arguments(function, signature)
        if name in _QUERIES:
            return lambda ctx, args, kwargs: _QUERIES[name](args[0])
        if name == "aten::from_file":
            # Its memory is the file's, so it is a tensor from outside.
            return lambda ctx, args, kwargs: op(*args, **(kwargs or {}))
        if name == "aten::_sparse_coo_tensor_with_dims_and_tensors":
            return partial(opaque.construct, op)
        if name == "aten::_to_copy":
            return lambda ctx, args, kwargs: ctx.run_transfer(op, args, kwargs)
        if name in _SCATTERS:
            return lambda ctx, args, kwargs: ctx.run_scatter(op, args, kwargs)
        if has_aliases(op) or composite_kernel(op):
            return lambda ctx, args, kwargs: ctx.run_unknown(op, args, kwargs or {})
        if op.namespace == "aten" and torch.Tag.dynamic_output_shape in op.tags:
            return lambda ctx, args, kwargs: ctx.run_sized_by_data(op, args, kwargs)
        if op.namespace == "aten":
            if shortcut := shortcuts.for_operator(op):
                self.shortcuts[id(op)] = shortcut
            return lambda ctx, args, kwargs: ctx.run_aten(op, args, kwargs)
        return lambda ctx, args, kwargs: ctx.run(op, args, kwargs)


def _counting_writes(op: Overload, kernel: Callable[..., Any]) -> Any:
    """An operator over one list leaves it to its device's kernel to count its writes."""
    arguments = op._schema.arguments
    written = [i for i, argument in enumerate(arguments) if argument.is_write]
    is_list = len(written) == 1 and arguments[written[0]].type.kind() == "ListType"
    if op.namespace != "aten" or not is_list or has_kernel(op, "ADInplaceOrView"):
        return kernel

    def counting(ctx: Any, *values: Any) -> Any:
        result = kernel(ctx, *values)
        torch.autograd.graph.increment_version(values[written[0]])
        return result

    return counting


def _with_flat_arguments(function: Callable[..., Any], signature: Signature) -> Handler:
    count, flatten = signature.count, signature.flatten

    def handler(ctx: Any, args: Any, kwargs: Any) -> Any:
        return function(ctx, *(args if len(args) == count else flatten(args, kwargs)))

    return handler


def has_aliases(op: Overload) -> bool:
    schema = op._schema
    return any(
        item.alias_info is not None for item in (*schema.arguments, *schema.returns)
    )
