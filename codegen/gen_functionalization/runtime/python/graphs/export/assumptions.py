"""What a functional graph takes for granted about its inputs, where eager does not.

A write in eager reaches every alias, keeps its target's dtype, and may or may not pass through
a `reshape`. The graph has settled each of these by the examples. An input that could settle
one the other way gets a check, and all others are left alone.
"""

from __future__ import annotations

import re
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram

from ...compat.bindings import tree_leaves
from ...core.overlap import overlapping_tensors
from .accesses import Accesses
from .gradients import unseen_writes
from .input_checks import InputChecks, Use
from .inputs import inputs_of, mutations_of
from .nodes import ancestors, has_tag, is_view, name_of_target

# Views of their operand, or copies, as its strides have it.
_MAY_COPY = {"contiguous", "flatten", "ravel", "reshape", "reshape_as"}
_BY_POSITION = {"as_strided", "as_strided_", "as_strided_copy", "as_strided_scatter"}
# Their results are contiguous, whatever the strides of their operands.
_PACKING = {
    *("addmm", "bmm", "contiguous", "embedding", "layer_norm", "linear", "mm"),
    *("native_layer_norm", "new_empty", "new_full", "new_ones", "new_zeros"),
}
_RETYPING = (torch.ops.aten.view.dtype, torch.ops.aten.view_copy.dtype)
# The name of an operator that works in place or has `out=`.
_WRITE = re.compile(r"aten\.\w+_\.\w+|aten\.\w+\.\w*out")
_ONLY_METADATA = {"_assert_tensor_metadata", "sym_numel", "sym_size", "sym_stride"}


def check_inputs(program: ExportedProgram, source: Accesses, remove: str) -> None:
    """`source` describes the graph that `program` was made from."""
    checks = InputChecks(program)
    names = {node: name for name, node in source.inputs.items()}
    names |= {node: node.name for node in program.graph.find_nodes(op="placeholder")}

    def among(nodes: set[fx.Node]) -> list[str]:
        return [name for node, name in names.items() if node in nodes]

    calls = [*source.calls, *program.graph.nodes]
    placed = [call for call in calls if _goes_by_position(call)]
    operands = [n for call in placed for n in _first_operands(call)]
    operands += _with_strides_that_matter(source)
    checks.strides(among(ancestors(operands, _strides_come_from)))
    absolute = [
        n for call in placed if _has_offset(call) for n in _first_operands(call)
    ]
    checks.offsets(among(ancestors(absolute, _offset_comes_from)))

    fixed, alike = _typed_by_writes(program.graph, source)
    checks.dtypes(among(ancestors(fixed, _dtype_comes_from)))
    for dtype in dict.fromkeys(map(_dtype, alike)):
        group = ancestors((n for n in alike if _dtype(n) is dtype), _dtype_comes_from)
        if any(n.op != "placeholder" and not _dtype_comes_from(n) for n in group):
            checks.dtypes(among(group))
        else:
            checks.one_dtype([*dict.fromkeys(among(group))])

    if torch.is_grad_enabled():
        roots = {source.root(target) for _, target in unseen_writes(source)}
        checks.no_gradients(among(roots))
    checks.apart(_uses(program, source, remove))


def check_state(program: ExportedProgram, names: list[str]) -> None:
    """For state that has become the user's to pass."""
    checks = InputChecks(program)
    checks.dtypes(names)
    if any(map(_goes_by_position, program.graph.nodes)):
        checks.strides(names)
        checks.offsets(names)


# Strides and offsets.


def _first_operands(call: fx.Node) -> list[fx.Node]:
    bases: Any = call.kwargs.get("_all_bases")
    return list(bases or call.all_input_nodes[:1])


def _goes_by_position(call: fx.Node) -> bool:
    if name_of_target(call) == "auto_functionalized_v2":
        return _has_offset(call)
    return name_of_target(call) in (*_BY_POSITION, "resize_", "resize_as_")


def _has_offset(call: fx.Node) -> bool:
    position = 4 if name_of_target(call) == "as_strided_scatter" else 3
    named = [v for key, v in call.kwargs.items() if key.endswith("storage_offset")]
    return any(offset is not None for offset in (*call.args[position:], *named))


def _with_strides_that_matter(source: Accesses) -> list[fx.Node]:
    found = []
    for call, bodies in source.bodies.items():
        if _goes_by_position(call) or _may_pass_a_write_on(call, source):
            found += _first_operands(call)
        elif any(map(_with_strides_that_matter, bodies)):
            found += call.all_input_nodes
    return found


def _may_pass_a_write_on(call: fx.Node, source: Accesses) -> bool:
    """Whether it may copy, a write follows, and something else sees its operand."""
    has_format = name_of_target(call) == "to" and "memory_format" in call.kwargs
    if not (name_of_target(call) in _MAY_COPY or has_format):
        return False
    if source.last_writes.get(source.root(call), call) <= call:
        return False
    _, *above = source.chain(call)
    return any(len(node.users) > 1 or node.op == "placeholder" for node in above)


def _strides_come_from(node: fx.Node) -> list[fx.Node]:
    is_packed = node.kwargs.get("memory_format") is torch.contiguous_format
    if is_packed or name_of_target(node) in _PACKING:
        return []
    # A new tensor has no gaps, so only the order of its dimensions can differ.
    return _offset_comes_from(node) or [
        n for n in node.all_input_nodes if len(getattr(_value(n), "shape", "..")) > 1
    ]


