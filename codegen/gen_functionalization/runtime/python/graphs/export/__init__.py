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

from ...compat.exporting import keep_guards, without_effect_tokens
from ..options import Options
from .accesses import Accesses
from .assumptions import check_inputs
from .barriers import add_barriers
from .capture import captured
from .inputs import mutations_of
from .lifting import lifted
from .route import is_left_to_pytorch
from .signature import program_from, tell_written_inputs_from_state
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
        tell_written_inputs_from_state(result)
    return result


def lift_state(program: Any, options: Options) -> ExportedProgram:
    if not isinstance(program, ExportedProgram):
        raise TypeError(
            f"lift_state() takes an ExportedProgram, not {type(program).__name__}."
            " Pass the result of export()."
        )
    if program.dialect == "TRAINING":
        program = export(program, None, None, None, options)
    return lifted(program)


def _functional(
    source: ExportedProgram, accesses: Accesses, options: Options
) -> ExportedProgram:
    is_default = options[1:] == ("mutations", None, None) and not mutations_of(source)
    if is_default and is_left_to_pytorch(source, accesses, options):
        # What it refuses, the pass either does or refuses with a reason.
        with contextlib.suppress(Exception):
            return source.run_decompositions({})  # type: ignore[no-any-return]
    try:
        return program_from(Trace(source, accesses, options))
    except NotImplementedError:
        # Such as a sparse input. A graph without writes is functional as it stands.
        if is_default and not accesses.writes:
            return source
        raise
