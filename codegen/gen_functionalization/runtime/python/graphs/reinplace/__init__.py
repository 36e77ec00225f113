"""`reinplace`: a functional graph, with its copies turned back into views and writes.

normalize and forms bring the graph to a few kinds of node. aliases and liveness analyse it.
planner decides, by the rule in safety, where each value lies, and rewrite edits the graph.
What a plan assumes of the inputs is checked on each call, by checked or by exported.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule, Node

from ...compat.exporting import without_effect_tokens
from ...compat.fx_graphs import is_compiler_running, is_inductor_compiling
from ...core.library import Library
from . import exported, inductor
from .analysis import analyse, requires_grad
from .checked import check_for, checked
from .normalize import copy_of_module
from .options import Options
from .rewrite import rewrite
from .table import table_for


def reinplace(graph: Any, libraries: Sequence[Library], donate: Iterable[int]) -> Any:
    is_enabled = torch.is_grad_enabled()
    may_record = is_enabled and not is_compiler_running()
    options = Options(table_for(tuple(libraries)), may_record, is_enabled)
    if isinstance(graph, ExportedProgram):
        return _program(graph, options, donate)
    if isinstance(graph, GraphModule):
        return _module(graph, options, donate)
    if isinstance(graph, Graph):
        return _edited(graph, options, donate)
    raise TypeError(
        "reinplace takes a torch.fx.Graph, a GraphModule or an ExportedProgram, not"
        f" {type(graph).__name__}. Trace with make_fx or export first."
    )


def _edited(graph: Graph, options: Options, donate: Iterable[int]) -> Graph:
    donated = _chosen(graph.find_nodes(op="placeholder"), donate)
    if is_inductor_compiling():
        options = options._replace(for_inductor=True, may_record=False)
        if not (donated or inductor.may_gain(graph, options.table)):
            return graph
    module = graph.owning_module
    rewrite(graph, analyse(module, graph, options, donated=donated).calls, options)
    if module is not None:
        module.recompile()
    return graph


def _module(given: GraphModule, options: Options, donate: Iterable[int]) -> GraphModule:
    module = copy_of_module(given)
    donated = _chosen(module.graph.find_nodes(op="placeholder"), donate)
    analysis = analyse(module, module.graph, options, donated=donated)
    check = check_for(given, module.graph, analysis.inputs)
    rewrite(module.graph, analysis.calls, options)
    return checked(module, module.graph, check, type(given).__name__)


def _program(
    given: ExportedProgram, options: Options, donate: Iterable[int]
) -> ExportedProgram:
    # A program that may mutate orders its effects without tokens.
    program = without_effect_tokens(given)
    module = exported.with_write_backs(program)
    real, users = exported.real_inputs(program, module.graph)
    donated = _chosen(users, donate)
    keeps_backward = any(requires_grad(node) for node in users if node not in donated)
    options = options._replace(
        may_record=True, keeps_backward=keeps_backward, for_export=True
    )
    analysis = analyse(module, module.graph, options, real, donated)
    conditions = exported.Conditions(analysis, users)
    rewrite(module.graph, analysis.calls, options)
    result = exported.program_with(program, given, module)
    conditions.add_to(result)
    return result


def _chosen(inputs: Sequence[Node], donate: Iterable[int]) -> list[Node]:
    if not isinstance(donate, Iterable):
        raise TypeError(
            f"donate takes a list of positions, such as [0], not {donate!r}."
        )
    chosen = []
    for position in donate:
        if type(position) is not int or not 0 <= position < len(inputs):
            raise ValueError(
                f"donate has {position!r}, which is not the position of one of the graph's"
                f" {len(inputs)} inputs."
            )
        if not isinstance(inputs[position].meta.get("val"), torch.Tensor):
            raise ValueError(f"donate has {position}, but that input is no tensor.")
        chosen.append(inputs[position])
    return chosen
