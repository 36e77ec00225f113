"""When each value is read, and which input its contents are bound for."""

from __future__ import annotations

import operator
from collections import defaultdict
from typing import Any

from torch.fx import Node

from ...compat.fx_graphs import has_data_dependent_symbols
from .aliases import Aliases, is_external, is_size
from .forms import (
    Compute,
    Form,
    Path,
    Scatter,
    Update,
    ViewOf,
    ViewOp,
    WriteBack,
    nodes_in,
)
from .normalize import example

# A value that is the base of more scatters than this counts as read by them.
_MOST_SCATTERS = 4


class Liveness:
    """Times are positions in `order`, in which a view comes as soon as its operands exist.

    So the views of a value exist before anything could overwrite it, and each is then a
    value with reads of its own. A scatter reads its base only outside the view it replaces.
    """

    def __init__(self, aliases: Aliases) -> None:
        self._aliases = aliases
        self.order = self._schedule()
        self.last_read: dict[Node, int] = defaultdict(int)
        self.scatters: dict[Node, list[tuple[int, ViewOp]]] = defaultdict(list)
        for time, node in enumerate(self.order):
            self._note_reads(time, node)
        returned = self.order[-1].all_input_nodes
        self.returned = {aliases.roots[node] for node in returned}
        self.destinations: dict[Node, Node] = {}
        # Values on their way into a scatter or an input, whatever their strides.
        self.stored: set[Node] = set()
        for node in reversed(self.order):
            self._note_destination(node, aliases.forms.get(node))

    def is_live(self, node: Node, time: int) -> bool:
        scatters = self.scatters.get(node)
        return self.last_read[node] > time or bool(scatters and scatters[-1][0] > time)

    def is_free(self, node: Node) -> bool:
        """Whether it can come earlier. Assertions on data must stay ahead of what needs them."""
        is_part = node.target is operator.getitem
        form = self._aliases.forms.get(node)
        if is_part and isinstance(form, Compute):
            return True
        if not (isinstance(form, ViewOf) or is_size(node)):
            return False
        involved = [node, *node.all_input_nodes]
        involved += [form.base] if isinstance(form, ViewOf) else []
        if any(map(self._aliases.why_pinned, involved)):
            return False
        return not any(has_data_dependent_symbols(example(each)) for each in involved)

    def _schedule(self) -> list[Node]:
        groups: list[list[Node]] = [[]]
        group_of: dict[Node, int] = {}
        for node in self._aliases.graph.nodes:
            if is_external(node):
                group_of[node] = 0
            elif self.is_free(node):
                group_of[node] = max(group_of[n] for n in node.all_input_nodes)
            else:
                group_of[node] = len(groups)
                groups.append([])
            groups[group_of[node]].append(node)
        groups[0].sort(key=lambda node: not is_external(node))
        return [node for group in groups for node in group]

    def _note_reads(self, time: int, node: Node) -> None:
        form, operands = self._aliases.forms.get(node), node.all_input_nodes
        if node.op == "output":
            # A result is taken from its root again, so that results alias as they did.
            roots = (self._aliases.roots[n] for n in operands)
            operands = [*operands, *(root for root in roots if not is_external(root))]
        elif is_size(node):
            return
        elif isinstance(form, ViewOf):
            if not form.copies and all(
                self._replaces(user, node) for user in node.users
            ):
                return
            operands = [form.base, *operands]
        elif isinstance(form, WriteBack):
            operands = nodes_in(form.source)
        elif isinstance(form, Scatter) and not self._aliases.why_pinned(node):
            if form.step is None:
                operands = nodes_in(form.source)
            elif len(self.scatters[form.base]) < _MOST_SCATTERS:
                self.scatters[form.base].append((time, form.step))
                operands = nodes_in([form.source, form.step.others])
        for operand in operands:
            self.last_read[operand] = time

    def _replaces(self, user: Node, node: Node) -> bool:
        """Whether `user` takes only the layout of `node`, and all elements from elsewhere."""
        form = self._aliases.forms.get(user)
        is_whole = isinstance(form, Scatter) and form.step is None
        return (
            is_whole and user.args[1] is not node and not self._aliases.why_pinned(user)
        )

    def _note_destination(self, node: Node, form: Form | None) -> None:
        sources: list[tuple[Any, Node | None]] = []
        if isinstance(form, WriteBack):
            self.destinations[node] = form.target
        if isinstance(form, WriteBack | Scatter):
            self.stored.update(nodes_in(form.source))
            sources += [(form.source, node)]
        if isinstance(form, ViewOf) and node in self.stored:
            self.stored.add(form.base)
        if isinstance(form, ViewOf | Scatter):
            sources += [(form.base, node)]
        elif isinstance(form, Update):
            results = results_of(node)
            sources += [(target, results.get(path)) for target, path in form.targets]
        for source, result in sources:
            if isinstance(source, Node) and result in self.destinations:
                self.destinations.setdefault(source, self.destinations[result])


def results_of(node: Node, path: Path = ()) -> dict[Path, Node]:
    """The node, and those that pick an item from it."""
    found = {path: node}
    if isinstance(example(node), list | tuple):
        for user in node.users:
            if user.target is operator.getitem and isinstance(user.args[1], int):
                found |= results_of(user, (*path, user.args[1] % len(example(node))))
    return found
