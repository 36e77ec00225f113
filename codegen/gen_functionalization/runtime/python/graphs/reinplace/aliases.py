"""Which values of the functional graph share memory, and which must be left as they are."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from ...compat.fx_graphs import (
    auto_functionalized_version,
    checks_inputs,
    is_higher_order,
    is_operator,
)
from ...compat.operators import composite_kernel
from ...compat.sizes import statically_known_true
from ...core.arguments import tensors_in
from ...core.geometry import make_geometry
from . import trials
from .forms import (
    Compute,
    Form,
    Scatter,
    Unknown,
    Update,
    ViewOf,
    ViewOp,
    WriteBack,
    form_of,
    has_pieces,
    is_aten,
    nodes_in,
)
from .layouts import geometry, has_geometry, same_offset
from .normalize import attribute, example, name_of, share_storage
from .table import Table

aten = torch.ops.aten

_NUMBERS = (int, float, complex, torch.SymInt, torch.SymFloat, torch.SymBool)
LAYOUT_QUERIES = (aten.sym_stride.int, aten.sym_storage_offset.default)
_QUERIES = (
    aten.sym_size.int,
    aten.sym_size.default,
    aten.sym_numel.default,
    *LAYOUT_QUERIES,
)


def is_external(node: Node) -> bool:
    return node.op in ("placeholder", "get_attr")


def is_size(node: Node) -> bool:
    """Whether it is a number that depends on no element of a tensor."""
    if node.op != "call_function" or not isinstance(example(node), _NUMBERS):
        return False
    operands = example(node.all_input_nodes)
    is_arithmetic = not is_operator(node.target) and bool(operands)
    is_arithmetic = is_arithmetic and all(isinstance(x, _NUMBERS) for x in operands)
    return is_arithmetic or node.target in _QUERIES


class Aliases:
    """A value's root is the value that it is a view of, or itself.

    A pinned root keeps memory of its own with the traced strides. Nothing new writes to
    that memory or is a view of it, and its views stay where they are in the graph.
    `forms` are those of the nodes that the caller knows more about.
    """

    def __init__(
        self,
        module: GraphModule,
        graph: Graph,
        table: Table,
        forms: Mapping[Node, Form],
    ) -> None:
        self.graph, self._module, self.table = graph, module, table
        self.forms = dict(forms)
        self.roots: dict[Node, Node] = {}
        self.pinned: dict[Node, str] = {}
        # Roots that the graph itself writes to, or may.
        self.written: set[Node] = set()
        self.by_position = False
        # Values whose example has their true offset. Tracing with real tensors records none.
        self._has_offset: set[Node] = set()
        self._outdated: set[Node] = set()
        self._deep: set[Node] = set()
        self._members: dict[Node, list[Node]] = {}
        for node in graph.nodes:
            self._add(node)

    def why_pinned(self, node: Node) -> str | None:
        return self.pinned.get(self.roots[node])

    def pin(self, nodes: Iterable[Node], why: str) -> None:
        pending = [self.roots[node] for node in nodes]
        while pending:
            root = pending.pop()
            if root not in self.pinned:
                self.pinned[root] = why
                # The call that returns several tensors stays too, and a tuple stands for its items.
                pending += (
                    nodes_in(root.args[0]) if root.target is operator.getitem else []
                )
                if not isinstance(example(root), Tensor):
                    items = [u for u in root.users if u.target is operator.getitem]
                    pending += [self.roots.get(item, item) for item in items]

    def pin_storage(self, nodes: Iterable[Node], why: str) -> None:
        """Scatters clone the whole storage of their base, so that has to stay too."""
        pending = [self.roots[node] for node in nodes]
        while pending:
            root = pending.pop()
            if root not in self._deep:
                self._deep.add(root)
                self.pin([root], why)
                pending += [self.roots[base] for base in self._cloned_by(root)]

    def _cloned_by(self, node: Node) -> list[Node]:
        form = self.forms.get(node)
        if isinstance(form, Scatter):
            return [form.base]
        if isinstance(form, Update) and is_higher_order(node.target):
            return [target for target, _ in form.targets]
        if node.target is operator.getitem:
            return nodes_in(node.args[0])
        return list(form.touched) if isinstance(form, Unknown) else []

    def _add(self, node: Node) -> None:
        self.roots[node] = node
        stale = [n for n in node.all_input_nodes if n in self._outdated]
        self.pin(stale, "a view of it is used after it is written back")
        if is_external(node):
            self._has_offset.add(node)
        elif node.op != "output":
            self.forms[node] = self.forms.get(node) or self._form(node)
            self._follow(node, self.forms[node])
        else:
            self._pin_containers(node)
        self._members.setdefault(self.roots[node], []).append(node)

    def _pin_containers(self, node: Node) -> None:
        whole = [
            n for n in node.all_input_nodes if isinstance(example(n), list | tuple)
        ]
        self.pin(whole, "it is one of several results that are used as a whole")

    def _form(self, node: Node) -> Form:
        operands, value = node.all_input_nodes, example(node)
        if is_size(node) or checks_inputs(node):
            return Compute(False)
        if node.target is operator.getitem and isinstance(
            example(node.args[0]), list | tuple
        ):
            form = form_of(node, self.table)
            is_known = not isinstance(self.forms.get(operands[0]), Unknown)
            return form if is_known else Unknown(operands, may_write=False)
        is_plain = all(map(has_geometry, tensors_in(value)))
        if node.op != "call_function" or not (
            is_plain and all(map(self._is_known, operands))
        ):
            is_pure = is_operator(node.target) and isinstance(
                form_of(node, self.table), Compute | ViewOf | Update | Scatter
            )
            return Unknown(operands, may_write=not is_pure)
        if self._is_placed_by_data(node):
            return Unknown(operands, may_write=False)
        if has_pieces(node, self.table):
            return Compute(True)
        subgraphs = [attribute(self._module, n) for n in operands if n.op == "get_attr"]
        subgraphs = [each for each in subgraphs if isinstance(each, GraphModule)]
        if subgraphs and is_higher_order(node.target):
            bodies = [pure_body(each, self.table, value) for each in subgraphs]
            if auto_functionalized_version(node.target) or None in bodies:
                return Unknown(operands)
            by_position = any(body and body.by_position for body in bodies)
            return Compute(True, operands if by_position else ())
        form = form_of(node, self.table)
        if not isinstance(form, Unknown) and not self._returns_own_memory(node, form):
            return Unknown(operands, may_write=False)
        return form

    def _is_placed_by_data(self, node: Node) -> bool:
        """Whether it is a custom view, or a form of one, that may read where it lies."""
        name, table = name_of(node), self.table
        if name.startswith("aten::"):
            return False
        count = len(tensors_in(example([node.args, dict(node.kwargs)])))
        is_view = name in table.views or name in table.copies
        return count > 1 if is_view else count > 2 and name in table.scatters

    def _is_known(self, node: Node) -> bool:
        if node.op == "get_attr":
            found = attribute(self._module, node)
            if isinstance(found, GraphModule | torch.Generator):
                return True
        return has_geometry(example(node)) or isinstance(example(node), _NUMBERS)

    def _returns_own_memory(self, node: Node, form: Form) -> bool:
        """As far as `form` says so. A composite may return a view without saying that."""
        if not isinstance(form, Compute | Update):
            return example(node) is not None or isinstance(form, WriteBack)
        if node.target is aten._efficientzerotensor.default:
            return False
        if not (is_operator(node.target) and tensors_in(example(node))):
            return example(node) is not None or not node.users
        if self.table.acts_on_storage(name_of(node)):
            return False
        return not (composite_kernel(node.target) and trials.may_return_view(node))

    def _follow(self, node: Node, form: Form) -> None:
        if isinstance(form, Unknown):
            effect = "write to" if form.may_write else "return a view of"
            why = f"{node.name} may {effect} its operands"
            self.pin_storage([node, *form.touched], why)
            if form.may_write:
                self.written.update(self.roots[each] for each in form.touched)
            return
        if isinstance(form, WriteBack):
            self.roots[node] = form.target
            self.written.add(form.target)
            self._outdated.update(self._members[form.target])
        elif isinstance(form, ViewOf):
            self._check_reach(node, form.base, form.step)
            if not form.copies:
                self.roots[node] = self.roots[form.base]
        elif isinstance(form, Scatter):
            self._check_reach(node, form.base, form.step)
        elif isinstance(form, Update):
            for each in form.written:
                self._check_reach(node, form.targets[each.number][0], each.step)
        if self._shows_offset(node, form):
            self._has_offset.add(node)

    def _shows_offset(self, node: Node, form: Form) -> bool:
        if isinstance(form, WriteBack):
            return True
        if isinstance(form, ViewOf) and not form.copies:
            old, new = example((form.base, node))
            is_whole = geometry(old).dense and statically_known_true(
                old.numel() == new.numel()
            )
            keeps_all = form.step is not None and not form.step.may_overlap and is_whole
            keeps_all = keeps_all and old.dtype is new.dtype and same_offset(old, new)
            return form.base in self._has_offset and (
                keeps_all or share_storage(old, new)
            )
        if isinstance(form, Scatter) and not same_offset(*example((form.base, node))):
            return False
        return self._has_offset.issuperset(self._cloned_by(node))

    def _check_reach(self, node: Node, base: Node, step: ViewOp | None) -> None:
        """A view by position is like any other where it stays within its base."""
        if not (step and is_aten(step.op) and step.needs in ("strides", "offset")):
            return
        self.by_position = True
        if not (step.op is aten.as_strided.default and self._fits(node, base, step)):
            why = f"{node.name} may address the storage outside {base.name}"
            self.pin_storage([base, node], why)

    def _fits(self, node: Node, base: Node, step: ViewOp) -> bool:
        size, stride, offset = example(step.others)
        whole = geometry(example(base))
        if whole.may_overlap_itself or not (offset is None or base in self._has_offset):
            return False
        # `auto_functionalized_v2` takes its views of a clone, which ends with the base.
        if is_higher_order(node.target) and whole.dense:
            starts = whole.offset == 0, offset >= whole.offset
            return any(map(statically_known_true, starts))
        key = (
            torch.Size(size),
            tuple(stride),
            whole.offset if offset is None else offset,
        )
        return whole.holds(make_geometry((*key, *whole.element_type), guards=False))

    def all_written(self) -> set[Node]:
        """`written`, and the roots that those may be unknown views of."""
        found, pending = set(), list(self.written)
        while pending:
            root = pending.pop()
            if root not in found:
                found.add(root)
                form = self.forms.get(root)
                touched = form.touched if isinstance(form, Unknown) else ()
                pending += [self.roots[each] for each in touched]
        return found


def pure_body(module: Any, table: Table, outer: Any) -> Aliases | None:
    """Its analysis, if a subgraph writes to no input and lets no view of one into `outer`."""
    if any("val" not in n.meta for n in module.graph.find_nodes(op="placeholder")):
        return None
    inner = Aliases(module, module.graph, table, {})
    results = [inner.roots[node] for node in module.graph.output_node().all_input_nodes]
    tensors = [root for root in results if isinstance(example(root), Tensor)]
    if all(tensor.dim() for tensor in tensors_in(outer)):
        # A function of single elements, such as a score_mod, may well return its argument.
        tensors = [root for root in tensors if example(root).dim()]
    touched = [*tensors, *inner.pinned, *inner.written]
    return None if any(map(is_external, touched)) else inner
