"""Copies that keep a compiler from spoiling a value when it makes the graph write in place.

Inductor, and so AOTInductor, first drops each clone, and then lets a scatter overwrite its
operand if no later node reads that. It overlooks the scatter's own other operands, the results
that outlive the final copy into an input, and what that copy reads. In each such place the
graph gets a copy that is not dropped: `where(True, x, x)`. Other graphs stay as they are.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram

from ...compat.sizes import statically_known_true
from ...core.geometry import is_strided, same_sizes
from .inputs import mutations_of
from .nodes import graphs_in, has_tag, is_view, name_of_target, results_of, take_origin

aten = torch.ops.aten

# Copies that may be dropped, with the position of what then stands for their result.
_DROPPED = {"copy": 1, "slice_scatter": 1, "cat": 0} | dict.fromkeys(
    ("_to_copy", "clone", "constant_pad_nd", "lift_fresh_copy", "repeat"), 0
)
_SCATTERS = {
    f"{view}_scatter" for view in ("as_strided", "diagonal", "select", "slice")
}
_IN_PLACE = {"index_add", "index_copy", "index_put", *_SCATTERS}
# Views that keep the order of the elements. The items of unbind count as select.
_SKIPPED = {"alias", "detach", "squeeze", "unbind", "unsqueeze", "view"}
# Besides views, these move elements and are computed inside the loop that uses them.
_MOVING = {"cat", "flip", "gather", "index", "index_select", "pad", "roll", "stack"}


def add_barriers(program: ExportedProgram) -> None:
    modules = [*graphs_in(program.graph_module)]
    for node in [node for module in modules for node in module.graph.nodes]:
        if name_of_target(node) in _IN_PLACE:
            _separate_operands(node)
            if _is_masked_fill(node) and _is_in_use(node.args[0], node):
                node.update_arg(0, _barrier(node.args[0], node))
        elif name_of_target(node).startswith("auto_functionalized"):
            _keep_copies_of_offset_inputs(node)
    graph, mutations = program.graph, mutations_of(program)
    inputs = graph.find_nodes(op="placeholder")
    written = {node: mutations[node.name] for node in inputs if node.name in mutations}
    results = results_of(graph)
    for node, position in written.items():
        if _reads_elsewhere(results[position], node):
            users = [*node.users]
            copy = _barrier(node, min(users))
            node.replace_all_uses_with(copy, users.__contains__)
    results = results_of(graph)
    for position, result in enumerate([*results] if written else ()):
        if isinstance(result, fx.Node) and _is_overwritten(position, graph, written):
            results[position] = _barrier(result, graph.output_node())
            spec = program.graph_signature.output_specs[position]
            spec.arg.name = results[position].name
    graph.output_node().args = (tuple(results),)
    for module in modules:
        module.recompile()


def _is_view(node: Any) -> bool:
    return is_view(node.args[0] if name_of_target(node) == "getitem" else node)


def _base(node: Any) -> Any:
    while _is_view(node):
        node = node.args[0]
    return node


def _source(node: Any) -> Any:
    """The operand whose memory it has, once copies are dropped. None if that is its own."""
    if _is_view(node):
        return node.args[0]
    if (position := _DROPPED.get(name_of_target(node))) is None:
        return None
    source = node.args[position]
    source = source[0] if isinstance(source, (list, tuple)) else source
    old, new = getattr(source, "meta", {}).get("val"), node.meta["val"]
    is_alike = isinstance(old, Tensor) and old.dtype is new.dtype
    is_alike = is_alike and same_sizes(old.shape, new.shape, statically_known_true)  # type: ignore[union-attr]
    return source if is_alike else None


def _path(node: Any, through_writes: bool = False) -> list[fx.Node]:
    """From it to the node that owns its memory."""
    path = []
    while node is not None:
        path.append(node)
        is_written = through_writes and name_of_target(node) in _IN_PLACE
        node = _source(node) or (node.args[0] if is_written else None)
    return path


def _step(node: Any) -> str:
    """Equal for a view and for the scatter that puts it back."""
    name = name_of_target(node)
    if name == "getitem" and name_of_target(node.args[0]).startswith("unbind"):
        return str(("select", (*node.args[0].args[1:], 0)[0], node.args[1]))
    kind = name.removesuffix("_scatter").removesuffix("_copy")
    return str((kind, *node.args[1 + (name in _SCATTERS) :]))


def _steps(node: Any) -> tuple[str, ...]:
    """The views that lead to it from the node that owns its memory."""
    views = [view for view in reversed(_path(node)) if _is_view(view)]
    names = (name_of_target(view).removesuffix("_copy") for view in views)
    return tuple(
        _step(v) for v, n in zip(views, names, strict=True) if n not in _SKIPPED
    )


def _written_steps(scatter: Any) -> tuple[str, ...] | None:
    """None where indices say which elements it writes."""
    is_view_scatter = name_of_target(scatter) in _SCATTERS
    return (*_steps(scatter.args[0]), _step(scatter)) if is_view_scatter else None


def _separate_operands(scatter: fx.Node) -> None:
    target, owner = scatter.args[0], _path(scatter.args[0])[-1]

    def separate(other: fx.Node) -> fx.Node:
        is_safe = _path(other)[-1] is not owner or _steps(other) == _written_steps(
            scatter
        )
        return other if is_safe else _barrier(other, scatter)

    scatter.args = (target, *fx.map_arg(scatter.args[1:], separate))


def _is_masked_fill(node: Any) -> bool:
    if name_of_target(node) != "index_put" or len(node.args[1]) != 1:
        return False
    mask, value = (each.meta["val"] for each in (node.args[1][0], node.args[2]))
    return mask.dtype is torch.bool and statically_known_true(value.numel() == 1)


def _is_in_use(target: Any, fill: fx.Node) -> bool:
    """For a masked fill Inductor swaps the target's buffer, under earlier writes and views too."""
    owner: Any = _path(target)[-1]
    name = name_of_target(
        owner.args[0] if name_of_target(owner) == "getitem" else owner
    )
    if name in _IN_PLACE or name.startswith(("scatter", "auto_functionalized")):
        return not _is_masked_fill(owner)
    aliases = [owner]
    for alias in aliases:
        aliases += [user for user in alias.users if _source(user) is alias]
    readers = {user for alias in filter(_is_view, aliases) for user in alias.users}
    return any(user < fill for user in readers.difference(aliases))


