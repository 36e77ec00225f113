"""What a generated module declares: its kernels, views and variants.

These records, and the `ctx` that a kernel calls, are also how the outputs of different
releases meet: each has its own copy of the classes, and reads the others' by attribute.
`PROTOCOL` numbers that agreement. Raise it when a record gains a field, or when a kernel
asks something new of `ctx`.
"""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache, partialmethod
from typing import TYPE_CHECKING, Any, NamedTuple

from ..compat.bindings import Overload
from ..compat.operators import direct_call, find, is_defined_as, is_permanent

Function = Callable[..., Any]

PROTOCOL = 2


class Signature:
    """Converts between the dispatcher's calls and one value for each argument."""

    def __init__(self, op: Overload) -> None:
        arguments = op._schema.arguments
        self.count = len(arguments)
        self._defaults = tuple(argument.default_value for argument in arguments)
        self.keywords = [argument.name for argument in arguments if argument.kwarg_only]
        self._positional = len(arguments) - len(self.keywords)
        self._positions = {argument.name: i for i, argument in enumerate(arguments)}

    def flatten(self, args: tuple[Any, ...], kwargs: Any) -> Sequence[Any]:
        values = args + self._defaults[len(args) :]
        if not kwargs:
            return values
        filled = list(values)
        for name, value in kwargs.items():
            filled[self._positions[name]] = value
        return filled

    def split(self, values: Sequence[Any]) -> tuple[Sequence[Any], dict[str, Any]]:
        if not self.keywords:
            return values, {}
        keywords = zip(self.keywords, values[self._positional :], strict=True)
        return values[: self._positional], dict(keywords)


signature_of = lru_cache(maxsize=4096)(Signature)


class Op:
    """An operator by name. Calling it takes one value for each argument, in order."""

    def __init__(self, name: str) -> None:
        self.name = name

    @property
    def overload(self) -> Overload:
        return find(self.name)

    @cached_property
    def signature(self) -> Signature:
        return Signature(self.overload)

    @cached_property
    def call(self) -> Function:
        """The quickest way to call it. Only aten's own operators can be looked up once."""
        op = self.overload
        is_direct = is_permanent(op) and not self.signature.keywords
        return direct_call(op) if is_direct else self

    def __call__(self, *values: Any) -> Any:
        args, kwargs = self.signature.split(values)
        return self.overload(*args, **kwargs)


class Variant(Op):
    """An operator derived from `source`.

    `role` is "functional", "with_layout", "copy" or "scatter". Where a rule says which argument
    each result of `source` is, `returns` has their names, or "" for a new value.
    """

    def __init__(
        self,
        role: str,
        schema: str,
        source: str,
        mutated: Sequence[str] = (),
        reshapes: bool = False,
        returns: Sequence[str] = (),
    ) -> None:
        super().__init__(name_in(schema))
        self.role, self.schema, self.source = role, schema, source
        self.mutated, self.reshapes, self.returns = mutated, reshapes, returns


class View:
    """A view, its copying form and its inverse.

    `inverse` is "scatter" or "view", with `inverse_op`, or names a method of the runtime.
    `base` is the position of the viewed argument, and `layout` what the view asks of it.
    With `is_undeclared`, a rule says that it is a view, and its schema does not.
    """

    def __init__(
        self,
        name: str,
        *,
        copy: str | Op,
        inverse: str,
        inverse_op: str | Op = "",
        inverse_copy: str | Op = "",
        base: int = 0,
        outputs: str = "one",
        layout: str = "any",
        may_overlap: bool = False,
        in_place: bool = False,
        is_undeclared: bool = False,
    ) -> None:
        self.name, self.op, self.copy = name, Op(name), _op(copy)
        self.inverse = inverse
        self.inverse_op, self.inverse_copy = _op(inverse_op), _op(inverse_copy)
        self.base, self.outputs, self.layout = base, outputs, layout
        self.may_overlap, self.in_place = may_overlap, in_place
        self.is_undeclared = is_undeclared


def is_copy_only(view: View) -> bool:
    """Whether its copying form serves in both modes.

    A compiler would take the outputs of an undeclared view for memory of their own.
    """
    return view.in_place or view.is_undeclared


class Kernel(NamedTuple):
    """`function(ctx, ...)` takes one value for each argument of `schema`, in order.

    `kind` is the name of the Library method that declared it. `hidden` are arguments that a
    rule says it writes to, in calls where the bool argument `when`, if any, is true. With
    `hides_results`, a rule and not the schema says which results are arguments or views.
    `partner` is the functional form of a mutation, if that takes the written arguments as
    they are, or the view that an operator is although its schema does not say so.
    `overlap` is the policy that a custom mutation passes to `ctx.check_overlap`.
    """

    kind: str
    schema: str
    function: Function
    decomposition: Function | None = None
    hidden: Sequence[str] = ()
    when: str = ""
    hides_results: bool = False
    partner: str = ""
    overlap: str = "unchecked"


class Library:
    protocol = PROTOCOL

    def __init__(self, has_standard_kernels: bool = False) -> None:
        # False if a user's template rendered them.
        self.has_standard_kernels = has_standard_kernels
        self.kernels: dict[str, Kernel] = {}
        self.views: dict[str, View] = {}
        self.variants: dict[str, Variant] = {}
        # Schemas of the author's own functional, copying and scatter forms.
        self.partners: list[str] = []

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            asking = sys._getframe(1).f_globals["__name__"].partition("_runtime")[0]
            raise AttributeError(
                f"{asking} asks a library for `{name}`, which this release of"
                f" gen-functionalization lacks. Generate {asking} again with this release."
            )

    def _declare(
        self, kind: str, schema: str, *fields: Any, **named: Any
    ) -> Callable[[Function], Function]:
        def add(function: Function) -> Function:
            kernel = Kernel(kind, schema, function, *fields, **named)
            self.kernels[name_in(schema)] = kernel
            return function

        return add

    mutation = partialmethod(_declare, "mutation")
    view = partialmethod(_declare, "view")
    composite = partialmethod(_declare, "composite")
    decomposed = partialmethod(_declare, "decomposed")
    storage = partialmethod(_declare, "storage")
    plain = partialmethod(_declare, "plain")
    refusal = partialmethod(_declare, "refusal")

    def partner(self, schema: str) -> None:
        self.partners.append(schema)

    def view_record(self, name: str, **fields: Any) -> View:
        view = self.views[name] = View(name, **fields)
        return view

    @cached_property
    def derived_from(self) -> dict[str, Variant]:
        return {name_in(variant.source): variant for variant in self.variants.values()}

    @cached_property
    def has_custom_operators(self) -> bool:
        return any(not name.startswith("aten::") for name in self.kernels)

    @cached_property
    def foreign(self) -> frozenset[str]:
        """The aten operators that this PyTorch lacks or declares otherwise. Warns once."""
        names = sorted(
            name
            for name, kernel in self.kernels.items()
            if name.startswith("aten::") and not is_defined_as(name, kernel.schema)
        )
        if names:
            warnings.warn(
                f"{len(names)} aten operators are left out, because this PyTorch lacks them"
                f" or has them with another schema: {', '.join(names[:5])}"
                f"{', ...' if len(names) > 5 else ''}. Generate again for this PyTorch, with"
                " --namespace if they are your own.",
                stacklevel=2,
            )
        return frozenset(names)


def name_in(schema: str) -> str:
    return schema[: schema.index("(")]


def _op(operator: str | Op) -> Op:
    return Op(operator) if isinstance(operator, str) else operator
