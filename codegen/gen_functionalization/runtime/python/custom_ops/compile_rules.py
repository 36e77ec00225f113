"""Custom mutations under torch.compile and export.

PyTorch wraps most of them in `auto_functionalized`, whose copies Inductor undoes. Those stay
its own. For the others, an operator with a schema that it does wrap stands in.
"""

from __future__ import annotations

import itertools
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ..compat.autograd import is_inside_function_forward
from ..compat.compilers import (
    CompilerTensor,
    auto_functionalize,
    can_be_keyword,
    has_symbolic_start,
    is_tracing_for_inductor,
    keep_copy_between,
    keeps_overlap_of_targets,
    untraced,
)
from ..compat.operators import composite_kernel, numbered_arguments
from ..compat.registrations import kernel_owner
from ..compat.sizes import guard_or_false
from ..compat.wrapper import count_recorded_write, innermost_value
from ..core.arguments import (
    as_list,
    as_result,
    map_tensors,
    returned_arguments,
    tensors_in,
)
from ..core.library import Op
from ..wrapper.context import WrapperContext
from .declared import DeclaredOp
from .definitions import (
    define,
    derived_name,
    inherited_tags,
    is_defined,
    lock,
    taking_values,
)
from .kernels import run_kernel
from .overlapping import listed_in
from .recording import is_parameter
from .variants import check_returned, needs_fake_call


class InPlaceForm(Op):
    """Declares every write of `source`, and returns only the fresh results."""

    def __init__(self, source: DeclaredOp) -> None:
        super().__init__(derived_name(source.name, "in_place"))
        self._source = source

    @cached_property
    def returned(self) -> list[int | None]:
        return returned_arguments(self._source.schema)

    @cached_property
    def _fresh(self) -> list[int]:
        returns = self._source.schema.returns
        return [
            index
            for index, at in enumerate(self.returned)
            if at is None and str(returns[index].type) != "NoneType"
        ]

    @cached_property
    def is_possible(self) -> bool:
        """`auto_functionalized` takes no other results than single tensors."""
        returns = self._source.schema.returns
        return all(str(returns[i].type) == "Tensor" for i in self._fresh)

    @cached_property
    def _schema(self) -> str:
        source = self._source
        arguments = numbered_arguments(source.schema, source.writes)
        returns = ", ".join("Tensor" for _ in self._fresh)
        return f"{self.name}({', '.join(arguments)}) -> ({returns})"

    def ensure_defined(self) -> bool:
        """Whether this call defined it."""
        with lock:
            if not self.is_possible or is_defined(self._schema):
                return False
            library = define(self._schema, inherited_tags(self._source.name))
            compute = taking_values(self, self._compute)
            library.impl(self.name, compute, "CompositeExplicitAutograd")
            fake = taking_values(self, self._fake)
            torch.library.register_fake(self.name, fake, lib=library)
            return True

    def _compute(self, values: list[Any]) -> Any:
        source = self._source
        targets = source.targets(values)
        shapes = [target.shape for target in targets]
        returns = as_list(source.overload, source(*values))
        check_returned(source.name, returns, self.returned, values)
        if any(t.shape != shape for t, shape in zip(targets, shapes, strict=True)):
            raise RuntimeError(
                f"{source.name} resizes a tensor that has elements, which torch.compile"
                " cannot follow. Pass one of the right shape, or an empty one."
            )
        return as_result([returns[index] for index in self._fresh])

    def _fake(self, values: list[Any]) -> Any:
        if needs_fake_call(self._source.overload, self.returned, is_empty=False):
            return self._compute(values)
        return None

    def call_in(self, mode: Any, values: list[Any]) -> Any:
        """The operator's own returns."""
        self.ensure_defined()
        results = auto_functionalize(mode, self.overload, values)
        fresh = dict(zip(self._fresh, as_list(self.overload, results), strict=True))
        return as_result(
            [
                fresh.get(index) if at is None else values[at]
                for index, at in enumerate(self.returned)
            ]
        )


