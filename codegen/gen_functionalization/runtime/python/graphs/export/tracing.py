"""Trace an ExportedProgram under the pass, and refuse what a signature cannot say.

Each input gets a storage of its own. Pieces of state that share memory with a written one are
the exception: the graph takes them all as views of the one that holds the others.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.export.graph_signature import CustomObjArgument, InputKind

from ...compat.backends import fake_mode_of
from ...compat.exporting import fake_object, is_kept_whole, node_of
from ...compat.operators import name_of
from ...compat.tensors import is_alias_of
from ...core.geometry import geometry_of, is_strided
from ...core.overlap import overlapping_tensors
from ...python_pass.engine.aliases import Place
from ...python_pass.transforms.decompositions import as_table
from ..options import Options
from ..unlisted import decompositions_for
from .accesses import Accesses
from .gradients import inputs_that_reach_a_stop, written_unsafe_views
from .inputs import Input, inputs_of, mutations_of, rewrapped, unwrapped
from .nodes import ancestors, graphs_in
from .recording import Recording, fake_like, record
from .replay import Replay

_AROUND = "reaches memory around it, with as_strided or resize_. Pass the base instead"
_SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)


class Trace:
    """`module` takes `inputs`. It returns the new value of each that is `written`, by position,
    and then the user's results.

    `without_history` are the positions of new values that do not require grad in eager.
    `renamed` has the new node for each name in a preserved call signature.
    """

    def __init__(
        self, source: ExportedProgram, accesses: Accesses, options: Options
    ) -> None:
        self.source, self._wholes = source, inputs_of(source)
        self.inputs = [part for whole in self._wholes for part in unwrapped(whole)]
        self.options, self._optional = _options_for(source.graph_module, options)
        self._fake_mode = fake_mode_of([each.meta["val"] for each in self.inputs])
        self._hosts: dict[int, int] = {}
        self._unsafe_views = written_unsafe_views(accesses)
        state = {each.name for each in self._wholes if each.is_state}
        self._assumed = inputs_that_reach_a_stop(accesses, state)
        try:
            self.module = self._trace()
        except RuntimeError:
            # Eager too refuses this program if these inputs require grad.
            if not self._assumed:
                raise
            self._assumed = set()
            self.module = self._trace()
        if hosts := self._hosts_of_written():
            self._hosts = hosts
            self.module = self._trace()
        self._check_numbers()

    def _trace(self) -> fx.GraphModule:
        fakes = [*map(self._fake, self.inputs)]
        try:
            return record(self._run, fakes, self.options, self._fake_mode)
        except RuntimeError as error:
            # torch.export had the examples' whole storages, and found it within them.
            if "out of bounds for storage" not in str(error):
                raise
            raise NotImplementedError(
                f"functionalize: cannot export an input: the program {_AROUND}."
            ) from error

    def _fake(self, each: Input) -> Any:
        value = each.meta["val"]
        if isinstance(each.spec.arg, CustomObjArgument):
            return fake_object(each.real, self._fake_mode)
        if hasattr(value, "fake_mode") and is_strided(value):
            return fake_like(value)
        return value

    def _run(self, recording: Recording, values: Sequence[Any]) -> list[Any]:
        tensors, places = list(values), {}
        for i, (each, value) in enumerate(zip(self.inputs, values, strict=True)):
            if isinstance(value, Tensor) and i not in self._hosts:
                has_grad = each.meta["val"].requires_grad or each.name in self._assumed
                has_grad = has_grad and torch.is_grad_enabled()
                tensors[i] = recording.tensor_for(value, has_grad)
                places[i] = recording.place_of(tensors[i])
        for i, host in self._hosts.items():
            own, around = (geometry_of(self.inputs[j].real) for j in (i, host))
            shift = geometry_of(tensors[host]).span[0] - around.span[0]
            is_same = own.same_as(around)
            tensors[i] = tensors[host] if is_same else own.view_of(tensors[host], shift)

        outputs = self._replay(recording, tensors)
        updates = {}
        for i, place in places.items():
            now = recording.place_of(tensors[i])
            if _is_written(self.inputs[i], place, now):
                updates[i] = tensors[i] if now[0] is place[0] else tensors[i].clone()
        for i, host in self._hosts.items():
            is_constant = self.inputs[i].spec.kind is InputKind.CONSTANT_TENSOR
            if host in updates and not is_constant:
                # A signature names each result once.
                updates[i] = tensors[i].clone()
        self.written = sorted(updates)
        news = [updates[i] for i in self.written]
        self.without_history = [i for i, t in enumerate(news) if not t.requires_grad]
        return recording.value_of([*news, *outputs])  # type: ignore[no-any-return]

    def _replay(self, recording: Recording, tensors: list[Any]) -> list[Any]:
        """The user's results. Mutations that the signature names already are made."""
        signatures = [call.signature for call in self.source.module_call_graph]
        names = {a.name for s in signatures if s for a in s.inputs + s.outputs}
        self.renamed: dict[str, fx.Node] = {}

        def observe(node: fx.Node, result: Any) -> None:
            if node.name in names and isinstance(result, (Tensor, *_SYMBOLS)):
                self.renamed[node.name] = node_of(recording.value_of(result))

        parts = iter(tensors)
        given = {
            e.name: rewrapped(e.meta["val"], parts) if e.is_state else next(parts)
            for e in self._wholes
        }
        replay = Replay(
            self.source.graph_module, self._optional, self._unsafe_views, observe
        )
        outputs, mutations = replay.run(*given.values()), mutations_of(self.source)
        for name, position in mutations.items():
            given[name].copy_(outputs[position])
        return [x for i, x in enumerate(outputs) if i not in mutations.values()]

    def _hosts_of_written(self) -> dict[int, int]:
        """For each piece of state that a write reaches through another, one that holds both."""
        reals: list[Any] = [
            each.real if each.is_state else None for each in self.inputs
        ]
        groups: dict[int, set[int]] = {}
        for pair in overlapping_tensors(reals):
            joined = set().union(*(groups.get(i, {i}) for i in pair))
            groups |= dict.fromkeys(joined, joined)
        hosts = {}
        for i, group in groups.items():
            if group.isdisjoint(self.written):
                continue
            fitting = [
                h for h in group if all(_holds(reals[h], reals[j]) for j in group)
            ]
            if not fitting:
                other = self.inputs[min(group - {i})].target
                raise self.inputs[i].refusal(
                    f"writes to memory that it shares with {other!r}, which a signature"
                    " cannot say. Make their base a buffer, and take the views inside"
                )
            if i != min(fitting):
                hosts[i] = min(fitting)
        return hosts

    def _check_numbers(self) -> None:
        """torch.export fixes the value of a tensor that it takes for a constant."""
        graph = self.source.graph
        reads = graph.find_nodes(op="call_function", target=torch.ops.aten.item.default)
        fixed = (n for n in reads if not isinstance(n.meta.get("val"), _SYMBOLS))
        names = {node.name for node in ancestors(fixed)}
        for i, each in enumerate(self.inputs):
            if self._hosts.get(i, i) in self.written and each.name in names:
                raise each.refusal(
                    "writes to it and reads a number from it, which torch.export has fixed."
                    " Make it a buffer, and reach it as an attribute of the module"
                )


