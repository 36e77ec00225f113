"""Which calls of a captured graph write, and which of its tensors may share a storage.

Aliases are judged for any input, and not only for the example: a `reshape` that copied there
counts as a view. The bodies of no_grad and autocast blocks are laid out in line.
"""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from ...compat.tensors import is_alias_of
from ...compat.tracing import may_alias_or_mutate
from ...core.geometry import is_strided
from .nodes import arguments_of, bodies_of, has_tag, name_of_target, results_of

_GRAD_BLOCK = "wrap_with_set_grad_enabled"
_BLOCKS = (_GRAD_BLOCK, "wrap_with_autocast")
# Views that autograd takes for new tensors.
UNSAFE_VIEWS = ("unsafe_chunk", "unsafe_split", "unsafe_split_with_sizes")
# Arguments that are written although their schemas do not say so, and what switches that off.
_UNDECLARED, _SWITCHES = ("running_mean", "running_var"), (
    "training",
    "use_input_stats",
)


class Write(NamedTuple):
    call: fx.Node
    target: fx.Node


class Accesses:
    """Its nodes belong to a copy of the graph."""

    def __init__(self, module: fx.GraphModule) -> None:
        self._graph = graph = fx.Graph()
        self.calls: list[fx.Node] = []
        self.writes: list[Write] = []
        self.without_grad: set[fx.Node] = set()
        self.originals: dict[fx.Node, fx.Node] = {}
        self.bodies: dict[fx.Node, list[Accesses]] = {}
        self._parents: dict[fx.Node, fx.Node] = {}
        # The views that lead to each alias, which unlike its chain do not grow with each write.
        self.views: defaultdict[fx.Node, tuple[fx.Node, ...]] = defaultdict(tuple)
        self._roots: dict[fx.Node, fx.Node] = {}
        nodes = module.graph.find_nodes(op="placeholder")
        self.inputs = {node.name: graph.node_copy(node) for node in nodes}
        self.output = graph.output(self._add(module, [*self.inputs.values()], True))
        self.last_writes = {self.root(target): call for call, target in self.writes}

    def root(self, node: fx.Node) -> fx.Node:
        """The node that made its storage."""
        return self._roots.get(node, node)

    def is_written(self, node: fx.Node) -> bool:
        return self.root(node) in self.last_writes

    def chain(self, node: fx.Node) -> Iterator[fx.Node]:
        """Itself, and the aliases that it was taken from."""
        yield node
        while node in self._parents:
            yield (node := self._parents[node])

    def replaces_any(self, names: Collection[str]) -> bool:
        """Whether it copies into all of one of these inputs.

        PyTorch then takes the source for the buffer's new value, with its own dtype and aliases.
        """
        roots = {self.inputs[name] for name in names}
        return any(
            call.target is torch.ops.aten.copy_.default
            and self.root(target) in roots
            and str(_shape(target)) == str(_shape(self.root(target)))
            for call, target in self.writes
        )

    def _add(self, module: fx.GraphModule, operands: Any, has_grad: bool) -> Any:
        nodes = module.graph.find_nodes(op="placeholder")
        copies: dict[fx.Node, Any] = dict(zip(nodes, operands, strict=False))
        for node in module.graph.nodes:
            if node in copies or node.op == "output":
                continue
            args: Any = fx.map_arg(node.args, copies.get)
            if node.target is operator.getitem and isinstance(args[0], (list, tuple)):
                copies[node] = args[0][args[1]]
            elif name_of_target(node) in _BLOCKS:
                is_grad_block = name_of_target(node) == _GRAD_BLOCK
                start = 2 if is_grad_block else 5
                inside = args[0] if is_grad_block else has_grad
                copies[node] = self._add(bodies_of(node)[0], args[start:], inside)
            else:
                copies[node] = self._graph.node_copy(node, copies.__getitem__)
                if node.op == "call_function":
                    self.originals[copies[node]] = node
                    self._note(copies[node], bodies_of(node), has_grad)
        return fx.map_arg(results_of(module.graph), copies.get)

    def _note(
        self, call: fx.Node, bodies: list[fx.GraphModule], has_grad: bool
    ) -> None:
        self.calls.append(call)
        inner = self.bodies[call] = [*map(Accesses, bodies)]
        if not has_grad or any(each.without_grad for each in inner):
            self.without_grad.add(call)
        targets = _targets(call)
        if any(each.writes for each in inner):
            # The call stands for the body's own tensors.
            is_outer = any(a.is_written(n) for a in inner for n in a.inputs.values())
            targets = [call, *(call.all_input_nodes if is_outer else ())]
        self.writes += [Write(call, target) for target in targets]
        if not bodies and (parent := _parent(call, targets)):
            self._parents[call], self._roots[call] = parent, self.root(parent)
            is_view = not targets or has_tag(call, torch.Tag.inplace_view)
            self.views[call] = (*self.views[parent], *[call] * is_view)


def _shape(node: fx.Node) -> Any:
    return getattr(node.meta.get("val"), "shape", None)


def _targets(call: fx.Node) -> list[fx.Node]:
    if not hasattr(call.target, "_schema"):
        return []
    given = arguments_of(call)
    names = [a.name for a in call.target._schema.arguments if a.is_write]
    if any(given.get(switch) for switch in _SWITCHES):
        names += _UNDECLARED
    targets: list[fx.Node] = []
    fx.map_arg([given.get(name) for name in names], targets.append)
    return targets


def _parent(call: fx.Node, targets: list[fx.Node]) -> fx.Node | None:
    is_item, value = call.target is operator.getitem, call.meta.get("val")
    maker: Any = call.args[0] if is_item else call
    schema, operands = getattr(maker.target, "_schema", None), maker.all_input_nodes
    if schema is None or not operands:
        return None
    name, own = name_of_target(maker), operands[0].meta.get("val")
    if name in ("to", "type_as"):
        return operands[0] if own is None or own.dtype is value.dtype else None  # type: ignore[union-attr]
    may_alias = may_alias_or_mutate(maker.target) and "_norm" not in name
    if may_alias or name in UNSAFE_VIEWS or any(r.alias_info for r in schema.returns):
        return maker if is_item else (targets or operands)[0]
    # Composites such as einsum, whose schemas do not say that they may return a view.
    values = [(n, n.meta.get("val")) for n in operands] if _is_plain(value) else []
    return next((n for n, v in values if _is_plain(v) and is_alias_of(v, value)), None)  # type: ignore[arg-type]


def _is_plain(value: Any) -> bool:
    return isinstance(value, Tensor) and is_strided(value)
