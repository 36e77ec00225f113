"""Hazards of Inductor's own passes, found in the functional graph that they work on.

Inductor drops what looks like a no-op, and then does a scatter in the memory of its target
if no later node reads that. It overlooks the scatter's own operands, the value of the final
write to an input, and results that must outlive that write. Each such value gets a copy that
Inductor can neither drop nor fuse. A graph without one is left as it is.
"""

from __future__ import annotations

import operator
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx

from ...compat.backends import computed_from_sizes, trying_on, written_parts
from ...compat.compilers import hints
from ...compat.fx_graphs import (
    as_inductor_fallback,
    auto_functionalized_version,
    inductor_has_kernels_for,
    is_higher_order,
)
from ...compat.sizes import statically_known_true
from ...core.geometry import Geometry, geometry_of, make_geometry, same_sizes
from .accesses import Hazard, hazard_at

aten = torch.ops.aten

# To copy a smaller input costs less than a kernel for each write to it.
LARGE_BYTES = 1 << 18

_VIEW_OF_SCATTER = {
    aten.select_scatter.default: aten.select.int,
    aten.slice_scatter.default: aten.slice.Tensor,
    aten.diagonal_scatter.default: aten.diagonal.default,
    aten.as_strided_scatter.default: aten.as_strided.default,
}
_BY_INDEX = {aten.index_put.default, aten._unsafe_index_put.default}
_REDUCTIONS = re.compile(r"^(aten|prims)\.(sum|mean|amax|amin|prod|any|var)\.")
_WRITING = re.compile("scatter|_put|index_reduce")
# Kernels of their own, into which nothing is fused.
_EXTERNAL = ("mm.", "convolution", "attention", "detach_copy")

_MESSAGES = {
    "folding": "Inductor drops this operation as a no-op, so the result would share memory"
    " with an input or with another result.",
    "overwritten": "Inductor may leave this value in the memory of an input, and overwrite"
    " that input while the value is still needed.",
    "reads target": "Inductor may do this write in place, although its value reads the"
    " target at other positions.",
    "misplaced": "Inductor may lay out what this operator writes to otherwise than it"
    " assumes, and then writes to the wrong elements.",
    "fallback": "Inductor has no kernels for this dtype. It may do this write in place,"
    " and then read the target too early or too late.",
    "expanded": "Inductor folds the target of this write to an expanded tensor, and then"
    " writes to its repeated elements.",
    "masked": "Inductor may do this masked write before an earlier write to its target.",
    "late read": "Inductor may compute this after a custom operator has overwritten what"
    " it reads.",
    "offset": "This uses a view at a symbolic offset, which Inductor takes for 0.",
    "copy": "Inductor would copy all of a large input for this write to a part of it.",
}

# What a fused kernel reads of one storage: each view, and whether element by element.
Reads = frozenset[tuple[Geometry | None, bool]]
_ANYWHERE: Reads = frozenset({(None, False)})


def _hazard(node: fx.Node, kind: str) -> Hazard:
    return hazard_at(node, kind, _MESSAGES[kind])


# Constant folding, on the joint graph.


def note_results(graph: fx.Graph) -> None:
    noted = [
        (_root(node).name, _hazard(node, "folding")) if _is_forward(node) else None
        for node in _results(graph)
    ]
    # PyTorch 2.9 runs this pass again after the folding.
    graph.output_node().meta.setdefault("results_before_folding", noted)


def keep_results_apart(graph: fx.Graph) -> Iterator[Hazard]:
    """Each result that had memory of its own at `note_results` keeps that."""
    output, results = graph.output_node(), _results(graph)
    owners = {node: node.name for node in graph.find_nodes(op="placeholder")}
    copies: dict[tuple[fx.Node, str], fx.Node] = {}
    for position, noted in enumerate(output.meta.pop("results_before_folding", ())):
        if noted is None or not _is_tensor(node := results[position]):
            continue
        memory, hazard = noted
        if owners.setdefault(_root(node), memory) != memory:
            if (node, memory) not in copies:
                copies[node, memory] = _kept_copy(node)
            results[position] = copies[node, memory]
            output.args = (tuple(results),)
            yield hazard


def _is_forward(node: Any) -> bool:
    return _is_tensor(node) and node.meta.get("partitioner_tag") != "is_backward"


# Re-inplacing, on the forward or the backward graph.


