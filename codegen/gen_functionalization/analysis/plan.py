"""The decisions that both languages render. A template adds none of its own."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple

from ..diagnostics import Position
from ..reader.declarations import (
    Builtin,
    InverseMethod,
    LayoutNeed,
    OverlapPolicy,
    Rule,
    Stored,
)
from ..schema.model import Name, Schema

Kind = Literal["composite", "view", "mutable", "functional"]


class Source(NamedTuple):
    """One argument of a functional variant, in terms of the mutation's arguments.

    value: the current value of `argument`, once it has what it `takes` from `target`.
    dtype_of, device_of, layout_of: that property of the written tensor `target`.
    dtype_or: `argument`, or the dtype of `target` where it is None.
    default: the variant's own default.
    """

    how: Literal["value", "dtype_of", "device_of", "layout_of", "dtype_or", "default"]
    argument: str = ""
    target: str = ""
    takes: tuple[Literal["dtype", "shape"], ...] = ()


class Write(NamedTuple):
    """Result number `result` becomes the value of `argument`: a tensor, None or a list.

    Without `resizes`, a result of another shape is eager's broadcast error.
    """

    argument: str
    result: int
    dtype: Literal["same", "cast", "any", "truth"]
    resizes: bool
    stores: Stored | None = None


class Mutation(NamedTuple):
    """Call `functional`, and write its results to the mutated arguments.

    `sources` has an item for each argument of `functional`. `returns` has one for each
    return of the operator: the name of an argument, or the number of a fresh result.
    Where tensors of the call share storage, the `itemwise` arguments (lists, or a 1-D
    tensor) are taken one index at a time, in order; empty lists stay empty.
    `broadcasts_copy` marks a plain copy of the second argument into the first, whose
    variant has no derivative or batching rule.
    """

    functional: Schema
    sources: tuple[Source, ...]
    writes: tuple[Write, ...]
    returns: tuple[str | int, ...]
    overlap: OverlapPolicy
    itemwise: tuple[str, ...] = ()
    broadcasts_copy: bool = False


class HiddenMutation(NamedTuple):
    """Writes that the schema leaves out, and that only some calls make.

    `then` applies if the bool argument `flag` (if any) is true and some tensor of
    `tensors` is given. If not, `otherwise` does.
    """

    flag: str | None
    tensors: tuple[str, ...]
    then: Mutation
    otherwise: Mutation | PassThrough


class Inverse(NamedTuple):
    """How a changed view goes back into its base.

    scatter: `operator(base, view, *others)`, and the output's number last for a view with
    several outputs. view: the view `operator(view, *others)`, or its `copy` form.
    `others` are the view's arguments without the base, in order.
    """

    method: InverseMethod | Literal["scatter", "view"]
    operator: Name | None = None
    copy: Name | None = None


class View(NamedTuple):
    """A view, its copying form and its inverse, in one record.

    `copy` takes the arguments of `schema`. With `in_place`, `schema` is an in-place view
    with no out-of-place form, so `copy` serves in both modes. With `may_overlap`, an output
    may hold one element of the base several times. Where only a rule says that it is a view,
    a compiler would take its outputs for memory of their own. `declared` is then the same
    call under a name of ours, with a schema that says so.
    """

    schema: Schema
    base: str
    outputs: Literal["one", "list", "tuple"]
    copy: Schema
    inverse: Inverse
    layout: LayoutNeed
    may_overlap: bool
    in_place: bool = False
    declared: Schema | None = None


class ViewCall(NamedTuple):
    """Apply the view named `view`; with `in_place`, to the base argument itself.

    `arguments` names the operator's own arguments, in the order of the view's schema.
    """

    view: Name
    arguments: tuple[str, ...]
    in_place: bool


class BuiltinCall(NamedTuple):
    """Hand the arguments, in schema order, to a kernel of the runtime."""

    builtin: Builtin


# Not tuples: an empty one would be false, and equal to any other.
@dataclass(frozen=True)
class Decompose:
    """Run the operator's CompositeImplicitAutograd kernel, and functionalize its calls."""


@dataclass(frozen=True)
class PassThrough:
    """Call the operator on current values. Its alias annotations have no effect."""


class Refuse(NamedTuple):
    """Raise NotImplementedError on functional tensors; `message` names the way out."""

    message: str


Kernel = (
    Mutation
    | HiddenMutation
    | ViewCall
    | BuiltinCall
    | Decompose
    | PassThrough
    | Refuse
)


class Variant(NamedTuple):
    """An operator to define and implement where the process lacks it.

    functional: clone the arguments in `mutated`, keeping strides, and call `source`. Return
    its returns (a clone where it returns an argument), then the clones not yet returned.
    Where a rule says which argument each return is, `returns` has their names, or "".
    copy: `source`, then a contiguous clone of each output. `reshapes` marks the one that
    also takes shapes that only reshape can give.
    scatter: clone the base, keeping strides, take the view, and copy the second argument in.
    """

    role: Literal["functional", "copy", "scatter"]
    schema: Schema
    source: Schema
    mutated: tuple[str, ...] = ()
    reshapes: bool = False
    returns: tuple[str, ...] = ()


class Operator(NamedTuple):
    """`reason` says why it has its kind; `kernel_reason`, why it has that kernel or none.

    `decomposition` is a Python expression over the arguments, which replaces the kernel in
    Python. `leaks` are the views and mutations that its default kernel calls, and
    `refunctionalize` the dispatch keys whose own kernel must be replaced.
    """

    schema: Schema
    position: Position
    kind: Kind
    reason: str
    is_composite: bool
    is_view: bool
    mutated: tuple[str, ...]
    mutates_metadata: bool
    kernel: Kernel | None
    kernel_reason: str
    variants: tuple[Variant, ...] = ()
    view: View | None = None
    autogen_of: Name | None = None
    decomposition: str | None = None
    leaks: tuple[Name, ...] = ()
    refunctionalize: tuple[str, ...] = ()
    # Arguments that only a rule says it writes to, and the bool argument that decides.
    hidden_writes: tuple[str, ...] = ()
    hidden_flag: str | None = None
    rule: Rule = Rule()

    @property
    def name(self) -> Name:
        return self.schema.name

    @property
    def partner(self) -> Name | None:
        """What `reinplace` may swap it with: a functional form, or the view that it is."""
        kernel = self.kernel
        if isinstance(kernel, ViewCall):
            return None if kernel.in_place or kernel.view == self.name else kernel.view
        if not isinstance(kernel, Mutation):
            return None
        operands = {source.argument for source in kernel.sources}
        is_plain = not any(source.takes for source in kernel.sources) and all(
            write.argument in operands and not write.stores for write in kernel.writes
        )
        return kernel.functional.name if is_plain else None


class Plan(NamedTuple):
    """Operators, views and variants, each sorted by name.

    `views` and `variants` hold all that the operators' kernels refer to, and `partners`
    the custom operators that they call in place of a variant.
    """

    operators: tuple[Operator, ...]
    views: dict[Name, View]
    variants: dict[Name, Variant]
    partners: tuple[Schema, ...] = ()

    @property
    def holds_aten(self) -> bool:
        return any(op.name.namespace == "aten" for op in self.operators)
