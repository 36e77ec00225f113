"""What a graph does to each storage: the record that `replay` fills and `rules` judge."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import fx

from ...core.geometry import Geometry

# Steps from a base to a view that no operator names.
UNKNOWN_VIEW = "a call that returns its operand's memory"
DATA = "Tensor.data"
NO_GRAD = "a view under no_grad"
STRIDED_VIEW = "aten::view of a permuted tensor"

# The metadata that says where in the user's program a node comes from.
ORIGIN = ("stack_trace", "nn_module_stack", "source_fn_stack", "custom")


class Hazard(NamedTuple):
    """A place where PyTorch may miscompile. `stack_trace` points at the user's line."""

    kind: str
    message: str
    stack_trace: str

    def __str__(self) -> str:
        return f"{self.message}\n{self.stack_trace}".rstrip()


def hazard_at(node: fx.Node, kind: str, message: str) -> Hazard:
    """An input has no line of its own, so it takes that of its first use."""
    traces = (each.meta.get("stack_trace") for each in (node, *node.users))
    return Hazard(kind, message, next(filter(None, traces), ""))


@dataclass(eq=False)
class Storage:
    """`geometry` is that of the tensor that brought it into the graph, at `origin`."""

    origin: fx.Node
    geometry: Geometry
    slots: list[int] = field(default_factory=list)
    requires_grad: bool = False
    is_subclass: bool = False
    views: list[Access] = field(default_factory=list)
    writes: list[Access] = field(default_factory=list)
    # In-place views, `resize_` and `set_`.
    moves: list[Access] = field(default_factory=list)
    results: list[Alias] = field(default_factory=list)
    # The nodes that take it as an operand.
    users: list[fx.Node] = field(default_factory=list)
    # Storages that a tensor subclass holds this one in, or took it from.
    twins: list[Storage] = field(default_factory=list)
    is_written_in_backward: bool = False

    @property
    def is_read_through_a_twin(self) -> bool:
        """Whether a write to it must show in one of its twins, or the other way round."""
        pairs = [pair for twin in self.twins for pair in ((self, twin), (twin, self))]
        return any(
            reader.slots or reader.results or any(n > write.node for n in reader.users)
            for writer, reader in pairs
            for write in writer.writes
            if write.node > reader.origin
        )

    @property
    def is_pytorchs(self) -> bool:
        """Whether PyTorch has a protocol for it that the pass would break."""
        return (
            self.is_subclass
            or self.is_written_in_backward
            or self.is_read_through_a_twin
        )


class Alias(NamedTuple):
    """One tensor, with the views that lead to it from the first tensor on its storage."""

    storage: Storage
    geometry: Geometry
    path: tuple[str, ...]
    node: fx.Node
    # The tracer's own tensor, where that has symbolic sizes.
    symbolic: Any = None


class Access(NamedTuple):
    """`op` is None for a write by something that is no operator, such as a Triton kernel."""

    node: fx.Node
    op: Any
    alias: Alias
    has_grad: bool
    # The operator's other tensors on this storage: by argument, and whether each has the
    # target's index in its list.
    operands: tuple[tuple[str, Alias, bool], ...] = ()
    argument: str = ""