def _options_for(
    module: fx.GraphModule, options: Options
) -> tuple[Options, frozenset[Any]]:
    """With all that this graph needs, and the composites that are only kept by default."""
    nodes = (node for each in graphs_in(module) for node in each.graph.nodes)
    ops = {node.target for node in nodes}
    table = decompositions_for(ops, options.libraries) | as_table(
        options.decompositions
    )
    if options.preserve is not None:
        return options._replace(decompositions=table), frozenset()
    composites = {op for op in ops - table.keys() if is_kept_whole(op)}
    kept = frozenset(op for op in composites if not _writes_or_aliases(op, options))
    return options._replace(decompositions=table, preserve=kept), kept


def _writes_or_aliases(op: Any, options: Options) -> bool:
    """By a rule, although its schema does not say so."""
    kernels = (library.kernels.get(name_of(op)) for library in options.libraries)
    return any(kernel and kernel.kind in ("mutation", "view") for kernel in kernels)


def _holds(host: Tensor, other: Tensor) -> bool:
    outer, inner = geometry_of(host), geometry_of(other)
    is_inside = outer.same_as(inner) or (outer.dense and outer.covers(inner))
    return is_alias_of(host, other) and is_inside


def _is_written(each: Input, before: Place, now: Place) -> bool:
    (storage, root), old, new = before, before[1].geometry, now[1].geometry
    # `self.mean.data = new`, which only an alias of the old one could tell from a write.
    is_alike = new.dtype is old.dtype and new.size == old.size
    if now[0] is not storage and each.is_state and is_alike:
        return True
    if now[0] is not storage or not new.same_as(old):
        raise each.refusal(
            "changes its shape, strides or storage in place, which a signature cannot say."
            " Use the out-of-place view, such as t() for t_()"
        )
    if storage.is_addressed and storage.roots[0] is not root:
        raise each.refusal(_AROUND)
    if storage.written and old.overlaps_itself:
        raise each.refusal(
            "writes to it, and its elements overlap. Pass its base instead"
        )
    return bool(storage.written)