class Writes:
    """Where Inductor may put each value: a scatter in its target, a view in its base."""

    def __init__(self, graph: fx.Graph) -> None:
        self._graph = graph
        self._final = [
            node
            for node in graph.find_nodes(op="call_function", target=aten.copy_.default)
            if node.all_input_nodes[0].op == "placeholder"
        ]
        self._homes: dict[fx.Node, fx.Node] = {}
        # The values that are not in their home unless a scatter is done in place.
        self._stored: set[fx.Node] = set()
        for node in graph.nodes:
            target = _target_of(node)
            source = _viewed(node) or target
            self._homes[node] = self._homes[source] if source else node
            if target or source in self._stored:
                self._stored.add(node)
        self._changed = {self._homes[node] for node in self._stored}
        self._inputs = {write.args[0] for write in self._final}
        # Values in whose kernel something that was computed from a read is permuted.
        self._permuted: set[fx.Node] = set()

    def keep_fallbacks_functional(self) -> Iterator[Hazard]:
        """Its scheduler does not see what aten's views and results alias, as of complex tensors."""
        last = {write.args for write in self._final}
        kept = {n for write in self._final for n in _updates(*write.args[1::-1])}
        for node in self._graph.nodes:
            if node.target in _VIEW_OF_SCATTER:
                is_at_risk = len(node.users) > 1 or (node.args[0], node) not in last
            else:
                is_lost = self._homes[node] in self._inputs and node not in kept
                is_at_risk = node.target in _BY_INDEX and is_lost
            if is_at_risk and not inductor_has_kernels_for(_value(node)):
                yield _hazard(node, "fallback")
                node.target = as_inductor_fallback(node.target)

    def guard(self) -> Iterator[Hazard]:
        yield from self._spell_out_offsets()
        yield from self._copy_expanded_targets()
        yield from self._clone_masked_targets()
        reads: dict[fx.Node, dict[fx.Node, Reads]] = {}
        lazy: dict[fx.Node, list[fx.Node]] = defaultdict(list)
        for node in list(self._graph.nodes):
            reads[node] = self._reads_of(node, reads)
            if _is_foreach(node):
                yield from self._guard_lists(node, reads)
            for home in reads[node].keys() - {self._homes.get(node)}:
                lazy[home].append(node)
            for target, region in self._written_by(node):
                if auto_functionalized_version(node.target):
                    home = self._homes.get(target, target)
                    yield from _finish_reads(node, lazy[home], home, region, reads)
                yield from self._guard_operands(node, target, region, reads)
        for user in (*self._final, self._graph.output_node()):
            is_result = user.op == "output"
            for node in user.all_input_nodes:
                is_exposed = node in self._stored or not is_result
                home = self._homes.get(node)
                if is_exposed and home in self._inputs and home is not user.args[0]:
                    user.replace_input_with(node, _kept_copy(node))
                    yield _hazard(node, "overwritten")

    def _spell_out_offsets(self) -> Iterator[Hazard]:
        query = aten.sym_storage_offset.default
        for node in self._graph.find_nodes(op="call_function", target=query):
            is_of_a_view = node.all_input_nodes[0].op != "placeholder"
            if is_of_a_view and isinstance(_value(node), torch.SymInt):
                yield _hazard(next(iter(node.users), node), "offset")
                node.replace_all_uses_with(computed_from_sizes(node))
                self._graph.erase_node(node)

    def _copy_expanded_targets(self) -> Iterator[Hazard]:
        """It goes by their examples, which are those from before a pattern gave the expand."""
        for node in list(self._graph.nodes):
            if node.target in _VIEW_OF_SCATTER or node.target in _BY_INDEX:
                target = node.all_input_nodes[0]
                if any(n.target is aten.expand.default for n in _lineage(target)):
                    node.update_arg(0, _kept_copy(target))
                    yield _hazard(node, "expanded")

    def _clone_masked_targets(self) -> Iterator[Hazard]:
        """For a masked fill it swaps the target's buffer, and earlier writes go to the new one.

        The clone is fused away.
        """
        for node in filter(_is_masked_fill, list(self._graph.nodes)):
            root = _root(target := node.all_input_nodes[0])
            is_written = _target_of(root) or _WRITING.search(str(root.target))
            if is_written and not _is_masked_fill(root):
                node.update_arg(0, clone := _computed(target, [(aten.clone.default,)]))
                clone.meta["is_kept"] = True
                yield _hazard(node, "masked")

    def copies(self) -> Iterator[Hazard]:
        for write in self._final:
            target, value = write.args[:2]
            is_large = (
                hints(_value(target).numel()) * _value(target).itemsize >= LARGE_BYTES
            )
            chain = _updates(value, target) if is_large else []
            is_direct = all(map(_is_done_in_place, chain)) or (
                chain == [value]
                and value.target in _VIEW_OF_SCATTER
                and value.args[1] not in self._stored
            )
            if not is_direct and not all(map(_viewed, chain)):
                yield _hazard(next(n for n in chain if not _viewed(n)), "copy")

    def _reads_of(self, node: fx.Node, reads: Any) -> dict[fx.Node, Reads]:
        home = self._homes.get(node, node)
        if _is_tensor(node) and (home in self._changed or home in self._inputs):
            return {home: frozenset({(_geometry(node), True)})}
        if _has_own_kernel(node) or _is_foreach(node):
            return {}
        if node.target is aten.permute.default and reads.get(node.args[0]):
            self._permuted.add(node)
            return {
                each: frozenset(_permuted(*read, node.args[1]) for read in views)
                for each, views in reads[node.args[0]].items()
            }
        if not self._permuted.isdisjoint(node.all_input_nodes):
            self._permuted.add(node)
        is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
        is_pointwise = is_pointwise or node.target in _SAME_POSITIONS
        operands = node.all_input_nodes
        if node.target is operator.getitem and _is_foreach(call := operands[0]):
            items = (a[node.args[1]] for a in call.args if isinstance(a, list))
            operands, is_pointwise = [n for n in items if _same_shape(n, node)], True
        found: dict[fx.Node, Reads] = {}
        for operand in filter(_is_tensor, operands):
            is_aligned = is_pointwise and _same_shape(operand, node)
            for each, views in reads.get(operand, {}).items():
                more = {(view, is_aligned and aligned) for view, aligned in views}
                views = found.get(each, frozenset()) | more
                found[each] = views if len(views) <= 8 else _ANYWHERE
        return found

    def _written_by(self, node: fx.Node) -> list[tuple[fx.Node, Geometry | None]]:
        """Each target, and the elements of it that are written, if those are known."""
        if is_higher_order(node.target):
            return [(base, _window(base, *view)) for base, *view in written_parts(node)]
        first: Any = node.args[0] if node.args else None
        if node.target in _VIEW_OF_SCATTER:
            return [
                (first, _window(first, _VIEW_OF_SCATTER[node.target], node.args[2:]))
            ]
        if node in self._final or node.target in _BY_INDEX:
            return [(first, _geometry(first))]
        return []

    def _guard_lists(self, node: fx.Node, reads: Any) -> Iterator[Hazard]:
        """Foreach writes to one input after another, while it computes the other operands."""
        targets: Any = node.args[0]
        written, before = self._inputs.intersection(targets), node.all_input_nodes

        def guarded(operand: Any, target: fx.Node) -> Any:
            is_harmless = all(
                home is target and _is_harmless(*read, _geometry(target))
                for home, views in reads.get(operand, {}).items()
                if home in written
                for read in views
            )
            return operand if is_harmless else _kept_copy(operand)

        for position, operands in enumerate(node.args[1:] if written else (), 1):
            if isinstance(operands, list):
                node.update_arg(position, [*map(guarded, operands, targets)])
        if set(node.all_input_nodes) != set(before):
            yield _hazard(node, "reads target")

    def _may_be_misplaced(self, base: fx.Node) -> bool:
        """Whether Inductor may lay out the base of a custom write otherwise than it assumes."""
        geometry, home = _geometry(base), self._homes.get(base, base)
        if not statically_known_true(geometry.offset == 0):
            return True
        if _viewed(base) and not geometry.dense:
            return True
        # It computes a tensor in the order of its operands, and loses a scatter in copying that.
        operands = (n for n in home.all_input_nodes if _same_shape(n, home))
        return (
            base in self._stored
            and not _has_own_kernel(home)
            and any(
                _geometry(operand).order != _geometry(home).order
                for operand in operands
            )
        )

    def _guard_operands(
        self, node: fx.Node, target: fx.Node, region: Geometry | None, reads: Any
    ) -> Iterator[Hazard]:
        home, is_final = self._homes.get(target), node in self._final
        bases: Any = node.kwargs.get("_all_bases", ())
        if target in bases and self._may_be_misplaced(target):
            copy = _kept_copy(target)
            node.update_kwarg("_all_bases", [copy if b is target else b for b in bases])
            yield _hazard(node, "misplaced")
            return
        # Its scheduler only loses sight of a read where an earlier write renamed the buffer,
        # or where it reorders the loops afterwards.
        has_changed = home in self._changed if is_final else target in self._stored
        may_be_fused = (
            is_final or node.target in _VIEW_OF_SCATTER or _is_masked_fill(node)
        )

        def guarded(operand: fx.Node) -> fx.Node:
            views: Any
            if self._homes.get(operand) is not home:
                is_fused = may_be_fused and (has_changed or operand in self._permuted)
                views = reads.get(operand, {}).get(home, ()) if is_fused else ()
            elif is_final:
                is_whole = _geometry(operand).same_layout(_geometry(target))
                views = () if is_whole else _ANYWHERE
            elif _root(operand) is _root(target):
                views = {(_geometry(operand), node.target in _VIEW_OF_SCATTER)}
            else:
                # An older or a newer value, for whose sake one of the two is copied.
                views = ()
            if all(_is_harmless(read, aligned, region) for read, aligned in views):
                return operand
            return _kept_copy(operand)

        before = node.all_input_nodes
        kept = {name: node.kwargs[name] for name in _written_keywords(node)}
        others = {k: v for k, v in node.kwargs.items() if k not in kept}
        node.args = (*node.args[:1], *fx.map_arg(node.args[1:], guarded))
        node.kwargs = {**node.kwargs, **fx.map_arg(others, guarded)}
        if node.all_input_nodes != before:
            yield _hazard(node, "reads target")


