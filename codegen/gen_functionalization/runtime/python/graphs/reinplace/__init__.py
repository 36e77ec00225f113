"""`reinplace`: a functional graph, with its copies turned back into views and writes.

normalize and forms bring the graph to a few kinds of node. aliases and liveness analyse it.
planner decides, by the rule in safety, where each value lies, and rewrite builds the graph.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from torch.export import ExportedProgram
from torch.fx import GraphModule

from ...compat.whole_graphs import without_effect_tokens
from ...core.library import Library
from . import exported
from .analysis import requires_grad, rewrite
from .checked import called_like, check_for, checked
from .normalize import copy_of
from .table import Table, table_for


def reinplace(graph: Any, libraries: Sequence[Library], donate: Iterable[int]) -> Any:
    table = table_for(tuple(libraries))
    if isinstance(graph, ExportedProgram):
        return _program(graph, table)
    if not isinstance(graph, GraphModule):
        raise TypeError(
            "reinplace takes a torch.fx.GraphModule or an ExportedProgram, not"
            f" {type(graph).__name__}. Trace with make_fx or export first."
        )
    functional = copy_of(graph.graph)
    result = rewrite(graph, functional, table, {}, keeps_backward=False)
    check = check_for(graph, functional.find_nodes(op="placeholder"), result.inputs)
    return checked(graph, called_like(graph, result.graph), check)


def _program(given: ExportedProgram, table: Table) -> ExportedProgram:
    # A program that may mutate orders its effects without tokens.
    program = without_effect_tokens(given)
    graph = exported.with_write_backs(program)
    real, users = exported.real_inputs(program, graph)
    keeps_backward = any(map(requires_grad, users))
    result = rewrite(program.graph_module, graph, table, real, keeps_backward)
    guards = exported.guards_for(program, users, result.inputs, result.side_by_side)
    return exported.program_with(program, given, result.graph, guards)
