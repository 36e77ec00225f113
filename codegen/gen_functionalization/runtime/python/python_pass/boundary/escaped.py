"""Handles that outlive their pass. Each then stands for a plain tensor."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import Tensor

from ...compat.bindings import Overload, tree_leaves, tree_map
from ...compat.dispatch import (
    AUTOGRAD_KEYS,
    VALUE_KEYS,
    VIEW_TRACKING_KEYS,
    ForceKeys,
    excluded_keys,
    in_backward,
    included_keys,
)
from ...compat.functorch import has_tangent, is_functional_wrapper
from ...compat.tensors import (
    is_alias_of,
    is_only_held_by_python,
    set_data,
    swap_contents,
)
from ...compat.wrapper import is_on_lazy_device
from ...core.geometry import geometry_of
from ..engine import values
from ..engine.aliases import Place, Storage
from ..engine.handle import Handle, attributes_of, make_handle
from ..engine.nodes import Node

aten = torch.ops.aten


def value_keys(tracks_views: bool = False) -> Any:
    """The current keys, fit to compute on values without autograd."""
    excluded = excluded_keys() - VALUE_KEYS - VIEW_TRACKING_KEYS
    excluded = excluded | AUTOGRAD_KEYS
    if not tracks_views:
        excluded = excluded | VIEW_TRACKING_KEYS
    return ForceKeys(included_keys(), excluded)


def detached(tensor: Tensor) -> Tensor:
    """Another object on the same memory and version counter, with no autograd history."""
    with value_keys(tracks_views=True):
        result: Tensor = aten.detach.default(tensor)
    return result


def real_at(place: Place, keeps_aliases: bool) -> Tensor:
    """With `keeps_aliases`, the tensors of one storage are real views of one another."""
    storage, node = place
    if storage.reals is None:
        storage.reals = {}
    reals = storage.reals
    if node in reals:
        return reals[node]
    if not keeps_aliases and node.parent is not None:
        reals[node] = storage.read(node)
        return reals[node]
    parent, *views = node.path()
    if parent not in reals:
        value = storage.read(parent)
        if storage.external is None:
            value = values.restrided(value, parent.geometry)
        bind_root(storage, parent, value)
    with value_keys(tracks_views=keeps_aliases and not storage.owner.is_observed):
        for child in views:
            if child not in reals:
                reals[child] = _view_of(reals[parent], parent, child, storage)
            parent = child
    return reals[node]


def bind_root(storage: Storage, root: Node, real: Tensor) -> None:
    if storage.reals is None:
        storage.reals = {}
    storage.reals[root] = real
    if type(real) is Handle:
        # A pass around this one counts the later writes, for as long as this stays its handle.
        real.is_root_of_another = True
    elif len(storage.roots) == 1 and not real.is_inference():
        storage.version = real._version


def _view_of(base: Tensor, parent: Node, child: Node, storage: Storage) -> Tensor:
    # Taking a view again would leave it twice in a traced graph.
    is_current = base is parent.value and child.source == parent.stamp
    if is_current and storage.owner.is_observed and type(child.value) is not Handle:
        is_view = is_alias_of(child.value, base)
        if is_view and values.has_strides(child.value, child.geometry):
            return child.value
    view: Tensor = child.step.alias_of(base)
    return view


def settled(argument: Any) -> Any:
    """The plain tensor behind an escaped handle. Anything else is itself."""
    while type(argument) is Handle and not argument.place[0].owner.is_active:
        storage = argument.place[0]
        argument = storage.owner.real_of(argument.place)
        _check_version(storage)
    return argument


def _check_version(storage: Storage) -> None:
    """Autograd watches the handle that it saved, and would miss a write to the real tensor."""
    root = storage.reals.get(storage.roots[0]) if storage.reals else None
    if type(root) is Handle:
        settled(root)
    if root is None or storage.version is None or root._version == storage.version:
        return
    if in_backward():
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an"
            " inplace operation: an input or output of a functionalized call, after it returned"
        )
    storage.version = root._version


def dispatch(op: Overload, args: Any, kwargs: Any) -> Any:
    pairs = [
        (leaf, settled(leaf))
        for leaf in tree_leaves((args, kwargs))
        if type(leaf) is Handle
    ]
    real_args, real_kwargs = tree_map(settled, (args, kwargs))
    with value_keys():
        result = op(*real_args, **real_kwargs)
    if not op._schema.is_mutable:
        return result
    for handle, real in pairs:
        handle.place[0].move_to(None)
        if not geometry_of(real).same_as(geometry_of(handle)):
            _take_geometry(handle, real)
    handles = {id(real): handle for handle, real in pairs}
    return tree_map(lambda item: handles.get(id(item), item), result)


def _take_geometry(handle: Tensor, real: Tensor) -> None:
    assert isinstance(handle, Handle)
    shaped = make_handle(handle.place[0], Node(geometry_of(real), None))
    set_data(handle, shaped)


def assign_data(handle: Tensor, source: Tensor) -> None:
    assert isinstance(handle, Handle)
    real = detached(settled(source))
    root = Node(geometry_of(real), real)
    handle.place = (Storage(handle.place[0].owner, real.device, [root]), root)
    _take_geometry(handle, real)


def on_host(handle: Tensor, method: Any, args: Any, kwargs: Any) -> Any:
    real = settled(handle)
    if handle.requires_grad:
        real = detached(real).requires_grad_()
    return method(real, *args, **kwargs)


def deep_copy(handle: Tensor, memo: dict[Any, Any]) -> Tensor:
    if not handle.is_leaf:
        raise RuntimeError("Only leaves of the autograd graph support deepcopy")
    return copy.deepcopy(_plain(handle), memo)


def _plain(handle: Tensor) -> Tensor:
    """For a leaf: a tensor on the same memory, with all that the program left on it."""
    plain, attributes = detached(settled(handle)), attributes_of(handle)
    if attributes.pop("_is_param", False):
        plain = torch.nn.Parameter(plain, requires_grad=False)
    plain.requires_grad_(handle.requires_grad).grad = settled(handle.grad)
    vars(plain).update(attributes)
    return plain


def make_plain(handle: Handle) -> None:
    """Turn a handle that only Python holds into its plain tensor, in place."""
    if not handle.is_leaf or has_tangent(handle) or handle.is_root_of_another:
        return
    if not is_only_held_by_python(handle):
        return
    real = settled(handle)
    if type(real) is not Tensor or (
        is_functional_wrapper(real) and not is_on_lazy_device(real)
    ):
        return
    plain = _plain(handle)
    swap_contents(handle, plain)
    vars(handle).clear()
    vars(handle).update(vars(plain))