def _keep_copies_of_offset_inputs(call: fx.Node) -> None:
    """Inductor would copy such an input itself, from the start of its storage."""
    for path in map(_path, call.all_input_nodes):
        copy = next((node for node in path[:-1] if not _is_view(node)), None)
        if copy is not None and path[-1].op == "placeholder":
            value = (source := _source(copy)).meta["val"]
            if is_strided(value) and not statically_known_true(
                value.storage_offset() == 0
            ):
                copy.replace_input_with(source, _barrier(source, copy))


def _reads_elsewhere(new_value: fx.Node, given: fx.Node) -> bool:
    """Whether the final copy moves elements of an input that was written in place before.

    Each node comes with the views at which its elements end up, or None once they have moved.
    """
    waiting: list[tuple[Any, Any]] = [(new_value, _steps(new_value))]
    seen = set()
    while waiting:
        if (item := waiting.pop()) in seen:
            continue
        seen.add(item)
        node, wanted = item
        owner: Any = _path(node)[-1]
        name, steps = name_of_target(owner), _steps(node)
        if name in _IN_PLACE:
            has_moved = wanted is None or steps not in ((), wanted)
            if has_moved and _path(owner, through_writes=True)[-1] is given:
                return True
            waiting.append((owner.args[0], _steps(owner.args[0])))
            if name in _SCATTERS:
                waiting.append((owner.args[1], _written_steps(owner)))
        elif name in (*_MOVING, *_DROPPED) or has_tag(owner, torch.Tag.pointwise):
            wanted = None if steps or name in _MOVING else wanted
            waiting += [(operand, wanted) for operand in owner.all_input_nodes]
    return False


def _is_overwritten(position: int, graph: fx.Graph, written: dict[Any, int]) -> bool:
    """Whether a result may lie in an input, where the final copies change it."""
    results = results_of(graph)
    path = _path(results[position], through_writes=True)
    if (own := written.get(path[-1])) is None:
        return False
    if own == position:
        has_copy = any(name_of_target(node) in ("clone", "copy") for node in path)
        return has_copy and any(map(_is_view, path))
    # The user's result may be a view of the input's new value, as it is in eager.
    is_its_view = _base(results[position]) in _path(results[own])
    return position in written.values() or not is_its_view


def _barrier(node: fx.Node, user: fx.Node) -> fx.Node:
    value, graph = node.meta["val"], node.graph
    options = {"dtype": torch.bool, "device": value.device}
    with graph.inserting_before(user), value.fake_mode:
        always = graph.call_function(aten.scalar_tensor.default, (True,), options)
        always.meta["val"] = aten.scalar_tensor.default(True, **options)
        barrier = graph.call_function(aten.where.self, (always, node, node))
        barrier.meta["val"] = aten.where.self(always.meta["val"], value, value).detach()
    for new in always, barrier:
        take_origin(new, user if node.op == "placeholder" else node)
    return barrier