_SAME_POSITIONS = (aten.copy.default, torch.ops.prims.convert_element_type.default)


def _finish_reads(
    write: fx.Node, lazy: list[fx.Node], home: fx.Node, region: Any, reads: Any
) -> Iterator[Hazard]:
    """Inductor puts off these values until they are used, even past a custom write."""

    def is_late(user: fx.Node) -> bool:
        # It computes a result at once, unless that has no dimension.
        return user > write and (user.op != "output" or not _value(node).dim())

    waiting = []
    for node in filter(_is_tensor, lazy):
        if not any(map(is_late, node.users)):
            continue
        if all(_is_harmless(read, False, region) for read, _ in reads[node][home]):
            waiting.append(node)
        else:
            node.replace_all_uses_with(_kept_copy(node), is_late)
            yield _hazard(node, "late read")
    lazy[:] = waiting


def _has_own_kernel(node: fx.Node) -> bool:
    name = str(node.target)
    if _REDUCTIONS.search(name) and _is_tensor(node):
        # A short one is unrolled into its readers.
        count = _value(node.args[0]).numel()
        return statically_known_true(count >= 8 * _value(node).numel())
    return is_higher_order(node.target) or any(word in name for word in _EXTERNAL)


def _is_foreach(node: fx.Node) -> bool:
    return "._foreach_" in str(node.target) and isinstance(node.args[0], list)