class CompileRule:
    """What the compiler's FunctionalTensorMode does with one operator."""

    def __init__(self, op: DeclaredOp) -> None:
        self.op, self.export_variants = op, False
        self.in_place_form = InPlaceForm(op)

    def __call__(self, mode: Any, args: Any, kwargs: Any) -> Any:
        op = self.op
        # The author may have registered kernels since.
        is_authors = kernel_owner(op.name, "Functionalize") == "author"
        if is_authors or not op.matches() or composite_kernel(op.overload):
            return NotImplemented
        values = op.values(args, kwargs)
        targets = op.targets(values)
        if not (targets or op.schema.is_mutable):
            return NotImplemented
        for_inductor = is_tracing_for_inductor()
        # AOTInductor traces as export does, and nobody sees that graph.
        for_export = torch.compiler.is_exporting() and not for_inductor
        ctx = WrapperContext(mode)
        layout = op.layout(ctx, values)
        # `auto_functionalized` and the form that stands in for it go by the schema.
        needs_variant = (
            op.kernel.hides_results
            or self._reads_a_target(values, layout)
            or (for_inductor and self._misleads_inductor(values))
        )
        if for_inductor:
            _keep_copies(targets, tensors_in(values))
        # Libraries pass one tensor in several slots that they seldom write to.
        wants_variant = for_export and self.export_variants and not layout
        if not (needs_variant or wants_variant) and self._pytorch_can_wrap(values):
            result = self._wrapped_by_pytorch(mode, args, kwargs)
        elif op.kernel.decomposition is not None:
            with mode:
                result = op.kernel.decomposition(*values)
        elif not (needs_variant or for_export) and self._form_can_stand_in(values):
            result = self.in_place_form.call_in(mode, values)
        else:
            result = run_kernel(op, ctx, *values)
        # The compiler would take the write for one under no_grad, and drop its gradient.
        if is_inside_function_forward():
            for target in targets:
                if not is_parameter(target):
                    count_recorded_write(target)
        return result

    def _reads_a_target(self, values: list[Any], layout: list[int]) -> bool:
        """`auto_functionalized` keeps an overlap only between the arguments that it writes."""
        are_written = self.op.are_written(values)
        listed = listed_in(layout, tensors_in(values))
        keeps = keeps_overlap_of_targets()
        return not all(keeps and are_written[number] for number, *_ in listed)

    def _pytorch_can_wrap(self, values: list[Any]) -> bool:
        op = self.op
        if not op.is_auto_functionalized() or op.hides_writes(values):
            return False
        names = [a.name for a in op.schema.arguments if not a.is_write]
        return all(map(can_be_keyword, names)) and not self._has_holes(values)

    def _wrapped_by_pytorch(self, mode: Any, args: Any, kwargs: Any) -> Any:
        """With the tag `inplace` or `out`, its result would not alias the argument."""
        op, values = self.op.overload, self.op.values(args, kwargs)
        result = mode.__torch_dispatch__(op, [CompilerTensor], args, kwargs)
        pairs = zip(as_list(op, result), self.in_place_form.returned, strict=True)
        return as_result([item if at is None else values[at] for item, at in pairs])

    def _form_can_stand_in(self, values: list[Any]) -> bool:
        form, targets = self.in_place_form, self.op.targets(values)
        if any(at is not None and values[at] is None for at in form.returned):
            return False  # it returns a fresh tensor in place of that argument
        if not targets or not form.is_possible or self._has_holes(values):
            return False
        return all(isinstance(t, CompilerTensor) for t in targets)

    def _has_holes(self, values: list[Any]) -> bool:
        """`auto_functionalized` fails on a list that holds None."""
        lists = [values[at] for at in self.op.writes if type(values[at]) is list]
        return any(item is None for items in lists for item in items)

    def _misleads_inductor(self, values: list[Any]) -> bool:
        targets = self.op.targets(values)
        if not targets:
            return bool(self.op.schema.returns)  # it fails to unpack them
        if any(tensor.is_complex() for tensor in tensors_in(values)):
            return True  # it cannot lower `auto_functionalized` then
        return any(map(has_symbolic_start, targets)) or self._resizes(values)

    def _resizes(self, values: list[Any]) -> bool:
        """An empty target may be one to resize, or only fill a slot."""
        op, returned = self.op, self.in_place_form.returned
        empty = {id(t) for t in op.targets(values) if guard_or_false(t.numel() == 0)}
        if not empty or not needs_fake_call(op.overload, returned, is_empty=True):
            return False

        def fake_of(tensor: Tensor) -> Tensor:
            return tensor.new_empty_strided(tensor.shape, tensor.stride())

        inner = map_tensors(innermost_value, values)
        with untraced():
            fakes = map_tensors(fake_of, inner)
            op(*fakes)
        pairs = zip(op.targets(values), op.targets(fakes), strict=True)
        return any(
            id(old) in empty and not guard_or_false(new.numel() == 0)
            for old, new in pairs
        )


def _keep_copies(targets: list[Tensor], tensors: list[Tensor]) -> None:
    """Inductor would drop the clone in `op(x.clone(), x)`, and let the kernel write to x."""
    others = [t for t in tensors if not any(t is target for target in targets)]
    for target, other in itertools.product(targets, others):
        keep_copy_between(target, other)
