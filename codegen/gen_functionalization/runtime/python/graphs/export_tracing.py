"""Trace an ExportedProgram under the pass, and refuse what its signature cannot say."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from ..compat.bindings import tree_leaves
from ..compat.whole_graphs import (
    fake_mode_of,
    fake_object,
    new_fake_mode,
    node_of,
    storage_address,
)
from ..core.geometry import geometry_of
from ..core.overlap import Region, overlapping_pairs
from .export_gradients import without_gradients
from .options import Options
from .tidying import ancestors
from .tracing import SYMBOLS, Input, Recording, Replay, fake_at, trace
from .windows import view_at, window_of

_MUTATIONS = (
    OutputKind.USER_INPUT_MUTATION,
    OutputKind.PARAMETER_MUTATION,
    OutputKind.BUFFER_MUTATION,
)


class _Replay(Replay):
    """Says in the graph where no_grad stops a gradient, and notes the nodes in `renamed`."""

    def __init__(
        self, module: fx.GraphModule, recording: Recording, renamed: dict[str, Any]
    ) -> None:
        super().__init__(module, recording)
        self._renamed = renamed

    def for_body(self, module: fx.GraphModule) -> Replay:
        return _Replay(module, self.recording, {})

    def run_node(self, n: fx.Node) -> Any:
        result = super().run_node(n)
        if n.name in self._renamed and isinstance(result, (Tensor, *SYMBOLS)):
            self._renamed[n.name] = node_of(self.recording.value_of(result))
        return result

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if hasattr(target, "_schema") and not torch.is_grad_enabled():
            args, kwargs = without_gradients(target, args, kwargs)
        return super().call_function(target, args, kwargs)


class ExportTrace:
    """`module` returns the new value of each `written` input, and then the user's results.

    `without_history` are the positions of new values that do not require grad in eager.
    `renamed` has the new node for each name in a preserved call signature.
    """

    def __init__(self, source: ExportedProgram, options: Options) -> None:
        self._source, self._specs = source, source.graph_signature.input_specs
        self._values = [
            n.meta["val"] for n in source.graph.find_nodes(op="placeholder")
        ]
        self._fake_mode = fake_mode_of(self._values) or new_fake_mode()
        self._reals = _real_inputs(source)
        self._hosts: dict[int, int] = {}
        self.module = self._trace(options)
        if hosts := self._hosts_of_written():
            self._hosts = hosts
            self.module = self._trace(options)
        self._check_numbers()

    def _check_numbers(self) -> None:
        """torch.export fixes the value of a tensor that it takes for a constant."""
        graph = self._source.graph
        reads = graph.find_nodes(op="call_function", target=torch.ops.aten.item.default)
        fixed = ancestors(
            n for n in reads if not isinstance(n.meta.get("val"), SYMBOLS)
        )
        for slot, node in enumerate(graph.find_nodes(op="placeholder")):
            if self._hosts.get(slot, slot) in self.written and node in fixed:
                self._refuse(
                    slot,
                    "writes to it and reads a number from it, which torch.export has fixed."
                    " Make it a buffer, and reach it as an attribute of the module",
                )

    def _trace(self, options: Options) -> fx.GraphModule:
        fakes = [
            (
                fake_at(geometry_of(value), value.device, self._fake_mode)
                if isinstance(value, Tensor) and value.layout is torch.strided
                else self._constant(slot)
            )
            for slot, value in enumerate(self._values)
        ]
        return trace(self._run, fakes, options, self._fake_mode)

    def _constant(self, slot: int) -> Any:
        if self._specs[slot].kind is InputKind.CUSTOM_OBJ:
            return fake_object(self._reals[slot], self._fake_mode)
        return self._values[slot]

    def _run(self, recording: Recording, values: Sequence[Any]) -> list[Any]:
        inputs, passed = list(values), {}
        for slot, value in enumerate(values):
            if isinstance(value, Tensor) and slot not in self._hosts:
                passed[slot] = recording.input_for(value)
                inputs[slot] = passed[slot].tensor
                if self._values[slot].requires_grad and torch.is_grad_enabled():
                    inputs[slot] = recording.without_being_a_leaf(inputs[slot])
        for slot, host in self._hosts.items():
            own, around = geometry_of(self._reals[slot]), geometry_of(self._reals[host])
            window = window_of(own, around.span[0])
            is_same = own.same_as(around)
            inputs[slot] = inputs[host] if is_same else view_at(inputs[host], window)

        signatures = [call.signature for call in self._source.module_call_graph]
        names = [a.name for s in signatures if s for a in s.inputs + s.outputs]
        renamed: dict[str, Any] = dict.fromkeys(names)
        replay = _Replay(self._source.graph_module, recording, renamed)
        outputs = self._with_mutations_made(replay.run(*inputs), inputs)
        self.renamed: dict[str, fx.Node] = {k: v for k, v in renamed.items() if v}

        updates = {
            slot: inputs[slot]
            for slot, each in passed.items()
            if self._is_written(recording, slot, each, inputs[slot])
        }
        for slot, tensor in updates.items():
            if recording.storage_of(tensor) is not passed[slot].storage:
                updates[slot] = tensor.clone()
        for slot, host in self._hosts.items():
            # A signature names each result once.
            if (
                host in updates
                and self._specs[slot].kind is not InputKind.CONSTANT_TENSOR
            ):
                updates[slot] = inputs[slot].clone()
        self.written = sorted(updates)
        self.without_history = [
            i for i, slot in enumerate(self.written) if not updates[slot].requires_grad
        ]
        return recording.value_of([*(updates[s] for s in self.written), *outputs])  # type: ignore[no-any-return]

    def _with_mutations_made(self, outputs: Any, inputs: list[Any]) -> list[Any]:
        """The other results of a program whose signature names mutations already."""
        named = {
            s.target or s.arg.name: x for s, x in zip(self._specs, inputs, strict=True)
        }
        pairs = list(
            zip(self._source.graph_signature.output_specs, outputs, strict=True)
        )
        for spec, value in pairs:
            if spec.kind in _MUTATIONS:
                named[spec.target].copy_(value)
        return [value for spec, value in pairs if spec.kind not in _MUTATIONS]

    def _is_written(
        self, recording: Recording, slot: int, each: Input, now: Tensor
    ) -> bool:
        geometry = each.root.geometry
        is_moved = recording.storage_of(now) is not each.storage
        if is_moved:
            # `self.mean.data = new`, which only an alias of the old one could tell from a write.
            is_state = self._specs[slot].kind is not InputKind.USER_INPUT
            if is_state and now.dtype is geometry.dtype and now.shape == geometry.size:
                return True
        if is_moved or not recording.geometry_of(now).same_as(geometry):
            self._refuse(
                slot,
                "changes its shape, strides or storage in place, which a signature cannot"
                " say. Use the out-of-place view, such as t() for t_()",
            )
        if each.reaches_outside:
            self._refuse(
                slot,
                "reaches memory around it, with as_strided or resize_. Pass the base instead",
            )
        if each.storage.written and geometry.overlaps_itself:
            self._refuse(
                slot, "writes to it, and its elements overlap. Pass its base instead"
            )
        return bool(each.storage.written)

    def _hosts_of_written(self) -> dict[int, int]:
        """For each piece of state that a write reaches through another, one that holds both."""
        slots = [
            slot
            for slot, real in enumerate(self._reals)
            if isinstance(real, Tensor) and real.layout is torch.strided
        ]
        geometries = {slot: geometry_of(self._reals[slot]) for slot in slots}
        regions = [
            Region(storage_address(self._reals[s]), geometries[s]) for s in slots
        ]
        groups: dict[int, set[int]] = {}
        for pair in overlapping_pairs(regions):
            joined = set().union(*(groups.get(slots[i], {slots[i]}) for i in pair))
            groups |= dict.fromkeys(joined, joined)
        hosts = {}
        for slot, group in groups.items():
            if group.isdisjoint(self.written):
                continue
            fitting = [
                host
                for host in sorted(group)
                if all(_holds(geometries[host], geometries[s]) for s in group)
            ]
            is_state = all(
                self._specs[s].kind is not InputKind.USER_INPUT for s in group
            )
            if not (fitting and is_state):
                other = self._name(min(group - {slot}))
                self._refuse(
                    slot,
                    f"writes to memory that it shares with {other}, which a signature"
                    " cannot say. Pass their base and take the views inside, or export with"
                    " examples that lie apart",
                )
            if slot != fitting[0]:
                hosts[slot] = fitting[0]
        return hosts

    def _name(self, slot: int) -> str:
        return repr(self._specs[slot].target or self._specs[slot].arg.name)

    def _refuse(self, slot: int, why: str) -> NoReturn:
        raise NotImplementedError(
            f"functionalize: cannot export input {self._name(slot)}: the program {why}."
        )


def _holds(host: Any, other: Any) -> bool:
    return bool(host.same_as(other) or (host.dense and host.covers(other)))


def _real_inputs(source: ExportedProgram) -> list[Any]:
    """None for the user's inputs, if the program has lost its examples."""
    state = {**source.state_dict, **source.constants}
    examples = iter(tree_leaves(source.example_inputs or ()))
    return [
        (
            next(examples, None)
            if spec.kind is InputKind.USER_INPUT
            else state.get(spec.target or "")
        )
        for spec in source.graph_signature.input_specs
    ]
