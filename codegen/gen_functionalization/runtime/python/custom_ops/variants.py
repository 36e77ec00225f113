"""Define the variants that a process lacks, from the operators that they derive from."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, cached_property, partial
from typing import Any

import torch
from torch import Tensor

from ..compat.autograd import backend_keys
from ..compat.bindings import Overload
from ..compat.dispatch import has_python_key
from ..compat.functorch import layers_of
from ..compat.operators import (
    find,
    find_or_none,
    has_kernel,
    is_defined_as,
    is_permanent,
    name_of,
    numbered_arguments,
    parse_schema,
    plain_type,
)
from ..compat.registrations import has_derivative
from ..compat.sizes import guard_or_false
from ..compat.wrapper import share_memory
from ..core.arguments import (
    as_list,
    as_result,
    clone_with_strides,
    map_tensors,
    paired,
    returned_arguments,
    tensors_in,
    with_tensors,
)
from ..core.geometry import geometry_of
from ..core.kernel_helpers import contiguous_clone
from ..core.library import Op, Variant, name_in
from .definitions import (
    add_kernels,
    define,
    derived_name,
    inherited_tags,
    is_defined,
    lock,
)
from .derivatives import Derivative
from .overlapping import laid_out
from .recording import (
    call_mutation,
    call_view,
    geometry_after,
    reads_like,
)

_COMPOSITE_KEYS = ("CompositeExplicitAutograd", "CompositeImplicitAutograd")

# Calls the source on a list of its arguments.
Call = Callable[[list[Any]], Any]


class LazyVariant(Variant):
    """Defined on first use, if the process lacks it."""

    _checked: Overload | None = None

    @property
    def overload(self) -> Overload:
        op = find_or_none(self.name)
        if op is None or (op is not self._checked and not is_permanent(op)):
            define_variant(self)
            op = self._checked = find(self.name)
        return op


def define_variant(variant: Variant) -> bool:
    """Whether this call defined it. The source may be defined later."""
    with lock:
        if is_defined(variant.schema):
            return False
        implementation, op = implementation_of(variant), Op(variant.name)
        tags = inherited_tags(name_in(variant.source))
        add_kernels(
            define(variant.schema, tags),
            op,
            compute=implementation.compute,
            fake=implementation.fake,
            autograd=lambda values: implementation.derivative.call(op, values),
        )
        return True


@cache
def implementation_of(variant: Variant) -> Implementation:
    roles = {
        "functional": Functional,
        "with_layout": WithLayout,
        "copy": Copy,
        "scatter": Scatter,
    }
    return roles[variant.role](variant)


class Implementation:
    """Each method takes the list of the variant's arguments."""

    def __init__(self, variant: Variant) -> None:
        self.variant = variant
        self.derivative = Derivative(
            variant.name, variant.schema, name_in(variant.source), self._under_autograd
        )

    @cached_property
    def source(self) -> Op:
        source = Op(name_in(self.variant.source))
        require_schema(source.overload, self.variant.source)
        return source

    @cached_property
    def schema(self) -> Any:
        return parse_schema(self.variant.source)

    def compute(self, values: list[Any]) -> Any:
        return self._results(values, self._call)

    def fake(self, values: list[Any]) -> Any:
        return self.compute(values)

    def _under_autograd(self, values: list[Any]) -> Any:
        return self._results(values, self._call_recorded)

    def _results(self, values: list[Any], call: Call) -> Any:
        raise NotImplementedError

    def _call(self, arguments: list[Any]) -> Any:
        return self.source(*arguments)

    def _call_recorded(self, arguments: list[Any]) -> Any:
        raise NotImplementedError

    def _has_derivative(self, arguments: list[Any]) -> bool:
        device = tensors_in(arguments)[0].device
        return has_derivative(self.source.overload, device)

    def _call_with_autograd(self, arguments: list[Any]) -> Any:
        """PyTorch's fallback would give opaque results a gradient of None."""
        if self._has_derivative(arguments):
            return self.source(*arguments)
        keys = backend_keys(tensors_in(arguments)[0].device)
        args, kwargs = self.source.signature.split(arguments)
        return self.source.overload.redispatch(keys, *args, **kwargs)