def _permuted(
    read: Geometry | None, is_aligned: bool, dims: Any
) -> tuple[Geometry | None, bool]:
    if read is None or not is_aligned:
        return read, False
    size, stride = (tuple(each[dim] for dim in dims) for each in read.key[:2])
    return make_geometry((torch.Size(size), stride, *read.key[2:]), guards=False), True


def _is_harmless(
    read: Geometry | None, is_aligned: bool, region: Geometry | None
) -> bool:
    if read is None or region is None:
        return False
    return (is_aligned and read.same_elements(region)) or not read.shares_elements(
        region
    )


def _written_keywords(node: fx.Node) -> list[str]:
    if "_all_bases" in node.kwargs:
        return ["_all_bases"]
    bases = [base for base, *_ in written_parts(node)]
    schema = getattr(node.args[0], "_schema", None) if bases and node.args else None
    written = [a.name for a in schema.arguments if a.is_write] if schema else ["kwargs"]
    return [name for name in written if name in node.kwargs]


def _window(base: fx.Node, view: Any, arguments: Any) -> Geometry | None:
    if view is None:
        return _geometry(base)
    try:
        with trying_on(_value(base)):
            part = view(_value(base), *fx.map_arg(arguments, _value))
    except RuntimeError:  # A bound depends on data.
        return None
    return geometry_of(part, guards=False)


