"""What the reader hands to the analysis."""

from __future__ import annotations

from typing import Literal, NamedTuple

from ..diagnostics import Position
from ..schema.model import Name, Schema

# How a changed view goes back into its base, where no operator does it.
InverseMethod = Literal[
    "identity",  # the view is its base
    "detach",  # likewise, but no gradient flows through the write
    "reshape",  # same elements in the same order
    "unpermute",  # the only other argument is a permutation of the dimensions
    "reinterpret",  # same bytes under another dtype
    "select_piece",  # output i is select(base, dim, i)
    "slice_piece",  # the outputs are consecutive slices along `dim`
    "elements",  # any choice of the base's elements, perhaps with repeats
    "storage",  # addresses the storage, not the base's elements
    "none",  # a write through it is refused
]

# Kernels that the runtimes hold, for operators that act on storage itself.
Builtin = Literal[
    "resize",
    "resize_as",
    "set_empty",
    "set_tensor",
    "set_storage",
    "lift",  # adopts a constant that was made outside the dispatcher
    "storage_copy",  # as_strided_copy
    "storage_scatter",  # as_strided_scatter
    "layout_query",  # depends on the strides and storage of its arguments, not on values
]

# Which dtypes a written tensor may have, given the dtype of the functional result.
DtypePolicy = Literal[
    "same",
    "cast",  # torch.can_cast
    "any",
    "truth",  # bool or uint8
    "argument",  # its dtype is the default of the operator's `dtype` argument
]

# What an out= form leaves in `out`, where that is not the functional result as it is.
Stored = Literal[
    "clone",  # the functional form may return its input
    "contiguous",  # a resized `out` does not take the result's strides
    "reshaped",  # an `out` with as many elements keeps its shape
]

# What eager does when a written tensor overlaps itself or another argument.
OverlapPolicy = Literal[
    "unchecked",  # refuses a target with a zero stride, and looks no further
    "elementwise",  # also refuses an input that overlaps the target partly
    "disjoint",  # also refuses an input that overlaps the target at all
    "fill",  # refuses nothing: it stores values that do not depend on the target's
    "store",  # as fill, but refuses a target with a zero stride
    "copy",  # as elementwise, but it does not read the target either
]

# What a view asks of the layout of its base.
LayoutNeed = Literal["any", "contiguous", "strides"]


class Rule(NamedTuple):
    """What a schema cannot say. Each field is a key of a rules file; None is unset."""

    skip: str | None = None
    functional: Name | None = None
    renames: tuple[str, ...] | None = None
    derive: bool | None = None
    returns: tuple[str, ...] | None = None
    mutates: tuple[str, ...] | None = None
    mutates_when: str | None = None
    view: Name | None = None
    inplace_view: bool | None = None
    copy: Name | None = None
    inverse: Name | InverseMethod | None = None
    inverse_view: Name | None = None
    layout: LayoutNeed | None = None
    decomposition: str | None = None
    builtin: Builtin | None = None
    dtype: DtypePolicy | None = None
    overlap: OverlapPolicy | None = None
    resizes: bool | None = None
    stores: Stored | None = None
    takes_dtype: str | None = None
    takes_shape: str | None = None
    broadcasts_copy: bool | None = None
    itemwise: tuple[str, ...] | None = None
    leaks: tuple[Name, ...] | None = None
    refunctionalize: tuple[str, ...] | None = None


class PlacedRule(NamedTuple):
    """One operator's rules from every source, merged, and where the last one stands."""

    rule: Rule
    position: Position


class Declaration(NamedTuple):
    """One operator entry. `dispatch` holds the keys it lists, or None if it has no such section."""

    schema: Schema
    position: Position
    dispatch: frozenset[str] | None = None
    has_structured_delegate: bool = False
    autogen: tuple[Name, ...] = ()
    tags: frozenset[str] = frozenset()


class Inputs(NamedTuple):
    """All that one run has read.

    `declarations` have distinct names. `context` holds the installed aten's entries when
    the inputs name aten operators but do not take all of it: they serve as partners, and get no kernel themselves.
    `wanted` are `autogen:` variants of the context that an entry names (`op: relu.out`).
    """

    declarations: tuple[Declaration, ...]
    rules: dict[Name, PlacedRule]
    context: tuple[Declaration, ...] = ()
    wanted: frozenset[Name] = frozenset()
