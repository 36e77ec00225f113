"""Scatters, functional forms and write-backs as writes in place."""

from __future__ import annotations

import math
import operator
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_aggregate

from ...compat.fx_graphs import is_higher_order
from ...compat.operators import composite_kernel
from ...compat.registrations import has_derivative
from ...compat.sizes import statically_known_true
from ...core.arguments import as_result, is_differentiable
from . import trials
from .forms import (
    Path,
    Scatter,
    Update,
    WriteBack,
    Written,
    is_aten,
    item_at,
    minds_strides,
    nodes_in,
)
from .layouts import cost_of, geometry, has_geometry, same_elements, same_type
from .liveness import Liveness, results_of
from .memory import PlannedNode, PlannedTensor, fakes
from .normalize import example
from .options import Options
from .placement import Placement
from .safety import MOST_NEIGHBOURS, Safety, Unsafe, are_apart, hides_history

aten = torch.ops.aten


class Writes:
    """Each method returns the node's new value, or raises Unsafe before it has written."""

    def __init__(
        self, placement: Placement, liveness: Liveness, safety: Safety, options: Options
    ) -> None:
        self._placement, self._memory = placement, placement.memory
        self._liveness, self._safety = liveness, safety
        # Inductor moves a window with its input by itself, and a program checks the offset.
        self._moves_windows = not (options.for_inductor or options.for_export)
        # Writes whose result would differ with other dtypes, or lack a gradient.
        self.typed: list[Node] = []
        self.without_grad: list[Node] = []

    def scatter(self, node: Node, form: Scatter) -> PlannedTensor:
        base = self._placement.for_step(form.base, form.step)
        region = self._region(base, form)
        if node.meta.get("restored"):
            self.typed.append(node)
        # Views of pinned memory have their traced values, which may lack the offsets.
        is_known = not (base.may_overlap or self._placement.is_pinned(form.base))
        if not (is_known and _holds(region, self._placement.get(form.source))):
            tracked = bool(self._placement.tracked_operands(node))
            self._check_worth(node, base)
            self._clear(
                self._safety.check(base, region, node, self._memory.time, tracked)
            )
            self._copy_into(region, self._placement.get(form.source))
            base.buffer.is_reused = True
            if hides_history(region):
                self.without_grad.append(node)
        return base

    def scatter_to_copy(self, node: Node, form: Scatter, reason: str) -> PlannedTensor:
        """Unlike the operator, it copies no more of the storage than the base."""
        like = self._placement.traced(node)
        if geometry(like).may_overlap_itself or not geometry(like).dense:
            like = torch.empty_like(like)
        base = self._memory.copy(self._placement.values[form.base], like, reason)
        self._copy_into(self._region(base, form), self._placement.get(form.source))
        return base

    def _region(self, base: PlannedTensor, form: Scatter) -> PlannedTensor:
        region = base if form.step is None else self._placement.view(base, form.step)
        if region is None or region.may_overlap:
            raise Unsafe(
                "its view may repeat elements, or cannot be taken of this base"
            )
        return region

    def write_back(self, form: WriteBack) -> PlannedTensor:
        target = self._placement.values[form.target]
        self._memory.use(target)
        if not _holds(target, self._placement.get(form.source)):
            if target.buffer.saved and not target.buffer.read_only:
                raise Unsafe("a backward pass needs the values that it had")
            self._clear(
                list(self._safety.overwritten(target, self._memory.time, math.inf))
            )
            call = self._copy_into(target, self._placement.get(form.source))
            target.buffer.is_copied_to = True
            source = self._placement.get(form.source)
            cause = source.root.reason if isinstance(source, PlannedTensor) else None
            call.reason = (
                cause or "the final value is not computed from the old one in place"
            )
        return target  # type: ignore[no-any-return]

    def _clear(self, needed: list[Node]) -> None:
        for node in needed:
            self._placement.evacuate(node, self._safety.why_needed(node))

    def _copy_into(self, target: PlannedTensor, source: Any) -> PlannedNode:
        if isinstance(source, PlannedTensor):
            if not are_apart(source, target):
                source = self._memory.contiguous_copy(
                    source, "it overlaps where it goes"
                )
            target.buffer.requires_grad |= source.requires_grad
        return self._memory.write(
            aten.copy_.default, (target, source), {}, target.value, target
        )

    def _check_worth(self, node: Node | None, target: PlannedTensor) -> None:
        if node in self._liveness.returned and target.buffer.owner is None:
            assert node is not None
            if not target.can_be_returned_as(example(node)):
                raise Unsafe("it is returned, and its operand is laid out otherwise")

    def update(self, node: Node, form: Update) -> Any:
        placement = self._placement
        tracked = placement.tracked_operands(node)
        self._check_types(node, form)
        saved = self._saved(node, form, tracked)
        is_exact = minds_strides(form.op) or len(form.targets) > 1

        buffers = (placement.values[target].buffer for target, _ in form.targets)
        free = [buffer for buffer in buffers if not buffer.is_positioned]

        def read(operand: Node) -> Any:
            if not is_exact:
                return placement.values[operand]
            return placement.as_traced(operand, operand in form.positioned)

        others = nodes_in((form.args, dict(form.kwargs)))
        operands = {operand: read(operand) for operand in others}
        targets = [read(target) for target, _ in form.targets]
        needed, overlapping = self._make_room(node, form, targets, operands, saved)
        parts = {each: self._part(targets, each) for each in form.written}
        for operand in dict.fromkeys(overlapping):
            reason, like = f"it overlaps what {node.name} writes", placement.traced(
                operand
            )
            operands[operand] = self._memory.copy(operands[operand], like, reason)
        self._clear(list(dict.fromkeys(needed)))
        for buffer in (
            free if self._moves_windows and not is_higher_order(form.op) else ()
        ):
            buffer.is_positioned = False
        for target in targets:
            target.buffer.is_reused = True
            target.buffer.requires_grad |= bool(tracked) and is_differentiable(
                target.value
            )
        for operand in saved.intersection(operands):
            placement.save(operands[operand], node)
        for target in targets if node in saved else ():
            placement.save(target, node)
        if is_aten(form.op):
            self.typed.append(node)
        if is_higher_order(form.op) or any(map(hides_history, parts.values())):
            self.without_grad.append(node)
        given: dict[Any, Any] = {**operands, **parts}
        args, kwargs = map_aggregate(
            (tuple(form.args), dict(form.kwargs)),
            lambda item: given[item] if isinstance(item, Node | Written) else item,
        )
        placed = {path: parts[each] for path, each in form.aliases.items()}
        placed |= zip((path for _, path in form.targets), targets, strict=True)
        return self._call(node, form, args, kwargs, placed)

    def _make_room(
        self,
        node: Node,
        form: Update,
        targets: list[PlannedTensor],
        operands: dict[Node, Any],
        saved: set[Node],
    ) -> tuple[list[Node], list[Node]]:
        """The old values and the operands that must be copied out of the way, being small.

        A custom operator or a loop gets a copy of each target that it cannot write.
        """
        results, time = results_of(node), self._memory.time
        is_tracked = bool(self._placement.tracked_operands(node))
        parts: dict[int, list[Written]] = defaultdict(list)
        readers: dict[Any, list[tuple[Node, PlannedTensor]]] = defaultdict(list)
        written: dict[Any, list[PlannedTensor]] = defaultdict(list)
        for each in form.written:
            parts[each.number].append(each)
        for operand, place in operands.items():
            readers[getattr(place, "buffer", None)].append((operand, place))
        is_pointwise = is_aten(form.op) and torch.Tag.pointwise in form.op.tags
        is_pointwise = is_pointwise and len(targets) == 1

        def check(number: int, target: PlannedTensor) -> tuple[list[Node], list[Node]]:
            result, others = (
                results.get(form.targets[number][1]),
                written[target.buffer],
            )
            self._check_worth(result, target)
            if len(others) > MOST_NEIGHBOURS or not all(
                are_apart(target, o) for o in others
            ):
                raise Unsafe("two of the tensors that it updates may overlap")
            needed, overlapping = [], []
            for part in (self._part(targets, each) for each in parts[number]):
                needed += self._safety.check(target, part, result, time, is_tracked)
                for operand, place in readers[target.buffer]:
                    is_harmless = (is_pointwise and place is part) or are_apart(
                        place, part
                    )
                    if operand in saved or not is_harmless:
                        if 2 * cost_of(place.value) > cost_of(target.value):
                            raise Unsafe(
                                f"its operand {operand.name} overlaps what it writes"
                            )
                        overlapping.append(operand)
            others.append(target)
            return needed, overlapping

        needed, overlapping, refused = [], [], {}
        for number, target in enumerate(targets):
            try:
                old, read = check(number, target)
            except Unsafe as unsafe:
                is_placed = not statically_known_true(
                    target.value.storage_offset() == 0
                )
                if is_aten(form.op) or (
                    is_placed and form.targets[number][0] in form.positioned
                ):
                    raise
                refused[number] = str(unsafe)
            else:
                needed += old
                overlapping += read
        if refused and len(refused) == len(targets) and not is_higher_order(form.op):
            raise Unsafe(refused[0])
        for number, why in refused.items():
            like = self._placement.traced(form.targets[number][0])
            if geometry(like).may_overlap_itself:
                raise Unsafe(why)
            targets[number] = self._memory.copy(targets[number], like, why)
        return needed, overlapping

    def _check_types(self, node: Node, form: Update) -> None:
        for target, path in form.targets:
            result = item_at(example(node), path)
            if not (has_geometry(result) and same_type(result, example(target))):
                raise Unsafe(
                    f"its result has another shape or dtype than {target.name}"
                )

    def _saved(self, node: Node, form: Update, tracked: list[Node]) -> set[Node]:
        """What autograd keeps of the call's other operands, and `node` for its results."""
        if not tracked:
            return set()
        if not is_aten(form.op):
            is_opaque = is_higher_order(form.op) or not (
                has_derivative(form.op, example(tracked[0]).device)
                or composite_kernel(form.op)
            )
            if self._safety.keeps_backward or not is_opaque:
                raise Unsafe(
                    "an operand requires grad, and what autograd keeps is not known"
                )
            self._safety.spoils_backward = True
            return set()
        saved = trials.saved_for_backward(node, tracked)
        if any(target in saved for target, _ in form.targets):
            raise Unsafe("its backward pass needs the old value")
        return saved

    def _part(self, targets: list[PlannedTensor], written: Written) -> PlannedTensor:
        target, step = targets[written.number], written.step
        if step is None:
            return target
        if step.needs == "offset" and self._moves_windows and target.buffer.external:
            size, stride, offset = step.others
            step = step._replace(
                others=(size, stride, self._moved(offset, target.root))
            )
        part = self._placement.view(target, step)
        if part is None:
            raise Unsafe("the view that it writes to cannot be taken of this base")
        return part

    def _moved(self, offset: Any, root: PlannedTensor) -> Any:
        """Dynamo calls a graph with an input at any offset, but records the traced one."""
        query, traced = aten.sym_storage_offset.default, root.value.storage_offset()
        if getattr(offset, "target", None) is query or type(traced) is not int:
            return offset
        origin = self._memory.origin
        moved = PlannedNode(origin, query, (root,), {}, traced)
        for term in self._placement.get(offset), -traced:
            value = moved.value + fakes(term)
            if isinstance(term, PlannedNode) or term:
                moved = PlannedNode(origin, operator.add, (moved, term), {}, value)
        return moved

    def _call(
        self, node: Node, form: Update, args: Any, kwargs: Any, placed: dict[Path, Any]
    ) -> Any:
        """The mutation itself. Returns the results in the shape that `node` gave them."""
        traced, targets = self._placement.traced(node), list(placed.values())
        values = [fakes(_filled(traced, path, placed)) for path in form.returns]
        is_tuple = len(values) > 1 or is_higher_order(form.op)
        if is_higher_order(form.op):
            # See control_flow.py: a scalar stands in for each result that is now a write.
            values = [
                value.new_empty(()) if path in placed else value
                for path, value in zip(form.returns, values, strict=True)
            ]
        result = tuple(values) if is_tuple else as_result(values)
        call = self._memory.write(form.op, args, kwargs, result, *targets)
        if is_higher_order(form.op):
            self._keep_alive(call)
        requires_grad = any(target.requires_grad for target in targets)

        def spread(source: PlannedNode, path: Path) -> None:
            if isinstance(source.value, list | tuple):
                for index in range(len(source.value)):
                    spread(self._memory.item(source, index), (*path, index))
            elif has_geometry(source.value):
                placed[path] = self._memory.own(source, requires_grad=requires_grad)
                if requires_grad:
                    self._placement.save(placed[path], node)
            else:
                placed[path] = source

        for number, path in enumerate(form.returns):
            if not any(path == each[: len(path)] for each in placed):
                spread(self._memory.item(call, number) if is_tuple else call, path)
        return _filled(traced, (), placed)

    def _keep_alive(self, call: PlannedNode) -> None:
        """To the elimination of dead code control flow is pure, and an assertion is not."""
        for index, value in enumerate(call.value):
            if has_geometry(value):
                item, op = self._memory.item(call, index), aten._assert_tensor_metadata
                self._memory.call(op.default, (item,), {"dtype": value.dtype}, None)
                return


def _holds(region: PlannedTensor, source: Any) -> bool:
    """Whether `source` was computed right there."""
    return (
        isinstance(source, PlannedTensor)
        and source.buffer is region.buffer
        and source.requires_grad == region.requires_grad
        and same_elements(source.value, region.value)
    )


def _filled(traced: Any, path: Path, placed: Mapping[Path, PlannedNode]) -> Any:
    """The part of a traced value at `path`, with the items of `placed` in it."""
    if path in placed:
        return placed[path]
    value = item_at(traced, path)
    if isinstance(value, list | tuple):
        return [_filled(traced, (*path, i), placed) for i in range(len(value))]
    return value
