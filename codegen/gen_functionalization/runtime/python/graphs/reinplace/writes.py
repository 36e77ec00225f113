"""Scatters, functional forms and write-backs as writes in place."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import Node

from ...compat.bindings import tree_leaves
from ...compat.operators import composite_kernel
from ...compat.registrations import has_derivative
from ...core.arguments import as_result, is_differentiable
from . import layouts, trials
from .forms import Path, Scatter, Update, WriteBack, Written, minds_strides, written_in
from .liveness import Liveness, results_of
from .memory import Call, Place, fakes
from .normalize import example
from .placement import Placement
from .safety import MOST_NEIGHBOURS, Safety, Unsafe, are_apart

aten = torch.ops.aten


class Writes:
    """Each method returns the node's new value, or raises Unsafe before it has written."""

    def __init__(
        self, placement: Placement, liveness: Liveness, safety: Safety
    ) -> None:
        self._placement, self._memory = placement, placement.memory
        self._liveness, self._safety = liveness, safety

    def scatter(self, node: Node, form: Scatter) -> Place:
        base = self._placement.for_step(form.base, form.step)
        region = self._region(base, form)
        # Views of pinned memory have their traced values, which may lack the offsets.
        is_known = not (base.may_repeat or self._placement.is_pinned(form.base))
        if not (is_known and _holds(region, self._placement.get(form.source))):
            tracked = bool(self._placement.tracked_operands(node))
            self._check_worth(node, base)
            self._clear(
                self._safety.check(base, region, node, self._memory.time, tracked)
            )
            self._copy_into(region, self._placement.get(form.source))
            base.buffer.is_reused = True
        return base

    def scatter_to_copy(self, node: Node, form: Scatter, reason: str) -> Place:
        """Unlike the operator, it copies no more of the storage than the base."""
        like = self._placement.traced(node)
        if layouts.may_repeat(like) or not layouts.is_dense(like):
            like = torch.empty_like(like)
        base = self._memory.copy(self._placement.values[form.base], like, reason)
        self._copy_into(self._region(base, form), self._placement.get(form.source))
        return base

    def _region(self, base: Place, form: Scatter) -> Place:
        region = base if form.step is None else self._placement.view(base, form.step)
        if region is None or region.may_repeat:
            raise Unsafe(
                "its view may repeat elements, or cannot be taken of this base"
            )
        return region

    def write_back(self, form: WriteBack) -> Place:
        target = self._placement.values[form.target]
        self._memory.use(target)
        if not _holds(target, self._placement.get(form.source)):
            if target.buffer.saved and not target.buffer.read_only:
                raise Unsafe("a backward pass needs the values that it had")
            self._clear(
                list(self._safety.overwritten(target, self._memory.time, math.inf))
            )
            call = self._copy_into(target, self._placement.get(form.source))
            source = self._placement.get(form.source)
            cause = source.root.reason if isinstance(source, Place) else None
            call.reason = (
                cause or "the final value is not computed from the old one in place"
            )
        return target  # type: ignore[no-any-return]

    def _clear(self, needed: list[Node]) -> None:
        for node in needed:
            self._placement.evacuate(node, self._safety.why_needed(node))

    def _copy_into(self, target: Place, source: Any) -> Call:
        if isinstance(source, Place):
            if not are_apart(source, target):
                source = self._memory.contiguous_copy(
                    source, "it overlaps where it goes"
                )
            target.buffer.requires_grad |= source.requires_grad
        return self._memory.write(
            aten.copy_.default, (target, source), {}, target.value, target
        )

    def _check_worth(self, node: Node | None, target: Place) -> None:
        if node in self._liveness.returned and target.buffer.external is None:
            assert node is not None
            if not target.can_be_returned_as(example(node)):
                raise Unsafe("it is returned, and its operand is laid out otherwise")

    def update(self, node: Node, form: Update) -> Any:
        placement, results = self._placement, results_of(node)
        tracked = placement.tracked_operands(node)
        self._check_types(node, form)
        saved = self._saved(node, form, tracked)
        is_exact = minds_strides(form.op) or len(form.targets) > 1
        read = placement.as_traced if is_exact else placement.values.__getitem__
        at_start = {
            w.number for w in written_in(form) if w.step and w.step.needs == "offset"
        }
        targets = [
            placement.as_traced(target, True) if number in at_start else read(target)
            for number, (target, _) in enumerate(form.targets)
        ]
        _check_apart(targets)
        needed: dict[Node, None] = {}
        for target, (_, path) in zip(targets, form.targets, strict=True):
            result, time = results.get(path), self._memory.time
            self._check_worth(result, target)
            needed |= dict.fromkeys(
                self._safety.check(target, target, result, time, bool(tracked))
            )
        parts = {id(each): self._part(targets, each) for each in written_in(form)}
        operands = self._operands(node, form, targets, read, saved)
        self._clear(list(needed))

        def given(value: Any) -> Any:
            if isinstance(value, Written):
                return parts[id(value)]
            if isinstance(value, list | tuple):
                return [given(item) for item in value]
            return operands[value] if isinstance(value, Node) else value

        for target in targets:
            target.buffer.is_reused = True
            target.buffer.requires_grad |= bool(tracked) and is_differentiable(
                target.value
            )
        for operand in saved.intersection(operands):
            placement.save(operands[operand], node)
        for target in targets if node in saved else ():
            placement.save(target, node)
        arguments = {name: given(value) for name, value in form.arguments.items()}
        return self._call(node, form, arguments, targets)

    def _check_types(self, node: Node, form: Update) -> None:
        for target, path in form.targets:
            result = _at(example(node), path)
            if not (
                layouts.is_plain(result) and layouts.same_type(result, example(target))
            ):
                raise Unsafe(
                    f"its result has another shape or dtype than {target.name}"
                )

    def _saved(self, node: Node, form: Update, tracked: list[Node]) -> set[Node]:
        """What autograd keeps of the call's other operands, and `node` for its results."""
        if not tracked:
            return set()
        if form.op.namespace != "aten":
            device = example(tracked[0]).device
            is_derivable = has_derivative(form.op, device)
            if self._safety.keeps_backward or is_derivable or composite_kernel(form.op):
                raise Unsafe(
                    "an operand requires grad, and what autograd keeps is not known"
                )
            self._safety.spoils_backward = True
            return set()
        saved = trials.saved_for_backward(node, tracked)
        if any(target in saved for target, _ in form.targets):
            raise Unsafe("its backward pass needs the old value")
        return saved

    def _part(self, targets: list[Place], written: Written) -> Place:
        target = targets[written.number]
        part = (
            target
            if written.step is None
            else self._placement.view(target, written.step)
        )
        if part is None:
            raise Unsafe("the view that it writes to cannot be taken of this base")
        return part

    def _operands(
        self,
        node: Node,
        form: Update,
        targets: list[Place],
        read: Any,
        saved: set[Node],
    ) -> dict[Node, Any]:
        """The arguments that are only read. One that overlaps a target is copied, if small."""
        by_buffer: dict[Any, list[Place]] = {}
        for target in targets:
            by_buffer.setdefault(target.buffer, []).append(target)
        is_pointwise = torch.Tag.pointwise in form.op.tags and len(targets) == 1
        is_pointwise = is_pointwise and form.op.namespace == "aten"
        operands, overlapping = {}, []
        for operand in tree_leaves(form.arguments, lambda x: isinstance(x, Written)):
            if not isinstance(operand, Node) or operand in operands:
                continue
            place = operands[operand] = read(operand)
            for target in by_buffer.get(getattr(place, "buffer", None), ()):
                is_harmless = (is_pointwise and place is target) or are_apart(
                    place, target
                )
                if operand in saved or not is_harmless:
                    if 2 * layouts.cost_of(place.value) > layouts.cost_of(target.value):
                        raise Unsafe(
                            f"its operand {operand.name} overlaps what it writes"
                        )
                    overlapping.append(operand)
        for operand in overlapping:
            reason = f"it overlaps what {node.name} writes"
            like = self._placement.traced(operand)
            operands[operand] = self._memory.copy(operands[operand], like, reason)
        return operands

    def _call(
        self, node: Node, form: Update, named: dict[str, Any], targets: list[Place]
    ) -> Any:
        """The mutation itself. Returns the results in the shape that `node` gave them."""
        schema, traced = form.op._schema, self._placement.traced(node)
        placed: dict[Path, Call] = dict(
            zip((path for _, path in form.targets), targets, strict=True)
        )
        values = [fakes(_filled(traced, path, placed)) for path in form.returns]
        args = []
        for argument in schema.arguments:
            if argument.kwarg_only or argument.name not in named:
                break
            args.append(named.pop(argument.name))
        call = self._memory.write(
            form.op, tuple(args), named, as_result(values), *targets
        )
        requires_grad = any(target.requires_grad for target in targets)

        def spread(source: Call, path: Path) -> None:
            if isinstance(source.value, list | tuple):
                for index in range(len(source.value)):
                    spread(self._memory.item(source, index), (*path, index))
            elif layouts.is_plain(source.value):
                placed[path] = self._memory.own(source, requires_grad=requires_grad)
                if requires_grad:
                    self._placement.save(placed[path], node)
            else:
                placed[path] = source

        for number, path in enumerate(form.returns):
            if not any(path == each[: len(path)] for each in placed):
                spread(
                    self._memory.item(call, number) if len(values) > 1 else call, path
                )
        return _filled(traced, (), placed)


def _holds(region: Place, source: Any) -> bool:
    """Whether `source` was computed right there."""
    return (
        isinstance(source, Place)
        and source.buffer is region.buffer
        and source.requires_grad == region.requires_grad
        and layouts.same_elements(source.value, region.value)
    )


def _check_apart(targets: list[Place]) -> None:
    by_buffer: dict[Any, list[Place]] = {}
    for target in targets:
        others = by_buffer.setdefault(target.buffer, [])
        if len(others) > MOST_NEIGHBOURS or not all(
            are_apart(target, o) for o in others
        ):
            raise Unsafe("two of the tensors that it updates may overlap")
        others.append(target)


def _at(value: Any, path: Path) -> Any:
    for index in path:
        value = value[index] if value is not None and index < len(value) else None
    return value


def _filled(traced: Any, path: Path, placed: Mapping[Path, Call]) -> Any:
    """The part of a traced value at `path`, with the items of `placed` in it."""
    if path in placed:
        return placed[path]
    value = _at(traced, path)
    if isinstance(value, list | tuple):
        return [_filled(traced, (*path, i), placed) for i in range(len(value))]
    return value