class Functional(Implementation):
    @cached_property
    def mutated(self) -> list[int]:
        names = [argument.name for argument in self.schema.arguments]
        return [names.index(name) for name in self.variant.mutated]

    @cached_property
    def returned(self) -> list[int | None]:
        names = [argument.name for argument in self.schema.arguments]
        by_rule = [names.index(name) if name else None for name in self.variant.returns]
        return by_rule or returned_arguments(self.schema)

    def returned_in(self, arguments: list[Any]) -> list[int | None]:
        """In place of an optional argument that is absent, a kernel returns what it likes."""
        return [
            None if at is None or arguments[at] is None else at for at in self.returned
        ]

    def places_in(self, arguments: list[Any]) -> list[int | None]:
        """For each result, the argument that it is the new value of, if any."""
        others = [at for at in self.mutated if at not in self.returned]
        return [*self.returned_in(arguments), *others]

    def with_layout(self) -> Functional:
        """The same form, for calls whose tensors overlap."""
        own, schema = self.variant, self.schema
        others = [
            schema.arguments[at] for at in self.mutated if at not in self.returned
        ]
        arguments = ", ".join([*numbered_arguments(schema), "SymInt[] layout"])
        returns = ", ".join(map(plain_type, [*schema.returns, *others]))
        name = derived_name(name_in(own.source), "with_layout")
        text = f"{name}({arguments}) -> ({returns})"
        fields = own.source, own.mutated, False, own.returns
        return WithLayout(LazyVariant("with_layout", text, *fields))

    def fake(self, values: list[Any]) -> Any:
        targets = tensors_in([values[position] for position in self.mutated])
        is_empty = any(guard_or_false(target.numel() == 0) for target in targets)
        if needs_fake_call(self.source.overload, self.returned_in(values), is_empty):
            return self.compute(values)
        return self._results(values, lambda _: as_result([None] * len(self.returned)))

    def _results(self, values: list[Any], call: Call) -> Any:
        arguments = list(values)
        for position in self.mutated:
            arguments[position] = map_tensors(clone_with_strides, values[position])
        return as_result(self.results_of(arguments, call(arguments)))

    def results_of(self, arguments: list[Any], returns: Any) -> list[Any]:
        """The variant's results, from the source's returns and its arguments afterwards."""
        items = as_list(self.source.overload, returns)
        check_returned(self.source.name, items, self.returned, arguments)
        return [
            items[index] if at is None else arguments[at]
            for index, at in enumerate(self.places_in(arguments))
        ]

    def _call_recorded(self, arguments: list[Any]) -> Any:
        if self._has_derivative(arguments):
            return self.source(*arguments)
        return call_mutation(
            self.source.name,
            lambda: self._call_with_autograd(arguments),
            tensors_in(arguments),
            tensors_in([arguments[position] for position in self.mutated]),
        )


class WithLayout(Functional):
    """Its last argument says how the others overlap: see `overlap_layout`."""

    def fake(self, values: list[Any]) -> Any:
        return super().fake([*values[:-1], []])

    def _results(self, values: list[Any], call: Call) -> Any:
        def on_shared_memory(arguments: list[Any]) -> Any:
            tensors = tensors_in(arguments)
            shared = laid_out(tensors, values[-1])
            given = with_tensors(arguments, shared)
            returns = call(given)
            for at in self.mutated:
                for own, view in paired(arguments[at], given[at]):
                    if view is not own:
                        own.copy_(view)
            originals = dict(zip(map(id, shared), tensors, strict=True))
            return map_tensors(lambda t: originals.get(id(t), t), returns)

        return super()._results(values[:-1], on_shared_memory)


