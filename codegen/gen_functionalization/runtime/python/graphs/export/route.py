"""Whether PyTorch's own `run_decompositions({})` can be trusted with a captured graph.

The hazards of `torch.compile` hold here too. Export adds three of its own: it keeps composites
whole, it drops a final `copy` into a buffer, and its graph is differentiated later.
"""

from __future__ import annotations

from torch.export import ExportedProgram

from ...compat.exporting import is_kept_whole
from ...compat.operators import name_of
from ..hazards import Findings, look
from ..hazards.inputs import Inputs
from ..options import Options
from .accesses import Accesses
from .gradients import needs_the_pass
from .inputs import inputs_of

# These lie in the wrappers that torch.compile puts around a graph.
_NOT_IN_EXPORT = ("backward", "recompute", "result")


def is_left_to_pytorch(
    source: ExportedProgram, accesses: Accesses, options: Options
) -> bool:
    inputs = inputs_of(source)
    state = {each.name for each in inputs if each.is_state}
    if accesses.replaces_any(state) or needs_the_pass(accesses, state):
        return False
    names = {name_of(c.target) for c in accesses.calls if hasattr(c.target, "_schema")}
    if any(
        name in library.kernels for library in options.libraries[1:] for name in names
    ):
        return False
    if _writes_to_an_argument_that_came_back(accesses):
        return False
    fakes = [each.meta["val"] for each in inputs]
    found = look(source.graph_module, fakes, options.libraries)
    placed = Inputs(found, [each.real for each in inputs], ignores_offsets=True)
    kinds = {hazard.kind for hazard in (*found.hazards, *placed.hazards)}
    return kinds.issubset(_NOT_IN_EXPORT) and not _hides_in_a_composite(found)


def _writes_to_an_argument_that_came_back(accesses: Accesses) -> bool:
    """From a composite such as type_as, which the functional graph takes for a new tensor."""
    return any(
        (
            is_kept_whole(call.target)
            and accesses.views[call]
            and accesses.is_written(call)
        )
        or any(map(_writes_to_an_argument_that_came_back, bodies))
        for call, bodies in accesses.bodies.items()
    )


def _hides_in_a_composite(found: Findings) -> bool:
    """A write, or a view of written memory, as in instance_norm or einsum."""
    return any(map(_hides_in_a_composite, found.bodies.values())) or any(
        is_kept_whole(access.node.target)
        for storage in found.replay.storages
        for access in (*storage.views, *storage.writes)
        if storage.writes
    )
