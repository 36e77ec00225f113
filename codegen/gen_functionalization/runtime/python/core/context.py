"""What a generated kernel may ask of `ctx`, its first argument."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

from torch import Tensor

from ..compat.bindings import Overload
from .library import View
from .overlap import Region


class Context(Protocol):
    """A *tensor* is what the program holds, and a *value* is its contents at one time.

    Wherever a tensor is written, there may be a list of them, or None.
    """

    def call(self, op: Overload, /, *args: Any, **kwargs: Any) -> Any:
        """Run an operator that mutates nothing, from tensors to tensors."""

    def compute(self, op: Overload, /, *args: Any, **kwargs: Any) -> Any:
        """`call` for results that only `write` will see: it returns values."""

    def copy(
        self, op: Overload, target: Tensor, source: Any, non_blocking: bool, /
    ) -> Any:
        """The value of `target` after `copy_`. `op` has no derivative or batching rule."""

    def check_overlap(
        self, policy: str, targets: list[Any], inputs: list[Any], /
    ) -> None:
        """Raise where eager refuses to write to `targets`. It comes before the write."""

    def items_overlap(self, targets: list[Any], inputs: list[Any], /) -> bool:
        """Whether one index of some lists may write what another reads or writes."""

    def regions_of(self, tensors: list[Tensor], /) -> list[Region | None]:
        """Where each tensor lies in eager's memory."""

    def write(self, target: Any, value: Any, dtype: str, /) -> None:
        """Make `value` the contents of `target`. `dtype` is the policy if theirs differ."""

    def assign(
        self, target: Any, result: Any, dtype: str, /, resizes: bool = False
    ) -> None:
        """`write` for a result of `call`. With `resizes`, the target takes its shape."""

    def view(self, record: View, /, *args: Any) -> Any:
        """The outputs of a view, as tensors that alias its base."""

    def view_in_place(self, record: View, /, *args: Any) -> Any:
        """Make the base itself that view."""

    def decompose(self, op: Overload, /, *args: Any) -> Any:
        """Run the operator's CompositeImplicitAutograd kernel as part of the program."""

    def inline(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run `function` as part of the program."""

    def builtin(self, name: str, op: Overload, /, *args: Any) -> Any:
        """Run the runtime's own kernel for an operator that acts on storage."""

    def refuse(self, message: str, /) -> Any:
        """Raise NotImplementedError."""