def _offset_comes_from(node: fx.Node) -> list[fx.Node]:
    schema, name = getattr(node.target, "_schema", None), name_of_target(node)
    is_alias = schema and any(result.alias_info for result in schema.returns)
    # These copy the whole storage of their first operand.
    is_like = name.endswith("_scatter") or name in ("copy", "getitem")
    if name.startswith("auto_functionalized"):
        bases: Any = node.kwargs.get("_all_bases", node.all_input_nodes)
        return list(bases)
    return node.all_input_nodes[:1] if is_alias or is_like else []


# Dtypes.


def _value(node: fx.Node) -> Any:
    return next(iter(tree_leaves(node.meta.get("val"))), None)


def _dtype(node: fx.Node) -> torch.dtype | None:
    return value.dtype if isinstance(value := _value(node), Tensor) else None


def _dtype_comes_from(node: fx.Node) -> list[fx.Node]:
    if _names_a_dtype(node) and not _is_for_a_write(node) and not _is_detach(node):
        return []
    return [n for n in node.all_input_nodes if _dtype(n) is _dtype(node)]


def _names_a_dtype(node: fx.Node) -> bool:
    return any(isinstance(x, torch.dtype) for x in (*node.args, *node.kwargs.values()))


def _is_for_a_write(node: fx.Node) -> bool:
    origins = node.meta.get("from_node") or ()
    return any(_WRITE.fullmatch(origin.target) for origin in origins)


def _is_detach(node: fx.Node) -> bool:
    """The pass may spell it as a view that names the dtype."""
    return node.target in _RETYPING and _dtype(node) is _dtype(node.all_input_nodes[0])


def _typed_by_writes(graph: fx.Graph, source: Accesses) -> tuple[list[Any], list[Any]]:
    """Tensors whose dtype the graph names, and those that it takes to need no cast."""
    fixed: list[fx.Node] = []
    alike: list[fx.Node] = []

    def together(nodes: list[fx.Node]) -> None:
        if len(nodes) > 1:
            (fixed if len({*map(_dtype, nodes)}) > 1 else alike).extend(nodes)

    for call, target in source.writes:
        for view in source.views[target]:
            if view.target in _RETYPING:
                fixed += view.all_input_nodes
        # The graph has lost the target of `out=`, and a body may hold any write.
        if call is target:
            alike += filter(_dtype, call.all_input_nodes)
        elif _is_aten(call) and target in tree_leaves(call.kwargs):
            together([n for n in call.all_input_nodes if _dtype(n)])
    for call in source.calls:
        if name_of_target(call) == "type_as" and source.is_written(call):
            together(call.all_input_nodes)
    for node in graph.nodes:
        name, is_write = name_of_target(node), _is_for_a_write(node)
        if _is_detach(node) or (is_write and _names_a_dtype(node)):
            fixed += node.all_input_nodes
        elif name == "empty_strided":
            # The pass copies a value into one, to give it other strides.
            fixed += node.users
        elif is_write and (has_tag(node, torch.Tag.pointwise) or "foreach" in name):
            # A mask is not promoted, and a scalar only among scalars.
            typed = [
                n for n in node.all_input_nodes if _dtype(n) not in (None, torch.bool)
            ]
            together([n for n in typed if _value(n).dim()] or typed)
    return fixed, alike


# Memory.


def _uses(program: ExportedProgram, source: Accesses, remove: str) -> dict[str, Use]:
    inputs, mutations = inputs_of(program), mutations_of(program)
    if not mutations:
        return {}
    first: dict[fx.Node, float] = {}
    last: dict[fx.Node, float] = {}
    times = {call: time for time, call in enumerate(source.calls)}
    for call in filter(_reads_elements, source.calls):
        # aten's operators read an element before they write it, or refuse the overlap.
        is_one_step = _is_aten(call) and "foreach" not in name_of_target(call)
        roots = map(source.root, call.all_input_nodes)
        last |= dict.fromkeys(roots, times[call] + (0 if is_one_step else 0.5))
    for call, target in source.writes:
        first.setdefault(root := source.root(target), times[call])
        last[root] = max(last.get(root, 0), times[call] + 0.5)
    if remove != "mutations":
        copied = [n for n in source.output.all_input_nodes if n.op != "placeholder"]
        last |= dict.fromkeys(map(source.root, copied), len(times))
    uses = {}
    for each in inputs:
        node: Any = source.inputs.get(each.name)
        if each.name in mutations:
            end = len(times)
            is_seen = node in first
            uses[each.name] = (
                Use(first[node], last[node]) if is_seen else Use(end, end + 1)
            )
        elif node in last:
            uses[each.name] = Use(last_use=last[node])
    _refuse_examples_that_overlap([each for each in inputs if each.name in uses], uses)
    return uses


def _is_aten(call: fx.Node) -> bool:
    return getattr(call.target, "namespace", "") == "aten"


def _reads_elements(call: fx.Node) -> bool:
    name = name_of_target(call)
    may_copy = name in (*_MAY_COPY, "to") or has_tag(call, torch.Tag.view_copy)
    return may_copy or not (is_view(call) or name in (*_ONLY_METADATA, "getitem"))


def _refuse_examples_that_overlap(inputs: Any, uses: dict[str, Use]) -> None:
    for pair in overlapping_tensors([each.real for each in inputs]):
        for one, other in ([inputs[i] for i in order] for order in (pair, pair[::-1])):
            is_state = one.is_state and other.is_state
            if not is_state and uses[one.name].disturbs(uses[other.name]):
                raise one.refusal(
                    f"writes to memory that it shares with {other.target!r}, which a"
                    " signature cannot say. Pass their base and take the views inside, or"
                    " export with examples that lie apart"
                )
