"""Lists and dicts among the inputs of a transformed call, whose tensors must be replaced."""

from __future__ import annotations

from typing import Any

import torch

from ...compat.bindings import tree_flatten, tree_unflatten


def holds_no_tensors(item: Any) -> bool:
    """A torch.Size would come out of a pytree as a plain tuple."""
    return isinstance(item, torch.Size)


class Containers:
    """The program gets copies of its lists and dicts. What it does to them reaches the caller."""

    def __init__(self, given: Any, held: Any) -> None:
        self._pairs: list[tuple[Any, Any, list[Any]]] = []
        self._changed: list[tuple[Any, Any]] = []
        for original, copy in zip(
            (*given[0], *given[1].values()), (*held[0], *held[1].values()), strict=True
        ):
            self._watch(original, copy)

    def _watch(self, original: Any, copy: Any) -> None:
        if original is copy or not isinstance(copy, (list, tuple, dict)):
            return
        if not isinstance(copy, tuple):
            self._pairs.append((original, copy, _items(copy)))
        keys = copy.keys() if isinstance(copy, dict) else range(len(copy))
        for key in keys:
            self._watch(original[key], copy[key])

    def leaves(self) -> list[Any]:
        """What the changed containers now hold."""
        leaves: list[Any] = []
        originals = {id(copy): original for original, copy, _ in self._pairs}
        for original, copy, before in self._pairs:
            now = _items(copy)
            if len(now) != len(before) or any(
                a is not b for a, b in zip(now, before, strict=True)
            ):
                contents = dict(copy) if isinstance(copy, dict) else list(copy)
                found, spec = tree_flatten(contents, lambda x: id(x) in originals)
                leaves += [originals.get(id(leaf), leaf) for leaf in found]
                self._changed.append((original, spec))
        return leaves

    def restore(self, leaves: list[Any]) -> None:
        for original, spec in self._changed:
            contents = tree_unflatten(leaves[: spec.num_leaves], spec)
            leaves = leaves[spec.num_leaves :]
            original.clear()
            (original.update if isinstance(original, dict) else original.extend)(
                contents
            )


def _items(container: Any) -> list[Any]:
    return (
        [*container, *container.values()]
        if isinstance(container, dict)
        else [*container]
    )