class _OfView(Implementation):
    @cached_property
    def _changed(self) -> int | None:
        """The argument that an in-place view changes."""
        arguments = self.schema.arguments
        return next((i for i, a in enumerate(arguments) if a.is_write), None)

    def _call(self, arguments: list[Any]) -> Any:
        """The views. An in-place view gets an alias to change."""
        if self._changed is None:
            return self.source(*arguments)
        alias = torch.ops.aten.alias.default(arguments[self._changed])
        self._change(arguments, alias)
        return alias

    def _change(self, arguments: list[Any], tensor: Tensor) -> None:
        self.source(
            *(tensor if i == self._changed else a for i, a in enumerate(arguments))
        )

    def _call_recorded(self, arguments: list[Any]) -> Any:
        name = self.source.name
        if self._changed is None:
            return call_view(
                name, lambda: self._call_with_autograd(arguments), tensors_in(arguments)
            )
        base, change = arguments[self._changed], partial(self._change, arguments)
        return geometry_after(name, change, base).view_of(base)


class Copy(_OfView):
    def _results(self, values: list[Any], call: Call) -> Any:
        if self.variant.reshapes:
            return call([contiguous_clone(values[0]), *values[1:]])
        return map_tensors(contiguous_clone, call(values))


class Scatter(_OfView):
    """Takes the base, the changed view, the view's others, and perhaps an output's number."""

    def fake(self, values: list[Any]) -> Any:
        return clone_with_strides(values[0])

    @cached_property
    def _base(self) -> int:
        base = parse_schema(self.variant.schema).arguments[0].name
        return [argument.name for argument in self.schema.arguments].index(base)

    def _results(self, values: list[Any], call: Call) -> Any:
        name, count = self.source.name, len(self.schema.arguments)
        result, changed = clone_with_strides(values[0]), values[1]
        arguments, (number,) = values[2 : count + 1], values[count + 1 :] or [0]
        arguments.insert(self._base, result)
        views = tensors_in(call(arguments))
        if not 0 <= number < len(views):
            raise IndexError(f"{name} has no output number {number}")
        view = views[number]
        if view.shape != changed.shape:
            raise RuntimeError(
                f"expected src to have the size of the view {name}, {list(view.shape)},"
                f" but got {list(changed.shape)}"
            )
        if view.numel() and not share_memory(view, result):
            raise RuntimeError(
                f"cannot scatter into {name}, which returns a copy for these strides."
            )
        if geometry_of(view).overlaps_itself:
            raise RuntimeError(
                f"cannot scatter into {name}, whose elements overlap here. Give it the"
                " rule `inverse: elements`, or write to a clone."
            )
        if view.requires_grad and reads_like(result, view):
            # Autograd refuses a write to one of several outputs.
            view = geometry_of(view).view_of(result)
        view.copy_(changed)
        return result


def check_returned(
    name: str, items: list[Any], returned: list[int | None], arguments: list[Any]
) -> None:
    """A pass gives the caller the mutated argument itself, in place of such a return."""
    for item, at in zip(items, returned, strict=True):
        if at is not None and _is_another_view(item, arguments[at], arguments):
            raise NotImplementedError(
                f"{name} returns another view than the argument that it mutates. Split"
                " it into a mutation and a view, or give it a `decomposition` rule."
            )


def _is_another_view(result: Any, target: Any, arguments: list[Any]) -> bool:
    if result is target or not (type(result) is Tensor and type(target) is Tensor):
        return False
    # A fake kernel may return anything that has the right shape.
    if result.is_meta or has_python_key(layers_of(result)[-1]):
        return False
    if result.shape != target.shape:
        return True
    if share_memory(result, target):
        return not geometry_of(result).same_elements(geometry_of(target))
    return any(share_memory(result, t) for t in tensors_in(arguments))


def require_schema(op: Overload, schema: str) -> None:
    name = name_of(op)
    if not is_defined_as(name, schema):
        raise RuntimeError(
            f"{name} was generated from `{schema}`, but is defined as `{op._schema}`."
            " Correct the YAML and generate again."
        )


def needs_fake_call(op: Overload, returned: list[int | None], is_empty: bool) -> bool:
    """Without a Meta kernel, mutated tensors are taken to keep their shapes.

    `is_empty` says that one of them has no elements.
    """
    returns = zip(op._schema.returns, returned, strict=True)
    if any(at is None and str(item.type) != "NoneType" for item, at in returns):
        return True
    if has_kernel(op, "Meta"):
        return True
    # A kernel for all devices may read memory, so it runs only where it must resize.
    return is_empty and any(has_kernel(op, key) for key in _COMPOSITE_KEYS)
