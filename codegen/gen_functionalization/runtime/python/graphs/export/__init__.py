"""`export`: torch.export's graph, made functional.

torch.export captures the program with its writes and views as the user wrote them. Where
PyTorch's `run_decompositions({})` can be trusted with that graph, its result is ours. Any other
graph is traced again under our pass. Either way `module()` then checks, on each call, what the
functional graph takes for granted about its inputs.
"""

from __future__ import annotations

import contextlib
from typing import Any

from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from ...compat.exporting import keep_guards, without_effect_tokens
from ...core.overlap import overlapping_tensors
from ..options import Options
from .accesses import Accesses
from .assumptions import check_inputs
from .barriers import add_barriers
from .capture import captured
from .gradients import needs_the_pass
from .inputs import inputs_of, mutations_of
from .lifting import lifted
from .nodes import library_of
from .signature import program_from
from .tracing import Trace


def export(
    program: Any,
    args: Any,
    kwargs: Any,
    dynamic_shapes: Any,
    options: Options,
    **arguments: Any,
) -> ExportedProgram:
    source = captured(program, args, kwargs, dynamic_shapes, arguments)
    source = without_effect_tokens(source)
    accesses = Accesses(source.graph_module)
    result = _functional(source, accesses, options)
    if result is not source:
        keep_guards(source, result)
        check_inputs(result, accesses, options.remove)
        add_barriers(result)
    return result


def lift_state(program: Any, options: Options | None = None) -> ExportedProgram:
    if not isinstance(program, ExportedProgram):
        raise TypeError(
            f"lift_state() takes an ExportedProgram, not {type(program).__name__}."
            " Pass the result of export()."
        )
    if program.dialect == "TRAINING":
        assert options is not None
        program = export(program, None, None, None, options)
    return lifted(program)


def _functional(
    source: ExportedProgram, accesses: Accesses, options: Options
) -> ExportedProgram:
    is_default = options[1:] == ("mutations", None, None) and not mutations_of(source)
    if is_default and _is_left_to_pytorch(source, accesses, options):
        # What it refuses, the pass either does or refuses with a reason.
        with contextlib.suppress(Exception):
            return source.run_decompositions({})
    try:
        return program_from(Trace(source, accesses, options))
    except NotImplementedError:
        # Such as a sparse input. A graph without writes is functional as it stands.
        if is_default and not accesses.writes:
            return source
        raise


def _is_left_to_pytorch(
    source: ExportedProgram, accesses: Accesses, options: Options
) -> bool:
    if any(library_of(node, options.libraries[1:]) for node in accesses.calls):
        return False
    inputs = inputs_of(source)
    written = [accesses.is_written(accesses.inputs[each.name]) for each in inputs]
    pairs = overlapping_tensors([each.real for each in inputs])
    state = {e.name for e in inputs if e.spec.kind is not InputKind.USER_INPUT}
    return not (
        any(written[i] or written[j] for i, j in pairs)
        or accesses.replaces_any(state)
        or needs_the_pass(accesses, state)
        or accesses.writes  # HAZARDS
    )
