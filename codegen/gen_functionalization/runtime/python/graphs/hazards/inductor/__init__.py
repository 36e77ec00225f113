"""Hazards of Inductor's own passes, found in the functional graph that they work on.

Inductor drops what looks like a no-op, and then does a scatter in the memory of its target
if no later node reads that. It overlooks the scatter's own operands, the value of the final
write to an input, and results that must outlive that write. Each such value gets a copy that
Inductor can neither drop nor fuse. A graph without one is left as it is.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator

from torch import fx

from ....compat.compilers import hints
from ..accesses import Hazard
from . import reads, targets
from .folding import keep_results_apart, note_results
from .messages import hazard
from .nodes import value_of, viewed
from .writes import BY_INDEX, VIEW_OF_SCATTER, Writes, target_of, updates

__all__ = ["LARGE_BYTES", "copies", "guard", "keep_results_apart", "note_results"]


# To copy a smaller input costs less than a kernel for each write to it.
LARGE_BYTES = 1 << 18


def guard(graph: fx.Graph) -> Iterator[Hazard]:
    """Edits the forward or the backward graph, before Inductor re-inplaces it."""
    yield from targets.keep_fallbacks_functional(Writes(graph))
    yield from targets.spell_out_offsets(graph)
    yield from targets.copy_expanded_targets(graph)
    yield from targets.clone_masked_targets(graph)
    yield from targets.copy_misplaced_bases(Writes(graph))
    writes = Writes(graph)
    yield from reads.Reader(writes).guard()
    yield from reads.copy_overwritten_values(writes)


def copies(graph: fx.Graph) -> Iterator[Hazard]:
    """The large inputs that Inductor would copy whole, to write to a part."""
    writes = Writes(graph)
    for write in writes.final:
        target, value = write.args[:2]
        is_large = (
            hints(value_of(target).numel()) * value_of(target).itemsize >= LARGE_BYTES
        )
        chain = updates(value, target) if is_large else []
        is_direct = all(map(_is_done_in_place, chain)) or (
            chain == [value]
            and value.target in VIEW_OF_SCATTER
            and value.args[1] not in writes.stored
        )
        if not is_direct and not all(map(viewed, chain)):
            yield hazard(next(n for n in chain if not viewed(n)), "copy")


def _is_done_in_place(node: fx.Node) -> bool:
    if node.target is not operator.getitem:
        return node.target in BY_INDEX
    call = node.all_input_nodes[0]
    has_body = any(operand.op == "get_attr" for operand in call.all_input_nodes)
    return target_of(node) is not None and not has_body
