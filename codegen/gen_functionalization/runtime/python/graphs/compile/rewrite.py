"""Copy a graph, with calls around the selected nodes that take them under the pass.

The nodes themselves stay as they are, so PyTorch's passes and its cache key still see them.
Only AOTAutograd ever runs the copy.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from torch import fx

from ...compat.backends import copy_source, module_like
from ...compat.bindings import tree_leaves
from ...core.arguments import tensors_in
from ..hazards.accesses import ORIGIN
from ..hazards.nodes import example_value, name_of_target
from .aliased_arguments import with_aliases_written
from .selection import Selection, is_item
from .selective import Interface, Session, begin, mend

_METADATA = {"size", "stride", "storage_offset", "numel", "dim", "is_contiguous"}
_METADATA |= {"sym_size.int", "sym_stride.int", "sym_storage_offset.default"}


class Rewrite:
    def __init__(
        self, selection: Selection, session: Session, interface: Interface
    ) -> None:
        self._selection, self._session, self._interface = selection, session, interface
        self._replay = selection.findings.replay
        self._graph = fx.Graph()
        self._copies: dict[fx.Node, Any] = {}
        self._bodies: dict[str, fx.GraphModule] = {}
        self._source = self._replay.module.graph.output_node()
        self._copy_placeholders()
        if self._selection.storages:
            self._begin(interface)
        for node in self._replay.module.graph.nodes:
            if node.op not in ("placeholder", "output") and node not in self._copies:
                self._copy(node)
        self._results = self._replay.module.graph.output_node().args[0]
        self._finish()

    def module(self, count: int | None = None) -> fx.GraphModule:
        """`count` says how many values `finish` returns, once a dry run has shown that."""
        graph = fx.Graph()
        copies: dict[fx.Node, fx.Node] = {}
        results: Any = graph.graph_copy(self._graph, copies)
        for node in self._graph.find_nodes(op="placeholder"):
            copy_source(copies[node], node)
        if count is not None:
            items = [(results, index) for index in range(count)]
            results = tuple(graph.call_function(operator.getitem, i) for i in items)
        graph.output(results)
        module = module_like(self._replay.module, graph)
        for name, body in self._bodies.items():
            module.add_submodule(name, body)
        return module

    def _copy_placeholders(self) -> None:
        for node in self._replay.module.graph.find_nodes(op="placeholder"):
            self._copies[node] = self._graph.node_copy(node)
            copy_source(self._copies[node], node)
        self._inputs: dict[int, fx.Node] = {}
        for slot in self._interface.passed or ():
            node = (
                self._replay.inputs[slot] if slot < len(self._replay.inputs) else None
            )
            if node is None or node.op != "placeholder":
                self._inputs[slot] = self._graph.placeholder(f"input_{slot}")
                copy_source(self._inputs[slot], None)
            else:
                self._inputs[slot] = self._copies[node]
            if node is not None:
                self._copies[node] = self._inputs[slot]
        for slot, number in self._interface.numbers.items():
            node = self._replay.inputs[slot]
            items = [n for n in node.users if name_of_target(n) == "item"]
            for each in items if node in self._replay.aliases else [node]:
                self._copies[each] = number

    def _begin(self, interface: Interface) -> None:
        self._mending = self._graph.call_function(begin, self._session.add(interface))
        linked = [link.slot for link in interface.links]
        sources = [link.source for link in interface.links if link.source not in linked]
        for slot in dict.fromkeys(sources):
            self._call("take_input", slot, self._inputs[slot])
        for index, slot in enumerate(linked):
            handle = self._call("take_link", index, self._inputs[slot])
            if slot < len(self._replay.inputs):
                self._copies[self._replay.inputs[slot]] = handle
        for slot, node in enumerate(self._replay.inputs):
            if node in self._copies and slot not in linked and self._is_selected(node):
                self._source = node
                self._copies[node] = self._call("take_input", slot, self._copies[node])

    def _call(self, method: str, *args: Any) -> fx.Node:
        node = self._graph.call_function(mend, (self._mending, method, *args))
        node.meta.update({k: v for k, v in self._source.meta.items() if k in ORIGIN})
        # The cache of AOTAutograd takes a method call only on a node that has an example.
        node.meta["example_value"] = (
            example_value(args[-1]) if args and isinstance(args[-1], fx.Node) else None
        )
        return node

    def _item(self, values: fx.Node, index: int) -> fx.Node:
        node = self._graph.call_function(operator.getitem, (values, index))
        node.meta["example_value"] = None
        return node

    def _is_selected(self, node: fx.Node) -> bool:
        alias = self._replay.aliases.get(node)
        return alias is not None and alias.storage in self._selection.storages

    def _copy(self, node: fx.Node) -> None:
        self._source, selection = node, self._selection
        same = self._replay.identities.get(node)
        if same is not None and "dropout" in name_of_target(node):
            self._copies[node] = self._copies[same]
            return
        operands = {each: self._copies[each] for each in node.all_input_nodes}
        selected = [each for each in operands if self._is_selected(each)]
        if node in selection.inside:
            copy = self._copy_inside(node, operands, selected)
        elif node in selection.lent:
            lent = self._call("lend", *(operands[each] for each in selected))
            for index, each in enumerate(selected):
                operands[each] = self._item(lent, index)
            copy = self._copy_outside(node, operands)
            copy.target = with_aliases_written(node, selection.lent[node])
            self._call("take_back")
        else:
            if name_of_target(node) not in _METADATA:
                operands |= {n: self._call("read", operands[n]) for n in selected}
            copy = self._copy_outside(node, operands)
        # To compute a checkpoint again under the pass would write again.
        is_kept = node in selection.inside or node in selection.findings.kept
        if is_kept and name_of_target(node) == "tag_activation_checkpoint":
            copy.target, copy.kwargs = _call_body, {}
        if self._session.is_static:
            copy.meta.pop("unbacked_bindings", None)
        if same is not None:
            copy = self._copies[same]
        elif self._is_selected(node) and node in self._replay.inputs:
            copy = self._call("take_input", self._replay.inputs.index(node), copy)
        elif self._is_selected(node) and not self._comes_from_inside(node):
            copy = self._call("adopt", copy)
        self._copies[node] = copy

    def _comes_from_inside(self, node: fx.Node) -> bool:
        return (node.args[0] if is_item(node) else node) in self._selection.inside

    def _copy_inside(
        self, node: fx.Node, operands: dict[fx.Node, Any], selected: Sequence[fx.Node]
    ) -> fx.Node:
        for each in operands:
            if each not in selected and tensors_in(example_value(each)):
                operands[each] = self._call("adopt", operands[each])
        self._call("enter")
        copy = self._graph.node_copy(node, operands.__getitem__)
        self._call("exit")
        return copy

    def _copy_outside(self, node: fx.Node, operands: dict[fx.Node, Any]) -> fx.Node:
        session = self._session
        # The bodies of flex_attention are on scalars, and Inductor makes a kernel of them.
        selects_all = (
            session.options.changes_operators and "flex" not in name_of_target(node)
        )
        for attribute in self._replay.bodies.get(node, ()):
            body, name = self._selection.findings.bodies[attribute], attribute.target
            if name not in self._bodies and (
                body.hazards or selects_all or session.is_static
            ):
                interface = Interface(len(body.replay.inputs))
                rewrite = Rewrite(Selection(body, selects_all), session, interface)
                self._bodies[str(name)] = rewrite.module()
        return self._graph.node_copy(node, operands.__getitem__)

    def _finish(self) -> None:
        results = fx.map_arg(self._results, self._copies.__getitem__)
        if self._selection.storages:
            writes = [w.node for s in self._selection.storages for w in s.writes]
            self._source = max(writes, default=self._source)
            leaves = tree_leaves(results)
            values = self._call("finish", *leaves)
            indices = iter(range(len(leaves)))

            def item(_: Any) -> fx.Node:
                return self._item(values, next(indices))

            is_closed = self._interface.passed is None
            results = fx.node.map_aggregate(results, item) if is_closed else values
        self._graph.output(results)


def _call_body(body: fx.GraphModule, *args: Any) -> Any:
    return fx.Interpreter(body).run(*args)