def _target_of(node: fx.Node) -> Any:
    """The value whose memory this one may take over."""
    if node.target in _VIEW_OF_SCATTER or node.target in _BY_INDEX:
        return node.args[0]
    call: Any = node.args[0] if node.target is operator.getitem else None
    if call is None or not is_higher_order(call.target):
        return None
    bases = call.kwargs.get("_all_bases") or [base for base, *_ in written_parts(call)]
    index: Any = node.args[1]
    if isinstance(index, str):
        return call.kwargs["kwargs"][index]
    position = index - len(_value(call)) + len(bases)
    return bases[position] if 0 <= position < len(bases) else None


def _updates(value: Any, start: fx.Node) -> list[fx.Node]:
    """The views and the partial writes that lead from `start` to `value`, if any do."""
    chain = []
    while isinstance(value, fx.Node) and value is not start:
        chain.append(value)
        call: Any = value.args[0] if value.target is operator.getitem else value
        earlier = _viewed(value) or _target_of(value)
        if earlier is None and is_higher_order(call.target):
            alike = (n for n in call.all_input_nodes if _same_shape(n, value))
            earlier = next(alike, None)
        elif earlier is None and "scatter" in str(value.target):
            earlier = value.args[0]
        value = earlier
    return chain if value is start else []


def _is_masked_fill(node: fx.Node) -> bool:
    if node.target not in _BY_INDEX:
        return False
    indices, value = fx.map_arg(node.args[1:3], _value)  # type: ignore[misc]
    dtypes = [getattr(index, "dtype", None) for index in indices]
    is_mask = dtypes in ([torch.bool], [torch.uint8])
    return is_mask and statically_known_true(value.numel() == 1)


def _is_done_in_place(node: fx.Node) -> bool:
    if node.target is not operator.getitem:
        return node.target in _BY_INDEX
    call = node.all_input_nodes[0]
    has_body = any(operand.op == "get_attr" for operand in call.all_input_nodes)
    return _target_of(node) is not None and not has_body


# Nodes.


def _viewed(node: fx.Node) -> Any:
    if node.target is operator.getitem:
        call = node.all_input_nodes[0]
        return call if _viewed(call) else None
    is_reshape = node.target in (aten.reshape.default, aten._unsafe_view.default)
    return (
        node.args[0] if is_reshape or getattr(node.target, "is_view", False) else None
    )


def _lineage(node: fx.Node) -> list[fx.Node]:
    views = [node]
    while (base := _viewed(views[-1])) is not None:
        views.append(base)
    return views


def _root(node: fx.Node) -> fx.Node:
    return _lineage(node)[-1]


def _kept_copy(node: fx.Node) -> fx.Node:
    """With the same order of strides. Inductor has no lowering for `detach_copy`."""
    order = _geometry(node).order
    steps: list[tuple[Any, ...]] = [(aten.detach_copy.default,)]
    if order != sorted(order):
        back = [order.index(dim) for dim in range(len(order))]
        steps = [(aten.permute.default, order), *steps, (aten.permute.default, back)]
    return _computed(node, steps)


def _computed(node: fx.Node, steps: list[tuple[Any, ...]]) -> fx.Node:
    graph = node.graph
    last = max(node, *graph.find_nodes(op="placeholder")[-1:], node)
    for op, *arguments in steps:
        with graph.inserting_after(last), trying_on(_value(node)):
            last = graph.call_function(op, (node, *arguments))
            last.meta["val"] = op(_value(node), *arguments)
        last.meta["stack_trace"] = node.meta.get("stack_trace")
        node = last
    return node


def _results(graph: fx.Graph) -> list[Any]:
    results: Any = graph.output_node().args[0]
    return list(results) if isinstance(results, list | tuple) else []


def _value(node: Any) -> Any:
    return node.meta.get("val")


def _is_tensor(node: Any) -> bool:
    value = _value(node) if isinstance(node, fx.Node) else None
    return isinstance(value, Tensor) and value.layout is torch.strided


def _geometry(node: fx.Node) -> Geometry:
    return geometry_of(_value(node), guards=False)


def _same_shape(first: fx.Node, second: fx.Node) -> bool:
    if not (_is_tensor(first) and _is_tensor(second)):
        return False
    return same_sizes(_value(first).shape, _value(second).shape, statically_known_true)
